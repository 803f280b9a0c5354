"""dK = scale dS^T Q, dV = P^T dO and dS itself, for one of the `panels`. Tiles are transposed: [keys, queries].

A program holds a tile of keys, and the queries stream past it. A wide head leaves it no registers for dK and dV. Its
programs take one tile of scores each, and store P too, and `products` makes all three gradients.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import dropout, panels
from attnproc_kernels.attention.common.indexing import WorkTile, head_of, kv_head_of, load_stats, row_offsets
from attnproc_kernels.attention.common.mask import apply_mask
from attnproc_kernels.attention.common.softmax import recompute_p
from attnproc_kernels.attention.portable import pieces, stored
from attnproc_kernels.runtime.interpreter import loop, score_dot


@triton.jit
def _p_of(scores, mask, stats, batch, head, queries, keys, params, C: tl.constexpr):
    """Whatever a key past the end gives stays in its own row, which nothing reads."""
    row_ref, log_sum = load_stats(stats, batch, head, queries, params)
    scores = apply_mask(scores, mask, batch, head, queries[None, :], keys[:, None], params, C, C.mask.banded)
    return recompute_p(scores, row_ref[None, :], log_sum[None, :], params.scale_log2)


@triton.jit
def _p_and_ds(p, dp, less_deltas, seed, tile, key, params, C: tl.constexpr):
    """(P as dV takes it, dS). `tile` is that of the queries."""
    query_offsets, key_offsets = tl.arange(0, C.tile_m)[None, :], tl.arange(0, C.tile_n)[:, None]
    queries = tile.first + tl.arange(0, C.tile_m)
    rows = row_offsets(tile.batch, tile.head, queries, params)
    less_delta = tl.load(less_deltas + rows, queries < params.queries, 0.0)[None, :]
    if C.dropout:
        signed_p = dropout.apply(p, seed, tile, key, query_offsets, key_offsets, params, C, NEGATE=True)
        return dropout.p_and_ds(signed_p, dp, less_delta, params)
    else:
        return p, p * (dp + less_delta)


@triton.jit
def portable_backward(
    q, k, v, d_out, seed, mask, stats, less_deltas, ds, dk, dv, dk_sums, dv_sums, origin, params, C: tl.constexpr
):
    tile = panels.locate_keys(tl.program_id(0), origin, params, C.tile_n, C.mask.banded)
    if not panels.keys_take_part(tile, C.tile_n, origin, params, C):
        return
    batch, keys = tile.batch, tile.first + tl.arange(0, C.tile_n)
    k, v = head_of(k, params.k, batch, tile.head), head_of(v, params.v, batch, tile.head)
    k_tile = pieces.load(k, params.k.token, keys, params.keys, C.dim, C.widths, True)
    v_tile = pieces.load(v, params.v.token, keys, params.keys, C.v_dim, C.v_widths, True)

    start, end = panels.queries_for(tile, C.tile_n, C.tile_m, origin, params, C)
    acc_dk, acc_dv = pieces.zeros(C.tile_n, C.widths), pieces.zeros(C.tile_n, C.v_widths)
    group, drawn = params.heads // params.kv_heads, dropout.load_seed(seed)
    for member in loop(0, group, num_stages=1):
        head = tile.head * group + member
        q_head, d_out_head = head_of(q, params.q, batch, head), head_of(d_out, params.d_out, batch, head)
        for query in loop(start, end, C.tile_m):
            queries = query + tl.arange(0, C.tile_m)
            q_tile = pieces.load(q_head, params.q.token, queries, params.queries, C.dim, C.widths, True)
            d_out_tile = pieces.load(d_out_head, params.d_out.token, queries, params.queries, C.v_dim, C.v_widths, True)
            scores = pieces.dot_all(k_tile, q_tile, C, TRANSPOSED=True)
            p = _p_of(scores, mask, stats, batch, head, queries, keys, params, C)
            if not C.dropout:  # Made first, it frees P's registers for dP.
                acc_dv = pieces.accumulate(acc_dv, p, d_out_tile, C)
            dp = pieces.dot_all(v_tile, d_out_tile, C)
            p, ds_tile = _p_and_ds(p, dp, less_deltas, drawn, WorkTile(batch, head, query), tile.first, params, C)
            if C.dropout:
                acc_dv = pieces.accumulate(acc_dv, p, d_out_tile, C)
            acc_dk = pieces.accumulate(acc_dk, ds_tile, q_tile, C)
            stored.store(ds, ds_tile, tile.slot * group + member, tile.first, query, origin, params)

    dk_sum = panels.key_sum(dk, dk_sums, tile, C.tile_n, origin, params, C.dim, C)
    pieces.add_to(dk_sum, pieces.times(acc_dk, params.scale), C.dim)
    dv_sum = panels.key_sum(dv, dv_sums, tile, C.tile_n, origin, params, C.v_dim, C)
    pieces.add_to(dv_sum, pieces.times(acc_dv, dropout.scaled(1.0, params, C)), C.v_dim)


@triton.jit
def portable_wide_scores(q, k, v, d_out, seed, mask, stats, less_deltas, ds, p, origin, params, C: tl.constexpr):
    key_tiles = tl.cdiv(params.panel.keys, C.tile_n)
    tile = panels.locate_queries(tl.program_id(0) // key_tiles, origin, params, C.tile_m)
    key = origin.keys * panels.GRAIN + tl.program_id(0) % key_tiles * C.tile_n
    start, end = panels.keys_for(tile, C.tile_m, C.tile_n, origin, params, C)
    if not (panels.exists(tile, params.queries, params) & (start <= key) & (key < end)):
        return
    batch, head, kv_head = tile.batch, tile.head, kv_head_of(tile.head, params)
    q, d_out = head_of(q, params.q, batch, head), head_of(d_out, params.d_out, batch, head)
    k, v = head_of(k, params.k, batch, kv_head), head_of(v, params.v, batch, kv_head)
    queries, keys = tile.first + tl.arange(0, C.tile_m), key + tl.arange(0, C.tile_n)

    scores, dp = tl.zeros([C.tile_n, C.tile_m], tl.float32), tl.zeros([C.tile_n, C.tile_m], tl.float32)
    # The sum is with zero. It keeps the compiler from unrolling the loop, which would spill.
    for channel in loop(0, max(C.dim, C.v_dim) + (params.batch >> 31), C.channels):
        channels = channel + tl.arange(0, C.channels)
        k_tile = pieces.load_channels(k, params.k.token, keys, params.keys, channels, C.dim)
        q_tile = pieces.load_channels(q, params.q.token, queries, params.queries, channels, C.dim)
        v_tile = pieces.load_channels(v, params.v.token, keys, params.keys, channels, C.v_dim)
        d_out_tile = pieces.load_channels(d_out, params.d_out.token, queries, params.queries, channels, C.v_dim)
        scores = score_dot(k_tile, tl.trans(q_tile), scores, input_precision="ieee")
        dp = tl.dot(v_tile, tl.trans(d_out_tile), dp, input_precision="ieee")
    p_tile = _p_of(scores, mask, stats, batch, head, queries, keys, params, C)
    p_tile, ds_tile = _p_and_ds(p_tile, dp, less_deltas, dropout.load_seed(seed), tile, key, params, C)
    stored.store(p, p_tile, tile.slot, key, tile.first, origin, params)
    stored.store(ds, ds_tile, tile.slot, key, tile.first, origin, params)
