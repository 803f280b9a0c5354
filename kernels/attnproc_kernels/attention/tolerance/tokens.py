"""What the plan's kernels share: their arguments, and how they find a head's tokens.

`head` indexes batch * heads. Every tensor of the plan is contiguous, with that index first. Under grouped-query
attention, each query head sorts the keys for itself. A token's `row` is its index in the call's tensors, and its
`position` is its index in sorted order. A logit is a score times `params.scale_log2`, and logits and LSEs are base 2.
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
    block: int = 0  # the rows that a program works on
    step: int = 0  # what it takes in one iteration of its loop


class MaskStrides(NamedTuple):
    batch: Offset
    key: Offset


class PlanParams(NamedTuple):
    """The run-time scalars."""

    q: Strides
    k: Strides
    v: Strides
    mask: MaskStrides
    heads: int
    kv_heads: int
    all_heads: int  # batch * heads
    queries: int
    keys: int
    spans: int
    span_bits: int  # a span is 2^span_bits key tiles
    groups: int  # of pooled keys, padded with empty ones so that no loop over them needs a mask
    scale_log2: float
    tolerance: float


class Tokens(NamedTuple):
    """One head of q, k or v."""

    start: Any
    stride: Any
    count: Any


@triton.jit
def locate(per_head):
    """(head, this program's index within that head)"""
    return (tl.program_id(0) // per_head).to(tl.int64), tl.program_id(0) % per_head


@triton.jit
def queries_of(q, params, head):
    start = q + head // params.heads * params.q.batch + head % params.heads * params.q.head
    return Tokens(start, tl.cast(params.q.token, tl.int64), params.queries)


@triton.jit
def keys_of(x, strides, params, head):
    kv_head = head % params.heads // (params.heads // params.kv_heads)
    start = x + head // params.heads * strides.batch + kv_head * strides.head
    return Tokens(start, tl.cast(strides.token, tl.int64), params.keys)


@triton.jit
def of_plan(x, head, count, C: tl.constexpr):
    """A head of a [heads, count, dim] tensor."""
    return Tokens(x + head * count * C.dim, C.dim, count)


@triton.jit
def of_output(x, params, head, C: tl.constexpr):
    """A head of a contiguous [batch, queries, heads, dim]."""
    start = x + (head // params.heads * params.queries * params.heads + head % params.heads) * C.dim
    return Tokens(start, tl.cast(params.heads, tl.int64) * C.dim, params.queries)


@triton.jit
def load(tokens, rows, C: tl.constexpr):
    """Rows past the end read as zeros."""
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
def is_valid_key(mask, params, head, rows):
    """Whether these keys exist and are not masked."""
    valid = rows < params.keys
    if mask is not None:
        valid = tl.load(mask + head // params.heads * params.mask.batch + rows * params.mask.key, valid, 0) != 0
    return valid


@triton.jit
def key_length(lengths, params, head):
    """How many keys are not masked. They come first in sorted order."""
    return params.keys if lengths is None else tl.load(lengths + head // params.heads)


@triton.jit
def first_query(params, head):
    """Where a head's queries start in the one array that is sorted: all heads' queries, then all heads' keys."""
    return head * params.queries


@triton.jit
def first_key(params, head):
    return tl.cast(params.all_heads, tl.int64) * params.queries + head * params.keys


@triton.jit
def rows_at(order, first, count, positions):
    """The rows that were sorted to these positions. A position past the end gives `count`."""
    return (tl.load(order + first + positions, positions < count, first + count) - first).to(tl.int32)


@triton.jit
def sample(strata, COUNT: tl.constexpr, length, salt):
    """One token from each of COUNT equal strata. Golden-ratio offsets keep them from lining up with video frames."""
    strata = strata.to(tl.int64)
    return (((strata << 16) + ((strata + salt * 4099) * 40503 & 65535)) * length // (COUNT << 16)).to(tl.int32)
