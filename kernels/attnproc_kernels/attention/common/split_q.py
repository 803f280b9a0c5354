"""Few keys make too few programs to fill a card. Several then share a key tile, and split its queries."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Card, Offset, Pointer, Variant

SHARES = Pointer(torch.float32, 4)
"""dK or dV as a kernel leaves it: [parts, batch, keys, kv_heads, dim]."""
_BLOCK = 512


class PartsLayout(NamedTuple):
    parts: int
    dk_size: Offset
    dv_size: Offset


@triton.jit
def _add_up(parts, result, size, count, offsets):
    total = tl.zeros(offsets.shape, tl.float32)
    for part in loop(0, count, loop_unroll_factor=4):
        total += tl.load(parts + tl.cast(size, tl.int64) * part + offsets, offsets < size, 0.0)
    tl.store(result + offsets, total.to(result.dtype.element_ty), offsets < size)


@triton.jit
def add_parts(dk_parts, dv_parts, dk, dv, layout, BLOCK: tl.constexpr):
    """Sum the float32 shares of dK and dV, always in the same order."""
    offsets = (tl.program_id(0) // 2).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) % 2 == 0:
        _add_up(dk_parts, dk, layout.dk_size, layout.parts, offsets)
    else:
        _add_up(dv_parts, dv, layout.dv_size, layout.parts, offsets)


def variant(dtype: torch.dtype) -> Variant:
    return Variant(add_parts, (*[Pointer(torch.float32)] * 2, *[Pointer(dtype)] * 2), PartsLayout, _BLOCK)


def count(card: Card, key_tiles: int, query_tiles: int) -> int:
    """Two programs a multiprocessor, each with two tiles of queries or more."""
    return min(triton.cdiv(2 * card.multiprocessors, key_tiles), triton.cdiv(query_tiles, 2))


def bind(launch_dkv: Callable[..., None], parts: int, k: Tensor, v: Tensor) -> Callable[..., None]:
    """A launch whose last two tensors are SHARES, as one whose last two are dK and dV."""
    programs = 2 * triton.cdiv(max(k.numel(), v.numel()), _BLOCK)
    launch_sum = variant(k.dtype).bind(k.device, programs, PartsLayout(parts, Offset(k.numel()), Offset(v.numel())))

    def launch(*tensors: Tensor) -> None:
        *inputs, dk, dv = tensors
        shares = [x.new_empty((parts, *x.shape), dtype=torch.float32) for x in (dk, dv)]
        launch_dkv(*inputs, *shares)
        launch_sum(*shares, dk, dv)

    return launch
