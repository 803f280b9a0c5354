"""Importance sampling of a head's queries, and split-KV attention for those that are drawn.

Evenly spaced probes miss the few queries that can hold a head's whole error. So every query gets an importance, from
something that is cheap to compute for them all, and is drawn in proportion to it. A query's density is its probability
relative to a uniform sample. Dividing a draw's error by its density keeps the estimate unbiased, so a poor importance
costs only precision. One NaN importance makes all the head's densities NaN.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.runtime.interpreter import loop

SPLITS = tl.constexpr(16)
"""Programs that share a head's keys."""


@triton.jit
def _load(importances, params, head, offs_m):
    """Every query's importance is made positive, so that their mean is too."""
    exists = offs_m < params.queries
    return tl.where(exists, tl.load(importances + tokens.first_query(params, head) + offs_m, exists, 0.0) + 1e-30, 0.0)


@triton.jit
def _densities(importances, mean, params, head, offs_m, C: tl.constexpr):
    densities = tl.fma(_load(importances, params, head, offs_m), (1 - C.uniform_share) / mean, C.uniform_share)
    return tl.where(offs_m < params.queries, densities, 0.0)


@triton.jit
def densities_of(importances, mean_importances, params, head, offs_m, C: tl.constexpr):
    return _densities(importances, tl.load(mean_importances + head), params, head, offs_m, C)


@triton.jit
def draw_queries(importances, mean_importances, drawn, params, C: tl.constexpr):
    """Invert the CDF at fixed, stratified points: first find each point's block of queries, then its query."""
    head, _ = tokens.locate(1)
    blocks = tl.arange(0, C.step)[:, None] * C.block + tl.arange(0, C.block)[None, :]
    total = tl.zeros([C.step, C.block], tl.float32)
    for first in loop(0, params.queries, C.step * C.block):
        total += _load(importances, params, head, first + blocks)
    mean = tl.sum(total) / params.queries
    tl.store(mean_importances + head, mean)

    draws = tl.arange(0, C.draws)
    points = tokens.sample(draws, C.draws, 2**22, 4).to(tl.float32) * 2.0**-22 * params.queries
    starts, start_cdf = tl.zeros([C.draws], tl.int32), tl.zeros([C.draws], tl.float32)
    running_sum = tl.zeros([], tl.float32)
    for first in loop(0, params.queries, C.step * C.block):
        sums = tl.sum(_densities(importances, mean, params, head, first + blocks, C), 1)
        is_before = (running_sum + tl.cumsum(sums, 0))[None, :] <= points[:, None]
        starts += tl.sum(tl.where(is_before, C.block, 0), 1)
        start_cdf += tl.sum(tl.where(is_before, sums[None, :], 0.0), 1)
        running_sum += tl.sum(sums)
    candidates = starts[:, None] + tl.arange(0, C.block)[None, :]
    block_cdf = tl.cumsum(_densities(importances, mean, params, head, candidates, C), 1)
    offs_m = starts + tl.sum((block_cdf <= (points - start_cdf)[:, None]).to(tl.int32), 1)
    tl.store(drawn + head * C.draws + draws, tl.minimum(offs_m, params.queries - 1))


@triton.jit
def split_range(params, split, C: tl.constexpr):
    """(a split's first key, the end of its keys)"""
    length = tl.cdiv(params.keys, SPLITS * C.step) * C.step
    return split * length, tl.minimum((split + 1) * length, params.keys)


@triton.jit
def attend(queries, scale_log2, keys, values, mask, split_o, split_lse, index, params, head, split, C: tl.constexpr):
    """Online softmax over one split of the keys. `split_o` is [index, draws, splits, dim].

    v is taken in halves of 64 channels, because for a wider result Triton's warps would divide the channels among
    them, and not the rows.
    """
    channels, row_sum = tl.arange(0, 64)[None, :], tl.zeros([C.draws], tl.float32)
    acc_low, row_max = tl.zeros([C.draws, 64], tl.float32), row_sum - float("inf")
    acc_high = acc_low
    start, end = split_range(params, split, C)
    for first in loop(start, end, C.step):
        offs_n = first + tl.arange(0, C.step)
        logits = tl.dot(queries, tl.trans(tokens.load(keys, offs_n, C))).to(tl.float32) * scale_log2
        logits = tl.where(tokens.is_valid_key(mask, params, head, offs_n)[None, :], logits, float("-inf"))
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(logits, 1))
        row_scale = tl.exp2(old_max - finite_or_zero(row_max))
        p = tl.exp2(logits - finite_or_zero(row_max)[:, None])
        row_sum, p = row_sum * row_scale + tl.sum(p, 1), p.to(split_o.dtype.element_ty)
        pointers, exists = values.start + offs_n[:, None] * values.stride + channels, (offs_n < params.keys)[:, None]
        acc_low = tl.dot(p, tl.load(pointers, exists, 0.0), acc_low * row_scale[:, None])
        if C.dim > 64:
            acc_high = tl.dot(p, tl.load(pointers + 64, exists, 0.0), acc_high * row_scale[:, None])

    entries, inverse = (index * C.draws + tl.arange(0, C.draws)) * SPLITS + split, normalisers(row_sum)[0][:, None]
    tl.store(split_o + entries[:, None] * C.dim + channels, (acc_low * inverse).to(split_o.dtype.element_ty))
    if C.dim > 64:
        tl.store(split_o + entries[:, None] * C.dim + channels + 64, (acc_high * inverse).to(split_o.dtype.element_ty))
    tl.store(split_lse + entries, row_max + tl.log2(row_sum))


@triton.jit
def combine_splits(split_o, split_lse, index, draw, C: tl.constexpr):
    """One draw's output."""
    index = index * C.draws + draw
    lse = tl.load(split_lse + index * SPLITS + tl.arange(0, SPLITS))
    shares = tl.exp2(lse - tl.max(lse))
    outputs = tokens.load_unmasked(split_o + index * SPLITS * C.dim, tl.arange(0, SPLITS), C)
    return tl.sum(outputs.to(tl.float32) * shares[:, None], 0) / tl.sum(shares)
