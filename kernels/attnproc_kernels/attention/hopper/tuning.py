"""The Hopper kernels' tiles. Nothing here needs Gluon, so the choice can be made before anything of it is imported."""

import math
from typing import NamedTuple

import torch

from attnproc_kernels.attention.problem import FEW_KEYS, Problem

# Those of an H100 SXM or an H200. Not read from the card, so that every Hopper card gives the same bits.
_MULTIPROCESSORS = 132


class Tiles(NamedTuple):
    """The fields of `tile.Config` that are a matter of speed."""

    groups: int
    columns: int
    stages: int
    held_stages: int
    sum_by_product: bool = False
    out_by_q: bool = False


def count_tiles(shape: torch.Size, rows: int) -> int:
    batch, tokens, heads, _ = shape
    return batch * heads * math.ceil(tokens / rows)


def prefers_tall_tiles(q_shape: torch.Size, masked: bool) -> bool:
    """Whether the forward kernel ends sooner with 192 queries a tile than with 128, counting whole waves."""
    if masked or q_shape[3] > 128:
        return False
    short, tall = (math.ceil(count_tiles(q_shape, rows) / _MULTIPROCESSORS) for rows in (128, 192))
    # A tall wave does 1.5 times the work in less than 1.5 times the time, since a third consumer covers the others'
    # waits. They wait longest behind a padded head dim.
    return tall * (1.25 if q_shape[3] % 64 else 1.4) < short


def loses_to_portable(problem: Problem, q_shape: torch.Size) -> str | None:
    """Where the portable kernels' small programs are faster, in words."""
    # Those read a bias in every tile, which costs more than a survey once there are many queries.
    if problem.few_keys and not (problem.biased and q_shape[1] >= 1024):
        return f"over {FEW_KEYS} keys or fewer"
    if max(widths(problem)) > 128 and 2 * count_tiles(q_shape, 128) < _MULTIPROCESSORS:
        return "in a small call above head dim 128"
    return None


def has_backward(problem: Problem) -> bool:
    """Whether the backward kernel serves it too. If not, the portable kernels take that pass."""
    return max(problem.dim, problem.v_dim) <= 128 and problem.masks_keys_at_most


def widths(problem: Problem) -> tuple[int, int]:
    """Of q and of v. The copy engine fills with zeros what lies past the head dim."""
    if max(problem.dim, problem.v_dim) > 128:
        return 256, 256
    return 64 if problem.dim <= 64 else 128, 64 if problem.v_dim <= 64 else 128


def tiles(problem: Problem, backward: bool, tall: bool) -> Tiles:
    width = max(widths(problem))
    narrow = width == 64
    # At head dim 64 a third consumer fits the registers, and keeps the tensor cores fed while two do exponentials.
    # The stages are what then fits shared memory.
    if backward and narrow:
        return Tiles(groups=3, columns=64, stages=6, held_stages=2)
    if backward:
        return Tiles(groups=2, columns=64, stages=4, held_stages=1)
    if width == 256:
        return Tiles(groups=2, columns=64, stages=2, held_stages=1, out_by_q=True)
    # Summing on the tensor cores pays only where they wait for the softmax, which float16 makes longer.
    if not tall or problem.mask_dtype is not None:
        by_product = narrow and problem.dtype == torch.float16
        return Tiles(groups=2, columns=128, stages=4 if narrow else 2, held_stages=2, sum_by_product=by_product)
    if narrow:
        return Tiles(groups=3, columns=128, stages=4, held_stages=2, sum_by_product=True)
    # Three consumers have no registers for more keys beside a wide head.
    return Tiles(groups=3, columns=64, stages=4, held_stages=1)
