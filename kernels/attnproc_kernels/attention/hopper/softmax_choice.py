"""Which softmax a tile is likely to need, going by its first step, and afterwards whether that one was right.

Each answer is the same for the whole warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.votes import any_in_warpgroup
from attnproc_kernels.attention.hopper.pipeline import uniform
from attnproc_kernels.attention.hopper.row_sums import total_of
from attnproc_kernels.attention.hopper.softmax import FIXED_MAX, NO_MAX, ONLINE


@gluon.jit
def _any(flags, consumer):
    return uniform(any_in_warpgroup(flags, consumer)) != 0


@gluon.jit
def _looks_small(maxima, scale_log2, consumer):
    """Whether the scores need no maximum subtracted. A query that has seen no key yet says no."""
    return not _any((gl.abs(gl.max(maxima, 1)) >= 48) | (scale_log2 != 1), consumer)


@gluon.jit
def _looks_sharp(maxima, scale_log2, consumer):
    """Whether a fixed maximum is likely to fail. A query that has seen no key yet says yes."""
    row_max = gl.max(maxima, 1)
    size, spread = gl.abs(row_max * scale_log2), (row_max - gl.min(maxima, 1)) * scale_log2
    # Large scores that lie close together do no harm, up to where the reference's own rounding would.
    return _any((size >= 128) & (spread >= 64) | (size >= 2**16), consumer)


@gluon.jit
def choose_softmax(maxima, scale_log2, wary, consumer, C: gl.constexpr):
    """A consumer is `wary` once one of its tiles has failed."""
    if C.always_online or wary:
        softmax = gl.to_tensor(ONLINE)
    elif C.base_two and _looks_small(maxima, scale_log2, consumer):
        softmax = gl.to_tensor(NO_MAX)
    else:
        softmax = gl.where(_looks_sharp(maxima, scale_log2, consumer), ONLINE, FIXED_MAX)
    return softmax


@gluon.jit
def stayed_in_range(state, consumer, C: gl.constexpr):
    """Whether P did, under a fixed maximum or none. Every comparison fails on NaN."""
    size = total_of(gl.abs(state.acc_o), state.row_ref)
    sound = (state.rounded_sum < 2.0**120) & (state.row_sum < 2.0**120) & (size < float("inf"))
    if not C.float16:
        sound &= size > 2.0**-100  # In bfloat16, a small P times a tiny value can underflow.
    return not _any(sound == 0, consumer)
