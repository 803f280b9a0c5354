"""Each row's sum of P, kept as four partial sums so that no value crosses threads until the tile ends.

Under a fixed maximum a row's dominant P is not exactly 1, so rounding it makes an error. That cancels in the output
only if the sum holds it too. The backward pass recomputes P unrounded, and needs the sum of that. The tensor cores
could do the adding, but on a GeForce card they are what bounds the kernel.

Float16 `accumulation` rounds P itself, and never a dominant one. Nor does the online softmax, which is all that
runs under dropout. There the two sums are the same.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.half_sums import add_halves, widen
from attnproc_kernels.attention.mma.accumulation import as_left
from attnproc_kernels.attention.mma.tile import as_operand, by_row, zeros


class RowSums(NamedTuple):
    rounded: gl.tensor  # of P as the tensor cores see it
    exact: gl.tensor  # The compiler drops this where no statistics are stored.


@gluon.jit
def _partial_sums(x):
    return gl.sum(gl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _rounded_partial_sums(rounded, C: gl.constexpr):
    """Adding in pairs first is cheaper than widening every entry. In fours, its rounding shows on trained inputs.

    Even a pair loses the neighbour of a sink, which shows in the sink's dK. A GeForce card has the time to keep it, and
    a causal call must take the time, since language models have a sink in most heads.
    """
    return _partial_sums(widen(add_halves(rounded) if C.sums_in_pairs else rounded))


@gluon.jit
def empty(DTYPE: gl.constexpr, C: gl.constexpr):
    exact = gl.zeros_like(_partial_sums(zeros(C.subtile, C)))
    if C.float16_accumulation or C.dropout:
        return RowSums(exact, exact)
    else:
        return RowSums(gl.zeros_like(_rounded_partial_sums(as_operand(zeros(C.subtile, C), DTYPE, C), C)), exact)


@gluon.jit
def round_and_add(sums, p, DTYPE: gl.constexpr, C: gl.constexpr):
    """(the new sums, P as `accumulation` takes it)"""
    if C.float16_accumulation or C.dropout:
        added = sums.rounded + _partial_sums(p)
        return RowSums(added, added), as_left(p, DTYPE, C)
    else:
        rounded = as_operand(p, DTYPE, C)
        return RowSums(sums.rounded + _rounded_partial_sums(rounded, C), sums.exact + _partial_sums(p)), rounded


@gluon.jit
def add_weighted(sums, p, weight):
    """Under float16 accumulation."""
    added = gl.fma(_partial_sums(p), by_row(weight, sums.rounded), sums.rounded)
    return RowSums(added, added)


@gluon.jit
def times(sums, factor):
    return RowSums(sums.rounded * by_row(factor, sums.rounded), sums.exact * by_row(factor, sums.exact))


@gluon.jit
def infinite_from(sums, limit):
    """So that no later factor can hide that a sum was out of range."""
    return RowSums(gl.where(sums.rounded < limit, sums.rounded, float("inf")), sums.exact)


@gluon.jit
def total(partial_sums, like):
    return gl.convert_layout(gl.sum(partial_sums, 1), like.type.layout)
