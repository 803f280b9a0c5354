"""q and k in 8 bits, and the error that this makes on a sample of the queries.

    k = middle + unit * k8, by channel            q * unit = step * q8, by query

q . middle is the same for all of a query's keys, so the softmax does not see it, and a score is step * q8 . k8.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.runtime.interpreter import loop

RUNS = tl.constexpr(16)
"""Programs that share a head's keys."""


@triton.jit
def to_int8(x):
    """The nearest. A float32 with 23 bits above the point has none below, so the sum's last byte is that number."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def step_of(largest, sum_of_zeros):
    """A query's step, from its largest channel. That maximum passes over a NaN, and the sum of channel * 0 does not."""
    return tl.maximum(largest, 1e-30) / 127 + sum_of_zeros


@triton.jit
def _run_of_keys(layout, run, C: tl.constexpr):
    """(first, end)"""
    length = tl.cdiv(layout.keys, RUNS * C.step) * C.step
    return run * length, tl.minimum((run + 1) * length, layout.keys)


@triton.jit
def find_ranges(k, mask, ranges, layout, C: tl.constexpr):
    """Each channel's least and greatest value in a run of keys."""
    head, run = tokens.locate(RUNS)
    start, end = _run_of_keys(layout, run, C)
    least = tl.full([C.step, C.dim], float("inf"), tl.float32)
    greatest = -least
    for first in loop(start, end, C.step, num_stages=4):
        rows = first + tl.arange(0, C.step)
        keys = tokens.load(tokens.keys_of(k, layout.k, layout, head), rows, C).to(tl.float32)
        kept = tokens.is_kept(mask, layout, head, rows)[:, None]
        least = tl.where(kept, tl.minimum(least, keys), least)
        greatest = tl.where(kept, tl.maximum(greatest, keys), greatest)
    ranges += (head * 2 * RUNS + run) * C.dim + tl.arange(0, C.dim)
    tl.store(ranges, tl.min(least, 0))
    tl.store(ranges + RUNS * C.dim, tl.max(greatest, 0))


@triton.jit
def round_keys(k, ranges, k8, grid, layout, C: tl.constexpr):
    """`grid` is [heads, (middle, unit), dim]. What becomes of a masked key does not matter."""
    head, part = tokens.locate(tl.cdiv(layout.keys, C.rows))
    least = tl.min(tokens.load_unmasked(ranges + 2 * head * RUNS * C.dim, tl.arange(0, RUNS), C), 0)
    greatest = tl.max(tokens.load_unmasked(ranges + (2 * head + 1) * RUNS * C.dim, tl.arange(0, RUNS), C), 0)
    middle, unit = (least + greatest) / 2, tl.maximum((greatest - least) / 254, 1e-30)
    if part == 0:
        tl.store(grid + 2 * head * C.dim + tl.arange(0, C.dim), middle)
        tl.store(grid + (2 * head + 1) * C.dim + tl.arange(0, C.dim), unit)
    for first in tl.static_range(0, C.rows, C.step):
        rows = part * C.rows + first + tl.arange(0, C.step)
        keys = tokens.load(tokens.keys_of(k, layout.k, layout, head), rows, C).to(tl.float32)
        whole = to_int8((keys - middle[None, :]) * (1 / unit)[None, :])
        tokens.store(tokens.of_plan(k8, head, layout.keys, C), rows, whole, C)


@triton.jit
def _attend(queries, exponent, keys, values, mask, outputs, log_totals, layout, head, run, C: tl.constexpr):
    """To one run of keys. v goes in halves of 64 channels: for a wider result, warps would split channels, not rows."""
    channels, total = tl.arange(0, 64)[None, :], tl.zeros([C.rounding_probes], tl.float32)
    low, highest = tl.zeros([C.rounding_probes, 64], tl.float32), total - float("inf")
    high = low
    start, end = _run_of_keys(layout, run, C)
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

    entries, inverse = tl.arange(0, C.rounding_probes) * 2 * RUNS, normalisers(total)[0][:, None]
    tl.store(outputs + entries[:, None] * C.dim + channels, (low * inverse).to(outputs.dtype.element_ty))
    if C.dim > 64:
        tl.store(outputs + entries[:, None] * C.dim + channels + 64, (high * inverse).to(outputs.dtype.element_ty))
    tl.store(log_totals + entries, highest + tl.log2(total))


@triton.jit
def probe_rounding(q, k, v, mask, k8, grid, outputs, log_totals, layout, C: tl.constexpr):
    """`outputs` is [heads, probes, (exact, rounded), runs, dim]."""
    head, part = tokens.locate(2 * RUNS)
    run, is_rounded = part // 2, part % 2
    rows = tokens.sample(tl.arange(0, C.rounding_probes), C.rounding_probes, layout.queries, 0)
    queries = tokens.load(tokens.queries_of(q, layout, head), rows, C)
    values, entry = tokens.keys_of(v, layout.v, layout, head), (head * C.rounding_probes * 2 + is_rounded) * RUNS + run
    outputs, log_totals = outputs + entry * C.dim, log_totals + entry
    if is_rounded:
        scaled = queries.to(tl.float32) * tl.load(grid + (2 * head + 1) * C.dim + tl.arange(0, C.dim))[None, :]
        step = step_of(tl.max(tl.abs(scaled), 1), tl.sum(scaled * 0, 1))[:, None]
        q8, rounded = to_int8(scaled * (1 / step)), tokens.of_plan(k8, head, layout.keys, C)
        _attend(q8, step * layout.exponent, rounded, values, mask, outputs, log_totals, layout, head, run, C)
    else:
        keys = tokens.keys_of(k, layout.k, layout, head)
        _attend(queries, layout.exponent, keys, values, mask, outputs, log_totals, layout, head, run, C)


@triton.jit
def _merge_runs(outputs, log_totals, index, C: tl.constexpr):
    log_totals = tl.load(log_totals + index * RUNS + tl.arange(0, RUNS))
    weights = tl.exp2(log_totals - tl.max(log_totals))
    outputs = tokens.load_unmasked(outputs + index * RUNS * C.dim, tl.arange(0, RUNS), C)
    return tl.sum(outputs.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)


@triton.jit
def price_rounding(q, grid, outputs, log_totals, rounding_errors, rounding_norms, layout, C: tl.constexpr):
    """One probe's squared error, and its squared norm."""
    head, probe = tokens.locate(C.rounding_probes)
    index, channels = head * C.rounding_probes + probe, tl.arange(0, C.dim)
    exact, rounded = _merge_runs(outputs, log_totals, 2 * index, C), _merge_runs(outputs, log_totals, 2 * index + 1, C)
    queries = tokens.queries_of(q, layout, head)
    query = tl.load(
        queries.start + tokens.sample(probe, C.rounding_probes, queries.count, 0) * queries.stride + channels
    )
    largest = tl.max(tl.abs(query.to(tl.float32) * tl.load(grid + (2 * head + 1) * C.dim + channels)))
    # How far rounding moves the score of a key that lies at the end of every channel's range.
    blur = largest * layout.exponent * tokens.LN_2 * (C.dim / 12) ** 0.5
    error = tl.where(
        blur <= layout.tolerance * C.most_blur, tl.sum((rounded - exact) * (rounded - exact)), float("inf")
    )
    tl.store(rounding_errors + index, error)
    tl.store(rounding_norms + index, tl.sum(exact * exact))
