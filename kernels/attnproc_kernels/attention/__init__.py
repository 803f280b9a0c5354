"""Attention. `problem` is the contract, and `common` describes the work.

`hopper`, `mma` and `portable` are families of kernels. Each has its own main loops and tiles, and none imports another.
"""
