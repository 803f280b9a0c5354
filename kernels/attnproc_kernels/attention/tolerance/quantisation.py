"""q and k in 8 bits, and the error that this makes on queries that are drawn by their norms.

    k = middle + unit * k8, by channel            q * unit = step * q8, by query

q . middle is the same for all of a query's keys, so the softmax does not see it, and a score is step * q8 . k8.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import draws, tokens
from attnproc_kernels.attention.tolerance.draws import RUNS
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def to_int8(x):
    """The nearest. A float32 with 23 bits above the point has none below, so the sum's last byte is that number."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def step_of(largest):
    """A query's step, from its largest channel. It is finite: a head with a NaN query is not rounded."""
    return tl.maximum(largest, 1e-30) / 127


@triton.jit
def find_ranges(k, mask, ranges, layout, C: tl.constexpr):
    """`ranges` is [heads, (least, greatest, sum, count), runs, dim], of each channel in a run of keys."""
    head, run = tokens.locate(RUNS)
    start, end = draws.run_of_keys(layout, run, C)
    least = tl.full([C.step, C.dim], float("inf"), tl.float32)
    greatest, total, count = -least, tl.zeros([C.step, C.dim], tl.float32), tl.zeros([C.step, 1], tl.float32)
    for first in loop(start, end, C.step, num_stages=4):
        rows = first + tl.arange(0, C.step)
        keys = tokens.load(tokens.keys_of(k, layout.k, layout, head), rows, C).to(tl.float32)
        kept = tokens.is_kept(mask, layout, head, rows)[:, None]
        least = tl.where(kept, tl.minimum(least, keys), least)
        greatest = tl.where(kept, tl.maximum(greatest, keys), greatest)
        total, count = total + tl.where(kept, keys, 0.0), count + kept.to(tl.float32)
    ranges += (head * 4 * RUNS + run) * C.dim + tl.arange(0, C.dim)
    tl.store(ranges, tl.min(least, 0))
    tl.store(ranges + RUNS * C.dim, tl.max(greatest, 0))
    tl.store(ranges + 2 * RUNS * C.dim, tl.sum(total, 0))
    tl.store(ranges + 3 * RUNS * C.dim, tl.sum(count))


@triton.jit
def _of_runs(ranges, head, WHICH: tl.constexpr, C: tl.constexpr):
    return tokens.load_unmasked(ranges + (4 * head + WHICH) * RUNS * C.dim, tl.arange(0, RUNS), C)


@triton.jit
def quantise_keys(k, mask, ranges, k8, grid, reaches, layout, C: tl.constexpr):
    """`grid` is [heads, (middle, unit), dim]. What becomes of a masked key does not matter.

    `reaches` has for each tile how far its farthest key lies from the mean, in halves of a channel's range.
    """
    head, tile = tokens.locate(tl.cdiv(layout.keys, C.tile))
    least, greatest = tl.min(_of_runs(ranges, head, 0, C), 0), tl.max(_of_runs(ranges, head, 1, C), 0)
    middle, unit = (least + greatest) / 2, tl.maximum((greatest - least) / 254, 1e-30)
    mean = tl.sum(_of_runs(ranges, head, 2, C), 0) / tl.sum(_of_runs(ranges, head, 3, C), 0)
    mean = (tl.minimum(tl.maximum(mean, least), greatest) - middle) / unit  # Its rounding can exceed a narrow range.
    if tile == 0:
        tl.store(grid + 2 * head * C.dim + tl.arange(0, C.dim), middle)
        tl.store(grid + (2 * head + 1) * C.dim + tl.arange(0, C.dim), unit)
    squares = tl.zeros([C.step], tl.float32)
    for first in tl.static_range(0, C.tile, C.step):
        rows = tile * C.tile + first + tl.arange(0, C.step)
        keys = tokens.load(tokens.keys_of(k, layout.k, layout, head), rows, C).to(tl.float32)
        keys = (keys - middle[None, :]) * (1 / unit)[None, :]
        tokens.store(tokens.of_plan(k8, head, layout.keys, C), rows, to_int8(keys), C)
        apart = tl.where(tokens.is_kept(mask, layout, head, rows)[:, None], keys - mean[None, :], 0.0)
        squares = tl.maximum(squares, tl.sum(apart * apart, 1))
    tl.store(reaches + tl.program_id(0), tl.sqrt(tl.max(squares) / C.dim) / 127)


@triton.jit
def _most_blur(reaches, layout, head, C: tl.constexpr):
    tiles, reach = tl.cdiv(layout.keys, C.tile), tl.full([256], C.usual_reach, tl.float32)
    for first in loop(0, tiles, 256):
        some = first + tl.arange(0, 256)
        reach = tl.maximum(reach, tl.load(reaches + head * tiles + some, some < tiles, 0.0))
    nearness = C.usual_reach / tl.max(reach)
    return layout.tolerance * C.most_blur * nearness * nearness * nearness


@triton.jit
def _in_units(queries, grid, head, C: tl.constexpr):
    return queries.to(tl.float32) * tl.load(grid + (2 * head + 1) * C.dim + tl.arange(0, C.dim))[None, :]


@triton.jit
def weigh_queries(q, grid, reaches, importances, layout, C: tl.constexpr):
    """A query's norm blurs its scores and sharpens its weights, so it counts twice over in the error.

    One that 8 bits blur too much gets NaN, and its head is not rounded.
    """
    head, part = tokens.locate(tl.cdiv(layout.queries, C.rows))
    rows = part * C.rows + tl.arange(0, C.rows)
    scaled = _in_units(tokens.load(tokens.queries_of(q, layout, head), rows, C), grid, head, C)
    scaled *= layout.exponent * tokens.LN_2
    # How far rounding moves the score of a key that lies at the end of every channel's range.
    blur, squares = tl.max(tl.abs(scaled), 1) * (C.dim / 12) ** 0.5, tl.sum(scaled * scaled, 1)
    importance = tl.where(blur <= _most_blur(reaches, layout, head, C), squares * squares, float("nan"))
    tl.store(importances + tokens.first_query(layout, head) + rows, importance, rows < layout.queries)


@triton.jit
def probe_quantisation(q, k, v, mask, k8, grid, drawn, outputs, log_totals, layout, C: tl.constexpr):
    """`outputs` is [heads, (exact, rounded), draws, runs, dim]."""
    head, part = tokens.locate(2 * RUNS)
    run, is_rounded = part // 2, part % 2
    rows = tl.load(drawn + head * C.draws + tl.arange(0, C.draws))
    queries = tokens.load(tokens.queries_of(q, layout, head), rows, C)
    values, index = tokens.keys_of(v, layout.v, layout, head), 2 * head + is_rounded
    if is_rounded:
        scaled = _in_units(queries, grid, head, C)
        step = step_of(tl.max(tl.abs(scaled), 1))[:, None]
        q8, rounded = to_int8(scaled * (1 / step)), tokens.of_plan(k8, head, layout.keys, C)
        exponent = step * layout.exponent
        draws.attend(q8, exponent, rounded, values, mask, outputs, log_totals, index, layout, head, run, C)
    else:
        keys = tokens.keys_of(k, layout.k, layout, head)
        draws.attend(queries, layout.exponent, keys, values, mask, outputs, log_totals, index, layout, head, run, C)


@triton.jit
def price_quantisation(
    importances, mean_importances, drawn, outputs, log_totals, rounding_errors, rounding_norms, layout, C: tl.constexpr
):
    """One draw's squared error and its squared norm, each over its chance."""
    head, draw = tokens.locate(C.draws)
    exact = draws.merge_runs(outputs, log_totals, 2 * head, draw, C)
    error = draws.merge_runs(outputs, log_totals, 2 * head + 1, draw, C) - exact
    index = head * C.draws + draw
    chance = draws.chances_of(importances, mean_importances, layout, head, tl.load(drawn + index), C)
    tl.store(rounding_errors + index, tl.sum(error * error) / chance)
    tl.store(rounding_norms + index, tl.sum(exact * exact) / chance)
