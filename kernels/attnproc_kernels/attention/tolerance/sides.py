"""The mean and covariance of each side, estimated from a sample of its tokens.

A side is one head's queries or one head's keys. Sides are numbered with all heads' queries first.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.tokens import Tokens


@triton.jit
def first_token(params, side):
    """Where a side starts in the one array that is sorted."""
    head = side % params.all_heads
    return tl.where(side < params.all_heads, tokens.first_query(params, head), tokens.first_key(params, head))


@triton.jit
def outlier_limit(total, squares, count, C: tl.constexpr):
    """The distance beyond which a token is an outlier, from the sums of a sample's distances and of their squares."""
    mean = total / count
    deviation = tl.sqrt(tl.maximum(squares / count - mean * mean, 0.0))
    return tl.minimum(mean * C.outlier_ratio, mean + deviation * C.outlier_deviations)


@triton.jit
def tokens_of(q, k, params, side):
    head = side % params.all_heads
    queries, keys = tokens.queries_of(q, params, head), tokens.keys_of(k, params.k, params, head)
    if side < params.all_heads:
        start, stride, count = queries
    else:
        start, stride, count = keys
    return Tokens(tl.multiple_of(start, 16), tl.multiple_of(stride, 8), count)


@triton.jit
def load_valid(source, mask, params, side, rows, C: tl.constexpr):
    """(tokens, whether each exists and is not masked). The others read as zeros."""
    valid = rows < source.count
    if mask is not None:
        if side >= params.all_heads:
            valid = tokens.is_valid_key(mask, params, side - params.all_heads, rows)
    return tokens.load(source, tl.where(valid, rows, source.count), C), valid


@triton.jit
def standardise(x, mean, deviation):
    return tl.fma(x.to(tl.float32), 1 / deviation, (mean / -deviation)[None, :]).to(x.dtype)


@triton.jit
def load_moments(moments, side, C: tl.constexpr):
    """(the mean, one standard deviation for all channels)"""
    moments += side * 2 * C.dim
    return tl.load(moments + tl.arange(0, C.dim)), tl.load(moments + C.dim)


@triton.jit
def load_covariance(covariances, side, C: tl.constexpr):
    """It is in units of the side's variance, so that float16 holds it."""
    return tokens.load(tokens.of_plan(covariances, side, C.dim, C), tl.arange(0, C.dim), C)


@triton.jit
def token_moments(q, k, mask, moments, covariances, centroids, params, C: tl.constexpr):
    """A side's mean, standard deviation and covariance, and its initial centroids for k-means."""
    side, _ = tokens.locate(1)
    source, channels = tokens_of(q, k, params, side), tl.arange(0, C.dim)
    total, count = tl.zeros([C.step, C.dim], tl.float32), tl.zeros([C.step], tl.float32)
    for first in range(0, C.moment_samples, C.step):
        rows = tokens.sample(first + tl.arange(0, C.step), C.moment_samples, source.count, 0)
        x, valid = load_valid(source, mask, params, side, rows, C)
        total, count = total + x.to(tl.float32), count + valid.to(tl.float32)
    count = tl.maximum(tl.sum(count), 1.0)
    mean = tl.sum(total, 0) / count

    products = tl.zeros([C.dim, C.dim], tl.float32)
    for first in range(0, C.moment_samples, C.step):
        rows = tokens.sample(first + tl.arange(0, C.step), C.moment_samples, source.count, 0)
        x, valid = load_valid(source, mask, params, side, rows, C)
        centred = tl.where(valid[:, None], x.to(tl.float32) - mean[None, :], 0.0).to(x.dtype)
        products = tl.dot(tl.trans(centred), centred, products)
    variance = tl.sum(tl.where(channels[:, None] == channels[None, :], products, 0.0)) / (count * C.dim)
    # Where all tokens are equal, this floor keeps rounding errors from passing for variance.
    variance += tl.sum(mean * mean) * (2.0**-20 / C.dim) + 1e-30
    tl.store(moments + side * 2 * C.dim + channels, mean)
    tl.store(moments + side * 2 * C.dim + C.dim, tl.sqrt(variance))
    tokens.store(tokens.of_plan(covariances, side, C.dim, C), channels, products * (1 / (count * variance)), C)

    clusters = tl.arange(0, C.centroids)
    seeds, is_seed = load_valid(source, mask, params, side, tokens.sample(clusters, C.centroids, source.count, 1), C)
    seeds = tl.where(is_seed[:, None], standardise(seeds, mean, tl.sqrt(variance)), 0.0)
    tokens.store(tokens.of_plan(centroids, side, C.centroids, C), clusters, seeds, C)
