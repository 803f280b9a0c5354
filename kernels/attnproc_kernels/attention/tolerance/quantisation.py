"""Quantise q and k to 8 bits, and measure the error that this makes.

    k = midpoint + k_step * k8, per channel            q * k_step = q_step * q8, per query

q . midpoint is the same for all of a query's keys, so the softmax does not see it, and a score is q_step * q8 . k8.

A few large queries, or those that look at one outlier key, can hold all the error. So the error is measured on queries
that are drawn by their norms, and the noise in every query's scores must also be within a limit.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import draws, tokens
from attnproc_kernels.attention.tolerance.draws import SPLITS
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def to_int8(x):
    """Round to nearest. A float32 with 23 bits above the point has none below, so the sum's low byte is the result."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def step_of(largest):
    """A query's quantisation step, from its largest channel. It is finite: a head with a NaN query is not quantised."""
    return tl.maximum(largest, 1e-30) / 127


@triton.jit
def find_ranges(k, mask, ranges, params, C: tl.constexpr):
    """`ranges` is [heads, (min, max, sum, count), splits, dim], of each channel in a split of the keys."""
    head, split = tokens.locate(SPLITS)
    start, end = draws.split_range(params, split, C)
    k_min = tl.full([C.step, C.dim], float("inf"), tl.float32)
    k_max, total, count = -k_min, tl.zeros([C.step, C.dim], tl.float32), tl.zeros([C.step, 1], tl.float32)
    for first in loop(start, end, C.step, num_stages=4):
        rows = first + tl.arange(0, C.step)
        keys = tokens.load(tokens.keys_of(k, params.k, params, head), rows, C).to(tl.float32)
        valid = tokens.is_valid_key(mask, params, head, rows)[:, None]
        k_min = tl.where(valid, tl.minimum(k_min, keys), k_min)
        k_max = tl.where(valid, tl.maximum(k_max, keys), k_max)
        total, count = total + tl.where(valid, keys, 0.0), count + valid.to(tl.float32)
    ranges += (head * 4 * SPLITS + split) * C.dim + tl.arange(0, C.dim)
    tl.store(ranges, tl.min(k_min, 0))
    tl.store(ranges + SPLITS * C.dim, tl.max(k_max, 0))
    tl.store(ranges + 2 * SPLITS * C.dim, tl.sum(total, 0))
    tl.store(ranges + 3 * SPLITS * C.dim, tl.sum(count))


@triton.jit
def _of_splits(ranges, head, WHICH: tl.constexpr, C: tl.constexpr):
    return tokens.load_unmasked(ranges + (4 * head + WHICH) * SPLITS * C.dim, tl.arange(0, SPLITS), C)


@triton.jit
def quantise_keys(k, mask, ranges, k8, grid, radii, params, C: tl.constexpr):
    """`grid`, the quantisation grid, is [heads, (midpoint, k_step), dim]. A masked key may get any value.

    `radii` has, for each tile, how far its farthest key lies from the mean, in halves of a channel's range.
    """
    head, n_block = tokens.locate(tl.cdiv(params.keys, C.tile))
    k_min, k_max = tl.min(_of_splits(ranges, head, 0, C), 0), tl.max(_of_splits(ranges, head, 1, C), 0)
    midpoint, k_step = (k_min + k_max) / 2, tl.maximum((k_max - k_min) / 254, 1e-30)
    mean = tl.sum(_of_splits(ranges, head, 2, C), 0) / tl.sum(_of_splits(ranges, head, 3, C), 0)
    mean = (tl.minimum(tl.maximum(mean, k_min), k_max) - midpoint) / k_step  # Rounding can put it outside a tiny range.
    if n_block == 0:
        tl.store(grid + 2 * head * C.dim + tl.arange(0, C.dim), midpoint)
        tl.store(grid + (2 * head + 1) * C.dim + tl.arange(0, C.dim), k_step)
    squares = tl.zeros([C.step], tl.float32)
    for first in tl.static_range(0, C.tile, C.step):
        rows = n_block * C.tile + first + tl.arange(0, C.step)
        keys = tokens.load(tokens.keys_of(k, params.k, params, head), rows, C).to(tl.float32)
        keys = (keys - midpoint[None, :]) * (1 / k_step)[None, :]
        tokens.store(tokens.of_plan(k8, head, params.keys, C), rows, to_int8(keys), C)
        centred = tl.where(tokens.is_valid_key(mask, params, head, rows)[:, None], keys - mean[None, :], 0.0)
        squares = tl.maximum(squares, tl.sum(centred * centred, 1))
    tl.store(radii + tl.program_id(0), tl.sqrt(tl.max(squares) / C.dim) / 127)


@triton.jit
def _max_score_noise(radii, params, head, C: tl.constexpr):
    tiles, radius = tl.cdiv(params.keys, C.tile), tl.full([256], C.typical_radius, tl.float32)
    for first in loop(0, tiles, 256):
        n_blocks = first + tl.arange(0, 256)
        radius = tl.maximum(radius, tl.load(radii + head * tiles + n_blocks, n_blocks < tiles, 0.0))
    ratio = C.typical_radius / tl.max(radius)
    return params.tolerance * C.max_score_noise * ratio * ratio * ratio


@triton.jit
def _times_k_step(queries, grid, head, C: tl.constexpr):
    return queries.to(tl.float32) * tl.load(grid + (2 * head + 1) * C.dim + tl.arange(0, C.dim))[None, :]


@triton.jit
def weigh_queries(q, grid, radii, importances, params, C: tl.constexpr):
    """Each query's importance. Its norm counts twice: a large query has both noisier scores and sharper weights.

    A query whose scores would be too noisy gets NaN, and its head is not quantised.
    """
    head, m_block = tokens.locate(tl.cdiv(params.queries, C.block))
    rows = m_block * C.block + tl.arange(0, C.block)
    scaled = _times_k_step(tokens.load(tokens.queries_of(q, params, head), rows, C), grid, head, C)
    scaled *= params.scale_log2 * tokens.LN_2
    # The quantisation noise in the score of a key that lies at the end of every channel's range.
    noise, squares = tl.max(tl.abs(scaled), 1) * (C.dim / 12) ** 0.5, tl.sum(scaled * scaled, 1)
    importance = tl.where(noise <= _max_score_noise(radii, params, head, C), squares * squares, float("nan"))
    tl.store(importances + tokens.first_query(params, head) + rows, importance, rows < params.queries)


@triton.jit
def probe_quantisation(q, k, v, mask, k8, grid, drawn, split_o, split_lse, params, C: tl.constexpr):
    """Attention for the draws, both ways. `split_o` is [heads, (exact, quantised), draws, splits, dim]."""
    head, program = tokens.locate(2 * SPLITS)
    split, is_quantised = program // 2, program % 2
    rows = tl.load(drawn + head * C.draws + tl.arange(0, C.draws))
    queries = tokens.load(tokens.queries_of(q, params, head), rows, C)
    values, index = tokens.keys_of(v, params.v, params, head), 2 * head + is_quantised
    if is_quantised:
        scaled = _times_k_step(queries, grid, head, C)
        q_step = step_of(tl.max(tl.abs(scaled), 1))[:, None]
        q8, keys8 = to_int8(scaled * (1 / q_step)), tokens.of_plan(k8, head, params.keys, C)
        scale_log2 = q_step * params.scale_log2
        draws.attend(q8, scale_log2, keys8, values, mask, split_o, split_lse, index, params, head, split, C)
    else:
        keys = tokens.keys_of(k, params.k, params, head)
        draws.attend(queries, params.scale_log2, keys, values, mask, split_o, split_lse, index, params, head, split, C)


@triton.jit
def measure_quantisation(
    importances, mean_importances, drawn, split_o, split_lse, quant_errors, quant_norms, params, C: tl.constexpr
):
    """One draw's squared error and the squared norm of its exact output, each divided by its density."""
    head, draw = tokens.locate(C.draws)
    exact = draws.combine_splits(split_o, split_lse, 2 * head, draw, C)
    error = draws.combine_splits(split_o, split_lse, 2 * head + 1, draw, C) - exact
    index = head * C.draws + draw
    density = draws.densities_of(importances, mean_importances, params, head, tl.load(drawn + index), C)
    tl.store(quant_errors + index, tl.sum(error * error) / density)
    tl.store(quant_norms + index, tl.sum(exact * exact) / density)
