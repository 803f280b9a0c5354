"""The softmax of one tile and its derivative, for every attention kernel. `problem` describes the row statistics.

`exponent` is unit * log2(e). Row quantities arrive already shaped to broadcast against the tile.
"""

import triton
import triton.language as tl


@triton.jit
def finite_or_zero(highest):
    """A reference for a row whose highest score is `highest`. A row that has seen no key must not compute inf - inf."""
    return tl.where(highest == float("-inf"), 0.0, highest)


@triton.jit
def relative_weights(scores, reference, exponent, LIFT: tl.constexpr = 0.0):
    """The reference's own weight is 2^LIFT."""
    # Subtract first. As one fma, a score of 1e10 would leave a rounding error of 2^9 in the exponent.
    return tl.exp2(tl.fma(scores - reference, exponent, LIFT))


@triton.jit
def normalisers(total, LIFT: tl.constexpr = 0.0):
    """(1 / total, log2 of the total without the weights' lift); (0, +inf) for a query that sees no key."""
    return tl.where(total == 0, 0.0, 1 / total), tl.where(total == 0, float("inf"), tl.log2(total) - LIFT)


@triton.jit
def final_weights(scores, reference, log_total, exponent):
    """P, as the forward pass normalised it."""
    return tl.exp2(tl.fma(scores - reference, exponent, -log_total))


@triton.jit
def score_gradients(weights, d_weights, delta):
    """dS = P * (dP - delta), where dP = dO V^T and delta = rowsum(dO * O)."""
    return weights * (d_weights - delta)
