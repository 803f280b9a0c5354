"""The Hopper kernels' tiles. Nothing here needs Gluon, so the choice can be made before anything of it is imported."""

import math
from typing import NamedTuple

import torch

from attnproc_kernels.attention.problem import Problem

# Those of an H100 SXM or an H200. Not read from the card, so that every Hopper card gives the same bits.
_MULTIPROCESSORS = 132


class Tiles(NamedTuple):
    """The fields of `tile.Config` that are a matter of speed."""

    groups: int
    columns: int
    stages: int
    held_stages: int
    sum_by_product: bool = False


def prefers_tall_tiles(q_shape: torch.Size, masked: bool) -> bool:
    """Whether the forward kernel ends sooner with 192 queries a tile than with 128, counting whole waves."""
    batch, queries, heads, dim = q_shape
    short, tall = (math.ceil(batch * heads * math.ceil(queries / rows) / _MULTIPROCESSORS) for rows in (128, 192))
    # A tall wave does 1.5 times the work in less than 1.5 times the time, since a third consumer covers the others'
    # waits. They wait longest behind a mask or a padded head dim.
    return tall * (1.25 if masked or dim % 64 else 1.4) < short


def padded(dim: int) -> int:
    """The copy engine fills with zeros what lies past the head dim."""
    return 64 if dim <= 64 else 128


def tiles(problem: Problem, backward: bool, tall: bool) -> Tiles:
    narrow = padded(problem.dim) == padded(problem.v_dim) == 64
    # At head dim 64 a third consumer fits the registers, and keeps the tensor cores fed while two do exponentials.
    # The stages are what then fits shared memory.
    if backward and narrow:
        return Tiles(groups=3, columns=64, stages=6, held_stages=2)
    if backward:
        return Tiles(groups=2, columns=64, stages=4, held_stages=1)
    if not tall:
        return Tiles(groups=2, columns=128, stages=4 if narrow else 2, held_stages=2)
    if narrow and problem.mask_dtype is None:
        # Summing on the tensor cores pays only here. With two consumers, or wider heads, it is slower.
        return Tiles(groups=3, columns=128, stages=4, held_stages=2, sum_by_product=problem.dtype == torch.bfloat16)
    # Three consumers have no registers for more keys beside a mask or a wide head.
    return Tiles(groups=3, columns=64, stages=8 if narrow else 4, held_stages=2 if narrow else 1)
