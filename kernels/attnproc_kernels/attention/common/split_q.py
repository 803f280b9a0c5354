"""Few keys make too few programs for dK and dV to fill a card. Several then share a key tile, and split its queries.

Each split leaves float32 sums, [splits, batch x kv_heads, keys, dim], and a last launch adds them in a fixed order.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Pointer, Variant

SUMS = Pointer(torch.float32, 4)
_BLOCK = tl.constexpr(512)


class _Sizes(NamedTuple):
    splits: int
    batch: int
    kv_heads: int
    keys: int


@triton.jit
def sums_offsets(split, kv_head, keys, params, DIM: tl.constexpr):
    """Of each key's first channel. The head is counted through the batch."""
    return ((split * params.batch * params.kv_heads + kv_head).to(tl.int64) * params.panel.keys + keys) * DIM


@triton.jit
def _add_up(sums, result, sizes, DIM: tl.constexpr):
    offsets, rows = tl.program_id(0) // 2 * _BLOCK + tl.arange(0, _BLOCK), sizes.batch * sizes.kv_heads * sizes.keys
    total = tl.zeros(offsets.shape, tl.float32)
    for split in loop(0, sizes.splits, loop_unroll_factor=4):
        total += tl.load(sums + split * rows * DIM + offsets, offsets < rows * DIM, 0.0)
    key, head = offsets // DIM % sizes.keys, offsets // DIM // sizes.keys
    row = (head // sizes.kv_heads * sizes.keys + key) * sizes.kv_heads + head % sizes.kv_heads
    tl.store(result + row * DIM + offsets % DIM, total.to(result.dtype.element_ty), offsets < rows * DIM)


@triton.jit
def combine_splits(dk_sums, dv_sums, dk, dv, sizes, DIMS: tl.constexpr):
    if tl.program_id(0) % 2 == 0:
        _add_up(dk_sums, dk, sizes, DIMS[0])
    else:
        _add_up(dv_sums, dv, sizes, DIMS[1])


def variant(problem: Problem) -> Variant:
    tokens = Pointer(problem.dtype, problem.vector)
    return Variant(combine_splits, (SUMS, SUMS, tokens, tokens), _Sizes, (problem.dim, problem.v_dim))


def bind(combine: Variant, splits: int, k: Tensor) -> Callable[..., None]:
    """A function of (dk_sums, dv_sums, dk, dv)."""
    batch, keys, kv_heads, _ = k.shape
    programs = 2 * cdiv(batch * keys * kv_heads * max(combine.config), _BLOCK.value)
    return combine.bind(k.device, programs, _Sizes(splits, batch, kv_heads, keys))
