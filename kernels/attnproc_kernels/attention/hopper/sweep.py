"""One consumer's 64 queries against their keys, with one of three softmaxes.

A softmax subtracts a reference from each score only to keep the exponential in range: any reference gives the same
result. Only the first of these is right for every input, and `bets` says when to use the others.

    CAREFUL  keeps a running maximum, and subtracts it before scaling.
    QUICK    keeps the first turn's maximum, so it needs no more maxima, no rescaling, and only one fma a score.
             bfloat16 has float32's range. The weights start far down in it, so later scores may rise by about 2^180.
             float16 ends at 2^16, but the weights are float32 until they are rounded. A warp that finds one too large
             raises its references and shrinks what it has. Scores may rise by about 2^127 a turn.
    BARE     is QUICK in bfloat16 where that fma would multiply by 1 and add 0. A weight is exp2(q.k).
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers, relative_weights
from attnproc_kernels.attention.common.votes import reached_in_warp
from attnproc_kernels.attention.hopper import visits
from attnproc_kernels.attention.hopper.pipeline import matrix, pingpong_arrive, pingpong_wait, receive, release
from attnproc_kernels.attention.hopper.row_sums import (
    SHARES,
    add_rounded,
    maxima_of,
    peaks_of,
    shares_of,
    start_adding,
    total_of,
)
from attnproc_kernels.attention.hopper.tile import as_operand, by_row, round_in_pairs, start_product, times, zeros
from attnproc_kernels.attention.hopper.weighing import finish_weighing, start_weighing

CAREFUL, QUICK, BARE = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
# In bfloat16 the reference's own weight lies this many octaves below 1.
_HEADROOM = gl.constexpr(60.0)
# Two of them add up to a finite float16.
_LARGEST_FLOAT16_WEIGHT = gl.constexpr(32752.0)


class Start(NamedTuple):
    """A sweep after its first product."""

    q: Any
    visit: Any
    step: Any
    scores: Any
    maxima: Any  # of their shares


class Sums(NamedTuple):
    """Those of weights are kept in shares until the sweep ends."""

    weighted: Any  # of weight * v
    rounded: Any  # of the weights as the tensor cores see them
    exact: Any  # of the weights before rounding, which the backward pass rebuilds
    reference: Any


@gluon.jit
def _keys(s, step):
    return matrix(s.buffers.k, receive(s.rings.k, step))


@gluon.jit
def start_sweep(s, q, visit, step, C: gl.constexpr):
    if C.masked:
        key = visits.first_key(visit, 0, C)
        level = visits.level_at(s, visit, key)
    scores = warpgroup_mma_wait(0, deps=[start_product(q, _keys(s, step), C.dim)])
    release(s.rings.k, step)
    if C.mask_by_query_alone:
        scores = visits.masked_by_query(scores, s, visit, C)
    scores = visits.masked(scores, s, visit, key, level, C) if C.masked else visits.without_padding(scores, visit, C)
    return Start(q, visit, step, scores, maxima_of(scores))


@gluon.jit
def _offset(reference, exponent, C: gl.constexpr):
    """What a quick softmax subtracts from score * exponent."""
    return gl.fma(reference, exponent, -C.lift if C.float16 else _HEADROOM)


@gluon.jit
def _weights(scores, reference, exponent, SOFTMAX: gl.constexpr, C: gl.constexpr):
    if SOFTMAX == CAREFUL:
        return relative_weights(scores, reference[:, None], exponent, C.lift)
    elif SOFTMAX == QUICK:
        return gl.exp2(gl.fma(scores, exponent, -_offset(reference, exponent, C)[:, None]))
    else:
        return gl.exp2(scores)


@gluon.jit
def _within_float16(exact, too_large, sums, exponent, C: gl.constexpr):
    """(exact, sums), under references that are raised if a weight is `too_large`. No product may be in flight."""
    if too_large:
        # Every row goes by its sum so far, and not by this turn alone, so that the warp seldom comes here again.
        total = total_of(sums.rounded + shares_of(exact), sums.reference)
        octaves = ((total.to(gl.int32, bitcast=True) >> 23) - 127).to(gl.float32) - C.lift
        # Past 2^126 the factor would be flushed to zero, and hide the overflow.
        raised = sums.reference + gl.minimum(gl.maximum(octaves, 0.0), 120.0) / exponent
        shrink = gl.exp2(_offset(sums.reference, exponent, C) - _offset(raised, exponent, C))
        exact = times(exact, shrink)
        sums = Sums(times(sums.weighted, shrink), times(sums.rounded, shrink), times(sums.exact, shrink), raised)
    return exact, sums


@gluon.jit
def sweep(s, start, GROUP: gl.constexpr, SOFTMAX: gl.constexpr, C: gl.constexpr):
    """The `Sums` of all turns."""
    FIXED: gl.constexpr = SOFTMAX != CAREFUL
    BY_PRODUCT: gl.constexpr = FIXED and C.sum_by_product
    # In place, the weights must be rounded before the next scores overwrite them. A sum that comes first sees to that,
    # and so does `round_in_pairs`, but ptxas 13 copies its result for a second product.
    SUM_FIRST: gl.constexpr = BY_PRODUCT and C.in_place
    SUM_LAST: gl.constexpr = BY_PRODUCT and not C.in_place
    q, visit, step, scores, maxima = start
    exponent, highest = s.layout.exponent, gl.convert_layout(gl.max(maxima, 1), gl.SliceLayout(1, scores.type.layout))
    reference = gl.full_like(highest, -_HEADROOM) if SOFTMAX == BARE else finite_or_zero(highest)
    exact = _weights(scores, reference, exponent, SOFTMAX, C)
    # The compiler drops either sum of weights where it is not used.
    sums, too_large = Sums(zeros(C.v_width), zeros(SHARES), shares_of(exact), reference), gl.to_tensor(False)
    v_slot, next_key = receive(s.rings.v, step), visits.first_key(visit, 1, C)

    # Each turn starts its scores and the last turn's P V, and does the softmax while P V runs.
    for turn in range(1, visit.turns):
        if C.masked:
            key, next_key = next_key, visits.first_key(visit, turn + 1, C)
            level = visits.level_at(s, visit, key)
        if FIXED and C.float16:
            exact, sums = _within_float16(exact, too_large, sums, exponent, C)
        weighted, rounded_sum, exact_sum, reference = sums
        # Rounded here and not in the turn before: from Triton 3.8 on, a loop unpacks the 16-bit pairs that it carries.
        weights = round_in_pairs(exact, q.dtype) if C.in_place and not C.sum_by_product else exact
        weights = as_operand(weights, q.dtype, C.v_width)
        keys = _keys(s, step + 1)
        pingpong_wait(GROUP)
        if SUM_FIRST:
            pending_sum = start_adding(rounded_sum, weights, s.eighths)
        pending_scores = start_product(q, keys, C.dim, exact if C.in_place else None)
        pending = start_weighing(weights, matrix(s.buffers.v, v_slot), weighted, C)
        if SUM_LAST:
            pending_sum = start_adding(rounded_sum, weights, s.eighths)
        elif not SUM_FIRST:
            rounded_sum = add_rounded(rounded_sum, weights)
        pingpong_arrive(GROUP, C)
        scores = warpgroup_mma_wait(len(pending) + SUM_LAST, deps=[pending_scores])
        release(s.rings.k, step + 1)
        if C.masked:
            scores = visits.masked(scores, s, visit, key, level, C)
        elif C.mask_by_query_alone:
            scores = visits.masked_by_query(scores, s, visit, C)
        if not FIXED:
            previous, highest = highest, gl.maximum(highest, gl.max(scores, 1))
            reference = finite_or_zero(highest)
            shrink = relative_weights(previous, reference, exponent)
        exact = _weights(scores, reference, exponent, SOFTMAX, C)
        more = shares_of(exact)
        if FIXED and C.float16:
            too_large = reached_in_warp(peaks_of(exact), _LARGEST_FLOAT16_WEIGHT)
        exact_sum = exact_sum + more if FIXED else gl.fma(exact_sum, by_row(shrink, exact_sum), more)
        # Placed here, this wait also does the work of `keep_order`.
        v_slot = receive(s.rings.v, step + 1)
        weighted = finish_weighing(pending, weights)
        if BY_PRODUCT:
            rounded_sum = warpgroup_mma_wait(0, deps=[pending_sum])
        release(s.rings.v, step)
        sums = Sums(weighted if FIXED else times(weighted, shrink), rounded_sum, exact_sum, reference)
        step += 1

    if FIXED and C.float16:
        exact, sums = _within_float16(exact, too_large, sums, exponent, C)
    weights = as_operand(exact, q.dtype, C.v_width)
    pending = start_weighing(weights, matrix(s.buffers.v, v_slot), sums.weighted, C)
    if BY_PRODUCT:
        rounded_sum = warpgroup_mma_wait(0, deps=[start_adding(sums.rounded, weights, s.eighths)])
    else:
        rounded_sum = add_rounded(sums.rounded, weights)
    weighted = finish_weighing(pending, weights)
    release(s.rings.v, step)
    # A careful softmax's largest weight is a power of two, so its rounding needs no cancelling.
    divisor = total_of(rounded_sum if FIXED else sums.exact, sums.reference)
    return Sums(weighted, divisor, total_of(sums.exact, sums.reference) if C.exact_sums else divisor, sums.reference)


@gluon.jit
def log_total(sums, exponent, SOFTMAX: gl.constexpr, C: gl.constexpr):
    """The second of the statistics, beside `sums.reference`."""
    if SOFTMAX == CAREFUL:
        return normalisers(sums.exact, C.lift)[1]
    else:
        return normalisers(sums.exact)[1] - gl.fma(sums.reference, exponent, -_offset(sums.reference, exponent, C))
