"""One consumer's 64 queries against their keys, in the forward pass."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from attnproc_kernels.attention.common import dropout, mask_gluon
from attnproc_kernels.attention.common.block_range import BlockRange, first_token
from attnproc_kernels.attention.common.indexing import WorkTile
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.common.softmax import rescaling
from attnproc_kernels.attention.hopper.pipeline import (
    Channel,
    consumer_release,
    consumer_wait,
    pingpong_arrive,
    pingpong_wait,
    uniform,
)
from attnproc_kernels.attention.hopper.pv_mma import finish_pv, start_pv
from attnproc_kernels.attention.hopper.row_sums import (
    PARTIALS,
    add_rounded,
    partial_maxima,
    partial_sums,
    start_adding,
    total_of,
)
from attnproc_kernels.attention.hopper.softmax import (
    FIXED_MAX,
    NO_MAX,
    ONLINE,
    State,
    exceeds_float16,
    first_p,
    p_of,
    within_float16,
)
from attnproc_kernels.attention.hopper.tile import as_operand, by_row, round_in_pairs, start_product, times, zeros


class Context(NamedTuple):
    """What a block's producer and consumers share."""

    q: Channel
    k: Channel
    v: Channel
    out: tma.tensor_descriptor
    out_buffers: gl.shared_memory_descriptor
    failed: gl.shared_memory_descriptor  # each consumer's failed tile, or `params.m_tiles` for none
    checked: gl.shared_memory_descriptor  # a barrier: `failed` is complete
    eighths: gl.shared_memory_descriptor | None
    stats: gl.tensor | None
    seed: gl.tensor | None
    mask: gl.tensor | None
    lists: gl.tensor | None
    params: Params


class Start(NamedTuple):
    """A tile after its first product, from which the softmax is chosen."""

    q: gl.shared_memory_descriptor
    tile: WorkTile
    blocks: BlockRange
    position: gl.tensor  # in the K and V pipelines
    scores: gl.tensor
    maxima: gl.tensor  # partial ones


@gluon.jit
def first_key(blocks, step, C: gl.constexpr):
    """Keys go from last to first, so that only the step before the loop can be ragged.

    Under a packed mask they go forward: padding comes last, and the first step must find a reference for the softmax.
    """
    return first_token(blocks, step, C.tile_n, REVERSED=not C.mask.packed)


@gluon.jit
def _wait_for_keys(ctx, position):
    return ctx.k.buffers.index(consumer_wait(ctx.k.pipeline, position))


@gluon.jit
def _level(ctx, tile, key, C: gl.constexpr):
    if C.mask.packed:
        return mask_gluon.load_level(ctx.mask, mask_gluon.strip_of(tile, ctx.params, C), key, ctx.params, C)
    else:
        return 0


@gluon.jit
def _masked(scores, ctx, tile, blocks, key, level, C: gl.constexpr):
    if C.mask.packed:
        scores = mask_gluon.apply_packed(scores, ctx.mask, level, tile, key, ctx.params, C)
    elif C.mask.in_place:
        scores = mask_gluon.apply_in_place(scores, ctx.mask, tile, key, ctx.params, C)
    return mask_gluon.apply_band(scores, blocks, tile.first, key, ctx.params, C)


@gluon.jit
def _without_padding(scores, blocks, C: gl.constexpr):
    """Of the tile in which the keys end."""
    column = gl.arange(0, C.tile_n, gl.SliceLayout(0, scores.type.layout))
    # But for `column & 6`, a thread's columns are constants. Behind `uniform` the comparisons stay here. Otherwise
    # the compiler makes them once for all tiles, and holds the answers in registers that the loops need.
    last = uniform((blocks.end - 1) % C.tile_n) - (column & 6)
    return gl.where((column & ~6 <= last)[None, :], scores, float("-inf"))


@gluon.jit
def prologue(ctx, q, tile, blocks, position, C: gl.constexpr):
    key = first_key(blocks, 0, C)
    level = _level(ctx, tile, key, C)
    scores = warpgroup_mma_wait(0, deps=[start_product(q, _wait_for_keys(ctx, position), C.dim)])
    consumer_release(ctx.k.pipeline, position)
    scores = _masked(scores, ctx, tile, blocks, key, level, C)
    if not C.mask.packed:
        scores = _without_padding(scores, blocks, C)
    return Start(q, tile, blocks, position, scores, partial_maxima(scores))


@gluon.jit
def mainloop(ctx, start, softmax, consumer, C: gl.constexpr):
    """The `State` after all steps. The first P is common to all softmaxes, so that it is compiled only once."""
    row_max = gl.convert_layout(gl.max(start.maxima, 1), gl.SliceLayout(1, start.scores.type.layout))
    p, row_ref = first_p(start.scores, row_max, ctx.params.scale_log2, softmax, C)
    if C.always_online or softmax == ONLINE:
        state = _steps(ctx, start, p, row_max, row_ref, consumer, ONLINE, C)
    elif C.base_two and softmax == NO_MAX:
        state = _steps(ctx, start, p, row_max, row_ref, consumer, NO_MAX, C)
    else:
        state = _steps(ctx, start, p, row_max, row_ref, consumer, FIXED_MAX, C)
    return state


@gluon.jit
def _steps(ctx, start, p, row_max, row_ref, consumer, SOFTMAX: gl.constexpr, C: gl.constexpr):
    """The last P V could be common too, but ptxas would then sink the loop's exponentials below its wait for P V."""
    FIXED: gl.constexpr = SOFTMAX != ONLINE
    BY_PRODUCT: gl.constexpr = FIXED and C.sum_by_product
    # In place, P must be rounded before the next scores overwrite it. A sum that comes first sees to that, and so does
    # `round_in_pairs`, but ptxas 13 copies its result for a second product.
    SUM_FIRST: gl.constexpr = BY_PRODUCT and C.in_place
    SUM_LAST: gl.constexpr = BY_PRODUCT and not C.in_place
    q, tile, blocks, position, _, _ = start
    scale_log2, seed = ctx.params.scale_log2, dropout.load_seed(ctx.seed)
    # The compiler drops either row sum where it is not used.
    state, too_large = State(zeros(C.v_width), zeros(PARTIALS), partial_sums(p), row_ref), gl.to_tensor(False)
    p = mask_gluon.apply_dropout(p, seed, tile, first_key(blocks, 0, C), ctx.params, C)
    v_stage, next_key = consumer_wait(ctx.v.pipeline, position), first_key(blocks, 1, C)

    # Each step starts its Q K^T and the last step's P V, and does its softmax while P V runs.
    for step in range(1, blocks.steps):
        key, next_key = next_key, first_key(blocks, step + 1, C)
        level = _level(ctx, tile, key, C)
        if FIXED and C.float16:
            p, state = within_float16(p, too_large, state, scale_log2, C)
        acc_o, rounded_sum, row_sum, row_ref = state
        # Rounded here and not in the step before: from Triton 3.8 on, a loop unpacks the 16-bit pairs that it carries.
        rounded = round_in_pairs(p, q.dtype) if C.in_place and not C.sum_by_product else p
        rounded = as_operand(rounded, q.dtype, C.v_width)
        k = _wait_for_keys(ctx, position + 1)
        pingpong_wait(consumer)
        if SUM_FIRST:
            pending_sum = start_adding(rounded_sum, rounded, ctx.eighths)
        pending_scores = start_product(q, k, C.dim, p if C.in_place else None)
        pending_pv = start_pv(rounded, ctx.v.buffers.index(v_stage), acc_o, C)
        if SUM_LAST:
            pending_sum = start_adding(rounded_sum, rounded, ctx.eighths)
        elif not SUM_FIRST:
            rounded_sum = add_rounded(rounded_sum, rounded)
        pingpong_arrive(consumer, C)
        scores = warpgroup_mma_wait(len(pending_pv) + SUM_LAST, deps=[pending_scores])
        consumer_release(ctx.k.pipeline, position + 1)
        scores = _masked(scores, ctx, tile, blocks, key, level, C)
        if not FIXED:
            old_max, row_max = row_max, gl.maximum(row_max, gl.max(scores, 1))
            row_ref, row_scale = rescaling(old_max, row_max, scale_log2)
        p = p_of(scores, row_ref, scale_log2, SOFTMAX, C)
        more, p = partial_sums(p), mask_gluon.apply_dropout(p, seed, tile, key, ctx.params, C)
        if FIXED and C.float16:
            too_large = exceeds_float16(p)
        row_sum = row_sum + more if FIXED else gl.fma(row_sum, by_row(row_scale, row_sum), more)
        # This wait ends a basic block. Within one, ptxas would hoist the wait for P V above the exponentials.
        v_stage = consumer_wait(ctx.v.pipeline, position + 1)
        acc_o = finish_pv(pending_pv, rounded)
        if BY_PRODUCT:
            rounded_sum = warpgroup_mma_wait(0, deps=[pending_sum])
        consumer_release(ctx.v.pipeline, position)
        state = State(acc_o if FIXED else times(acc_o, row_scale), rounded_sum, row_sum, row_ref)
        position += 1

    if FIXED and C.float16:
        p, state = within_float16(p, too_large, state, scale_log2, C)
    rounded = as_operand(p, q.dtype, C.v_width)
    pending_pv = start_pv(rounded, ctx.v.buffers.index(v_stage), state.acc_o, C)
    if BY_PRODUCT:
        rounded_sum = warpgroup_mma_wait(0, deps=[start_adding(state.rounded_sum, rounded, ctx.eighths)])
    else:
        rounded_sum = add_rounded(state.rounded_sum, rounded)
    acc_o = finish_pv(pending_pv, rounded)
    consumer_release(ctx.v.pipeline, position)
    # The online softmax's largest P is a power of two, so its rounding needs no cancelling.
    divisor = total_of(rounded_sum if FIXED else state.row_sum, state.row_ref)
    return State(acc_o, divisor, total_of(state.row_sum, state.row_ref) if C.exact_sums else divisor, state.row_ref)
