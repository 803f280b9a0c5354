"""The forward pass's three softmaxes. Only the first is right for every input: `softmax_choice` picks the others.

ONLINE     keeps a running maximum, and subtracts it before scaling.
FIXED_MAX  keeps the first step's maximum, so it needs no more maxima, no rescaling, and only one fma a score.
           bfloat16 has float32's range. P starts far down in it, so it may grow by about 2^180.
           float16 ends at 2^16, but P is float32 until it is rounded. A warp that finds it too large raises its
           references and rescales what it has. P may grow by about 2^127 a step.
NO_MAX     is FIXED_MAX in bfloat16 where that fma would multiply by 1 and add 0. P is exp2(q.k).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.common.votes import reached_in_warp
from attnproc_kernels.attention.hopper.row_sums import partial_sums, peaks_of, total_of
from attnproc_kernels.attention.hopper.tile import times

ONLINE, FIXED_MAX, NO_MAX = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
# In bfloat16 the reference's own P lies this many octaves below 1.
_HEADROOM = gl.constexpr(60.0)
# Two of them add up to a finite float16.
_LARGEST_FLOAT16_P = gl.constexpr(32752.0)


class State(NamedTuple):
    """The row sums are partial ones until the main loop ends."""

    acc_o: gl.tensor
    rounded_sum: gl.tensor  # of P as the tensor cores see it
    row_sum: gl.tensor  # of P before rounding, which the backward pass recomputes
    row_ref: gl.tensor


@gluon.jit
def _exp2(x):
    """What `gl.exp2` ends as. That one first has LLVM inline a branch for each element, and so compiles slowly."""
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _offset(row_ref, scale_log2, C: gl.constexpr):
    """What the fixed-max softmax subtracts from score * scale_log2."""
    return gl.fma(row_ref, scale_log2, -C.max_offset if C.float16 else _HEADROOM)


@gluon.jit
def first_p(scores, row_max, scale_log2, softmax, C: gl.constexpr):
    """(P, row_ref). This is `p_of` for a softmax that is known only at run time."""
    row_ref = gl.where(softmax == NO_MAX, -_HEADROOM, finite_or_zero(row_max))
    before = gl.where(softmax == ONLINE, row_ref, 0.0)
    after = gl.where(softmax == ONLINE, C.max_offset, -_offset(row_ref, scale_log2, C))
    return _exp2(gl.fma(scores - before[:, None], scale_log2, after[:, None])), row_ref


@gluon.jit
def p_of(scores, row_ref, scale_log2, SOFTMAX: gl.constexpr, C: gl.constexpr):
    if SOFTMAX == ONLINE:
        return _exp2(gl.fma(scores - row_ref[:, None], scale_log2, C.max_offset))
    elif SOFTMAX == FIXED_MAX:
        return _exp2(gl.fma(scores, scale_log2, -_offset(row_ref, scale_log2, C)[:, None]))
    else:
        return _exp2(scores)


@gluon.jit
def exceeds_float16(p):
    """The answer is this warp's own."""
    return reached_in_warp(peaks_of(p), _LARGEST_FLOAT16_P)


@gluon.jit
def within_float16(p, too_large, state, scale_log2, C: gl.constexpr):
    """(p, state), under references that are raised if p is `too_large`. No product may be in flight."""
    if too_large:
        # Every row goes by its sum so far, and not by this step alone, so that the warp seldom comes here again.
        so_far = total_of(state.rounded_sum + partial_sums(p), state.row_ref)
        octaves = ((so_far.to(gl.int32, bitcast=True) >> 23) - 127).to(gl.float32) - C.max_offset
        # Past 2^126 the factor would be flushed to zero, and hide the overflow.
        raised = state.row_ref + gl.minimum(gl.maximum(octaves, 0.0), 120.0) / scale_log2
        row_scale = _exp2(_offset(state.row_ref, scale_log2, C) - _offset(raised, scale_log2, C))
        p, acc_o = times(p, row_scale), times(state.acc_o, row_scale)
        state = State(acc_o, times(state.rounded_sum, row_scale), times(state.row_sum, row_scale), raised)
    return p, state


@gluon.jit
def log_sum(state, scale_log2, is_online, C: gl.constexpr):
    """The second of the statistics, beside `state.row_ref`."""
    of_reference = gl.fma(state.row_ref, scale_log2, -_offset(state.row_ref, scale_log2, C))
    return normalisers(state.row_sum)[1] - gl.where(is_online, C.max_offset, of_reference)
