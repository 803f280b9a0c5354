"""Each row's sum of P, kept as [64, 8] partial sums so that no value crosses threads until the tile ends.

Under a fixed maximum a row's dominant P is not exactly 1, and its rounding error cancels only if the sum holds it too.
P is then added as the tensor cores see it: by `add_rounded`, or by the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnproc_kernels.attention.common.half_sums import add_halves, widen
from attnproc_kernels.attention.hopper.tile import WGMMA_M, as_operand, as_result

PARTIALS = gl.constexpr(8)
"""The narrowest wgmma result. Every eighth column of a wider one lies in the same thread."""


@gluon.jit
def partial_sums(p):
    return as_result(gl.sum(p.reshape([WGMMA_M, p.shape[1] // PARTIALS, PARTIALS]), 1))


@gluon.jit
def total_of(partials, like):
    return gl.convert_layout(gl.sum(partials, 1), like.type.layout)


@gluon.jit
def partial_maxima(scores):
    return as_result(gl.max(scores.reshape([WGMMA_M, scores.shape[1] // PARTIALS, PARTIALS]), 1))


@gluon.jit
def peaks_of(p):
    """`partial_maxima` of P. As integers, one instruction compares three."""
    bits = p.to(gl.int32, bitcast=True).reshape([WGMMA_M, p.shape[1] // PARTIALS, PARTIALS])
    return gl.max(bits, 1).to(gl.float32, bitcast=True)


@gluon.jit
def add_rounded(partials, p):
    """Adding in 16 bits first is cheaper than widening every entry. One more step, and its rounding would show."""
    pairs = add_halves(p)
    return partials + partial_sums(widen(add_halves(pairs) if p.dtype == gl.bfloat16 else pairs))


@gluon.jit
def new_eighths(DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    """The constant operand of `start_adding`."""
    eighths = gl.full([PARTIALS, COLUMNS], 1 / PARTIALS, DTYPE, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    return gl.allocate_shared_memory(DTYPE, [PARTIALS, COLUMNS], gl.NVMMASharedLayout(128, 16), eighths)


@gluon.jit
def start_adding(partials, p, eighths):
    """`add_rounded` as one more product, for a kernel whose tensor cores wait for the softmax."""
    return warpgroup_mma(as_operand(p, p.dtype, PARTIALS), eighths.permute((1, 0)), partials, is_async=True)
