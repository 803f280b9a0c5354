"""The sum of each query's weights, kept as four shares so that no value crosses threads until the tile ends.

Under a fixed softmax reference a row's dominant weight is not exactly 1, so rounding it makes an error. That cancels in
the output only if the sum holds it too. The backward pass rebuilds the weights unrounded, and needs their own sum.
The tensor cores could do the adding, but on a GeForce card they are what bounds the kernel.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.half_sums import add_halves, widen
from attnproc_kernels.attention.mma.tile import as_operand, by_row, zeros


class RowSums(NamedTuple):
    rounded: Any  # of the weights as the tensor cores see them
    exact: Any  # The compiler drops this where no statistics are stored.


@gluon.jit
def _shares(x):
    return gl.sum(gl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _rounded_shares(weights):
    """Adding in pairs first is cheaper than widening every weight. In fours, its rounding shows on trained inputs."""
    return _shares(widen(add_halves(weights)))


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
