"""Attention. `problem` is the contract, and each folder is a family of kernels that keeps it, with its own tiles."""
