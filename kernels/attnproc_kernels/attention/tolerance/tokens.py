"""What the plan's kernels share: their arguments, and how they find a head's tokens.

`head` counts through all samples' heads. Every tensor of the plan is contiguous, with that index first. Grouped query
heads each order the keys for themselves. A score times `layout.exponent` is a power of two, and logarithms are binary.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance.rules import Rules
from attnproc_kernels.runtime.launch import Offset, Strides

LN_2 = tl.constexpr(0.6931471805599453)


@dataclass(frozen=True)
class Config(Rules):
    rows: int = 0  # what a program holds
    step: int = 0  # what it takes in one turn of its loop


class MaskStrides(NamedTuple):
    batch: Offset
    key: Offset


class Layout(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    mask: MaskStrides
    heads: int
    kv_heads: int
    all_heads: int
    queries: int
    keys: int
    spans: int
    span_bits: int
    groups: int  # with empty ones at the end, so that no loop over them needs a mask
    exponent: float
    tolerance: float


class Tokens(NamedTuple):
    """One head of q, k or v."""

    start: Any
    stride: Any
    count: Any


@triton.jit
def locate(per_head):
    """(head, this program's number within it)"""
    return (tl.program_id(0) // per_head).to(tl.int64), tl.program_id(0) % per_head


@triton.jit
def queries_of(q, layout, head):
    start = q + head // layout.heads * layout.q.batch + head % layout.heads * layout.q.head
    return Tokens(start, tl.cast(layout.q.token, tl.int64), layout.queries)


@triton.jit
def keys_of(x, strides, layout, head):
    kv_head = head % layout.heads // (layout.heads // layout.kv_heads)
    start = x + head // layout.heads * strides.batch + kv_head * strides.head
    return Tokens(start, tl.cast(strides.token, tl.int64), layout.keys)


@triton.jit
def of_plan(x, head, count, C: tl.constexpr):
    """A head of a [heads, count, dim] tensor."""
    return Tokens(x + head * count * C.dim, C.dim, count)


@triton.jit
def of_output(x, layout, head, C: tl.constexpr):
    """A head of a contiguous [batch, queries, heads, dim]."""
    start = x + (head // layout.heads * layout.queries * layout.heads + head % layout.heads) * C.dim
    return Tokens(start, tl.cast(layout.heads, tl.int64) * C.dim, layout.queries)


@triton.jit
def load(tokens, rows, C: tl.constexpr):
    """Zeros past the end."""
    pointers = tokens.start + rows[:, None] * tokens.stride + tl.arange(0, C.dim)[None, :]
    return tl.load(pointers, (rows < tokens.count)[:, None], 0.0)


@triton.jit
def load_unmasked(start, rows, C: tl.constexpr):
    """Rows of a [count, dim] tensor that all exist."""
    return tl.load(start + rows[:, None] * C.dim + tl.arange(0, C.dim)[None, :])


@triton.jit
def store(tokens, rows, values, C: tl.constexpr):
    pointers = tokens.start + rows[:, None] * tokens.stride + tl.arange(0, C.dim)[None, :]
    tl.store(pointers, values.to(tokens.start.dtype.element_ty), (rows < tokens.count)[:, None])


@triton.jit
def is_kept(mask, layout, head, keys):
    kept = keys < layout.keys
    if mask is not None:
        kept = tl.load(mask + head // layout.heads * layout.mask.batch + keys * layout.mask.key, kept, 0) != 0
    return kept


@triton.jit
def kept_keys(lengths, layout, head):
    """How many keys the mask keeps. In the plan's order they come first."""
    return layout.keys if lengths is None else tl.load(lengths + head // layout.heads)


@triton.jit
def first_query(layout, head):
    """Where a head's queries start in the one array that is sorted: all heads' queries, then all heads' keys."""
    return head * layout.queries


@triton.jit
def first_key(layout, head):
    return tl.cast(layout.all_heads, tl.int64) * layout.queries + head * layout.keys


@triton.jit
def tokens_at(order, first, count, places):
    """The tokens that were sorted to these places. `count` for a place past the end."""
    return (tl.load(order + first + places, places < count, first + count) - first).to(tl.int32)


@triton.jit
def sample(draws, COUNT: tl.constexpr, length, salt):
    """One token from each of COUNT equal runs. Steps of the golden ratio keep them from lining up with a frame."""
    draws = draws.to(tl.int64)
    return (((draws << 16) + ((draws + salt * 4099) * 40503 & 65535)) * length // (COUNT << 16)).to(tl.int32)
