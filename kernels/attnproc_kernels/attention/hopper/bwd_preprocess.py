"""What the backward pass needs to know of each query, packed so that one copy fetches it for a block of queries.

    P = exp2((S - ROW_REF) * scale_log2 + OFFSET)        dS = P * (V dO^T + LESS_DELTA)

Almost always the reference is small enough to be folded into the offset, which is then the negated LSE. ROW_REF is then
0, and the main loop saves an instruction a score. A block with a large one says so in LARGE, and keeps the two apart.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.block_mask import TILE, count_tiles
from attnproc_kernels.attention.common.deltas import deltas_of, locate_rows
from attnproc_kernels.attention.common.indexing import load_stats

ROW_REF, OFFSET, LESS_DELTA, LARGE, TERMS = map(tl.constexpr, range(5))


@triton.jit
def block_index(batch, head, query, params, C: tl.constexpr):
    """Counts blocks of `tile_m` queries through all heads. Each head has whole strips of them."""
    return (batch * params.heads + head) * (count_tiles(params.queries) * (TILE // C.tile_m)) + query // C.tile_m


@triton.jit
def in_chain(block, chain, params):
    """A block's place among the sums of dQ, and among the turns."""
    return block * params.chains + chain


@triton.jit
def preprocess_rows(d_out, out, stats, terms, counters, params, C: tl.constexpr):
    """`terms` is [blocks, TERMS, tile_m]. `counters` has the next ticket, and then the turns."""
    tile, within = locate_rows(params, C.tile_m, TILE), tl.arange(0, C.tile_m)
    queries, block = tile.first + within, block_index(tile.batch, tile.head, tile.first, params, C)
    row_ref, log_sum = load_stats(stats, tile.batch, tile.head, queries, params)
    # Below 2^8, float32 holds the LSE to 2^-16, far finer than P is rounded.
    large = tl.max(tl.abs(row_ref), 0) * params.scale_log2 > 2.0**8

    terms += block * (TERMS * C.tile_m) + within
    tl.store(terms + LESS_DELTA * C.tile_m, -deltas_of(d_out, out, tile, params, C.tile_m, C.v_dim))
    tl.store(terms + ROW_REF * C.tile_m, tl.where(large, row_ref, 0.0))
    tl.store(terms + OFFSET * C.tile_m, -tl.where(large, log_sum, tl.fma(row_ref, params.scale_log2, log_sum)))
    tl.store(terms + LARGE * C.tile_m, large.to(tl.float32))
    tl.store(counters + 1 + in_chain(block, within, params), 0, within < params.chains)
    tl.store(counters, 0, block == 0)
