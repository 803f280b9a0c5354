"""Which softmax a tile is likely to need, going by its first step, and afterwards whether that one was right.

Each answer is the same for the whole warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.votes import any_in_warpgroup
from attnproc_kernels.attention.hopper.pipeline import uniform
from attnproc_kernels.attention.hopper.row_sums import total_of


@gluon.jit
def _any(flags, CONSUMER: gl.constexpr):
    return uniform(any_in_warpgroup(flags, CONSUMER)) != 0


@gluon.jit
def looks_small(maxima, scale_log2, CONSUMER: gl.constexpr):
    """Whether the scores need no maximum subtracted. A query that has seen no key yet says no."""
    return not _any((gl.abs(gl.max(maxima, 1)) >= 48) | (scale_log2 != 1), CONSUMER)


@gluon.jit
def looks_sharp(maxima, scale_log2, CONSUMER: gl.constexpr):
    """Whether a fixed maximum is likely to fail. A query that has seen no key yet says yes."""
    row_max = gl.max(maxima, 1)
    size, spread = gl.abs(row_max * scale_log2), (row_max - gl.min(maxima, 1)) * scale_log2
    # Large scores that lie close together do no harm, up to where the reference's own rounding would.
    return _any((size >= 128) & (spread >= 64) | (size >= 2**16), CONSUMER)


@gluon.jit
def stayed_in_range(state, CONSUMER: gl.constexpr, C: gl.constexpr):
    """Whether P did, under a fixed maximum or none. Every comparison fails on NaN."""
    size = total_of(gl.abs(state.acc_o), state.row_ref)
    sound = (state.rounded_sum < 2.0**120) & (state.row_sum < 2.0**120) & (size < float("inf"))
    if not C.float16:
        sound &= size > 2.0**-100  # In bfloat16, a small P times a tiny value can underflow.
    return not _any(sound == 0, CONSUMER)
