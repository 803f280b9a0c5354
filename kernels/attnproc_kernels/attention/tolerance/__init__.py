"""Attention within a tolerance: the plan, in plain Triton. Each family's own forward kernel then follows it.

The plan is block-sparse attention in which pooled keys replace the skipped tiles. Its stages, in order:

    sides         estimate the mean and covariance of each head's queries, and of its keys
    ordering      cluster both by k-means, so that sorting puts similar tokens in the same tile
    low_variance  mark the outliers that k-means does not see
    pooled_keys   copy k and v in sorted order, and pool each group of them into one key and value
    risk          give each pair of tiles a level, by how much its pooled keys could miss
    probes        measure the error of every cut through those levels, on queries that are computed exactly
    quantisation  quantise k to 8 bits, and measure the error of 8-bit q and k
    cut           choose each head's route and cut, and write its block-sparse lists
    finish        add the pooled keys to the block-sparse pass's output, and undo the sort
    audit         measure the error of that output, and send a head that fails to the exact route

They share `tokens` (addressing) and `draws` (importance sampling). On the host, `variants` compiles the kernels,
`planner` launches them, and `kernels` joins them to a family's forward kernels, which `routes` describes.

`attnproc/ops/attention/tolerance/reference.py` is the specification, and `rules.py` holds the numbers of both.
"""
