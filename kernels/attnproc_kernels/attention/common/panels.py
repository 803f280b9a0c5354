"""Where things lie in a backward pass that stores dS, and makes dQ = dS K in a second launch.

All of dS would not fit, so the call is cut into panels: boxes of key heads, keys and queries, which `panel_sizes`
chooses. Panels run one after another, the queries changing fastest, and each reuses the workspace:

    ds           [the panel's query heads, its strips of queries, its keys, STRIP], so that a tile is contiguous
                 whichever side it streams. Tokens are padded to GRAIN. What lies outside the band may never be written
    dk_sums      as `split_q` lays them out. With dv_sums they carry dK and dV to the next panel of queries
    dq_sums      [the panel's query heads, the queries that see a second panel of keys, dim], which carry dQ to the next
    d_mask_sums  shaped as a broadcast bias, whose gradient they carry unless each of its sums lies in one panel

A tile takes part only in the panels that its band reaches.

So every sum has one writer at a time and a fixed order, and no program waits for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.common import schedule, split_q
from attnproc_kernels.attention.common.block_range import key_blocks, query_blocks
from attnproc_kernels.attention.common.indexing import locate
from attnproc_kernels.attention.common.mask import queries_seeing

GRAIN = tl.constexpr(128)
"""Panels start at its multiples, and it is a whole number of any kernel's tiles."""
STRIP = tl.constexpr(64)
"""In 16 bits, a line of the cache. A family may order the scores of four such rows as it likes."""
# Of `schedule`. Many of a panel's tiles may have nothing to do.
_TILES_A_SECTION = tl.constexpr(2048)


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


class Reach(NamedTuple):
    """How a panel lies to the tokens that a tile streams in all panels."""

    overlaps: tl.tensor
    is_first: tl.tensor
    is_last: tl.tensor


class Sum(NamedTuple):
    """Where a tile of a gradient goes. The pointers are those of its first token."""

    so_far: tl.tensor
    result: tl.tensor
    heads: tl.tensor  # that lie side by side in the result
    rows: tl.tensor  # up to the end of the tokens
    is_first: tl.tensor
    is_last: tl.tensor


@triton.jit
def _locate(index, first_head, slots, heads, first_grain, length, TILE: tl.constexpr, LONGEST: tl.constexpr):
    """LONGEST is the end of a head at which the long tiles lie, "first" or "last". None if all are alike."""
    split, slot, first = locate(index, length, slots, TILE, tl.int32)
    if LONGEST is not None:
        per_head = tl.cdiv(length, TILE)
        slot, rank = schedule.longest_first(
            index % (slots * per_head), slots, per_head, tl.cdiv(_TILES_A_SECTION.value, per_head)
        )
        first = (rank if LONGEST == "last" else per_head - 1 - rank) * TILE
    batch, head = ((first_head + slot) // heads).to(tl.int64), ((first_head + slot) % heads).to(tl.int64)
    return PanelTile(batch, head, first_grain * GRAIN + first, slot, split)


@triton.jit
def locate_keys(index, origin, params, TILE: tl.constexpr, BANDED: tl.constexpr):
    LONGEST: tl.constexpr = "first" if BANDED else None
    panel = params.panel
    return _locate(index, origin.kv_head, panel.kv_heads, params.kv_heads, origin.keys, panel.keys, TILE, LONGEST)


@triton.jit
def locate_queries(index, origin, params, TILE: tl.constexpr, BANDED: tl.constexpr = False):
    LONGEST: tl.constexpr = "last" if BANDED else None
    panel, group = params.panel, params.heads // params.kv_heads
    first_head, slots = origin.kv_head * group, panel.kv_heads * group
    return _locate(index, first_head, slots, params.heads, origin.queries, panel.queries, TILE, LONGEST)


@triton.jit
def exists(tile, length, params):
    """All panels have the same grid, but the last along any axis may be smaller."""
    return (tile.batch < params.batch) & (tile.first < length)


@triton.jit
def _reach(blocks, first_grain, length):
    start, end = first_grain * GRAIN, first_grain * GRAIN + length
    return Reach((start < blocks.end) & (blocks.start < end), start <= blocks.start, blocks.end <= end)


@triton.jit
def _reach_of_keys(tile, KEYS: tl.constexpr, origin, params, C: tl.constexpr):
    return _reach(query_blocks(tile.first, KEYS, params, C), origin.queries, params.panel.queries)


@triton.jit
def _reach_of_queries(tile, QUERIES: tl.constexpr, origin, params, C: tl.constexpr):
    return _reach(key_blocks(tile.first, QUERIES, params, C), origin.keys, params.panel.keys)


@triton.jit
def keys_take_part(tile, KEYS: tl.constexpr, origin, params, C: tl.constexpr):
    return exists(tile, params.keys, params) & _reach_of_keys(tile, KEYS, origin, params, C).overlaps


@triton.jit
def queries_take_part(tile, QUERIES: tl.constexpr, origin, params, C: tl.constexpr):
    return exists(tile, params.queries, params) & _reach_of_queries(tile, QUERIES, origin, params, C).overlaps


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
    first_step, end_step = schedule.share_of(tile.split, tl.cdiv(tl.maximum(end - start, 0), STEP), params)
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
def key_sum(result, sums, tile, KEYS: tl.constexpr, origin, params, DIM: tl.constexpr, C: tl.constexpr):
    """Of dK or dV. Splits leave the result to `split_q`."""
    sums += split_q.sums_offsets(tile.split, tile.slot, tile.first - origin.keys * GRAIN, params, DIM)
    result += ((tile.batch * params.keys + tile.first) * params.kv_heads + tile.head) * DIM
    _, is_first, is_last = _reach_of_keys(tile, KEYS, origin, params, C)
    return Sum(sums, result, params.kv_heads, params.keys - tile.first, is_first, is_last & (params.splits == 1))


@triton.jit
def query_sum(dq, sums, tile, QUERIES: tl.constexpr, origin, params, C: tl.constexpr):
    uncarried = queries_seeing(params.panel.keys, params, C)[0] // GRAIN * GRAIN
    sums += (tile.slot.to(tl.int64) * (params.queries - uncarried) + (tile.first - uncarried)) * C.dim
    dq += ((tile.batch * params.queries + tile.first) * params.heads + tile.head) * C.dim
    _, is_first, is_last = _reach_of_queries(tile, QUERIES, origin, params, C)
    return Sum(sums, dq, params.heads, params.queries - tile.first, is_first, is_last)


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
