"""O = softmax(Q K^T) V. A block holds a tile of queries, and the keys stream past it.

The softmax subtracts a reference from each score only to keep the exponential in range; any reference gives the same
result. So most key tiles are QUICK: they keep the reference that they find, with no maximum and no rescaling. A CAREFUL
tile raises the reference to its maximum, and is right for every input. The first tile is careful, and so is one with
keys to hide, and every one over few keys. What else is, depends on the range of the weights:

    float16   Trained weights often outgrow 2^16. A warp whose quick row sums overflow does that key tile again.
    bfloat16  They seldom outgrow 2^127. A block checks once, at its end, and if that fails does every key tile again.

Under a tolerance a block may visit only the key tiles on its list, and may take q and k in 8 bits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import block_sparse as walk
from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers, relative_weights
from attnproc_kernels.attention.common.votes import reached_in_warp
from attnproc_kernels.attention.key_mask import hide_keys, is_whole
from attnproc_kernels.attention.mma import eight_bits, pieces, row_sums, stream
from attnproc_kernels.attention.mma.tile import accumulator, is_whole_turn, place, row_indices, zeros
from attnproc_kernels.attention.portable.tile import row_offsets, second_plane

# Of a row's sum. Beyond it, the factor that would bring the sum down to a later reference could underflow to zero.
_RANGE = gl.constexpr(2.0**100)
# Of a reference, in octaves. Beyond it, the reference's rounding would show in the weights.
_LARGEST_OFFSET = gl.constexpr(2.0**10)


class Inputs(NamedTuple):
    q: Any
    steps: Any  # what a unit of each row's products is worth, if q and k have 8 bits
    k: Any
    v: Any
    words: Any
    visit: Any  # a walk, or None for every key
    batch: Any
    layout: Any


class Sums(NamedTuple):
    weighted: Any  # of weight * v
    totals: Any  # of the weights
    reference: Any  # -inf until the row has seen a key


@gluon.jit
def _scores(s, turn, FIRST: gl.constexpr, C: gl.constexpr):
    if s.steps is None:
        return pieces.dot_all(s.q, stream.view(s.k, turn, FIRST, C), zeros(C.step, C), C)
    else:
        return eight_bits.dot_all(s.q, stream.view(s.k, turn, FIRST, C), C)


@gluon.jit
def _extent(s):
    """Whichever says where the keys end."""
    return s.layout if s.visit is None else s.visit


@gluon.jit
def _turns(s, C: gl.constexpr):
    return gl.cdiv(s.layout.keys, C.columns) if s.visit is None else s.visit.turns


@gluon.jit
def _is_whole_turn(s, turn, C: gl.constexpr):
    if s.visit is None:
        return is_whole_turn(s.words, s.layout, s.batch, turn, C)
    else:
        return (turn < s.visit.turns) & ((turn > 0) | (s.visit.keys % C.columns == 0))


@gluon.jit
def _weigh_carefully(sums, s, turn, C: gl.constexpr, least=None):
    """Each way to weigh gives (the sums, with this turn's weights in them; those weights, a step each)."""
    scores, highest = (), sums.reference if least is None else least
    for first in gl.static_range(0, C.columns, C.step):
        some = _scores(s, turn, first, C)
        if s.steps is not None:
            some = (some - eight_bits.ORIGIN) * s.steps[:, None]
        scores += (hide_keys(some, s.words, _extent(s), s.batch, stream.first_token(turn, C, s.visit) + first, C),)
        highest = gl.maximum(highest, gl.max(scores[-1], 1))
    reference = finite_or_zero(highest)
    shrink = relative_weights(sums.reference, reference, s.layout.exponent)
    weights, totals = (), row_sums.times(sums.totals, shrink)
    for i in gl.static_range(len(scores)):
        exact = relative_weights(scores[i], reference[:, None], s.layout.exponent, C.lift)
        totals, rounded = row_sums.round_and_add(totals, exact, s.v[0][0].dtype, C)
        weights += (rounded,)
    return Sums([piece * shrink[:, None] for piece in sums.weighted], totals, highest), weights


@gluon.jit
def _weigh_quickly(sums, s, turn, C: gl.constexpr):
    offset = gl.fma(sums.reference, -s.layout.exponent, C.lift)
    # A row whose offset is too large is made to overflow.
    offset = gl.where(gl.abs(offset) < _LARGEST_OFFSET, offset, float("inf"))[:, None]
    exponent = s.layout.exponent
    if s.steps is not None:
        exponent = (s.steps * exponent)[:, None]
        offset = gl.fma(exponent, -eight_bits.ORIGIN, offset)  # It rounds by less than one step of a score.
    weights, totals = (), sums.totals
    for first in gl.static_range(0, C.columns, C.step):
        exact = gl.exp2(gl.fma(_scores(s, turn, first, C), exponent, offset))
        totals, rounded = row_sums.round_and_add(totals, exact, s.v[0][0].dtype, C)
        weights += (rounded,)
    return Sums(sums.weighted, totals, sums.reference), weights


@gluon.jit
def _level_of_total(sums, s, C: gl.constexpr):
    """The score whose weight is the row's sum so far. With that as its reference, a row seldom overflows again."""
    octaves = gl.log2(row_sums.total(sums.totals.rounded, sums.reference)) - C.lift
    is_fine_enough = gl.abs(sums.reference * s.layout.exponent) < _LARGEST_OFFSET
    return gl.where(is_fine_enough & (octaves > 0), sums.reference + octaves / s.layout.exponent, sums.reference)


@gluon.jit
def _weigh_on_trial(sums, s, turn, C: gl.constexpr):
    whole = is_whole(s.words, s.layout, s.batch, turn * C.columns, C) if s.visit is None else turn > 0
    tried, weights = _weigh_quickly(sums, s, turn, C)
    if reached_in_warp(tried.totals.rounded, float("inf")) | (not whole):
        tried, weights = _weigh_carefully(sums, s, turn, C, _level_of_total(sums, s, C))
    return tried, weights


@gluon.jit
def _take_turn(WEIGH: gl.constexpr, sums, s, turn, C: gl.constexpr):
    ahead = stream.begin_turn(s.k + s.v, turn, C, s.visit)
    sums, weights = WEIGH(sums, s, turn, C)
    weighted = sums.weighted
    for i in gl.static_range(len(weights)):
        weighted = pieces.add_weighted(weighted, weights[i], stream.view(s.v, turn, i * C.step, C), C)
    stream.end_turn(s.k + s.v, turn, ahead, C, s.visit)
    return Sums(weighted, sums.totals, sums.reference)


@gluon.jit
def _no_sums(s, C: gl.constexpr):
    no_score = gl.full([C.rows], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator(C)))
    return Sums(pieces.zeros(C.v_dim, C), row_sums.empty(s.v[0][0].dtype, C), no_score)


@gluon.jit
def _attend(WEIGH: gl.constexpr, s, C: gl.constexpr):
    sums = _no_sums(s, C)
    stream.start(s.k + s.v, C, s.visit)
    for turn in range(_turns(s, C)):
        sums = _take_turn(WEIGH, sums, s, turn, C)
    stream.finish(s.k + s.v, C)
    return sums


@gluon.jit
def _attend_unchecked(s, C: gl.constexpr):
    """Quick turns have a loop of their own, with no branch in it."""
    sums, turn, has_reference = _no_sums(s, C), 0, False
    stream.start(s.k + s.v, C, s.visit)
    while turn * C.columns < s.layout.keys if s.visit is None else turn < s.visit.turns:
        sums = Sums(sums.weighted, row_sums.infinite_from(sums.totals, _RANGE), sums.reference)
        sums = _take_turn(_weigh_carefully, sums, s, turn, C)
        has_reference |= _is_whole_turn(s, turn, C)
        turn += 1
        while has_reference & _is_whole_turn(s, turn, C):
            sums = _take_turn(_weigh_quickly, sums, s, turn, C)
            turn += 1
    stream.finish(s.k + s.v, C)
    return sums


@gluon.jit
def _stayed_in_range(sums):
    """Of the whole block. Every comparison fails on NaN."""
    in_range = row_sums.total(sums.totals.rounded, sums.reference) < _RANGE
    for i in gl.static_range(len(sums.weighted)):
        in_range &= gl.sum(gl.abs(sums.weighted[i]), 1) < float("inf")
    return gl.min(in_range.to(gl.int32), 0) != 0


@gluon.jit
def _store(sums, out, stats, layout, C: gl.constexpr, FOR_BACKWARD: gl.constexpr):
    batch, head, first = place(layout.queries, layout.heads, C)
    inverse, _ = normalisers(row_sums.total(sums.totals.rounded, sums.reference))
    out = pieces.contiguous_tokens(out, batch, head, layout.heads, layout.queries, C.v_dim)
    pieces.store(out, first, sums.weighted, inverse[:, None], C.v_dim, C)
    if stats is not None:
        total = row_sums.total(sums.totals.exact if FOR_BACKWARD else sums.totals.rounded, sums.reference)
        _, log_total = normalisers(total, C.lift)
        rows = row_indices(first, C)
        stats += row_offsets(layout, batch, head, rows)
        gl.store(stats, finite_or_zero(sums.reference), rows < layout.queries)
        gl.store(stats + second_plane(layout), log_total, rows < layout.queries)


@gluon.jit
def mma_forward(q, k, v, words, out, stats, routes, lists, grid, layout, C: gl.constexpr):
    batch, head, first = place(layout.queries, layout.heads, C)
    if routes is not None:
        if gl.load(routes + batch * layout.heads + head) != C.route:
            return
    kv_head = head // (layout.heads // layout.kv_heads)
    q = pieces.load(pieces.tokens_of(q, layout.q, batch, head, layout.queries), first, C.dim, C)
    if grid is None:
        held, steps = pieces.hold(q, C.resident, C), None
        keys = stream.of_tokens(pieces.tokens_of(k, layout.k, batch, kv_head, layout.keys), C.dim, C)
    else:
        held, steps = eight_bits.round_queries(q, grid + (2 * (batch * layout.heads + head) + 1) * C.dim, C)
        keys = eight_bits.stream_of(k + (batch * layout.heads + head) * layout.keys * C.dim, layout.keys, C)
    values = stream.of_tokens(pieces.tokens_of(v, layout.v, batch, kv_head, layout.keys), C.v_dim, C)
    visit = None if lists is None else walk.read(lists, gl.program_id(0), C.columns)
    s = Inputs(held, steps, keys, values, words, visit, batch, layout)
    if C.few_keys:
        sums = _attend(_weigh_carefully, s, C)
    elif v.dtype.element_ty == gl.float16:
        sums = _attend(_weigh_on_trial, s, C)
    else:
        sums = _attend_unchecked(s, C)
        if not _stayed_in_range(sums):
            sums = _attend(_weigh_carefully, s, C)
    _store(sums, out, stats, layout, C, lists is None)
