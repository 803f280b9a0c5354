"""Copy k and v in sorted order, and pool each group into one key and value, which replace it where it is skipped.

Skipped tiles still carry weight, so without pooled keys more tiles would have to be kept. Key and value are both means
under the mean query's softmax. With a bias on its logit, a pooled key is therefore exact for that query.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.ordering import OUTLIER, RANKS
from attnproc_kernels.attention.tolerance.sides import load_covariance, load_moments

# The statistics of a group.
BIAS = tl.constexpr(0)  # What is added to its pooled key's logit.
SPREAD = tl.constexpr(1)  # The RMS difference between its keys' logits and the pooled key's, over all queries.
VALUE_NORM = tl.constexpr(2)  # The RMS norm of its values.
BASE_RISK = tl.constexpr(3)  # The terms of its log2 risk that do not depend on the query.
GROUP_STATS = tl.constexpr(4)


@triton.jit
def group_stat(group_stats, params, head, WHICH: tl.constexpr):
    """A row of [heads, statistics, groups]."""
    return group_stats + (head * GROUP_STATS + WHICH) * tl.multiple_of(params.groups // 128 * 128, 128)


@triton.jit
def pooled_of(pooled, params, head, C: tl.constexpr):
    """Where a head's pooled keys and its pooled values start, in [heads, 2, groups, dim]."""
    return pooled + 2 * head * params.groups * C.dim, pooled + (2 * head + 1) * params.groups * C.dim


@triton.jit
def pool_keys(k, v, order, lengths, moments, sorted_k, sorted_v, pooled, group_stats, params, C: tl.constexpr):
    head, group = tokens.locate(params.groups)
    positions, channels = group * C.group + tl.arange(0, C.group), tl.arange(0, C.dim)
    rows = tokens.rows_at(order, tokens.first_key(params, head), params.keys, positions)
    valid = positions < tokens.key_length(lengths, params, head)
    # A masked key is zeroed, and its value is not: in exact attention too, a NaN there reaches the output.
    keys = tokens.load(tokens.keys_of(k, params.k, params, head), tl.where(valid, rows, params.keys), C)
    values = tokens.load(tokens.keys_of(v, params.v, params, head), rows, C)
    tokens.store(tokens.of_plan(sorted_k, head, params.keys, C), positions, keys, C)
    tokens.store(tokens.of_plan(sorted_v, head, params.keys, C), positions, values, C)

    mean_query = load_moments(moments, head, C)[0] * params.scale_log2
    logits = tl.where(valid, tl.sum(keys.to(tl.float32) * mean_query[None, :], 1), float("-inf"))
    row_max = finite_or_zero(tl.max(logits))
    p = tl.exp2(logits - row_max)
    row_sum = tl.sum(p)
    p = (p * normalisers(row_sum)[0])[:, None]
    key = tl.sum(keys.to(tl.float32) * p, 0).to(keys.dtype)
    pooled_k, pooled_v = pooled_of(pooled, params, head, C)
    tl.store(pooled_k + group * C.dim + channels, key)
    tl.store(pooled_v + group * C.dim + channels, tl.sum(values.to(tl.float32) * p, 0).to(keys.dtype))
    bias = row_max - tl.sum(key.to(tl.float32) * mean_query) + tl.log2(row_sum)
    tl.store(group_stat(group_stats, params, head, BIAS) + group, bias)
    squares = tl.sum(tl.where(valid, tl.sum(values.to(tl.float32) * values.to(tl.float32), 1), 0.0))
    value_norm = group_stat(group_stats, params, head, VALUE_NORM) + group
    tl.store(value_norm, tl.sqrt(squares / tl.maximum(tl.sum(valid.to(tl.int32)), 1)))


@triton.jit
def group_risks(ranks, lengths, moments, covariances, sorted_k, pooled, group_stats, params, C: tl.constexpr):
    """The SPREAD and BASE_RISK of the groups in `C.block` keys."""
    head, block = tokens.locate(params.groups * C.group // C.block)
    length, pooled_k = tokens.key_length(lengths, params, head), pooled_of(pooled, params, head, C)[0]
    covariance, spreads = load_covariance(covariances, head, C), group_stat(group_stats, params, head, SPREAD)
    factor = load_moments(moments, head, C)[1] * params.scale_log2
    for n_block in range(C.block // C.step):
        first = block * C.block + n_block * C.step
        positions, step_groups = first + tl.arange(0, C.step), first // C.group + tl.arange(0, C.step // C.group)
        keys = tokens.load(tokens.of_plan(sorted_k, head, params.keys, C), positions, C)
        centred = keys - tokens.load_unmasked(pooled_k, positions // C.group, C)
        variances = tl.where(positions < length, tl.sum(tl.dot(centred, covariance) * centred.to(tl.float32), 1), 0.0)
        variances = tl.sum(variances.reshape([C.step // C.group, C.group]), 1)
        count = tl.maximum(tl.minimum(length - step_groups * C.group, C.group), 1)
        tl.store(spreads + step_groups, tl.sqrt(tl.maximum(variances / count, 0.0)) * factor)

    tl.debug_barrier()
    groups = block * (C.block // C.group) + tl.arange(0, C.block // C.group)
    spread, value_norm = tl.load(spreads + groups), tl.load(group_stat(group_stats, params, head, VALUE_NORM) + groups)
    risk = tl.load(group_stat(group_stats, params, head, BIAS) + groups) + spread + tl.log2(spread * value_norm)
    # Outliers are sorted last, so a group's last key tells whether it has any. The very last group is always kept too:
    # it alone can be ragged, and every block-sparse list starts with it.
    end = tl.minimum((groups + 1) * C.group, length)
    has_outliers = tl.load(ranks + tokens.first_key(params, head) + end - 1, end > 0, 0) % RANKS >= OUTLIER
    risk = tl.where(has_outliers | (end == length), float("inf"), risk)
    tl.store(group_stat(group_stats, params, head, BASE_RISK) + groups, risk)
