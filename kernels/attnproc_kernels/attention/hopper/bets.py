"""Which softmax of `sweep` a tile is likely to get away with, by its first turn, and afterwards whether it did.

Each answer is the same for the whole warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.votes import any_in_group
from attnproc_kernels.attention.hopper.pipeline import uniform
from attnproc_kernels.attention.hopper.row_sums import total_of


@gluon.jit
def _any(flags, GROUP: gl.constexpr):
    return uniform(any_in_group(flags, GROUP)) != 0


@gluon.jit
def looks_small(maxima, exponent, GROUP: gl.constexpr):
    """Whether the scores can be exponents as they are. A query that has seen no key yet says no."""
    return not _any((gl.abs(gl.max(maxima, 1)) >= 48) | (exponent != 1), GROUP)


@gluon.jit
def looks_sharp(maxima, exponent, GROUP: gl.constexpr):
    """Whether a fixed reference is a bad bet. A query that has seen no key yet says yes."""
    highest = gl.max(maxima, 1)
    size, spread = gl.abs(highest * exponent), (highest - gl.min(maxima, 1)) * exponent
    # Large scores that lie close together do no harm, up to where the reference's own rounding would.
    return _any((size >= 128) & (spread >= 64) | (size >= 2**16), GROUP)


@gluon.jit
def is_trustworthy(sums, GROUP: gl.constexpr, C: gl.constexpr):
    """Whether the weights stayed in range under a fixed reference. Every comparison fails on NaN."""
    size = total_of(gl.abs(sums.weighted), sums.reference)
    sound = (sums.rounded < 2.0**120) & (sums.exact < 2.0**120) & (size < float("inf"))
    if not C.float16:
        sound &= size > 2.0**-100  # bfloat16's small weights can underflow beside tiny values.
    return not _any(sound == 0, GROUP)
