"""Pack a mask tensor into a block mask, so that a kernel reads its entries only in partial tiles.

A plane is what one or more heads share. It is cut into strips of TILE queries, or is one strip if the mask is the same
for all queries, and each strip into tiles of TILE keys. Keys past the end count as hidden. One buffer holds:

    entries  [planes, queries, keys rounded up to tiles]. A bool mask's are bits, in words of 32. A bias keeps its
             dtype, and only its partial tiles are written
    levels   [planes, strips, tiles]: the word or the bias that all of a tile's entries have. So a full tile of bits has
             -1 and an empty one 0. A partial tile has any other word, or a bias of NaN

Where `MaskKind.listed`, each strip also gets a block-sparse list that leaves out its empty tiles. Where it is
`transposed`, the packer and the readers are told that the keys are the queries, and the other way round. `packing`
launches these kernels, and `mask_gluon` reads their results.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.common.params import MaskShape
from attnproc_kernels.attention.problem import MOST_SPANS
from attnproc_kernels.runtime.interpreter import loop

TILE = tl.constexpr(128)
TILE_BITS = tl.constexpr(TILE.value.bit_length() - 1)
WORDS = tl.constexpr(TILE.value // 32)


@dataclass(frozen=True)
class Config:
    rows: int  # of a strip
    biased: bool
    by_head: bool
    transposed: bool
    most_spans: int = MOST_SPANS


class Extent(NamedTuple):
    """The fields of `Params` that a reader of the buffer needs."""

    heads: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    mask_shape: MaskShape
    scale: tl.tensor


@triton.jit
def extent_of(params, C: tl.constexpr):
    shape = params.mask_shape
    if C.mask.transposed:
        return Extent(
            params.heads, params.keys, params.queries, MaskShape(shape.batch, shape.heads, params.keys), params.scale
        )
    else:
        return Extent(params.heads, params.queries, params.keys, shape, params.scale)


@triton.jit
def plane_of(tile, params, C: tl.constexpr):
    sample = tl.where(params.mask_shape.batch > 1, tile.batch, 0)
    return sample * params.heads + tile.head if C.mask.by_head else sample


@triton.jit
def count_tiles(tokens):
    """By a shift. A main loop that is short of registers works this out in every step."""
    return (tokens + (TILE - 1)) >> TILE_BITS


@triton.jit
def row_length(params, BIASED: tl.constexpr):
    """Of one query's entries."""
    return count_tiles(params.keys) * (TILE if BIASED else WORDS)


@triton.jit
def levels_of(packed, params, BIASED: tl.constexpr):
    shape = params.mask_shape
    return packed + tl.cast(shape.batch * shape.heads * shape.queries, tl.int64) * row_length(params, BIASED)


@triton.jit
def in_thread_order(columns):
    """Of 32 columns of a product, a thread holds 2 in every 8. Stored side by side, its biases take it one load."""
    return columns & ~30 | columns << 2 & 24 | columns >> 2 & 6


@triton.jit
def _common_value(entries, otherwise):
    highest = tl.max(entries)
    return tl.where(tl.min((entries == highest).to(tl.int32)) != 0, highest, otherwise)


@triton.jit
def _load_tile(mask, first_row, first_key, params, C: tl.constexpr):
    """Row after row, in one dimension. In two, with neither stride known, Triton would lay a warp across the rows."""
    index = tl.arange(0, C.rows * TILE)
    rows, columns = (index % TILE, index // TILE) if C.transposed else (index // TILE, index % TILE)
    if C.biased:
        columns = in_thread_order(columns)
    # The last row is repeated past the end, where other values would make a tile partial.
    rows, keys = tl.minimum(first_row + rows, params.mask_shape.queries - 1), first_key + columns
    pointers = mask + rows * params.mask.query + keys * params.mask.key
    entries = tl.load(pointers, keys < params.keys, float("-inf") if C.biased else 0)
    return entries.reshape([TILE, TILE]).trans().reshape([TILE * TILE]) if C.transposed else entries


@triton.jit
def pack_tiles(mask, packed, params, C: tl.constexpr):
    shape = params.mask_shape
    # A key mask's launch is all latency, and each division by a number that is not constant adds to that.
    strips, heads = tl.cdiv(shape.queries, C.rows) if C.rows > 1 else 1, shape.heads if C.by_head else 1
    tiles = count_tiles(params.keys)
    tile, first_row = tl.program_id(0) % tiles, tl.program_id(0) // tiles % strips * C.rows
    plane = tl.program_id(0) // tiles // strips
    mask += plane // heads * params.mask.batch + plane % heads * params.mask.head
    plane, index = plane.to(tl.int64), tl.arange(0, C.rows * TILE)
    rows, columns = tl.minimum(first_row + index // TILE, shape.queries - 1), index % TILE

    if C.biased:
        biases = _load_tile(mask, first_row, tile * TILE, params, C)
        level = _common_value(biases.to(tl.float32), float("nan"))
        if level != level:
            tl.store(packed + ((plane * shape.queries + rows) * tiles + tile) * TILE + columns, biases)
    else:
        bits = _load_tile(mask, first_row, tile * TILE, params, C).to(tl.int32) << (columns & 31)
        words, index = tl.sum(bits.reshape([C.rows * WORDS, 32]), 1), tl.arange(0, C.rows * WORDS)
        level, rows = _common_value(words, 1), first_row + index // WORDS
        entries = packed + ((plane * shape.queries + rows) * tiles + tile) * WORDS
        tl.store(entries + index % WORDS, words, rows < shape.queries)
    tl.store(levels_of(packed, params, C.biased) + tl.program_id(0), level)


@triton.jit
def list_tiles(packed, lists, params, C: tl.constexpr):
    EMPTY: tl.constexpr = float("-inf") if C.biased else 0
    tiles, spans = count_tiles(params.keys), tl.arange(0, C.most_spans)
    levels = levels_of(packed, params, C.biased) + tl.program_id(0).to(tl.int64) * tiles
    tiles_a_span = 1
    while tiles_a_span * C.most_spans < tiles:
        tiles_a_span *= 2
    is_seen = spans < 0
    for within in loop(0, tiles_a_span):
        tile = spans * tiles_a_span + within
        is_seen |= tl.load(levels + tile, tile < tiles, EMPTY) != EMPTY
    # A list cannot be empty, so a strip that sees nothing visits the first span.
    last, span = tl.max(tl.where(is_seen, spans, 0)), tiles_a_span * TILE
    keys = tl.minimum(params.keys, (last + 1) * span)
    block_sparse.write(lists, tl.program_id(0), is_seen | (spans == last), keys, span)
