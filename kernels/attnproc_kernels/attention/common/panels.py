"""Where things lie in a backward pass that stores dS, and makes dQ = dS K in a second launch.

All of dS would not fit, so the call is cut into panels: boxes of key heads, keys and queries, which `panel_sizes`
chooses. Panels run one after another, the queries changing fastest, and each reuses the workspace:

    ds           [the panel's query heads, its strips of queries, its keys, STRIP], so that a tile is contiguous
                 whichever side it streams. Tokens are padded to GRAIN. What lies outside the band may never be written
    dk_sums      as `split_q` lays them out. With dv_sums they carry dK and dV to the next panel of queries
    dq_sums      [the panel's query heads, all queries, dim], which carry dQ to the next panel of keys
    d_mask_sums  shaped as a broadcast bias, whose gradient they carry unless each of its sums lies in one panel

So every sum has one writer at a time and a fixed order, and no program waits for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.common import split_q
from attnproc_kernels.attention.common.block_range import key_blocks, query_blocks
from attnproc_kernels.attention.common.indexing import locate

GRAIN = tl.constexpr(128)
"""Panels start at its multiples, and it is a whole number of any kernel's tiles."""
STRIP = tl.constexpr(64)
"""In 16 bits, a line of the cache. A family may order the scores of four such rows as it likes."""


class Origin(NamedTuple):
    """Of a panel. Tokens are counted in GRAINs, which tells the compiler that they are aligned."""

    kv_head: int  # counted through the batch
    keys: int
    queries: int


class PanelTile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    first: tl.tensor  # token
    slot: tl.tensor  # the head's place in the panel
    split: tl.tensor


class Sum(NamedTuple):
    """Where a tile of a gradient goes. The pointers are those of its first token."""

    so_far: tl.tensor
    result: tl.tensor
    heads: tl.tensor  # that lie side by side in the result
    rows: tl.tensor  # up to the end of the tokens
    is_first: tl.tensor
    is_last: tl.tensor


@triton.jit
def _locate(index, first_head, slots, heads, first_grain, length, TILE: tl.constexpr):
    split, slot, first = locate(index, length, slots, TILE, tl.int32)
    batch, head = ((first_head + slot) // heads).to(tl.int64), ((first_head + slot) % heads).to(tl.int64)
    return PanelTile(batch, head, first_grain * GRAIN + first, slot, split)


@triton.jit
def locate_keys(index, origin, params, TILE: tl.constexpr):
    panel = params.panel
    return _locate(index, origin.kv_head, panel.kv_heads, params.kv_heads, origin.keys, panel.keys, TILE)


@triton.jit
def locate_queries(index, origin, params, TILE: tl.constexpr):
    panel, group = params.panel, params.heads // params.kv_heads
    return _locate(
        index, origin.kv_head * group, panel.kv_heads * group, params.heads, origin.queries, panel.queries, TILE
    )


@triton.jit
def exists(tile, length, params):
    """All panels have the same grid, but the last along any axis may be smaller."""
    return (tile.batch < params.batch) & (tile.first < length)


@triton.jit
def _clip(blocks, first_grain, length, STEP: tl.constexpr):
    start = tl.maximum(blocks.start // STEP, first_grain * (GRAIN // STEP)) * STEP
    return start, tl.minimum(blocks.end, first_grain * GRAIN + length)


@triton.jit
def keys_for(tile, QUERIES: tl.constexpr, STEP: tl.constexpr, origin, params, C: tl.constexpr):
    """(start, end) of the panel's keys that a tile of queries sees. There may be none."""
    return _clip(key_blocks(tile.first, QUERIES, params, C), origin.keys, params.panel.keys, STEP)


@triton.jit
def queries_for(tile, KEYS: tl.constexpr, STEP: tl.constexpr, origin, params, C: tl.constexpr):
    """(start, end) of the panel's queries that see a tile of keys, and fall to its split. There may be none."""
    start, end = _clip(query_blocks(tile.first, KEYS, params, C), origin.queries, params.panel.queries, STEP)
    first_step, end_step = split_q.share_of(tile.split, tl.cdiv(tl.maximum(end - start, 0), STEP), params)
    return start + first_step * STEP, tl.minimum(start + end_step * STEP, end)


@triton.jit
def strip_stride(params):
    """A kernel that holds many keys stores whole tiles of them. One that holds few may interleave four."""
    keys = params.panel.keys
    return tl.where(keys < GRAIN, tl.cdiv(keys, 4) * 4, tl.cdiv(keys, GRAIN) * GRAIN) * STRIP


@triton.jit
def ds_offset(slot, key, query, origin, params):
    """Of a key's row in the strip that holds a query."""
    strips = (slot * tl.cdiv(params.panel.queries, GRAIN) - origin.queries) * (GRAIN // STRIP) + query // STRIP
    return strips * strip_stride(params) + (key - origin.keys * GRAIN) * STRIP


@triton.jit
def key_sum(result, sums, tile, origin, params, DIM: tl.constexpr):
    """Of dK or dV. Splits leave the result to `split_q`."""
    sums += split_q.sums_offsets(tile.split, tile.slot, tile.first - origin.keys * GRAIN, params, DIM)
    result += ((tile.batch * params.keys + tile.first) * params.kv_heads + tile.head) * DIM
    is_last = (origin.queries * GRAIN + params.panel.queries >= params.queries) & (params.splits == 1)
    return Sum(sums, result, params.kv_heads, params.keys - tile.first, origin.queries == 0, is_last)


@triton.jit
def query_sum(dq, sums, tile, origin, params, DIM: tl.constexpr):
    sums += (tile.slot.to(tl.int64) * params.queries + tile.first) * DIM
    dq += ((tile.batch * params.queries + tile.first) * params.heads + tile.head) * DIM
    is_last = origin.keys * GRAIN + params.panel.keys >= params.keys
    return Sum(sums, dq, params.heads, params.queries - tile.first, origin.keys == 0, is_last)


@triton.jit
def add_to(total, term, rows, columns, dim):
    """Add this panel's term to a `Sum` with `dim` columns. The last one rounds it into the result."""
    inside = (rows < total.rows) & (columns < dim)
    if not total.is_first:
        term += tl.load(total.so_far + (rows * dim + columns), inside, 0.0)
    if total.is_last:
        tl.store(total.result + (rows * total.heads * dim + columns), term.to(total.result.dtype.element_ty), inside)
    else:
        tl.store(total.so_far + (rows * dim + columns), term, inside)
