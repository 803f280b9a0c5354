"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO.

Every result has one writer, so the gradients are deterministic. Both launches recompute P and dP.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import split_q
from attnproc_kernels.attention.common.block_range import inner_tiles, key_blocks, query_blocks
from attnproc_kernels.attention.common.indexing import head_of, kv_head_of, locate, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.mask import apply_mask
from attnproc_kernels.attention.common.softmax import recompute_p, score_gradients
from attnproc_kernels.attention.portable import pieces
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def _load_stats(stats, offsets, inside, params):
    """Rows past the last query get a P of zero."""
    row_ref = tl.load(stats + offsets, inside, 0.0)
    return row_ref, tl.load(stats + log_sum_offset(params) + offsets, inside, float("inf"))


@triton.jit
def _dq_step(acc_dq, held, k, v, mask, batch, head, queries, key, params, C: tl.constexpr, EDGE: tl.constexpr):
    q_tile, d_out_tile, row_ref, log_sum, delta = held
    keys = key + tl.arange(0, C.tile_n)
    k_tile = pieces.load(k, params.k.token, keys, params.keys, C.dim, C.widths, EDGE)
    v_tile = pieces.load(v, params.v.token, keys, params.keys, C.v_dim, C.v_widths, EDGE)
    scores = pieces.dot_all(q_tile, k_tile, C.precision)
    scores = apply_mask(scores, mask, batch, head, queries[:, None], keys[None, :], params, C, EDGE)
    p = recompute_p(scores, row_ref[:, None], log_sum[:, None], params.scale_log2)
    ds = score_gradients(p, pieces.dot_all(d_out_tile, v_tile, C.precision), delta[:, None])
    return pieces.accumulate(acc_dq, ds, k_tile, C.precision)


@triton.jit
def portable_dq(q, k, v, mask, d_out, stats, deltas, out, dq, params, C: tl.constexpr):
    batch, head, first = locate(tl.program_id(0), params.queries, params.heads, C.tile_m)
    kv_head = kv_head_of(head, params)
    q, d_out = head_of(q, params.q, batch, head), head_of(d_out, params.d_out, batch, head)
    k, v = head_of(k, params.k, batch, kv_head), head_of(v, params.v, batch, kv_head)
    out += (batch * params.queries * params.heads + head) * C.v_dim
    queries = first + tl.arange(0, C.tile_m)
    q_tile = pieces.load(q, params.q.token, queries, params.queries, C.dim, C.widths, True)
    d_out_tile = pieces.load(d_out, params.d_out.token, queries, params.queries, C.v_dim, C.v_widths, True)
    out_tile = pieces.load(out, params.heads * C.v_dim, queries, params.queries, C.v_dim, C.v_widths, True)

    offsets, inside = row_offsets(batch, head, queries, params), queries < params.queries
    delta = pieces.dot_each(d_out_tile, out_tile)
    tl.store(deltas + offsets, delta, inside)
    row_ref, log_sum = _load_stats(stats, offsets, inside, params)
    held = (q_tile, d_out_tile, row_ref, log_sum, delta)

    acc_dq = pieces.zeros(C.tile_m, C.widths)
    blocks = key_blocks(first, C.tile_m, params, C)
    inner_start, inner_end = inner_tiles(blocks, C.tile_n)
    for key in loop(blocks.start, inner_start, C.tile_n, num_stages=1):
        acc_dq = _dq_step(acc_dq, held, k, v, mask, batch, head, queries, key, params, C, True)
    for key in loop(inner_start, inner_end, C.tile_n):
        acc_dq = _dq_step(acc_dq, held, k, v, mask, batch, head, queries, key, params, C, False)
    for key in loop(inner_end, blocks.end, C.tile_n, num_stages=1):
        acc_dq = _dq_step(acc_dq, held, k, v, mask, batch, head, queries, key, params, C, True)
    pieces.store(dq, pieces.times(acc_dq, params.scale), batch, head, params.heads, queries, params.queries, C.dim)


@triton.jit
def portable_dkv(q, k, v, mask, d_out, stats, deltas, dk, dv, params, C: tl.constexpr):
    """Tiles are transposed here. dk and dv are [splits, batch, ...], and a `sample` counts along those two."""
    sample, kv_head, first = locate(tl.program_id(0), params.keys, params.kv_heads, C.tile_n)
    split, batch = (sample // params.batch).to(tl.int32), sample % params.batch
    k, v = head_of(k, params.k, batch, kv_head), head_of(v, params.v, batch, kv_head)
    keys = first + tl.arange(0, C.tile_n)
    k_tile = pieces.load(k, params.k.token, keys, params.keys, C.dim, C.widths, True)
    v_tile = pieces.load(v, params.v.token, keys, params.keys, C.v_dim, C.v_widths, True)

    start, end, _ = split_q.queries_of(split, query_blocks(first, C.tile_n, params, C), params, C)
    acc_dk, acc_dv = pieces.zeros(C.tile_n, C.widths), pieces.zeros(C.tile_n, C.v_widths)
    group = params.heads // params.kv_heads
    for member in loop(0, group, num_stages=1):
        head = kv_head * group + member
        q_head, d_out_head = head_of(q, params.q, batch, head), head_of(d_out, params.d_out, batch, head)
        for query in loop(start, end, C.tile_m):
            queries = query + tl.arange(0, C.tile_m)
            q_tile = pieces.load(q_head, params.q.token, queries, params.queries, C.dim, C.widths, True)
            d_out_tile = pieces.load(d_out_head, params.d_out.token, queries, params.queries, C.v_dim, C.v_widths, True)
            offsets, inside = row_offsets(batch, head, queries, params), queries < params.queries
            row_ref, log_sum = _load_stats(stats, offsets, inside, params)
            delta = tl.load(deltas + offsets, inside, 0.0)

            if C.precision == "tf32x3":
                # Its three products are not symmetric, and a huge score must have the very bits it had going forward.
                scores = tl.trans(pieces.dot_all(q_tile, k_tile, C.precision))
            else:
                scores = pieces.dot_all(k_tile, q_tile, C.precision)
            # Keys past the end need no mask: whatever they give stays in their own rows, which are not stored.
            scores = apply_mask(scores, mask, batch, head, queries[None, :], keys[:, None], params, C, C.mask.banded)
            p = recompute_p(scores, row_ref[None, :], log_sum[None, :], params.scale_log2)
            acc_dv = pieces.accumulate(acc_dv, p, d_out_tile, C.precision)
            ds = score_gradients(p, pieces.dot_all(v_tile, d_out_tile, C.precision), delta[None, :])
            acc_dk = pieces.accumulate(acc_dk, ds, q_tile, C.precision)
    pieces.store(dk, pieces.times(acc_dk, params.scale), sample, kv_head, params.kv_heads, keys, params.keys, C.dim)
    pieces.store(dv, acc_dv, sample, kv_head, params.kv_heads, keys, params.keys, C.v_dim)
