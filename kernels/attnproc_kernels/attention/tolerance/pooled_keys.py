"""Copy k and v in the plan's order, and make one key and value of each group, to stand in for it where it is skipped.

Both are means under the mean query's weights. With its bias, a stand-in is therefore exact for that query.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.ordering import RANKS, STRAY
from attnproc_kernels.attention.tolerance.sides import load_covariance, load_moments

# A group's traits.
BIAS = tl.constexpr(0)  # What is added to its stand-in's exponent.
SPREAD = tl.constexpr(1)  # How far its keys' exponents lie from that, over all queries.
SIZE = tl.constexpr(2)  # Of its values.
STAKE = tl.constexpr(3)  # All of its risk that no query has a part in.
TRAITS = tl.constexpr(4)


@triton.jit
def trait(traits, layout, head, WHICH: tl.constexpr):
    """A row of [heads, traits, groups]."""
    return traits + (head * TRAITS + WHICH) * tl.multiple_of(layout.groups // 128 * 128, 128)


@triton.jit
def means_of(means, layout, head, C: tl.constexpr):
    """Where the keys and the values start, in [heads, 2, groups, dim]."""
    return means + 2 * head * layout.groups * C.dim, means + (2 * head + 1) * layout.groups * C.dim


@triton.jit
def pool_keys(k, v, order, lengths, moments, sorted_k, sorted_v, means, traits, layout, C: tl.constexpr):
    head, group = tokens.locate(layout.groups)
    places, channels = group * C.group + tl.arange(0, C.group), tl.arange(0, C.dim)
    rows = tokens.tokens_at(order, tokens.first_key(layout, head), layout.keys, places)
    kept = places < tokens.kept_keys(lengths, layout, head)
    # A masked key is dropped, and its value is not: in exact attention too, a NaN there reaches the output.
    keys = tokens.load(tokens.keys_of(k, layout.k, layout, head), tl.where(kept, rows, layout.keys), C)
    values = tokens.load(tokens.keys_of(v, layout.v, layout, head), rows, C)
    tokens.store(tokens.of_plan(sorted_k, head, layout.keys, C), places, keys, C)
    tokens.store(tokens.of_plan(sorted_v, head, layout.keys, C), places, values, C)

    mean_query = load_moments(moments, head, C)[0] * layout.exponent
    exponents = tl.where(kept, tl.sum(keys.to(tl.float32) * mean_query[None, :], 1), float("-inf"))
    highest = finite_or_zero(tl.max(exponents))
    weights = tl.exp2(exponents - highest)
    total = tl.sum(weights)
    weights = (weights * normalisers(total)[0])[:, None]
    key = tl.sum(keys.to(tl.float32) * weights, 0).to(keys.dtype)
    mean_keys, mean_values = means_of(means, layout, head, C)
    tl.store(mean_keys + group * C.dim + channels, key)
    tl.store(mean_values + group * C.dim + channels, tl.sum(values.to(tl.float32) * weights, 0).to(keys.dtype))
    bias = highest - tl.sum(key.to(tl.float32) * mean_query) + tl.log2(total)
    tl.store(trait(traits, layout, head, BIAS) + group, bias)
    squares = tl.sum(tl.where(kept, tl.sum(values.to(tl.float32) * values.to(tl.float32), 1), 0.0))
    tl.store(trait(traits, layout, head, SIZE) + group, tl.sqrt(squares / tl.maximum(tl.sum(kept.to(tl.int32)), 1)))


@triton.jit
def weigh_stakes(ranks, lengths, moments, covariances, sorted_k, means, traits, layout, C: tl.constexpr):
    head, part = tokens.locate(layout.groups * C.group // C.rows)
    length, mean_keys = tokens.kept_keys(lengths, layout, head), means_of(means, layout, head, C)[0]
    covariance, spreads = load_covariance(covariances, head, C), trait(traits, layout, head, SPREAD)
    factor = load_moments(moments, head, C)[1] * layout.exponent
    for turn in range(C.rows // C.step):
        first = part * C.rows + turn * C.step
        places, some = first + tl.arange(0, C.step), first // C.group + tl.arange(0, C.step // C.group)
        keys = tokens.load(tokens.of_plan(sorted_k, head, layout.keys, C), places, C)
        apart = keys - tokens.load_unmasked(mean_keys, places // C.group, C)
        variances = tl.where(places < length, tl.sum(tl.dot(apart, covariance) * apart.to(tl.float32), 1), 0.0)
        variances = tl.sum(variances.reshape([C.step // C.group, C.group]), 1)
        count = tl.maximum(tl.minimum(length - some * C.group, C.group), 1)
        tl.store(spreads + some, tl.sqrt(tl.maximum(variances / count, 0.0)) * factor)

    tl.debug_barrier()
    groups = part * (C.rows // C.group) + tl.arange(0, C.rows // C.group)
    spread, size = tl.load(spreads + groups), tl.load(trait(traits, layout, head, SIZE) + groups)
    stake = tl.load(trait(traits, layout, head, BIAS) + groups) + spread + tl.log2(spread * size)
    # Strays come last. The very last group is always kept, to start every list: it alone can be ragged.
    end = tl.minimum((groups + 1) * C.group, length)
    has_strays = tl.load(ranks + tokens.first_key(layout, head) + end - 1, end > 0, 0) % RANKS >= STRAY
    stake = tl.where(has_strays | (end == length), float("inf"), stake)
    tl.store(trait(traits, layout, head, STAKE) + groups, stake)
