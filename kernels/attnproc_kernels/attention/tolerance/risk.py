"""Give each pair of a query tile and a span of keys a level: the higher, the safer it is to skip.

    risk of a group = its largest weight from any of the tile's queries * 2^spread * spread * norm of its values

So a group is risky if its best key could matter and its pooled key represents it badly. A span has the risk of its
riskiest group. Risks are binned into fixed levels, which saves a second sort. A cut keeps the levels up to its own, so
level 0 is always kept.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.ordering import OUTLIER, RANKS
from attnproc_kernels.attention.tolerance.pooled_keys import BASE_RISK, BIAS, SPREAD, VALUE_NORM, group_stat, pooled_of
from attnproc_kernels.attention.tolerance.sides import load_moments
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def levels_of(levels, params, head, m_block, C: tl.constexpr):
    """A row of [heads, query tiles, spans]."""
    return levels + (head * tl.cdiv(params.queries, C.tile) + m_block) * params.spans


@triton.jit
def _mean(values, groups):
    total = tl.zeros([1024], tl.float32)
    for first in loop(0, groups, 1024):
        total += tl.load(values + first + tl.arange(0, 1024), first + tl.arange(0, 1024) < groups, 0.0)
    return tl.sum(total) / groups


@triton.jit
def _pooled_lse(queries, pooled_k, biases, groups, params, C: tl.constexpr):
    """Each query's LSE over the pooled keys alone, by online softmax."""
    row_sum = tl.zeros([C.tile], tl.float32)
    row_max = row_sum - float("inf")
    for first in loop(0, groups, C.step):
        offs_n = first + tl.arange(0, C.step)
        scores = tl.dot(queries, tl.trans(tokens.load_unmasked(pooled_k, offs_n, C)))
        logits = tl.fma(scores, params.scale_log2, tl.load(biases + offs_n)[None, :])
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(logits, 1))
        row_ref = finite_or_zero(row_max)
        row_sum = row_sum * tl.exp2(old_max - row_ref) + tl.sum(tl.exp2(logits - row_ref[:, None]), 1)
    return row_max + tl.log2(row_sum)


@triton.jit
def rank_tiles(
    q, order, ranks, lengths, moments, pooled, group_stats, pooled_lse, query_spreads, levels, params, C: tl.constexpr
):
    """The levels of one query tile. It also leaves `pooled_lse` and `query_spreads` for the later stages."""
    GROUPS: tl.constexpr = C.tile // C.group
    SPANS: tl.constexpr = C.block // GROUPS
    head, m_block = tokens.locate(tl.cdiv(params.queries, C.tile))
    length, pooled_k = tokens.key_length(lengths, params, head), pooled_of(pooled, params, head, C)[0]
    positions, first_query = m_block * C.tile + tl.arange(0, C.tile), tokens.first_query(params, head)
    rows = tokens.rows_at(order, first_query, params.queries, positions)
    queries = tokens.load(tokens.queries_of(q, params, head), rows, C)
    has_outliers = tl.load(ranks + first_query + m_block * C.tile) % RANKS < OUTLIER

    groups = tl.cdiv(length, C.group)
    spread = _mean(group_stat(group_stats, params, head, SPREAD), groups) * tokens.LN_2
    mean, deviation = load_moments(moments, head, C)
    standardised = (queries.to(tl.float32) - mean[None, :]) * (1 / deviation)
    distances = tl.sqrt(tl.sum(standardised * standardised, 1) / C.dim)
    tl.store(query_spreads + first_query + positions, spread * distances, positions < params.queries)

    # The larger a head's spread, the less a small risk says, and the more slowly its error falls with the risk.
    levels_per_octave = C.levels_per_halving / tl.maximum(spread * C.halving_per_spread, C.min_halving)
    unit_risk = tl.log2(_mean(group_stat(group_stats, params, head, VALUE_NORM), groups) / tokens.LN_2)
    lse = _pooled_lse(queries, pooled_k, group_stat(group_stats, params, head, BIAS), groups, params, C)
    tl.store(pooled_lse + first_query + positions, lse, positions < params.queries)
    minus_lse = tl.where(positions < params.queries, -lse, float("-inf"))

    # An iteration takes the same tile of several spans. Scores are transposed, so a thread has queries to reduce over.
    tiles, lanes = 1 << params.span_bits, tl.arange(0, C.block)
    risks = tl.zeros([SPANS], tl.float32)
    for i in loop(0, tl.cdiv(params.spans, SPANS) * tiles):
        first_span, within = (i >> params.span_bits) * SPANS, i & (tiles - 1)
        offs_n = ((first_span + lanes // GROUPS) * tiles + within) * GROUPS + lanes % GROUPS
        scores = tl.dot(tokens.load_unmasked(pooled_k, offs_n, C), tl.trans(queries))
        risk = tl.max(tl.fma(scores, params.scale_log2, minus_lse[None, :]), 1)
        risk += tl.load(group_stat(group_stats, params, head, BASE_RISK) + offs_n)
        risk = tl.max(tl.where(risk == risk, risk, float("inf")).reshape([SPANS, GROUPS]), 1)
        risks = tl.where(within == 0, risk, tl.maximum(risks, risk))

        spans = first_span + tl.arange(0, SPANS)
        level = (unit_risk - risks) * levels_per_octave + C.levels_per_halving
        level = tl.where((level > 0) & (not has_outliers), tl.minimum(level, C.levels - 1), 0.0).to(tl.int32)
        level = tl.where(spans * tiles * C.tile < length, level, C.levels)
        tl.store(levels_of(levels, params, head, m_block, C) + spans, level.to(tl.int8), spans < params.spans)
