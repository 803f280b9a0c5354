"""The kernels: tensors in, tensors out. What describes a problem imports without Triton."""
