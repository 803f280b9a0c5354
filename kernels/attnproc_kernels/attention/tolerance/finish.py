"""Go on with the softmax where the forward kernel left it, over the stand-ins of the tiles that it skipped.

Each query's output is then written to the place that the query came from, and its importance is left for the audit.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.cut import EXACT, ROUNDED
from attnproc_kernels.attention.tolerance.pooled_keys import BIAS, means_of, trait
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def _importance(found, skipped, spread, C: tl.constexpr):
    """A guess at the squared error: the share that the skipped keys could have, and how badly means stand for them."""
    skipped *= tl.exp(tl.minimum(spread, C.most_spread))
    guess = skipped / (found + skipped) * tl.minimum(spread, 1.0)
    return guess * guess


@triton.jit
def add_pooled_keys(
    q,
    order,
    means,
    traits,
    rough_totals,
    query_spreads,
    routes,
    grid,
    skips,
    walked,
    stats,
    out,
    importances,
    layout,
    C: tl.constexpr,
):
    head, part = tokens.locate(tl.cdiv(layout.queries, C.rows))
    route = tl.load(routes + head)
    if route != EXACT:
        places, first_query = part * C.rows + tl.arange(0, C.rows), tokens.first_query(layout, head)
        rows = tokens.tokens_at(order, first_query, layout.queries, places)
        queries = tokens.load(tokens.queries_of(q, layout, head), rows, C)
        index, exists = first_query + places, places < layout.queries
        score = tl.load(stats + index, exists, 0.0)
        if grid is not None:
            middle = tl.load(grid + 2 * head * C.dim + tl.arange(0, C.dim))
            score += tl.where(route == ROUNDED, tl.sum(queries.to(tl.float32) * middle[None, :], 1), 0.0)
        log_total = tl.load(stats + tl.cast(layout.all_heads, tl.int64) * layout.queries + index, exists, 0.0)
        log_total = tl.fma(score, layout.exponent, log_total)
        # No stand-in outweighs the total of them all, so no running maximum is needed. The bound is for scores so
        # large that this total is all rounding, and the 8 keeps small weights from float16's subnormals.
        rise = tl.clamp(tl.load(rough_totals + index, exists, 0.0) - log_total, 0.0, 60.0)
        reference, found, skipped = log_total + rise - 8, tl.exp2(8 - rise), tl.zeros([C.rows], tl.float32)
        weighted = tokens.load(tokens.of_output(walked, layout, head, C), places, C).to(tl.float32) * found[:, None]

        keys, values = means_of(means, layout, head, C)
        words = skips + (head * tl.cdiv(layout.queries, C.tile) + part * C.rows // C.tile) * (C.most_spans // 32)
        for first in loop(0, tl.cdiv(layout.keys, C.group), C.step):
            groups = first + tl.arange(0, C.step)
            word = tl.load(words + (first // (C.tile // C.group) >> layout.span_bits) // 32)
            is_skipped = word >> (groups // (C.tile // C.group) >> layout.span_bits & 31) & 1 != 0
            bias = tl.where(is_skipped, tl.load(trait(traits, layout, head, BIAS) + groups), float("-inf"))
            scores = tl.dot(queries, tl.trans(tokens.load_unmasked(keys, groups, C)))
            weights = tl.exp2(tl.fma(scores, layout.exponent, bias[None, :]) - reference[:, None])
            skipped += tl.sum(weights, 1)
            weighted = tl.dot(weights.to(queries.dtype), tokens.load_unmasked(values, groups, C), weighted)

        # Read again, since the loop has no registers to keep them in.
        rows = tl.load(order + index, exists, first_query + layout.queries, volatile=True) - first_query
        tokens.store(tokens.of_output(out, layout, head, C), rows, weighted * (1 / (found + skipped))[:, None], C)
        spread = tl.load(query_spreads + index, exists, 0.0)
        tl.store(importances + index, _importance(found, skipped, spread, C), exists)
