"""Each query's statistics as one number, so that P = exp2(score * scale_log2 + offset), for float16 `accumulation`.

That saves the backward loop a subtraction for each score, but only a loop that can fall back may risk it. A panel's
queries are padded with the offset of one that sees no key, since any other P would set the weight of a whole row.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.indexing import load_stats

LARGEST = tl.constexpr(2.0**10)
"""In octaves. Beyond it, the rounding of an offset would show in P."""


@triton.jit
def padded(queries):
    return tl.cdiv(queries, panels.GRAIN) * panels.GRAIN


@triton.jit
def place_of(slot, query, origin, params):
    return slot * padded(params.panel.queries) + (query - origin.queries * panels.GRAIN)


@triton.jit
def fold_statistics(stats, offsets, origin, params, TILE: tl.constexpr):
    tile = panels.locate_queries(tl.program_id(0), origin, params, TILE)
    if panels.exists(tile, params.queries, params):
        queries = tile.first + tl.arange(0, TILE)
        row_ref, log_sum = load_stats(stats, tile.batch, tile.head, queries, params)
        # NaN reaches the sums, which sends their blocks back to float32 and to both statistics.
        row_ref = tl.where(tl.abs(row_ref * params.scale_log2) < LARGEST, row_ref, float("nan"))
        tl.store(offsets + place_of(tile.slot, queries, origin, params), tl.fma(row_ref, -params.scale_log2, -log_sum))
