"""The strips of queries that each tile of keys visits, and its turn at each, for a kernel that adds to dQ in order.

Tiles and strips are those of `block_mask`. A tile's turn at a strip is one more than the last tile before it that also
visits the strip, or 0 if there is none. So a tile waits until the strip's counter shows its turn, adds its share, and
sets the counter to its own number plus one. It never waits for a tile that skips the strip.

Strips go from last to first. Under a causal mask all tiles then start together, and none has long to wait.

With no mask tensor all of this follows from the band, and a short call can shorten the queues: tile t then takes turns
only with those of its chain, t % chains, which has sums and counters of its own.

With a mask tensor there is one chain, and each tile has a list: a count, and then so many pairs of (strip, turn).
A mask that is the same for all queries is a single strip there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.common.block_mask import TILE, TILE_BITS, count_tiles, extent_of, levels_of, plane_of
from attnproc_kernels.attention.common.mask import MaskKind, keys_seen_by, queries_seeing
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.runtime.interpreter import loop


@dataclass(frozen=True)
class Config:
    mask: MaskKind
    strips: int = 64  # that the kernel looks at together
    tiles: int = 32


class Visits(NamedTuple):
    """Of one tile of keys, in one head."""

    count: tl.tensor  # It can be zero.
    last: tl.tensor  # strip of the band
    pairs: tl.tensor | tuple[()]  # a pointer into its list


def shape(params: Params) -> tuple[int, int]:
    """Of all the lists."""
    batch, heads, rows = params.mask_shape
    return batch * heads * triton.cdiv(params.keys, TILE.value), 1 + 2 * triton.cdiv(rows, TILE.value)


@triton.jit
def _band(first_key, params, C: tl.constexpr):
    """(count, last) of the strips that a tile's band reaches."""
    first = tl.cast(queries_seeing(first_key, params, C)[0], tl.int32)
    last = tl.minimum(queries_seeing(first_key + (TILE - 1), params, C)[1], params.queries - 1)
    return tl.where(first <= last, (last >> TILE_BITS) - (first >> TILE_BITS) + 1, 0), last >> TILE_BITS


@triton.jit
def list_strips(packed, lists, params, C: tl.constexpr):
    EMPTY: tl.constexpr = float("-inf") if C.mask.biased else 0
    tiles, strips = count_tiles(params.keys), count_tiles(params.mask_shape.queries)
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(0) % tiles
    levels = levels_of(packed, extent_of(params, C), C.mask.biased) + (index - tile) * strips
    lists += index * (1 + 2 * strips)
    in_band, last = _band(tile * TILE, params, C) if C.mask.by_query else (strips, 0)
    count = 0
    for done in loop(0, in_band, C.strips):
        strip = last - done - tl.arange(0, C.strips)
        is_seen = tl.load(levels + tile * strips + strip, strip > last - in_band, EMPTY) != EMPTY
        turn = tl.zeros_like(strip)
        for first in loop(0, tile, C.tiles):
            before = first + tl.arange(0, C.tiles)[:, None]
            level = tl.load(levels + before * strips + strip[None, :], (before < tile) & is_seen[None, :], EMPTY)
            turn = tl.maximum(turn, tl.max(tl.where(level != EMPTY, before + 1, 0), 0))
        pairs = lists + 2 * (count + tl.cumsum(is_seen.to(tl.int32), 0)) - 1
        tl.store(pairs, strip, is_seen)
        tl.store(pairs + 1, turn, is_seen)
        count += tl.sum(is_seen.to(tl.int32))
    tl.store(lists, count)


@triton.jit
def visits_of(lists, tile, params, C: tl.constexpr):
    """`tile` has the first key, and the head of the queries."""
    count, last = _band(tile.first, params, C)
    if C.mask.key_lists:
        index = plane_of(tile, params, C) * count_tiles(params.keys) + (tile.first >> TILE_BITS)
        lists += index.to(tl.int64) * (1 + 2 * count_tiles(params.mask_shape.queries))
        return Visits(tl.load(lists) * (1 if C.mask.by_query else count), last, lists + 1)
    else:
        return Visits(count, last, ())


@triton.jit
def strip_at(visits, visit, C: tl.constexpr):
    if C.mask.transposed:
        return tl.load(visits.pairs + 2 * visit)
    else:
        return visits.last - visit


@triton.jit
def turn_at(visits, visit, first_key, params, C: tl.constexpr):
    if C.mask.key_lists:
        turn = tl.load(visits.pairs + 1 + (2 * visit if C.mask.by_query else 0))
    else:
        turn = tl.maximum((first_key >> TILE_BITS) + 1 - params.chains, 0)
    if C.mask.banded:
        first_seen, _ = keys_seen_by(strip_at(visits, visit, C) * TILE, params, C)
        turn = tl.where(turn > first_seen >> TILE_BITS, turn, 0)
    return turn
