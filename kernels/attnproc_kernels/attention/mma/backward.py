"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO.

Every result has one writer, so there are no atomics and the bits never vary. The price is that both launches rebuild P
and dP. The dQ launch goes first, and leaves delta = rowsum(dO * O) for the other.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.key_mask import hide_keys, is_kept, is_whole
from attnproc_kernels.attention.mma import pieces, stream
from attnproc_kernels.attention.mma.tile import accumulator, as_operand, row_indices, zeros
from attnproc_kernels.attention.portable.tile import locate, row_offsets, second_plane
from attnproc_kernels.attention.softmax import final_weights


class Queries(NamedTuple):
    """What the backward pass needs of them, held or streamed."""

    q: Any
    d_out: Any
    reference: Any
    log_total: Any
    delta: Any


class Keys(NamedTuple):
    k: Any
    v: Any


@gluon.jit
def _score_gradients(weights, held, streamed, delta, C: gl.constexpr):
    """dS = P * (dP - delta). The tensor cores subtract for nothing, by starting their sums there."""
    start, _ = gl.broadcast(-delta, weights)
    return as_operand(weights * pieces.dot_all(held, streamed, start, C), streamed[0].dtype, C)


@gluon.jit
def _add_to_dq(dq, queries, keys, words, layout, batch, turn, HIDE: gl.constexpr, C: gl.constexpr):
    for first in gl.static_range(0, C.columns, C.step):
        k, v = stream.view(keys.k, turn, first, C), stream.view(keys.v, turn, first, C)
        scores = pieces.dot_all(queries.q, k, zeros(C.step, C), C)
        if HIDE:
            scores = hide_keys(scores, words, layout, batch, turn * C.columns + first, C)
        weights = final_weights(scores, queries.reference, queries.log_total, layout.exponent)
        dq = pieces.add_weighted(dq, _score_gradients(weights, queries.d_out, v, queries.delta, C), k, C)
    return dq


@gluon.jit
def mma_dq(q, k, v, words, d_out, stats, deltas, out, dq, layout, C: gl.constexpr):
    batch, head, tile = locate(gl.program_id(0), gl.cdiv(layout.queries, C.rows), layout.heads)
    kv_head, first = head // (layout.heads // layout.kv_heads), tile * C.rows
    rows = row_indices(first, C)
    offsets, inside = row_offsets(layout, batch, head, rows), rows < layout.queries
    reference = gl.load(stats + offsets, inside, 0.0)
    log_total = gl.load(stats + second_plane(layout) + offsets, inside, 0.0)

    q = pieces.load(pieces.tokens_of(q, layout.q, batch, head, layout.queries), first, C.dim, C)
    d_out = pieces.load(pieces.tokens_of(d_out, layout.d_out, batch, head, layout.queries), first, C.v_dim, C)
    out = pieces.contiguous_tokens(out, batch, head, layout.heads, layout.queries, C.v_dim)
    delta = pieces.dot_each(d_out, pieces.load(out, first, C.v_dim, C), C)
    gl.store(deltas + offsets, delta, inside)
    queries = Queries(
        pieces.hold(q, C.resident, C),
        pieces.hold(d_out, C.resident - pieces.count(C.dim), C),
        reference[:, None],
        log_total[:, None],
        delta[:, None],
    )
    keys = Keys(
        stream.of_tokens(pieces.tokens_of(k, layout.k, batch, kv_head, layout.keys), C.dim, C),
        stream.of_tokens(pieces.tokens_of(v, layout.v, batch, kv_head, layout.keys), C.v_dim, C),
    )

    sums, streams = pieces.zeros(C.dim, C), keys.k + keys.v
    stream.start(streams, C)
    for turn in range(gl.cdiv(layout.keys, C.columns)):
        whole = is_whole(words, layout, batch, turn * C.columns, C)
        ahead = stream.fetch_ahead(streams, turn, C)
        if whole:
            sums = _add_to_dq(sums, queries, keys, words, layout, batch, turn, False, C)
        else:
            sums = _add_to_dq(sums, queries, keys, words, layout, batch, turn, True, C)
        stream.land(streams, ahead)
    stream.finish(streams, C)
    dq = pieces.contiguous_tokens(dq, batch, head, layout.heads, layout.queries, C.dim)
    pieces.store(dq, first, sums, layout.scale, C.dim, C)


@gluon.jit
def _by_column(numbers, turn, FIRST: gl.constexpr, C: gl.constexpr):
    return stream.view(numbers, turn, FIRST, C)[0].load(gl.SliceLayout(0, accumulator(C)))[None, :]


@gluon.jit
def _add_to_dk_and_dv(dk, dv, keys, queries, layout, turn, C: gl.constexpr):
    """Tiles are transposed here, [keys, queries]. A query past the end adds nothing, since its dO and delta are 0."""
    for first in gl.static_range(0, C.columns, C.step):
        q, d_out = stream.view(queries.q, turn, first, C), stream.view(queries.d_out, turn, first, C)
        reference, log_total = _by_column(queries.reference, turn, first, C), _by_column(queries.log_total, turn, first, C)
        weights = final_weights(pieces.dot_all(keys.k, q, zeros(C.step, C), C), reference, log_total, layout.exponent)
        d_scores = _score_gradients(weights, keys.v, d_out, _by_column(queries.delta, turn, first, C), C)
        dv = pieces.add_weighted(dv, as_operand(weights, d_scores.dtype, C), d_out, C)
        dk = pieces.add_weighted(dk, d_scores, q, C)
    return dk, dv


@gluon.jit
def _stream_queries(q, d_out, stats, deltas, layout, batch, head, first, count, C: gl.constexpr):
    q, d_out = q + first.to(gl.int64) * layout.q.token, d_out + first.to(gl.int64) * layout.d_out.token
    offset = row_offsets(layout, batch, head, first)
    return Queries(
        stream.of_tokens(pieces.tokens_of(q, layout.q, batch, head, count), C.dim, C),
        stream.of_tokens(pieces.tokens_of(d_out, layout.d_out, batch, head, count), C.v_dim, C),
        stream.of_numbers(stats + offset, count, C),
        stream.of_numbers(stats + second_plane(layout) + offset, count, C),
        stream.of_numbers(deltas + offset, count, C),
    )


@gluon.jit
def mma_dkv(q, k, v, words, d_out, stats, deltas, dk, dv, layout, C: gl.constexpr):
    """dk and dv are [parts, batch, keys, kv_heads, dim]."""
    sample, kv_head, tile = locate(gl.program_id(0), gl.cdiv(layout.keys, C.rows), layout.kv_heads)
    part, batch, first = (sample // layout.batch).to(gl.int32), sample % layout.batch, tile * C.rows
    k = pieces.load(pieces.tokens_of(k, layout.k, batch, kv_head, layout.keys), first, C.dim, C)
    v = pieces.load(pieces.tokens_of(v, layout.v, batch, kv_head, layout.keys), first, C.v_dim, C)
    keys = Keys(pieces.hold(k, C.resident, C), pieces.hold(v, C.resident - pieces.count(C.dim), C))

    share = gl.cdiv(gl.cdiv(layout.queries, C.columns), layout.parts) * C.columns
    count = gl.minimum(share, layout.queries - part * share)
    dk_sums, dv_sums = pieces.zeros(C.dim, C), pieces.zeros(C.v_dim, C)
    group = layout.heads // layout.kv_heads
    for member in range(group):
        head = kv_head * group + member
        queries = _stream_queries(q, d_out, stats, deltas, layout, batch, head, part * share, count, C)
        streams = queries.q + queries.d_out + queries.reference + queries.log_total + queries.delta
        stream.start(streams, C)
        for turn in range(gl.cdiv(count, C.columns)):
            ahead = stream.fetch_ahead(streams, turn, C)
            dk_sums, dv_sums = _add_to_dk_and_dv(dk_sums, dv_sums, keys, queries, layout, turn, C)
            stream.land(streams, ahead)
        stream.finish(streams, C)

    # Whatever a hidden key gave stays in its own row, so the loop needs no mask.
    if C.masked:
        kept = is_kept(words, layout, batch, row_indices(first, C))[:, None]
        dk_sums = [gl.where(kept, piece, 0.0) for piece in dk_sums]
        dv_sums = [gl.where(kept, piece, 0.0) for piece in dv_sums]
    dk = pieces.contiguous_tokens(dk, sample, kv_head, layout.kv_heads, layout.keys, C.dim)
    dv = pieces.contiguous_tokens(dv, sample, kv_head, layout.kv_heads, layout.keys, C.v_dim)
    pieces.store(dk, first, dk_sums, layout.scale, C.dim, C)
    pieces.store(dv, first, dv_sums, 1.0, C.v_dim, C)
