"""Make strays of the tokens that lie far out in a direction where their side hardly varies.

A query and a key that share such a direction can give a score that nothing else foretells, though neither is far from
its centre. The measure is the norm of x exp(-covariance), a filter that needs no inverse: only squarings.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import sides, tokens
from attnproc_kernels.attention.tolerance.ordering import RANKS, STRAY


@triton.jit
def _oddness(x, mean, deviation, sieve):
    passed = tl.dot(sides.standardise(x, mean, deviation), sieve)
    return tl.sqrt(tl.sum(passed * passed, 1))


@triton.jit
def make_sieves(q, k, mask, moments, covariances, sieves, sieve_limits, layout, C: tl.constexpr):
    side, _ = tokens.locate(1)
    x, channels = sides.tokens_of(q, k, layout, side), tl.arange(0, C.dim)
    mean, deviation = sides.load_moments(moments, side, C)
    # (1 - covariance / dim) ^ dim. The covariance's trace is dim, so no eigenvalue of the base is negative.
    covariance = sides.load_covariance(covariances, side, C).to(tl.float32)
    power = (tl.where(channels[:, None] == channels[None, :], 1.0, 0.0) - covariance * (1 / C.dim)).to(tl.float16)
    exponent = 1
    while exponent < C.dim:
        power, exponent = tl.dot(power, tl.trans(power)).to(tl.float16), 2 * exponent
    sieve = power.to(sieves.dtype.element_ty)
    tokens.store(tokens.of_plan(sieves, side, C.dim, C), channels, sieve, C)

    total = tl.zeros([C.step], tl.float32)
    squares, count = total, total
    for first in range(0, C.surveyed, C.step):
        rows = tokens.sample(first + tl.arange(0, C.step), C.surveyed, x.count, 3)
        some, counts = sides.load_kept(x, mask, layout, side, rows, C)
        oddness = tl.where(counts, _oddness(some, mean, deviation, sieve), 0.0)
        total, squares, count = total + oddness, squares + oddness * oddness, count + counts.to(tl.float32)
    limit = sides.stray_limit(tl.sum(total), tl.sum(squares), tl.maximum(tl.sum(count), 1.0), C)
    tl.store(sieve_limits + side, limit + C.least_oddness)


@triton.jit
def mark_outliers(q, k, mask, moments, sieves, sieve_limits, ranks, layout, C: tl.constexpr):
    side, part = tokens.locate(tl.cdiv(tl.maximum(layout.queries, layout.keys), C.rows))
    x, limit = sides.tokens_of(q, k, layout, side), tl.load(sieve_limits + side)
    mean, deviation = sides.load_moments(moments, side, C)
    sieve = tokens.load_unmasked(sieves + side * C.dim * C.dim, tl.arange(0, C.dim), C)
    ranks += sides.first_place(layout, side)
    rank = side.to(tl.int32) * RANKS + tl.where(side < layout.all_heads, 0, STRAY)
    for first in range(0, C.rows, C.step):
        rows = part * C.rows + first + tl.arange(0, C.step)
        some, counts = sides.load_kept(x, mask, layout, side, rows, C)
        tl.store(ranks + rows, rank, counts & (_oddness(some, mean, deviation, sieve) > limit))
