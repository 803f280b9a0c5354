"""Give each tile of queries and span of keys a level. A cut keeps the levels up to its own, so 0 is always kept.

    risk of a group = its largest weight from any of the tile's queries * 2^spread * spread * size of its values

That is: its best key could matter, and its mean stands badly for it. A span has the risk of its riskiest group.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.ordering import RANKS, STRAY
from attnproc_kernels.attention.tolerance.pooled_keys import BIAS, SIZE, SPREAD, STAKE, means_of, trait
from attnproc_kernels.attention.tolerance.sides import load_moments
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def levels_of(levels, layout, head, tile, C: tl.constexpr):
    """A row of [heads, query tiles, spans]."""
    return levels + (head * tl.cdiv(layout.queries, C.tile) + tile) * layout.spans


@triton.jit
def _usual(values, groups):
    total = tl.zeros([1024], tl.float32)
    for first in loop(0, groups, 1024):
        total += tl.load(values + first + tl.arange(0, 1024), first + tl.arange(0, 1024) < groups, 0.0)
    return tl.sum(total) / groups


@triton.jit
def _log_totals(queries, keys, biases, groups, layout, C: tl.constexpr):
    """Of each query's weights, by the stand-ins alone."""
    total = tl.zeros([C.tile], tl.float32)
    highest = total - float("inf")
    for first in loop(0, groups, C.step):
        some = first + tl.arange(0, C.step)
        scores = tl.dot(queries, tl.trans(tokens.load_unmasked(keys, some, C)))
        exponents = tl.fma(scores, layout.exponent, tl.load(biases + some)[None, :])
        previous, highest = highest, tl.maximum(highest, tl.max(exponents, 1))
        reference = finite_or_zero(highest)
        total = total * tl.exp2(previous - reference) + tl.sum(tl.exp2(exponents - reference[:, None]), 1)
    return highest + tl.log2(total)


@triton.jit
def rank_tiles(
    q, order, ranks, lengths, moments, means, traits, rough_totals, query_spreads, levels, layout, C: tl.constexpr
):
    GROUPS: tl.constexpr = C.tile // C.group
    SPANS: tl.constexpr = C.rows // GROUPS
    head, tile = tokens.locate(tl.cdiv(layout.queries, C.tile))
    length, keys = tokens.kept_keys(lengths, layout, head), means_of(means, layout, head, C)[0]
    places, first_query = tile * C.tile + tl.arange(0, C.tile), tokens.first_query(layout, head)
    rows = tokens.tokens_at(order, first_query, layout.queries, places)
    queries = tokens.load(tokens.queries_of(q, layout, head), rows, C)
    has_strays = tl.load(ranks + first_query + tile * C.tile) % RANKS < STRAY

    groups = tl.cdiv(length, C.group)
    spread = _usual(trait(traits, layout, head, SPREAD), groups) * tokens.LN_2
    mean, deviation = load_moments(moments, head, C)
    apart = (queries.to(tl.float32) - mean[None, :]) * (1 / deviation)
    distances = tl.sqrt(tl.sum(apart * apart, 1) / C.dim)
    tl.store(query_spreads + first_query + places, spread * distances, places < layout.queries)

    # The wider a head's groups, the less a small risk says, and the more slowly its error falls from level to level.
    steepness = C.levels_a_halving / tl.maximum(spread * C.halving_a_spread, C.least_halving)
    unit = tl.log2(_usual(trait(traits, layout, head, SIZE), groups) / tokens.LN_2)
    log_totals = _log_totals(queries, keys, trait(traits, layout, head, BIAS), groups, layout, C)
    tl.store(rough_totals + first_query + places, log_totals, places < layout.queries)
    offsets = tl.where(places < layout.queries, -log_totals, float("-inf"))

    # A turn takes the same tile of several spans. Groups are the rows here, so that a thread has queries to reduce.
    tiles, lanes = 1 << layout.span_bits, tl.arange(0, C.rows)
    risks = tl.zeros([SPANS], tl.float32)
    for turn in loop(0, tl.cdiv(layout.spans, SPANS) * tiles):
        first_span, within = (turn >> layout.span_bits) * SPANS, turn & (tiles - 1)
        some = ((first_span + lanes // GROUPS) * tiles + within) * GROUPS + lanes % GROUPS
        scores = tl.dot(tokens.load_unmasked(keys, some, C), tl.trans(queries))
        risk = tl.max(tl.fma(scores, layout.exponent, offsets[None, :]), 1)
        risk += tl.load(trait(traits, layout, head, STAKE) + some)
        risk = tl.max(tl.where(risk == risk, risk, float("inf")).reshape([SPANS, GROUPS]), 1)
        risks = tl.where(within == 0, risk, tl.maximum(risks, risk))

        spans = first_span + tl.arange(0, SPANS)
        level = (unit - risks) * steepness + C.levels_a_halving
        level = tl.where((level > 0) & (not has_strays), tl.minimum(level, C.levels - 1), 0.0).to(tl.int32)
        level = tl.where(spans * tiles * C.tile < length, level, C.levels)
        tl.store(levels_of(levels, layout, head, tile, C) + spans, level.to(tl.int8), spans < layout.spans)
