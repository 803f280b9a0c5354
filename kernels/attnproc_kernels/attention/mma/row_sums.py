"""The sum of each query's weights, kept as four shares so that no value crosses threads until the tile ends.

Under a fixed softmax reference a row's dominant weight is not exactly 1, so rounding it makes an error. That cancels in
the output only if the sum holds it too. The backward pass rebuilds the weights unrounded, and needs their own sum.
The tensor cores could do the adding, but on a GeForce card they are what bounds the kernel.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.mma.tile import as_operand, by_row, zeros

# Two sums an instruction. Before Hopper, bfloat16 has an fma but no add.
_ADD_FLOAT16 = gl.constexpr("add.rn.f16x2 $0, $1, $2;")
_ADD_BFLOAT16 = gl.constexpr("{ .reg .b32 ones; mov.b32 ones, 0x3f803f80; fma.rn.bf16x2 $0, $1, ones, $2; }")
# Two instructions a pair, where `.to` takes three or four.
_WIDEN_BFLOAT16 = gl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")
# These share a predicate, in a scope that the first opens and the last closes.
_OPEN = gl.constexpr("{ .reg .pred seen; setp.ne.u32 seen, 0, 0; mov.b32 $0, 0;")
_SEE_OVERFLOW = gl.constexpr("setp.geu.or.f32 seen, $1, 0f7F800000, seen; mov.b32 $0, 0;")
_VOTE = gl.constexpr("vote.sync.any.pred seen, seen, -1; selp.b32 $0, 1, 0, seen; }")


class RowSums(NamedTuple):
    rounded: Any  # of the weights as the tensor cores see them
    exact: Any  # The compiler drops this where no statistics are stored.


@gluon.jit
def _add_halves(x):
    """[rows, n] to [rows, n / 2]"""
    left, right = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)).split()
    return gl.inline_asm_elementwise(
        _ADD_FLOAT16 if x.dtype == gl.float16 else _ADD_BFLOAT16, "=r,r,r", [left, right], x.dtype, True, 2
    )


@gluon.jit
def _widen(x):
    if x.dtype == gl.float16:
        return x.to(gl.float32)
    else:
        return gl.inline_asm_elementwise(_WIDEN_BFLOAT16, "=r,=r,r", [x], gl.float32, True, 2)


@gluon.jit
def _shares(x):
    return gl.sum(gl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _rounded_shares(weights):
    """Adding in pairs first is cheaper than widening every weight. In fours, its rounding shows on trained inputs."""
    return _shares(_widen(_add_halves(weights)))


@gluon.jit
def empty(DTYPE: gl.constexpr, C: gl.constexpr):
    nothing = zeros(C.step, C)
    return RowSums(gl.zeros_like(_rounded_shares(as_operand(nothing, DTYPE, C))), gl.zeros_like(_shares(nothing)))


@gluon.jit
def round_and_add(sums, exact, DTYPE: gl.constexpr, C: gl.constexpr):
    """(the new sums, the weights as an operand)"""
    weights = as_operand(exact, DTYPE, C)
    return RowSums(sums.rounded + _rounded_shares(weights), sums.exact + _shares(exact)), weights


@gluon.jit
def times(sums, factor):
    return RowSums(sums.rounded * by_row(factor, sums.rounded), sums.exact * by_row(factor, sums.exact))


@gluon.jit
def infinite_from(sums, limit):
    """So that no later factor can hide that a sum was out of range."""
    return RowSums(gl.where(sums.rounded < limit, sums.rounded, float("inf")), sums.exact)


@gluon.jit
def total(shares, like):
    return gl.convert_layout(gl.sum(shares, 1), like.type.layout)


@gluon.jit
def overflowed_in_warp(sums):
    """Whether any of this warp's shares is infinite or NaN. Other warps may answer otherwise, and branch otherwise.

    Triton's own way from a tile to a scalar serves only a whole block, through shared memory and two barriers.
    """
    gl.inline_asm_elementwise(_OPEN, "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise(_SEE_OVERFLOW, "=r,f", [sums.rounded], gl.int32, False, 1)
    return gl.inline_asm_elementwise(_VOTE, "=r", [], gl.int32, False, 1) != 0
