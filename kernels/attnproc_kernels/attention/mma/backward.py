"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO.

Every result has one writer, so there are no atomics and the bits never vary. The price is that both launches rebuild P
and dP. The dQ launch goes first, and leaves -delta = -rowsum(dO * O) for the other.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.softmax import final_weights
from attnproc_kernels.attention.key_mask import hide_keys, is_kept
from attnproc_kernels.attention.mma import pieces, stream
from attnproc_kernels.attention.mma.tile import accumulator, as_operand, is_whole_turn, place, row_indices, zeros
from attnproc_kernels.attention.portable.tile import row_offsets, second_plane


class Queries(NamedTuple):
    q: Any
    d_out: Any
    terms: Any  # (reference, log_total, -delta)


class Keys(NamedTuple):
    k: Any
    v: Any


@gluon.jit
def _score_gradients(weights, held, streamed, less_delta, C: gl.constexpr):
    """dS = P * (dP - delta). The tensor cores subtract for nothing, by starting their sums there."""
    start, _ = gl.broadcast(less_delta, weights)
    return as_operand(weights * pieces.dot_all(held, streamed, start, C), streamed[0].dtype, C)


@gluon.jit
def _add_to_dq(dq, queries, keys, words, layout, batch, turn, HIDE: gl.constexpr, C: gl.constexpr):
    reference, log_total, less_delta = queries.terms
    ahead = stream.begin_turn(keys.k + keys.v, turn, C)
    for first in gl.static_range(0, C.columns, C.step):
        k, v = stream.view(keys.k, turn, first, C), stream.view(keys.v, turn, first, C)
        scores = pieces.dot_all(queries.q, k, zeros(C.step, C), C)
        if HIDE:
            scores = hide_keys(scores, words, layout, batch, turn * C.columns + first, C)
        weights = final_weights(scores, reference, log_total, layout.exponent)
        dq = pieces.add_weighted(dq, _score_gradients(weights, queries.d_out, v, less_delta, C), k, C)
    stream.end_turn(keys.k + keys.v, turn, ahead, C)
    return dq


@gluon.jit
def mma_dq(q, k, v, words, d_out, stats, deltas, out, dq, layout, C: gl.constexpr):
    batch, head, first = place(layout.queries, layout.heads, C)
    kv_head = head // (layout.heads // layout.kv_heads)
    rows = row_indices(first, C)
    offsets, inside = row_offsets(layout, batch, head, rows), rows < layout.queries
    reference = gl.load(stats + offsets, inside, 0.0)
    log_total = gl.load(stats + second_plane(layout) + offsets, inside, 0.0)

    q = pieces.load(pieces.tokens_of(q, layout.q, batch, head, layout.queries), first, C.dim, C)
    d_out = pieces.load(pieces.tokens_of(d_out, layout.d_out, batch, head, layout.queries), first, C.v_dim, C)
    out = pieces.contiguous_tokens(out, batch, head, layout.heads, layout.queries, C.v_dim)
    less_delta = -pieces.dot_each(d_out, pieces.load(out, first, C.v_dim, C), C)
    gl.store(deltas + offsets, less_delta, inside)
    queries = Queries(
        pieces.hold(q, C.resident, C),
        pieces.hold(d_out, C.resident - pieces.count(C.dim), C),
        (reference[:, None], log_total[:, None], less_delta[:, None]),
    )
    keys = Keys(
        stream.of_tokens(pieces.tokens_of(k, layout.k, batch, kv_head, layout.keys), C.dim, C),
        stream.of_tokens(pieces.tokens_of(v, layout.v, batch, kv_head, layout.keys), C.v_dim, C),
    )

    sums, turn = pieces.zeros(C.dim, C), 0
    stream.start(keys.k + keys.v, C)
    while turn * C.columns < layout.keys:
        while is_whole_turn(words, layout, batch, turn, C):
            sums = _add_to_dq(sums, queries, keys, words, layout, batch, turn, False, C)
            turn += 1
        if turn * C.columns < layout.keys:
            sums = _add_to_dq(sums, queries, keys, words, layout, batch, turn, True, C)
            turn += 1
    stream.finish(keys.k + keys.v, C)
    batch, head, first = place(layout.queries, layout.heads, C)
    dq = pieces.contiguous_tokens(dq, batch, head, layout.heads, layout.queries, C.dim)
    pieces.store(dq, first, sums, layout.scale, C.dim, C)


@gluon.jit
def _term(terms, WHICH: gl.constexpr, C: gl.constexpr):
    """[1, queries]"""
    return terms.slice(WHICH, 1, 1).permute((1, 0)).load(accumulator(C))


@gluon.jit
def _add_to_dk_and_dv(dk, dv, keys, queries, layout, turn, C: gl.constexpr):
    """Tiles are transposed here, [keys, queries]. A query past the end adds nothing, since its dO and delta are 0."""
    for first in gl.static_range(0, C.columns, C.step):
        q, d_out = stream.view(queries.q, turn, first, C), stream.view(queries.d_out, turn, first, C)
        terms = stream.view(queries.terms, turn, first, C)[0]
        scores = pieces.dot_all(keys.k, q, zeros(C.step, C), C)
        weights = final_weights(scores, _term(terms, 0, C), _term(terms, 1, C), layout.exponent)
        d_scores = _score_gradients(weights, keys.v, d_out, _term(terms, 2, C), C)
        dv = pieces.add_weighted(dv, as_operand(weights, d_scores.dtype, C), d_out, C)
        dk = pieces.add_weighted(dk, d_scores, q, C)
    return dk, dv


@gluon.jit
def _stream_queries(q, d_out, stats, deltas, layout, member, C: gl.constexpr):
    """(streams, their length): this block's part of the queries, in one of the heads that share its keys."""
    sample, kv_head, _ = place(layout.keys, layout.kv_heads, C)
    part, batch = sample.to(gl.int32) // layout.batch, (sample.to(gl.int32) % layout.batch).to(gl.int64)
    head = kv_head * (layout.heads // layout.kv_heads) + member
    share = gl.cdiv(gl.cdiv(layout.queries, C.columns), layout.parts) * C.columns
    first, count = (part * share).to(gl.int64), gl.minimum(share, layout.queries - part * share)
    offset = row_offsets(layout, batch, head, first)
    queries = Queries(
        stream.of_tokens(pieces.tokens_of(q + first * layout.q.token, layout.q, batch, head, count), C.dim, C),
        stream.of_tokens(
            pieces.tokens_of(d_out + first * layout.d_out.token, layout.d_out, batch, head, count), C.v_dim, C
        ),
        stream.of_numbers((stats + offset, stats + second_plane(layout) + offset, deltas + offset), count, C),
    )
    return queries, count


@gluon.jit
def mma_dkv(q, k, v, words, d_out, stats, deltas, dk, dv, layout, C: gl.constexpr):
    """dk and dv are [parts, batch, keys, kv_heads, dim]. A `sample` counts along the first two."""
    sample, kv_head, first = place(layout.keys, layout.kv_heads, C)
    batch = (sample.to(gl.int32) % layout.batch).to(gl.int64)
    k = pieces.load(pieces.tokens_of(k, layout.k, batch, kv_head, layout.keys), first, C.dim, C)
    v = pieces.load(pieces.tokens_of(v, layout.v, batch, kv_head, layout.keys), first, C.v_dim, C)
    keys = Keys(pieces.hold(k, C.resident, C), pieces.hold(v, C.resident - pieces.count(C.dim), C))

    dk_sums, dv_sums = pieces.zeros(C.dim, C), pieces.zeros(C.v_dim, C)
    for member in range(layout.heads // layout.kv_heads):
        queries, count = _stream_queries(q, d_out, stats, deltas, layout, member, C)
        streams = queries.q + queries.d_out + queries.terms
        stream.start(streams, C)
        for turn in range(gl.cdiv(count, C.columns)):
            ahead = stream.begin_turn(streams, turn, C)
            dk_sums, dv_sums = _add_to_dk_and_dv(dk_sums, dv_sums, keys, queries, layout, turn, C)
            stream.end_turn(streams, turn, ahead, C)
        stream.finish(streams, C)

    sample, kv_head, first = place(layout.keys, layout.kv_heads, C)
    # Whatever a hidden key gave stays in its own row, so the loop needs no mask.
    if C.masked:
        kept = is_kept(words, layout, sample.to(gl.int32) % layout.batch, row_indices(first, C))[:, None]
        dk_sums = [gl.where(kept, piece, 0.0) for piece in dk_sums]
        dv_sums = [gl.where(kept, piece, 0.0) for piece in dv_sums]
    dk = pieces.contiguous_tokens(dk, sample, kv_head, layout.kv_heads, layout.keys, C.dim)
    dv = pieces.contiguous_tokens(dv, sample, kv_head, layout.kv_heads, layout.keys, C.v_dim)
    pieces.store(dk, first, dk_sums, layout.scale, C.dim, C)
    pieces.store(dv, first, dv_sums, 1.0, C.v_dim, C)
