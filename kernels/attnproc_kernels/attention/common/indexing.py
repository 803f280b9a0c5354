"""Where a program's tile lies, and the addresses of its tokens and statistics."""

from typing import NamedTuple

import triton
import triton.language as tl


class WorkTile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    first: tl.tensor  # token


@triton.jit
def locate(index, length, heads, TILE: tl.constexpr, INDEX_TYPE: tl.constexpr = tl.int64):
    """The `index`th tile of TILE tokens. Neighbours share a head, so that its other side stays in the L2 cache.

    Grids have one axis, because the other two end at 65,535.
    """
    per_head = tl.cdiv(length, TILE)
    batch, head = (index // per_head // heads).to(INDEX_TYPE), (index // per_head % heads).to(INDEX_TYPE)
    return WorkTile(batch, head, index % per_head * TILE)


@triton.jit
def kv_head_of(head, params):
    return head // (params.heads // params.kv_heads)


@triton.jit
def head_of(x, strides, batch, head):
    return x + batch * strides.batch + head * strides.head


@triton.jit
def load_tokens(head, stride, tokens, length, DIM: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    """[tokens, WIDTH], with zeros past DIM and, in an EDGE tile, past `length`."""
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = head + tokens.to(tl.int64)[:, None] * stride + channels
    if EDGE:
        tile = tl.load(pointers, (tokens[:, None] < length) & (channels < DIM), 0.0)
    elif DIM < WIDTH:
        tile = tl.load(pointers, channels < DIM, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def row_offsets(batch, head, queries, params):
    """Into a contiguous [batch, heads, queries], such as stats[0]."""
    return (batch * params.heads + head) * params.queries + queries


@triton.jit
def log_sum_offset(params):
    """From stats[0] to stats[1]."""
    return tl.cast(params.batch, tl.int64) * params.heads * params.queries


@triton.jit
def load_stats(stats, batch, head, queries, params):
    """(row_ref, log_sum). A query past the end gets those of one that sees no key, and so a P of zero."""
    stats += row_offsets(batch, head, queries, params)
    inside = queries < params.queries
    return tl.load(stats, inside, 0.0), tl.load(stats + log_sum_offset(params), inside, float("inf"))
