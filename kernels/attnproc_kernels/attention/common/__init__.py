"""One description of the work, for every family of kernels and both passes."""
