"""The tiles that a main loop visits: the keys of a tile of queries, or the queries of a tile of keys.

A range is dense, cut to the mask's band, or listed. It is never empty, so a loop may take its first step unasked.
Without a band or a list, all of this compiles to a plain count from 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.common.block_sparse import BlockList
from attnproc_kernels.attention.common.mask import keys_seen_by, queries_seeing


class BlockRange(NamedTuple):
    """In tokens of the side that streams."""

    start: tl.tensor  # a whole number of tiles
    end: tl.tensor
    inner_start: tl.tensor  # From here to `inner_end`, the band hides nothing from the tile that is held.
    inner_end: tl.tensor
    steps: tl.tensor
    listed: BlockList | tuple[()]  # empty where every tile from `start` to `end` is visited


@triton.jit
def _between(of_first, of_last, length, TILE: tl.constexpr, C: tl.constexpr):
    """From the bands of the first and the last token that are held."""
    start, inner_start, inner_end, end = 0, 0, length, length
    if C.mask.banded:
        start, inner_start = of_first[0], of_last[0]
        inner_end, end = tl.minimum(length, of_first[1] + 1), tl.minimum(length, of_last[1] + 1)
        # Where they see nothing they visit the first tile, and the band hides all of it.
        sees_any = start < end
        start, end = tl.where(sees_any, start // TILE * TILE, 0), tl.where(sees_any, end, 1)
    return BlockRange(start, end, inner_start, inner_end, tl.cdiv(end - start, TILE), ())


@triton.jit
def key_blocks(first_query, QUERIES: tl.constexpr, params, C: tl.constexpr):
    of_first, of_last = keys_seen_by(first_query, params, C), keys_seen_by(first_query + (QUERIES - 1), params, C)
    return _between(of_first, of_last, params.keys, C.tile_n, C)


@triton.jit
def query_blocks(first_key, KEYS: tl.constexpr, params, C: tl.constexpr):
    of_first, of_last = queries_seeing(first_key, params, C), queries_seeing(first_key + (KEYS - 1), params, C)
    return _between(of_first, of_last, params.queries, C.tile_m, C)


@triton.jit
def listed_blocks(blocks, lists, index, C: tl.constexpr):
    """The key tiles on the `index`th block-sparse list, in place of those of `blocks`."""
    listed = block_sparse.read(lists, index, C.tile_n)
    return BlockRange(0, listed.keys, blocks.inner_start, blocks.inner_end, listed.steps, listed)


@triton.jit
def first_token(blocks, step, TILE: tl.constexpr, REVERSED: tl.constexpr = False):
    """Of the tile that a step visits. A list is always reversed: its first step has the last tile."""
    if len(blocks.listed) > 0:
        return block_sparse.first_key(blocks.listed, step, TILE)
    elif REVERSED:
        return blocks.start + (blocks.steps - 1 - step) * TILE
    else:
        return blocks.start + step * TILE


@triton.jit
def is_inner(blocks, first, COUNT: tl.constexpr, C: tl.constexpr):
    """Whether COUNT tokens from `first` all exist, and lie in the band of every token that is held."""
    inner = first + COUNT <= blocks.inner_end
    if C.mask.banded:
        inner &= first >= blocks.inner_start
    return inner


@triton.jit
def inner_tiles(blocks, TILE: tl.constexpr):
    """(start, end) of the tiles that are all inner, for a kernel that gives them a loop of their own."""
    start, end = tl.cdiv(blocks.inner_start, TILE) * TILE, blocks.inner_end // TILE * TILE
    # Unsigned, so that it compiles to nothing where the start is 0.
    return start, tl.maximum(tl.cast(start, tl.uint32), end.to(tl.uint32)).to(tl.int32)
