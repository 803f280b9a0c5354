"""Importance sampling of a head's queries, and exact attention for those that are drawn.

Evenly spaced probes miss the few queries that can hold a head's whole error. So every query gets an importance, from
something that is cheap to know of them all, and is drawn in proportion to it. Dividing a draw's error by its chance
keeps the estimate unbiased: a poor importance costs precision only. A NaN importance makes all the head's chances NaN.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.runtime.interpreter import loop

RUNS = tl.constexpr(16)
"""Programs that share a head's keys."""


@triton.jit
def _load(importances, layout, head, places):
    """None is zero, so that neither is their mean."""
    exists = places < layout.queries
    return tl.where(exists, tl.load(importances + tokens.first_query(layout, head) + places, exists, 0.0) + 1e-30, 0.0)


@triton.jit
def _chances(importances, mean, layout, head, places, C: tl.constexpr):
    chances = tl.fma(_load(importances, layout, head, places), (1 - C.evenly_drawn) / mean, C.evenly_drawn)
    return tl.where(places < layout.queries, chances, 0.0)


@triton.jit
def chances_of(importances, mean_importances, layout, head, places, C: tl.constexpr):
    """How many times likelier these queries are to be drawn than they would be in an even sample."""
    return _chances(importances, tl.load(mean_importances + head), layout, head, places, C)


@triton.jit
def draw_queries(importances, mean_importances, drawn, layout, C: tl.constexpr):
    """Lay the chances end to end, and find the query at each of some fixed points: first its row of `C.rows`."""
    head, _ = tokens.locate(1)
    block = tl.arange(0, C.step)[:, None] * C.rows + tl.arange(0, C.rows)[None, :]
    total = tl.zeros([C.step, C.rows], tl.float32)
    for first in loop(0, layout.queries, C.step * C.rows):
        total += _load(importances, layout, head, first + block)
    mean = tl.sum(total) / layout.queries
    tl.store(mean_importances + head, mean)

    draws = tl.arange(0, C.draws)
    points = tokens.sample(draws, C.draws, 2**22, 4).to(tl.float32) * 2.0**-22 * layout.queries
    starts, passed = tl.zeros([C.draws], tl.int32), tl.zeros([C.draws], tl.float32)
    reached = tl.zeros([], tl.float32)
    for first in loop(0, layout.queries, C.step * C.rows):
        sums = tl.sum(_chances(importances, mean, layout, head, first + block, C), 1)
        is_passed = (reached + tl.cumsum(sums, 0))[None, :] <= points[:, None]
        starts += tl.sum(tl.where(is_passed, C.rows, 0), 1)
        passed += tl.sum(tl.where(is_passed, sums[None, :], 0.0), 1)
        reached += tl.sum(sums)
    ends = tl.cumsum(_chances(importances, mean, layout, head, starts[:, None] + tl.arange(0, C.rows)[None, :], C), 1)
    places = starts + tl.sum((ends <= (points - passed)[:, None]).to(tl.int32), 1)
    tl.store(drawn + head * C.draws + draws, tl.minimum(places, layout.queries - 1))


@triton.jit
def run_of_keys(layout, run, C: tl.constexpr):
    """(first, end)"""
    length = tl.cdiv(layout.keys, RUNS * C.step) * C.step
    return run * length, tl.minimum((run + 1) * length, layout.keys)


@triton.jit
def attend(queries, exponent, keys, values, mask, outputs, log_totals, index, layout, head, run, C: tl.constexpr):
    """To one run of keys. `outputs` is [index, draws, runs, dim].

    v goes in halves of 64 channels: for a wider result, warps would split channels, not rows.
    """
    channels, total = tl.arange(0, 64)[None, :], tl.zeros([C.draws], tl.float32)
    low, highest = tl.zeros([C.draws, 64], tl.float32), total - float("inf")
    high = low
    start, end = run_of_keys(layout, run, C)
    for first in loop(start, end, C.step):
        some = first + tl.arange(0, C.step)
        exponents = tl.dot(queries, tl.trans(tokens.load(keys, some, C))).to(tl.float32) * exponent
        exponents = tl.where(tokens.is_kept(mask, layout, head, some)[None, :], exponents, float("-inf"))
        previous, highest = highest, tl.maximum(highest, tl.max(exponents, 1))
        shrink = tl.exp2(previous - finite_or_zero(highest))
        weights = tl.exp2(exponents - finite_or_zero(highest)[:, None])
        total, weights = total * shrink + tl.sum(weights, 1), weights.to(outputs.dtype.element_ty)
        pointers, exists = values.start + some[:, None] * values.stride + channels, (some < layout.keys)[:, None]
        low = tl.dot(weights, tl.load(pointers, exists, 0.0), low * shrink[:, None])
        if C.dim > 64:
            high = tl.dot(weights, tl.load(pointers + 64, exists, 0.0), high * shrink[:, None])

    entries, inverse = (index * C.draws + tl.arange(0, C.draws)) * RUNS + run, normalisers(total)[0][:, None]
    tl.store(outputs + entries[:, None] * C.dim + channels, (low * inverse).to(outputs.dtype.element_ty))
    if C.dim > 64:
        tl.store(outputs + entries[:, None] * C.dim + channels + 64, (high * inverse).to(outputs.dtype.element_ty))
    tl.store(log_totals + entries, highest + tl.log2(total))


@triton.jit
def merge_runs(outputs, log_totals, index, draw, C: tl.constexpr):
    """One draw's output."""
    index = index * C.draws + draw
    log_totals = tl.load(log_totals + index * RUNS + tl.arange(0, RUNS))
    weights = tl.exp2(log_totals - tl.max(log_totals))
    outputs = tokens.load_unmasked(outputs + index * RUNS * C.dim, tl.arange(0, RUNS), C)
    return tl.sum(outputs.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
