"""Few keys make too few programs for dK and dV to fill a card. Several then share a key tile, and split its queries.

Each split leaves float32 partial sums, and a last launch adds them in a fixed order.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc_kernels.attention.common.params import Inputs
from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Card, Offset, Pointer, Variant

PARTIALS = Pointer(torch.float32, 4)
"""dK or dV as a kernel leaves it: [splits, batch, keys, kv_heads, dim]."""
_BLOCK = 512


class _Sizes(NamedTuple):
    splits: int
    dk: Offset
    dv: Offset


@triton.jit
def queries_of(split, blocks, params, C: tl.constexpr):
    """(first, end, count) of one split's queries. The count can be zero or less."""
    share = tl.cdiv(blocks.steps, params.splits) * C.tile_m
    first = blocks.start + split * share
    return first, tl.minimum(blocks.start + (split + 1) * share, blocks.end), tl.minimum(share, blocks.end - first)


@triton.jit
def _add_up(partials, result, size, splits, offsets):
    total = tl.zeros(offsets.shape, tl.float32)
    for split in loop(0, splits, loop_unroll_factor=4):
        total += tl.load(partials + tl.cast(size, tl.int64) * split + offsets, offsets < size, 0.0)
    tl.store(result + offsets, total.to(result.dtype.element_ty), offsets < size)


@triton.jit
def combine_splits(dk_partials, dv_partials, dk, dv, sizes, BLOCK: tl.constexpr):
    offsets = (tl.program_id(0) // 2).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) % 2 == 0:
        _add_up(dk_partials, dk, sizes.dk, sizes.splits, offsets)
    else:
        _add_up(dv_partials, dv, sizes.dv, sizes.splits, offsets)


def variant(dtype: torch.dtype) -> Variant:
    return Variant(combine_splits, (*[Pointer(torch.float32)] * 2, *[Pointer(dtype)] * 2), _Sizes, _BLOCK)


def count(card: Card, n_tiles: int, m_blocks: int) -> int:
    """Two programs a multiprocessor, each with two tiles of queries or more."""
    return min(triton.cdiv(2 * card.multiprocessors, n_tiles), triton.cdiv(m_blocks, 2))


def bind(launch_dkv: Callable[..., None], splits: int, inputs: Inputs) -> Callable[..., None]:
    """A launch whose last two tensors are PARTIALS, as one whose last two are dK and dV."""
    k, v = inputs.k, inputs.v
    programs = 2 * triton.cdiv(max(k.numel(), v.numel()), _BLOCK)
    combine = variant(k.dtype).bind(k.device, programs, _Sizes(splits, Offset(k.numel()), Offset(v.numel())))

    def launch(*tensors: Tensor) -> None:
        *others, dk, dv = tensors
        partials = [x.new_empty((splits, *x.shape), dtype=torch.float32) for x in (dk, dv)]
        launch_dkv(*others, *partials)
        combine(*partials, dk, dv)

    return launch
