"""The error of every cut, on a sample of the queries that is computed exactly.

With a probe's weights summing to 1, let a tile's stand-ins miss `lost` of the weight and `missed` of the weighted
values. Summed over the tiles that a cut skips, those give

    error = (lost * exact - missed) / (1 - lost)

So one pass over the keys prices all the cuts. It leaves an entry for each probe and key tile: `missed` and `lost`, in
units of the tile's weight. A last entry holds what all the stand-ins give, so that the entries add up to `exact`.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.pooled_keys import BIAS, means_of, trait
from attnproc_kernels.attention.tolerance.risk import levels_of
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def place_of(probes, layout, C: tl.constexpr):
    return tokens.sample(probes, C.probes, layout.queries, 0)


@triton.jit
def _store_entries(vectors, numbers, entries, missed, lost, log_weight, C: tl.constexpr):
    tl.store(vectors + entries[:, None] * C.dim + tl.arange(0, C.dim)[None, :], missed.to(vectors.dtype.element_ty))
    tl.store(numbers + 2 * entries, log_weight)
    tl.store(numbers + 2 * entries + 1, lost)


@triton.jit
def probe_tiles(
    q, order, lengths, sorted_k, sorted_v, means, traits, rough_totals, vectors, numbers, layout, C: tl.constexpr
):
    """A program takes `C.rows` probes through a run of `C.step` tiles, or through all the stand-ins."""
    BLOCKS: tl.constexpr = C.probes // C.rows
    GROUPS: tl.constexpr = C.tile // C.group
    tiles = tl.cdiv(layout.keys, C.tile)
    head, part = tokens.locate((1 + tl.cdiv(tiles, C.step)) * BLOCKS)
    run, probes = part // BLOCKS - 1, part % BLOCKS * C.rows + tl.arange(0, C.rows)
    places, first_query = place_of(probes, layout, C), tokens.first_query(layout, head)
    rows = tokens.tokens_at(order, first_query, layout.queries, places)
    queries = tokens.load(tokens.queries_of(q, layout, head), rows, C)
    mean_keys, mean_values = means_of(means, layout, head, C)
    biases, entries = trait(traits, layout, head, BIAS), (head * C.probes + probes) * (tiles + 1)

    if run < 0:
        log_total, out = tl.load(rough_totals + first_query + places), tl.zeros([C.rows, C.dim], tl.float32)
        for first in loop(0, tl.cdiv(layout.keys, C.group), 32):
            some = first + tl.arange(0, 32)
            products = tl.dot(queries, tl.trans(tokens.load_unmasked(mean_keys, some, C)))
            shares = tl.exp2(tl.fma(products, layout.exponent, tl.load(biases + some)[None, :]) - log_total[:, None])
            out = tl.dot(shares.to(queries.dtype), tokens.load_unmasked(mean_values, some, C), out)
        _store_entries(vectors, numbers, entries + tiles, out, 1.0, log_total, C)
    else:
        length, lanes = tokens.kept_keys(lengths, layout, head), tl.arange(0, 16)  # No product has fewer.
        for tile in loop(run * C.step, tl.minimum((run + 1) * C.step, tiles)):
            columns = tile * C.tile + tl.arange(0, C.tile)
            scores = tl.dot(queries, tl.trans(tokens.load(tokens.of_plan(sorted_k, head, layout.keys, C), columns, C)))
            if (tile + 1) * C.tile > length:
                scores = tl.where((columns < length)[None, :], scores, float("-inf"))
            reference = finite_or_zero(tl.max(scores, 1)) * layout.exponent
            exact = tl.exp2(tl.fma(scores, layout.exponent, -reference[:, None]))
            values = tokens.load(tokens.of_plan(sorted_v, head, layout.keys, C), columns, C)
            total, missed = tl.sum(exact, 1), tl.dot(exact.to(values.dtype), values)

            groups = tile * GROUPS + lanes % GROUPS
            bias = tl.where(lanes < GROUPS, tl.load(biases + groups), float("-inf"))
            rough = tl.dot(queries, tl.trans(tokens.load_unmasked(mean_keys, groups, C)))
            rough = tl.exp2(tl.fma(rough, layout.exponent, bias[None, :]) - reference[:, None])
            missed = tl.dot((-rough).to(values.dtype), tokens.load_unmasked(mean_values, groups, C), missed)
            inverse = normalisers(total)[0]
            lost, log_weight = (total - tl.sum(rough, 1)) * inverse, reference + tl.log2(total)
            _store_entries(vectors, numbers, entries + tile, missed * inverse[:, None], lost, log_weight, C)


@triton.jit
def _log_total(numbers, tiles):
    total = tl.zeros([256], tl.float32)
    highest = total - float("inf")
    for first in loop(0, tiles, 256):
        some = first + tl.arange(0, 256)
        log_weights = tl.load(numbers + 2 * some, some < tiles, float("-inf"))
        previous, highest = highest, tl.maximum(highest, log_weights)
        total = total * tl.exp2(previous - finite_or_zero(highest)) + tl.exp2(log_weights - finite_or_zero(highest))
    return tl.max(highest) + tl.log2(tl.sum(total * tl.exp2(highest - tl.max(highest))))


@triton.jit
def price_cuts(vectors, numbers, levels, errors, norms, layout, C: tl.constexpr):
    """One probe's squared error at each cut, and its squared norm."""
    head, probe = tokens.locate(C.probes)
    tiles, index = tl.cdiv(layout.keys, C.tile), head * C.probes + probe
    vectors, numbers = vectors + index * (tiles + 1) * C.dim, numbers + index * (tiles + 1) * 2
    levels = levels_of(levels, layout, head, place_of(probe, layout, C) // C.tile, C)
    log_total, cuts = _log_total(numbers, tiles), tl.arange(0, C.levels)
    is_last = cuts == C.levels - 1  # That cut skips nothing, so its row is free to add up every entry.

    missed, lost = tl.zeros([C.levels, C.dim], tl.float32), tl.zeros([C.levels, 16], tl.float32)
    for first in loop(0, tiles, C.step):
        some = first + tl.arange(0, C.step)
        level = tl.load(levels + (some >> layout.span_bits), some < tiles, 0)
        weights = tl.exp2(tl.load(numbers + 2 * some, some < tiles, float("-inf")) - log_total)
        entries = tokens.load(tokens.Tokens(vectors, C.dim, tiles), some, C)
        skipped = tl.where(
            level[None, :] > tl.where(is_last, -1, cuts)[:, None], weights.to(entries.dtype)[None, :], 0.0
        )
        missed = tl.dot(skipped, entries, missed)
        losses = tl.load(numbers + 2 * some + 1, some < tiles, 0.0).to(entries.dtype)
        lost = tl.dot(skipped, tl.broadcast_to(losses[:, None], [C.step, 16]), lost)  # Cheaper than a sum across warps.
    lost = tl.sum(lost, 1) / 16

    rough = tl.load(vectors + tiles * C.dim + tl.arange(0, C.dim)).to(tl.float32)
    exact = rough * tl.exp2(tl.load(numbers + 2 * tiles) - log_total) + tl.sum(
        tl.where(is_last[:, None], missed, 0.0), 0
    )
    norm, left, error = tl.sum(exact * exact), 1 - lost, lost[:, None] * exact[None, :] - missed
    error = tl.where(left < C.least_weight_left, 2 * norm, tl.sum(error * error, 1) / (left * left))
    tl.store(errors + index * C.levels + cuts, tl.where(is_last, 0.0, error))
    tl.store(norms + index, norm)
