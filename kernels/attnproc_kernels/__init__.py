"""Attention kernels: tensors in, tensors out. This module and `problem` import without Triton."""
