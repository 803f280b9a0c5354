"""The sum of each query's weights, kept as [64, 8] shares so that no value crosses threads until the tile ends.

Under a fixed softmax reference a row's dominant weight is not exactly 1, and its rounding error cancels only if the sum
holds it too. The weights are then added as the tensor cores see them: by `add_rounded`, or by the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnproc_kernels.attention.common.half_sums import add_halves, widen
from attnproc_kernels.attention.hopper.tile import ROWS, as_operand, as_result

SHARES = gl.constexpr(8)
"""The narrowest wgmma result. Every eighth column of a wider one lies in the same thread."""


@gluon.jit
def shares_of(weights):
    shares = gl.sum(weights.reshape([ROWS, weights.shape[1] // SHARES, SHARES]), 1)
    return as_result(shares)


@gluon.jit
def total_of(shares, like):
    return gl.convert_layout(gl.sum(shares, 1), like.type.layout)


@gluon.jit
def maxima_of(scores):
    """The highest score of each share."""
    maxima = gl.max(scores.reshape([ROWS, scores.shape[1] // SHARES, SHARES]), 1)
    return as_result(maxima)


@gluon.jit
def peaks_of(weights):
    """The largest weight of each share. As integers, one instruction compares three."""
    bits = weights.to(gl.int32, bitcast=True).reshape([ROWS, weights.shape[1] // SHARES, SHARES])
    return gl.max(bits, 1).to(gl.float32, bitcast=True)


@gluon.jit
def add_rounded(shares, weights):
    """Adding in 16 bits first is cheaper than widening every weight. One more step, and its rounding would show."""
    pairs = add_halves(weights)
    return shares + shares_of(widen(add_halves(pairs) if weights.dtype == gl.bfloat16 else pairs))


@gluon.jit
def new_eighths(DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    """The constant operand of `start_adding`."""
    eighths = gl.full([SHARES, COLUMNS], 1 / SHARES, DTYPE, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    return gl.allocate_shared_memory(DTYPE, [SHARES, COLUMNS], gl.NVMMASharedLayout(128, 16), eighths)


@gluon.jit
def start_adding(shares, weights, eighths):
    """`add_rounded` as one more product, for a kernel whose tensor cores wait for the softmax."""
    return warpgroup_mma(as_operand(weights, weights.dtype, SHARES), eighths.permute((1, 0)), shares, is_async=True)
