"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO.

Every result has one writer, so the gradients are deterministic. Both launches recompute P and dP. The `deltas` that the
dQ launch leaves for the other are negated: -rowsum(dO * O).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import mask_gluon, split_q
from attnproc_kernels.attention.common.block_range import first_token, key_blocks, query_blocks
from attnproc_kernels.attention.common.indexing import WorkTile, kv_head_of, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.softmax import recompute_p
from attnproc_kernels.attention.mma import pieces, stream
from attnproc_kernels.attention.mma.pieces import Held
from attnproc_kernels.attention.mma.stream import Stream
from attnproc_kernels.attention.mma.tile import (
    accumulator,
    as_operand,
    has_step,
    is_full_step,
    own_tile,
    row_indices,
    zeros,
)


class Queries(NamedTuple):
    q: Held | Stream
    d_out: Held | Stream
    terms: tuple[gl.tensor, ...] | Stream  # row_ref, log_sum and -delta


class Keys(NamedTuple):
    k: Held | Stream
    v: Held | Stream


@gluon.jit
def _score_gradients(p, held, streamed, less_delta, C: gl.constexpr):
    """dS = P * (dP - delta). The tensor cores subtract for nothing, by starting their sums there."""
    start, _ = gl.broadcast(less_delta, p)
    return as_operand(p * pieces.dot_all(held, streamed, start, C), streamed[0].dtype, C)


@gluon.jit
def _dq_step(acc_dq, queries, keys, mask, blocks, tile, step, params, C: gl.constexpr, PARTIAL: gl.constexpr):
    row_ref, log_sum, less_delta = queries.terms
    ahead = stream.begin_step(keys.k + keys.v, step, C, blocks)
    for within in gl.static_range(0, C.tile_n, C.subtile):
        k, v = stream.view(keys.k, step, within, C), stream.view(keys.v, step, within, C)
        scores = pieces.dot_all(queries.q, k, zeros(C.subtile, C), C)
        if PARTIAL:
            key = first_token(blocks, step, C.tile_n) + within
            scores = mask_gluon.apply_partial(scores, mask, blocks, tile, key, params, C)
        p = recompute_p(scores, row_ref, log_sum, params.scale_log2)
        acc_dq = pieces.accumulate(acc_dq, _score_gradients(p, queries.d_out, v, less_delta, C), k, C)
    stream.end_step(keys.k + keys.v, step, ahead, C, blocks)
    return acc_dq


@gluon.jit
def mma_dq(q, k, v, mask, d_out, stats, deltas, out, dq, params, C: gl.constexpr):
    tile = own_tile(params.queries, params.heads, C)
    batch, head, first = tile
    kv_head = kv_head_of(head, params)
    rows = row_indices(first, C)
    offsets, inside = row_offsets(batch, head, rows, params), rows < params.queries
    row_ref = gl.load(stats + offsets, inside, 0.0)
    log_sum = gl.load(stats + log_sum_offset(params) + offsets, inside, 0.0)

    q = pieces.load(pieces.tokens_of(q, params.q, batch, head, params.queries), first, C.dim, C)
    d_out = pieces.load(pieces.tokens_of(d_out, params.d_out, batch, head, params.queries), first, C.v_dim, C)
    out = pieces.contiguous_tokens(out, batch, head, params.heads, params.queries, C.v_dim)
    less_delta = -pieces.dot_each(d_out, pieces.load(out, first, C.v_dim, C), C)
    gl.store(deltas + offsets, less_delta, inside)
    queries = Queries(
        pieces.hold(q, C.resident, C),
        pieces.hold(d_out, C.resident - pieces.count(C.dim), C),
        (row_ref[:, None], log_sum[:, None], less_delta[:, None]),
    )
    keys = Keys(
        stream.of_tokens(pieces.tokens_of(k, params.k, batch, kv_head, params.keys), C.dim, C),
        stream.of_tokens(pieces.tokens_of(v, params.v, batch, kv_head, params.keys), C.v_dim, C),
    )

    acc_dq, blocks, step = pieces.zeros(C.dim, C), key_blocks(first, C.tile_m, params, C), 0
    stream.start(keys.k + keys.v, C, blocks)
    while has_step(blocks, step, C):
        while is_full_step(mask, blocks, tile, step, params, C):
            acc_dq = _dq_step(acc_dq, queries, keys, mask, blocks, tile, step, params, C, False)
            step += 1
        if has_step(blocks, step, C):
            acc_dq = _dq_step(acc_dq, queries, keys, mask, blocks, tile, step, params, C, True)
            step += 1
    stream.finish(keys.k + keys.v, C)
    batch, head, first = own_tile(params.queries, params.heads, C)
    dq = pieces.contiguous_tokens(dq, batch, head, params.heads, params.queries, C.dim)
    pieces.store(dq, first, acc_dq, params.scale, C.dim, C)


@gluon.jit
def _term(terms, WHICH: gl.constexpr, C: gl.constexpr):
    """[1, queries]"""
    return terms.slice(WHICH, 1, 1).permute((1, 0)).load(accumulator(C))


@gluon.jit
def _dkv_step(acc_dk, acc_dv, keys, queries, blocks, query, key, step, params, C: gl.constexpr):
    """Tiles are transposed here. A query past the end adds nothing, since its dO and delta are 0."""
    for within in gl.static_range(0, C.tile_m, C.subtile):
        q, d_out = stream.view(queries.q, step, within, C), stream.view(queries.d_out, step, within, C)
        terms = stream.view(queries.terms, step, within, C)[0]
        scores = pieces.dot_all(keys.k, q, zeros(C.subtile, C), C)
        scores = mask_gluon.apply_band(scores, blocks, query + within, key, params, C, TRANSPOSED=True)
        p = recompute_p(scores, _term(terms, 0, C), _term(terms, 1, C), params.scale_log2)
        ds = _score_gradients(p, keys.v, d_out, _term(terms, 2, C), C)
        acc_dv = pieces.accumulate(acc_dv, as_operand(p, ds.dtype, C), d_out, C)
        acc_dk = pieces.accumulate(acc_dk, ds, q, C)
    return acc_dk, acc_dv


@gluon.jit
def _stream_queries(q, d_out, stats, deltas, blocks, member, params, C: gl.constexpr):
    """(streams, first query, count) of this block's split, in one of the heads that share its keys."""
    sample, kv_head, _ = own_tile(params.keys, params.kv_heads, C)
    split, batch = sample.to(gl.int32) // params.batch, (sample.to(gl.int32) % params.batch).to(gl.int64)
    head = kv_head * (params.heads // params.kv_heads) + member
    first, _, count = split_q.queries_of(split, blocks, params, C)
    offset = row_offsets(batch, head, first.to(gl.int64), params)
    q = pieces.tokens_of(q + first * params.q.token, params.q, batch, head, count)
    q = stream.of_tokens(q, C.dim, C)
    d_out = pieces.tokens_of(d_out + first * params.d_out.token, params.d_out, batch, head, count)
    d_out = stream.of_tokens(d_out, C.v_dim, C)
    terms = stream.of_numbers((stats + offset, stats + log_sum_offset(params) + offset, deltas + offset), count, C)
    return Queries(q, d_out, terms), first, count


@gluon.jit
def mma_dkv(q, k, v, mask, d_out, stats, deltas, dk, dv, params, C: gl.constexpr):
    """dk and dv are [splits, batch, keys, kv_heads, dim]. A `sample` counts along the first two."""
    sample, kv_head, first = own_tile(params.keys, params.kv_heads, C)
    batch = (sample.to(gl.int32) % params.batch).to(gl.int64)
    k = pieces.load(pieces.tokens_of(k, params.k, batch, kv_head, params.keys), first, C.dim, C)
    v = pieces.load(pieces.tokens_of(v, params.v, batch, kv_head, params.keys), first, C.v_dim, C)
    keys = Keys(pieces.hold(k, C.resident, C), pieces.hold(v, C.resident - pieces.count(C.dim), C))

    acc_dk, acc_dv = pieces.zeros(C.dim, C), pieces.zeros(C.v_dim, C)
    blocks = query_blocks(first, C.tile_n, params, C)
    for member in range(params.heads // params.kv_heads):
        queries, start, count = _stream_queries(q, d_out, stats, deltas, blocks, member, params, C)
        streams = queries.q + queries.d_out + queries.terms
        stream.start(streams, C)
        for step in range(gl.cdiv(count, C.tile_m)):
            ahead = stream.begin_step(streams, step, C)
            query = start + step * C.tile_m
            acc_dk, acc_dv = _dkv_step(acc_dk, acc_dv, keys, queries, blocks, query, first, step, params, C)
            stream.end_step(streams, step, ahead, C)
        stream.finish(streams, C)

    sample, kv_head, first = own_tile(params.keys, params.kv_heads, C)
    # Whatever a key mask's hidden key gave stays in its own row, so the main loop need not apply that mask.
    if C.mask.packed:
        tile = WorkTile(sample.to(gl.int32) % params.batch, kv_head, first)
        kept = mask_gluon.is_kept(mask, tile, row_indices(first, C), params, C)[:, None]
        acc_dk = [gl.where(kept, piece, 0.0) for piece in acc_dk]
        acc_dv = [gl.where(kept, piece, 0.0) for piece in acc_dv]
    dk = pieces.contiguous_tokens(dk, sample, kv_head, params.kv_heads, params.keys, C.dim)
    dv = pieces.contiguous_tokens(dv, sample, kv_head, params.kv_heads, params.keys, C.v_dim)
    pieces.store(dk, first, acc_dk, params.scale, C.dim, C)
    pieces.store(dv, first, acc_dv, 1.0, C.v_dim, C)
