"""The online softmax of one tile, for every attention kernel and both passes. `problem` describes the statistics.

A softmax subtracts `row_ref` from each score only to keep the exponential in range: any reference gives the same
result. The online softmax takes the running maximum. Row quantities arrive shaped to broadcast against the tile.
"""

import triton
import triton.language as tl


@triton.jit
def finite_or_zero(row_max):
    """The reference of a row with this maximum. A row that has seen no key must not compute inf - inf."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def unnormalised_p(scores, row_ref, scale_log2, MAX_OFFSET: tl.constexpr = 0.0):
    """A score that equals the reference gets 2^MAX_OFFSET."""
    # Subtract first. As one fma, a score of 1e10 would leave a rounding error of 2^9 in the exponent.
    return tl.exp2(tl.fma(scores - row_ref, scale_log2, MAX_OFFSET))


@triton.jit
def rescaling(old_max, row_max, scale_log2):
    """(row_ref, row_scale): the reference under a new maximum, and the factor for what was summed under the old."""
    row_ref = finite_or_zero(row_max)
    return row_ref, unnormalised_p(old_max, row_ref, scale_log2)


@triton.jit
def normalisers(row_sum, MAX_OFFSET: tl.constexpr = 0.0):
    """(1 / row_sum, log_sum), or (0, +inf) for a query that sees no key."""
    inverse = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    return inverse, tl.where(row_sum == 0, float("inf"), tl.log2(row_sum) - MAX_OFFSET)


@triton.jit
def recompute_p(scores, row_ref, log_sum, scale_log2):
    """P, as the forward pass normalised it."""
    return tl.exp2(tl.fma(scores - row_ref, scale_log2, -log_sum))
