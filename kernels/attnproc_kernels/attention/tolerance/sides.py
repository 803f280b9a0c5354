"""A side is one head's queries or one head's keys, with all heads' queries first. A sample gives its moments."""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.tokens import Tokens


@triton.jit
def first_place(layout, side):
    """In the one array that is sorted."""
    head = side % layout.all_heads
    return tl.where(side < layout.all_heads, tokens.first_query(layout, head), tokens.first_key(layout, head))


@triton.jit
def stray_limit(total, squares, count, C: tl.constexpr):
    """The distance beyond which a token strays, from the sums of a sample's distances and of their squares."""
    usual = total / count
    deviation = tl.sqrt(tl.maximum(squares / count - usual * usual, 0.0))
    return tl.minimum(usual * C.stray_ratio, usual + deviation * C.stray_deviations)


@triton.jit
def tokens_of(q, k, layout, side):
    head = side % layout.all_heads
    queries, keys = tokens.queries_of(q, layout, head), tokens.keys_of(k, layout.k, layout, head)
    if side < layout.all_heads:
        start, stride, count = queries
    else:
        start, stride, count = keys
    return Tokens(tl.multiple_of(start, 16), tl.multiple_of(stride, 8), count)


@triton.jit
def load_kept(x, mask, layout, side, rows, C: tl.constexpr):
    """(tokens, whether they count). Zeros for those that do not."""
    counts = rows < x.count
    if mask is not None:
        if side >= layout.all_heads:
            counts = tokens.is_kept(mask, layout, side - layout.all_heads, rows)
    return tokens.load(x, tl.where(counts, rows, x.count), C), counts


@triton.jit
def standardise(x, mean, deviation):
    return tl.fma(x.to(tl.float32), 1 / deviation, (mean / -deviation)[None, :]).to(x.dtype)


@triton.jit
def load_moments(moments, side, C: tl.constexpr):
    """(the mean, the standard deviation of a channel)"""
    moments += side * 2 * C.dim
    return tl.load(moments + tl.arange(0, C.dim)), tl.load(moments + C.dim)


@triton.jit
def load_covariance(covariances, side, C: tl.constexpr):
    """In units of the side's variance, so that float16 holds it."""
    return tokens.load(tokens.of_plan(covariances, side, C.dim, C), tl.arange(0, C.dim), C)


@triton.jit
def survey_tokens(q, k, mask, moments, covariances, centres, layout, C: tl.constexpr):
    """A side's mean, deviation and covariance, and its first centres."""
    side, _ = tokens.locate(1)
    x, channels = tokens_of(q, k, layout, side), tl.arange(0, C.dim)
    total, count = tl.zeros([C.step, C.dim], tl.float32), tl.zeros([C.step], tl.float32)
    for first in range(0, C.surveyed, C.step):
        rows = tokens.sample(first + tl.arange(0, C.step), C.surveyed, x.count, 0)
        some, counts = load_kept(x, mask, layout, side, rows, C)
        total, count = total + some.to(tl.float32), count + counts.to(tl.float32)
    count = tl.maximum(tl.sum(count), 1.0)
    mean = tl.sum(total, 0) / count

    products = tl.zeros([C.dim, C.dim], tl.float32)
    for first in range(0, C.surveyed, C.step):
        rows = tokens.sample(first + tl.arange(0, C.step), C.surveyed, x.count, 0)
        some, counts = load_kept(x, mask, layout, side, rows, C)
        centred = tl.where(counts[:, None], some.to(tl.float32) - mean[None, :], 0.0).to(some.dtype)
        products = tl.dot(tl.trans(centred), centred, products)
    variance = tl.sum(tl.where(channels[:, None] == channels[None, :], products, 0.0)) / (count * C.dim)
    variance += tl.sum(mean * mean) * (2.0**-20 / C.dim) + 1e-30  # Where tokens are all alike, rounding is no signal.
    tl.store(moments + side * 2 * C.dim + channels, mean)
    tl.store(moments + side * 2 * C.dim + C.dim, tl.sqrt(variance))
    tokens.store(tokens.of_plan(covariances, side, C.dim, C), channels, products * (1 / (count * variance)), C)

    cells = tl.arange(0, C.centres)
    drawn, is_drawn = load_kept(x, mask, layout, side, tokens.sample(cells, C.centres, x.count, 1), C)
    drawn = tl.where(is_drawn[:, None], standardise(drawn, mean, tl.sqrt(variance)), 0.0)
    tokens.store(tokens.of_plan(centres, side, C.centres, C), cells, drawn, C)
