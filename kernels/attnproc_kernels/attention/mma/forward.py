"""O = softmax(Q K^T) V. A block holds a tile of queries, and the keys stream past it.

The softmax subtracts a reference from each score only to keep the exponential in range; any reference gives the same
result. So most key tiles are QUICK: they keep the reference that they find, with no maximum and no rescaling. A CAREFUL
tile raises the reference to its maximum, and is right for every input. The first tile is careful, and so is one with
keys to hide. What else is, depends on the range of the weights:

    float16   Trained scores often outgrow 2^16. A warp whose quick row sums overflow does that key tile again.
    bfloat16  They seldom outgrow 2^127. A block checks once, at its end, and if that fails does every key tile again.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.key_mask import hide_keys, is_whole
from attnproc_kernels.attention.mma import pieces, stream
from attnproc_kernels.attention.mma.row_sums import overflowed_in_warp, shares_of
from attnproc_kernels.attention.mma.tile import as_operand, by_row, row_indices, zeros
from attnproc_kernels.attention.portable.tile import locate, row_offsets, second_plane
from attnproc_kernels.attention.softmax import finite_or_zero, normalisers, relative_weights


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    words: Any
    batch: Any
    layout: Any


class Sums(NamedTuple):
    weighted: Any  # of weight * v
    shares: Any  # of the weights
    reference: Any  # a score that the row has seen, or -inf


@gluon.jit
def _scores(s, turn, FIRST: gl.constexpr, C: gl.constexpr):
    return pieces.dot_all(s.q, stream.view(s.k, turn, FIRST, C), zeros(C.step, C), C)


@gluon.jit
def _add_carefully(sums, s, turn, C: gl.constexpr):
    weighted, shares, highest = sums
    for first in gl.static_range(0, C.columns, C.step):
        scores = hide_keys(_scores(s, turn, first, C), s.words, s.layout, s.batch, turn * C.columns + first, C)
        previous, highest = highest, gl.maximum(highest, gl.max(scores, 1))
        reference = finite_or_zero(highest)
        shrink = relative_weights(previous, reference, s.layout.exponent)
        weights = as_operand(relative_weights(scores, reference[:, None], s.layout.exponent), s.q[0].dtype, C)
        shares = gl.fma(shares, by_row(shrink, shares), shares_of(weights))
        weighted = [piece * shrink[:, None] for piece in weighted]
        weighted = pieces.add_weighted(weighted, weights, stream.view(s.v, turn, first, C), C)
    return Sums(weighted, shares, highest)


@gluon.jit
def _quick_weights(s, reference, turn, FIRST: gl.constexpr, C: gl.constexpr):
    offset = -reference * s.layout.exponent
    # Past 2^10 the rounding of the offset would show in the weights. Such a row is made to overflow.
    offset = gl.where(gl.abs(offset) < 2.0**10, offset, float("inf"))
    return as_operand(gl.exp2(gl.fma(_scores(s, turn, FIRST, C), s.layout.exponent, offset[:, None])), s.q[0].dtype, C)


@gluon.jit
def _add_quickly(sums, s, turn, C: gl.constexpr):
    weighted, shares, reference = sums
    for first in gl.static_range(0, C.columns, C.step):
        weights = _quick_weights(s, reference, turn, first, C)
        shares += shares_of(weights)
        weighted = pieces.add_weighted(weighted, weights, stream.view(s.v, turn, first, C), C)
    return Sums(weighted, shares, reference)


@gluon.jit
def _add_unless_overflowing(sums, s, turn, C: gl.constexpr):
    """(sums, whether the tile was added)"""
    weighted, shares, reference = sums
    weights = ()
    for first in gl.static_range(0, C.columns, C.step):
        weights += (_quick_weights(s, reference, turn, first, C),)
        shares += shares_of(weights[-1])
    in_range = not overflowed_in_warp(shares)
    if in_range:
        for i in gl.static_range(len(weights)):
            weighted = pieces.add_weighted(weighted, weights[i], stream.view(s.v, turn, i * C.step, C), C)
        sums = Sums(weighted, shares, reference)
    return sums, in_range


@gluon.jit
def _no_sums(s, C: gl.constexpr):
    nothing = zeros(C.step, C)
    shares = gl.zeros_like(shares_of(as_operand(nothing, s.q[0].dtype, C)))
    return Sums(pieces.zeros(C.v_dim, C), shares, gl.full_like(gl.max(nothing, 1), float("-inf")))


@gluon.jit
def _attend(s, may_be_quick, C: gl.constexpr):
    sums, settled = _no_sums(s, C), False
    stream.start(s.k + s.v, C)
    for turn in range(gl.cdiv(s.layout.keys, C.columns)):
        whole = is_whole(s.words, s.layout, s.batch, turn * C.columns, C)
        ahead = stream.fetch_ahead(s.k + s.v, turn, C)
        quick = whole & settled
        if C.guarded:
            if quick:
                sums, quick = _add_unless_overflowing(sums, s, turn, C)
            if not quick:
                sums = _add_carefully(sums, s, turn, C)
        elif quick:
            sums = _add_quickly(sums, s, turn, C)
        else:
            sums = _add_carefully(sums, s, turn, C)
        settled |= whole & may_be_quick
        stream.land(s.k + s.v, ahead)
    stream.finish(s.k + s.v, C)
    return sums


@gluon.jit
def _stayed_in_range(sums):
    """Of the whole block. Every comparison fails on NaN."""
    in_range = gl.convert_layout(gl.sum(sums.shares, 1), sums.reference.type.layout) < 2.0**100
    for i in gl.static_range(len(sums.weighted)):
        in_range &= gl.sum(gl.abs(sums.weighted[i]), 1) < float("inf")
    return gl.min(in_range.to(gl.int32), 0) != 0


@gluon.jit
def _store(sums, out, stats, layout, batch, head, first, C: gl.constexpr):
    inverse, log_total = normalisers(gl.convert_layout(gl.sum(sums.shares, 1), sums.reference.type.layout))
    out = pieces.contiguous_tokens(out, batch, head, layout.heads, layout.queries, C.v_dim)
    pieces.store(out, first, sums.weighted, inverse[:, None], C.v_dim, C)
    if stats is not None:
        rows = row_indices(first, C)
        stats += row_offsets(layout, batch, head, rows)
        gl.store(stats, finite_or_zero(sums.reference), rows < layout.queries)
        gl.store(stats + second_plane(layout), log_total, rows < layout.queries)


@gluon.jit
def mma_forward(q, k, v, words, out, stats, layout, C: gl.constexpr):
    batch, head, tile = locate(gl.program_id(0), gl.cdiv(layout.queries, C.rows), layout.heads)
    kv_head, first = head // (layout.heads // layout.kv_heads), tile * C.rows
    q = pieces.load(pieces.tokens_of(q, layout.q, batch, head, layout.queries), first, C.dim, C)
    s = Inputs(
        pieces.hold(q, C.resident, C),
        stream.of_tokens(pieces.tokens_of(k, layout.k, batch, kv_head, layout.keys), C.dim, C),
        stream.of_tokens(pieces.tokens_of(v, layout.v, batch, kv_head, layout.keys), C.v_dim, C),
        words,
        batch,
        layout,
    )
    if C.guarded:
        sums = _attend(s, True, C)
    else:
        # A loop, so that the second attempt runs the first one's code.
        sums, attempts, done = _no_sums(s, C), 0, False
        while not done:
            sums = _attend(s, attempts == 0, C)
            done = _stayed_in_range(sums) | (attempts == 1)
            attempts += 1
    _store(sums, out, stats, layout, batch, head, first, C)
