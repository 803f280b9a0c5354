"""Attention in Gluon on `mma.sync`, the tensor-core instruction of Turing, Ampere, Ada and the RTX 50 cards.

Every kernel has one shape. A block holds a tile of one side, of which each warp owns some rows, and streams the other
side past it through shared memory. Warps share nothing but that stream.

On a GeForce card a long call tries float16 `accumulation` first, with the help of `conversion` and `offsets`.
"""
