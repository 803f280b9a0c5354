"""The error of every cut, measured on probes: evenly spaced queries that are computed exactly.

Heads differ too widely for any fixed share of tiles to suit them all. Normalise a probe's weights to sum to 1, and let
a tile's pooled keys miss `missed_sum` of the row sum and `missed_o` of the output. Summed over the tiles that a cut
skips, those give

    error = (missed_sum * exact - missed_o) / (1 - missed_sum)

So one pass over the keys measures all the cuts. It leaves an entry for each probe and key tile: `missed_o` in
`tile_outputs`, and the tile's LSE and `missed_sum` in `tile_stats`. Both misses are relative to the tile's own sum. A
last entry holds the output of all the pooled keys, so that the entries add up to `exact`.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.pooled_keys import BIAS, group_stat, pooled_of
from attnproc_kernels.attention.tolerance.risk import levels_of
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def position_of(probes, params, C: tl.constexpr):
    return tokens.sample(probes, C.probes, params.queries, 0)


@triton.jit
def _store_entries(tile_outputs, tile_stats, entries, missed_o, missed_sum, lse, C: tl.constexpr):
    pointers = tile_outputs + entries[:, None] * C.dim + tl.arange(0, C.dim)[None, :]
    tl.store(pointers, missed_o.to(tile_outputs.dtype.element_ty))
    tl.store(tile_stats + 2 * entries, lse)
    tl.store(tile_stats + 2 * entries + 1, missed_sum)


@triton.jit
def probe_tiles(
    q,
    order,
    lengths,
    sorted_k,
    sorted_v,
    pooled,
    group_stats,
    pooled_lse,
    tile_outputs,
    tile_stats,
    params,
    C: tl.constexpr,
):
    """A program takes `C.block` probes through a split of `C.step` key tiles, or through all the pooled keys."""
    M_BLOCKS: tl.constexpr = C.probes // C.block
    GROUPS: tl.constexpr = C.tile // C.group
    tiles = tl.cdiv(params.keys, C.tile)
    head, program = tokens.locate((1 + tl.cdiv(tiles, C.step)) * M_BLOCKS)
    split, probes = program // M_BLOCKS - 1, program % M_BLOCKS * C.block + tl.arange(0, C.block)
    positions, first_query = position_of(probes, params, C), tokens.first_query(params, head)
    rows = tokens.rows_at(order, first_query, params.queries, positions)
    queries = tokens.load(tokens.queries_of(q, params, head), rows, C)
    pooled_k, pooled_v = pooled_of(pooled, params, head, C)
    biases, entries = group_stat(group_stats, params, head, BIAS), (head * C.probes + probes) * (tiles + 1)

    if split < 0:
        lse, acc_o = tl.load(pooled_lse + first_query + positions), tl.zeros([C.block, C.dim], tl.float32)
        for first in loop(0, tl.cdiv(params.keys, C.group), 32):
            groups = first + tl.arange(0, 32)
            scores = tl.dot(queries, tl.trans(tokens.load_unmasked(pooled_k, groups, C)))
            p = tl.exp2(tl.fma(scores, params.scale_log2, tl.load(biases + groups)[None, :]) - lse[:, None])
            acc_o = tl.dot(p.to(queries.dtype), tokens.load_unmasked(pooled_v, groups, C), acc_o)
        _store_entries(tile_outputs, tile_stats, entries + tiles, acc_o, 1.0, lse, C)
    else:
        length, lanes = tokens.key_length(lengths, params, head), tl.arange(0, 16)  # tl.dot takes no fewer.
        for n_block in loop(split * C.step, tl.minimum((split + 1) * C.step, tiles)):
            offs_n = n_block * C.tile + tl.arange(0, C.tile)
            scores = tl.dot(queries, tl.trans(tokens.load(tokens.of_plan(sorted_k, head, params.keys, C), offs_n, C)))
            if (n_block + 1) * C.tile > length:
                scores = tl.where((offs_n < length)[None, :], scores, float("-inf"))
            row_ref = finite_or_zero(tl.max(scores, 1)) * params.scale_log2
            p = tl.exp2(tl.fma(scores, params.scale_log2, -row_ref[:, None]))
            values = tokens.load(tokens.of_plan(sorted_v, head, params.keys, C), offs_n, C)
            row_sum, missed_o = tl.sum(p, 1), tl.dot(p.to(values.dtype), values)

            groups = n_block * GROUPS + lanes % GROUPS
            bias = tl.where(lanes < GROUPS, tl.load(biases + groups), float("-inf"))
            pooled_scores = tl.dot(queries, tl.trans(tokens.load_unmasked(pooled_k, groups, C)))
            pooled_p = tl.exp2(tl.fma(pooled_scores, params.scale_log2, bias[None, :]) - row_ref[:, None])
            missed_o = tl.dot((-pooled_p).to(values.dtype), tokens.load_unmasked(pooled_v, groups, C), missed_o)
            inverse = normalisers(row_sum)[0]
            missed_sum, tile_lse = (row_sum - tl.sum(pooled_p, 1)) * inverse, row_ref + tl.log2(row_sum)
            entry = entries + n_block
            _store_entries(tile_outputs, tile_stats, entry, missed_o * inverse[:, None], missed_sum, tile_lse, C)


@triton.jit
def _combined_lse(tile_stats, tiles):
    row_sum = tl.zeros([256], tl.float32)
    row_max = row_sum - float("inf")
    for first in loop(0, tiles, 256):
        n_blocks = first + tl.arange(0, 256)
        tile_lse = tl.load(tile_stats + 2 * n_blocks, n_blocks < tiles, float("-inf"))
        old_max, row_max = row_max, tl.maximum(row_max, tile_lse)
        row_sum = row_sum * tl.exp2(old_max - finite_or_zero(row_max)) + tl.exp2(tile_lse - finite_or_zero(row_max))
    return tl.max(row_max) + tl.log2(tl.sum(row_sum * tl.exp2(row_max - tl.max(row_max))))


@triton.jit
def measure_cuts(tile_outputs, tile_stats, levels, errors, norms, params, C: tl.constexpr):
    """One probe's squared error at each cut, and the squared norm of its exact output."""
    head, probe = tokens.locate(C.probes)
    tiles, index = tl.cdiv(params.keys, C.tile), head * C.probes + probe
    tile_outputs, tile_stats = tile_outputs + index * (tiles + 1) * C.dim, tile_stats + index * (tiles + 1) * 2
    levels = levels_of(levels, params, head, position_of(probe, params, C) // C.tile, C)
    lse, cuts = _combined_lse(tile_stats, tiles), tl.arange(0, C.levels)
    is_last = cuts == C.levels - 1  # That cut skips nothing, so its row is free to add up every entry.

    missed_o, missed_sum = tl.zeros([C.levels, C.dim], tl.float32), tl.zeros([C.levels, 16], tl.float32)
    for first in loop(0, tiles, C.step):
        n_blocks = first + tl.arange(0, C.step)
        level = tl.load(levels + (n_blocks >> params.span_bits), n_blocks < tiles, 0)
        shares = tl.exp2(tl.load(tile_stats + 2 * n_blocks, n_blocks < tiles, float("-inf")) - lse)
        outputs = tokens.load(tokens.Tokens(tile_outputs, C.dim, tiles), n_blocks, C)
        is_skipped = level[None, :] > tl.where(is_last, -1, cuts)[:, None]
        skipped = tl.where(is_skipped, shares.to(outputs.dtype)[None, :], 0.0)
        missed_o = tl.dot(skipped, outputs, missed_o)
        sums = tl.load(tile_stats + 2 * n_blocks + 1, n_blocks < tiles, 0.0).to(outputs.dtype)
        # A product is cheaper than a sum across warps.
        missed_sum = tl.dot(skipped, tl.broadcast_to(sums[:, None], [C.step, 16]), missed_sum)
    missed_sum = tl.sum(missed_sum, 1) / 16

    exact = tl.load(tile_outputs + tiles * C.dim + tl.arange(0, C.dim)).to(tl.float32)
    exact *= tl.exp2(tl.load(tile_stats + 2 * tiles) - lse)
    exact += tl.sum(tl.where(is_last[:, None], missed_o, 0.0), 0)
    norm, sum_left, error = tl.sum(exact * exact), 1 - missed_sum, missed_sum[:, None] * exact[None, :] - missed_o
    error = tl.where(sum_left < C.min_sum_left, 2 * norm, tl.sum(error * error, 1) / (sum_left * sum_left))
    tl.store(errors + index * C.levels + cuts, tl.where(is_last, 0.0, error))
    tl.store(norms + index, norm)
