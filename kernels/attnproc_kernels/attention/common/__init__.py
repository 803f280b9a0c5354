"""One description of the work, for every family of kernels and both passes.

A tile of scores is `tile_m` queries by `tile_n` keys, or its transpose. A program holds a tile of one side, and its
main loop streams the other side past it, one tile a step.

params        what a kernel is told beside its tensors
indexing      where a program's tile lies
mask          the kinds of mask, and what they do to a tile of scores
dropout       the weights that it keeps
schedule      the order of tiles that differ in length, and the splitting of too few
block_range   the tiles that a main loop visits
block_mask    the packer, which sorts a mask's tiles into full, partial and empty ones
block_sparse  the lists of tiles that a mask or a tolerance leaves
packing       the launches that turn a call's mask into what a kernel takes
softmax       the online softmax, and P from its statistics
launches      the passes of a family that gives each tile a program
binder        a forward and a backward pass, as `problem.Kernels`

A backward pass holds keys, and makes dK, dV and dS. It has two ways from dS to dQ, and both add in a fixed order:

key_lists     the turns in which tiles of keys add their shares of dQ
panels        where dS lies if it is stored, for a second launch to multiply by K
panel_sizes   how a call is cut so that this fits the workspace
deltas        rowsum(dO * O)
split_q       several programs for one tile of keys

`mask_gluon`, `votes` and `half_sums` are in Gluon. The others are plain Triton, which Gluon kernels can call too, so
that a change in Gluon cannot break the portable kernels.
"""
