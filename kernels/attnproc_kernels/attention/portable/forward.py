"""O = softmax(S) V, with the online softmax. A program holds one tile of queries, and the keys stream past it.

The widest heads leave it no registers for all of O. Several programs then make the same scores, each for some channels.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import dropout
from attnproc_kernels.attention.common.block_range import inner_tiles, key_blocks
from attnproc_kernels.attention.common.indexing import head_of, kv_head_of, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.mask import apply_mask
from attnproc_kernels.attention.common.schedule import tile_of_queries
from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers, rescaling, unnormalised_p
from attnproc_kernels.attention.portable import pieces
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def initial_state(C: tl.constexpr):
    """(acc_o, row_max, row_sum)"""
    row_sum = tl.zeros([C.tile_m], tl.float32)
    return pieces.zeros(C.tile_m, C.v_widths), row_sum - float("inf"), row_sum


@triton.jit
def step(state, q_tile, k, v, seed, mask, tile, queries, key, params, C: tl.constexpr, EDGE: tl.constexpr):
    acc_o, old_max, row_sum = state
    keys = key + tl.arange(0, C.tile_n)
    k_tile = pieces.load(k, params.k.token, keys, params.keys, C.dim, C.widths, EDGE)
    v_tile = pieces.load(v, params.v.token, keys, params.keys, C.channels, C.v_widths, EDGE)
    scores = pieces.dot_all(q_tile, k_tile, C)
    scores = apply_mask(scores, mask, tile.batch, tile.head, queries[:, None], keys[None, :], params, C, EDGE)

    row_max = tl.maximum(old_max, tl.max(scores, 1))
    row_ref, row_scale = rescaling(old_max, row_max, params.scale_log2)
    p = unnormalised_p(scores, row_ref[:, None], params.scale_log2, C.max_offset)
    kept = p
    if C.dropout:
        query_offsets, key_offsets = tl.arange(0, C.tile_m)[:, None], tl.arange(0, C.tile_n)[None, :]
        kept = dropout.apply(p, seed, tile, key, query_offsets, key_offsets, params, C)
    acc_o = pieces.accumulate(pieces.times(acc_o, row_scale[:, None]), kept, v_tile, C)
    return acc_o, row_max, row_sum * row_scale + tl.sum(p, 1)


@triton.jit
def portable_forward(q, k, v, out, stats, seed, mask, params, C: tl.constexpr):
    blocks_of_o = pieces.count_blocks(C.v_dim, C)
    tile = tile_of_queries(tl.program_id(0) // blocks_of_o, params, C)
    batch, head, first = tile
    # The last block may overlap the one before. What two programs both store, the statistics too, has the same bits.
    channel = tl.minimum(tl.program_id(0) % blocks_of_o * C.channels, C.v_dim - C.channels)
    kv_head = kv_head_of(head, params)
    q = head_of(q, params.q, batch, head)
    k, v = head_of(k, params.k, batch, kv_head), head_of(v + channel, params.v, batch, kv_head)
    queries = first + tl.arange(0, C.tile_m)
    q_tile = pieces.load(q, params.q.token, queries, params.queries, C.dim, C.widths, True)

    state, drawn = initial_state(C), dropout.load_seed(seed)
    blocks = key_blocks(first, C.tile_m, params, C)
    inner_start, inner_end = inner_tiles(blocks, C.tile_n)
    for key in loop(blocks.start, inner_start, C.tile_n, num_stages=1):
        state = step(state, q_tile, k, v, drawn, mask, tile, queries, key, params, C, True)
    for key in loop(inner_start, inner_end, C.tile_n):
        state = step(state, q_tile, k, v, drawn, mask, tile, queries, key, params, C, False)
    for key in loop(inner_end, blocks.end, C.tile_n, num_stages=1):
        state = step(state, q_tile, k, v, drawn, mask, tile, queries, key, params, C, True)

    acc_o, row_max, row_sum = state
    inverse, log_sum = normalisers(row_sum, C.max_offset)
    acc_o = pieces.times(acc_o, dropout.scaled(inverse, params, C)[:, None])
    pieces.store(out + channel, acc_o, batch, head, params.heads, queries, params.queries, C.v_dim)
    if stats is not None:
        stats += row_offsets(batch, head, queries, params)
        tl.store(stats, finite_or_zero(row_max), queries < params.queries)
        tl.store(stats + log_sum_offset(params), log_sum, queries < params.queries)
