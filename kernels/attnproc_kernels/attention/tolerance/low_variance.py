"""Mark the low-variance outliers: tokens that lie far out in a direction in which their side hardly varies.

A query and a key that share such a direction can have a large score that nothing else predicts, though neither is far
from its centroid. They are found by the norm of x exp(-covariance). That filter passes only the directions of low
variance, and unlike whitening it needs no inverse: only squarings of a matrix.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import sides, tokens
from attnproc_kernels.attention.tolerance.ordering import OUTLIER, RANKS


@triton.jit
def _filtered_norms(x, mean, deviation, low_pass):
    filtered = tl.dot(sides.standardise(x, mean, deviation), low_pass)
    return tl.sqrt(tl.sum(filtered * filtered, 1))


@triton.jit
def make_filters(q, k, mask, moments, covariances, filters, filter_limits, params, C: tl.constexpr):
    """A side's filter, and the filtered norm beyond which a token is an outlier."""
    side, _ = tokens.locate(1)
    source, channels = sides.tokens_of(q, k, params, side), tl.arange(0, C.dim)
    mean, deviation = sides.load_moments(moments, side, C)
    # (1 - covariance / dim) ^ dim. The covariance's trace is dim, so no eigenvalue of the base is negative.
    covariance = sides.load_covariance(covariances, side, C).to(tl.float32)
    power = (tl.where(channels[:, None] == channels[None, :], 1.0, 0.0) - covariance * (1 / C.dim)).to(tl.float16)
    exponent = 1
    while exponent < C.dim:
        power, exponent = tl.dot(power, tl.trans(power)).to(tl.float16), 2 * exponent
    low_pass = power.to(filters.dtype.element_ty)
    tokens.store(tokens.of_plan(filters, side, C.dim, C), channels, low_pass, C)

    total = tl.zeros([C.step], tl.float32)
    squares, count = total, total
    for first in range(0, C.moment_samples, C.step):
        rows = tokens.sample(first + tl.arange(0, C.step), C.moment_samples, source.count, 3)
        x, valid = sides.load_valid(source, mask, params, side, rows, C)
        norms = tl.where(valid, _filtered_norms(x, mean, deviation, low_pass), 0.0)
        total, squares, count = total + norms, squares + norms * norms, count + valid.to(tl.float32)
    limit = sides.outlier_limit(tl.sum(total), tl.sum(squares), tl.maximum(tl.sum(count), 1.0), C)
    tl.store(filter_limits + side, limit + C.low_variance_margin)


@triton.jit
def mark_outliers(q, k, mask, moments, filters, filter_limits, ranks, params, C: tl.constexpr):
    """Overwrite their ranks, so that they are sorted among the other outliers."""
    side, block = tokens.locate(tl.cdiv(tl.maximum(params.queries, params.keys), C.block))
    source, limit = sides.tokens_of(q, k, params, side), tl.load(filter_limits + side)
    mean, deviation = sides.load_moments(moments, side, C)
    low_pass = tokens.load_unmasked(filters + side * C.dim * C.dim, tl.arange(0, C.dim), C)
    ranks += sides.first_token(params, side)
    rank = side.to(tl.int32) * RANKS + tl.where(side < params.all_heads, 0, OUTLIER)
    for first in range(0, C.block, C.step):
        rows = block * C.block + first + tl.arange(0, C.step)
        x, valid = sides.load_valid(source, mask, params, side, rows, C)
        tl.store(ranks + rows, rank, valid & (_filtered_norms(x, mean, deviation, low_pass) > limit))
