"""Attention in plain Triton, for NVIDIA cards from Ampere on and for ROCm."""
