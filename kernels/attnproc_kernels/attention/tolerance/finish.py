"""Continue the softmax of the block-sparse pass over the pooled keys of the tiles that it skipped.

Each query's output is written to its original row, so undoing the sort needs no pass of its own. Its importance is left
for the audit.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.cut import EXACT, QUANTISED
from attnproc_kernels.attention.tolerance.pooled_keys import BIAS, group_stat, pooled_of
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def _importance(kept_sum, pooled_sum, spread, C: tl.constexpr):
    """A guess at the squared error: the weight that the skipped keys could have, times how badly they are pooled."""
    pooled_sum *= tl.exp(tl.minimum(spread, C.max_spread))
    guess = pooled_sum / (kept_sum + pooled_sum) * tl.minimum(spread, 1.0)
    return guess * guess


@triton.jit
def add_pooled_keys(
    q,
    order,
    pooled,
    group_stats,
    pooled_lse,
    query_spreads,
    routes,
    grid,
    skip_bits,
    sparse_out,
    stats,
    out,
    importances,
    params,
    C: tl.constexpr,
):
    head, m_block = tokens.locate(tl.cdiv(params.queries, C.block))
    route = tl.load(routes + head)
    if route != EXACT:
        positions, first_query = m_block * C.block + tl.arange(0, C.block), tokens.first_query(params, head)
        rows = tokens.rows_at(order, first_query, params.queries, positions)
        queries = tokens.load(tokens.queries_of(q, params, head), rows, C)
        index, exists = first_query + positions, positions < params.queries
        kept_ref = tl.load(stats + index, exists, 0.0)
        if grid is not None:  # Quantised scores lack q . midpoint, which the pooled keys' scores have.
            midpoint = tl.load(grid + 2 * head * C.dim + tl.arange(0, C.dim))
            kept_ref += tl.where(route == QUANTISED, tl.sum(queries.to(tl.float32) * midpoint[None, :], 1), 0.0)
        log_sum = tl.load(stats + tl.cast(params.all_heads, tl.int64) * params.queries + index, exists, 0.0)
        kept_lse = tl.fma(kept_ref, params.scale_log2, log_sum)
        # No pooled key's logit exceeds their LSE, so no running maximum is needed. The clamp is for scores so large
        # that this LSE is all rounding error, and the 8 keeps small weights out of float16's subnormals.
        rise = tl.clamp(tl.load(pooled_lse + index, exists, 0.0) - kept_lse, 0.0, 60.0)
        row_ref, kept_sum, pooled_sum = kept_lse + rise - 8, tl.exp2(8 - rise), tl.zeros([C.block], tl.float32)
        acc_o = tokens.load(tokens.of_output(sparse_out, params, head, C), positions, C).to(tl.float32)
        acc_o *= kept_sum[:, None]

        pooled_k, pooled_v = pooled_of(pooled, params, head, C)
        list_index = head * tl.cdiv(params.queries, C.tile) + m_block * C.block // C.tile
        words = skip_bits + list_index * (C.max_spans // 32)
        for first in loop(0, tl.cdiv(params.keys, C.group), C.step):
            groups = first + tl.arange(0, C.step)
            word = tl.load(words + (first // (C.tile // C.group) >> params.span_bits) // 32)
            is_skipped = word >> (groups // (C.tile // C.group) >> params.span_bits & 31) & 1 != 0
            bias = tl.where(is_skipped, tl.load(group_stat(group_stats, params, head, BIAS) + groups), float("-inf"))
            scores = tl.dot(queries, tl.trans(tokens.load_unmasked(pooled_k, groups, C)))
            p = tl.exp2(tl.fma(scores, params.scale_log2, bias[None, :]) - row_ref[:, None])
            pooled_sum += tl.sum(p, 1)
            acc_o = tl.dot(p.to(queries.dtype), tokens.load_unmasked(pooled_v, groups, C), acc_o)

        # The rows are read again, since the loop has no registers to keep them in.
        rows = tl.load(order + index, exists, first_query + params.queries, volatile=True) - first_query
        tokens.store(tokens.of_output(out, params, head, C), rows, acc_o * (1 / (kept_sum + pooled_sum))[:, None], C)
        spread = tl.load(query_spreads + index, exists, 0.0)
        tl.store(importances + index, _importance(kept_sum, pooled_sum, spread, C), exists)
