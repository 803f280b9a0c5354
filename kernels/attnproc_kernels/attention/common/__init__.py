"""One description of the work, for every family of kernels and both passes.

A tile of scores is `tile_m` queries by `tile_n` keys, or its transpose. A program holds a tile of one side, and its
main loop streams the other side past it, one tile a step.

params        what a kernel is told beside its tensors
indexing      where a program's tile lies
mask          the kinds of mask, and what they do to a tile of scores
block_range   the tiles that a main loop visits
block_mask    the packer, which sorts a mask's tiles into full, partial and empty ones
block_sparse  the lists of tiles that a mask or a tolerance leaves
softmax       the online softmax and its derivative
split_q       several programs for one tile of keys, in the backward pass
launches      the grids of a family that gives each tile a program
binder        a forward and a backward pass, as `problem.Kernels`

`mask_gluon`, `votes` and `half_sums` are in Gluon. The others are plain Triton, which Gluon kernels can call too, so
that a change in Gluon cannot break the portable kernels.
"""
