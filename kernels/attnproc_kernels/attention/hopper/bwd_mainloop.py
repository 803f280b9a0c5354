"""One consumer's 64 keys against a block of queries, in the backward pass. Tiles are transposed: [keys, queries].

    S = K Q^T     dP = V dO^T - delta     dV += P dO     dK += dS Q     dQ's share = dS^T K

The last product sums over the keys of both consumers, so they exchange dS through shared memory, and each makes half of
the share. They do that one step late. Neither then waits for the other, and they can take turns at the softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnproc_kernels.attention.common import dropout, mask_gluon
from attnproc_kernels.attention.common.block_mask import extent_of
from attnproc_kernels.attention.common.block_range import query_blocks
from attnproc_kernels.attention.common.indexing import WorkTile
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.hopper import dq_sums
from attnproc_kernels.attention.hopper.bwd_preprocess import LARGE, LESS_DELTA, OFFSET, ROW_REF, TERMS
from attnproc_kernels.attention.hopper.compat import barrier
from attnproc_kernels.attention.hopper.pipeline import (
    Channel,
    consumer_release,
    consumer_wait,
    pingpong_arrive,
    pingpong_wait,
    read_scalar,
    stage_of,
    uniform,
)
from attnproc_kernels.attention.hopper.tickets import Tickets
from attnproc_kernels.attention.hopper.tile import WGMMA_M, accumulator, as_operand, row_indices, start_product, zeros


class Results(NamedTuple):
    dk: gl.tensor
    dv: gl.tensor
    dk_sums: gl.tensor  # as `split_q` lays them out
    dv_sums: gl.tensor


class Context(NamedTuple):
    """What a block's warps share."""

    q: Channel
    k: Channel  # a buffer for each consumer, and all of K and V in one stage
    v: Channel
    d_out: Channel
    terms: Channel  # in dO's pipeline
    ds: gl.shared_memory_descriptor  # [two steps x consumers, keys, queries]
    ds_full: gl.shared_memory_descriptor  # also says that both consumers have read the dS of the step before
    shares: dq_sums.Shares
    tickets: Tickets
    results: Results
    seed: gl.tensor | None
    mask: gl.tensor | None
    lists: gl.tensor | None
    params: Params


class Keys(NamedTuple):
    """What a consumer knows of its keys, for all the queries of one walk."""

    tile: WorkTile  # with the head of the queries
    hides_any: gl.tensor  # whether some lie past the end, or a bool key mask hides them
    biases: gl.tensor | tuple[()]  # [keys, 1], under a key bias


@gluon.jit
def keys_of(ctx, tile, C: gl.constexpr):
    params, hides_any, biases = ctx.params, tile.first + WGMMA_M > ctx.params.keys, ()
    if C.mask.packed and not C.mask.by_query:
        level = mask_gluon.load_level(ctx.mask, mask_gluon.strip_of(tile, params, C), tile.first, params, C)
        if C.mask.biased:
            biases = mask_gluon.biases_of(ctx.mask, level, tile, row_indices(tile.first, C.tile_m)[:, None], params, C)
        else:
            hides_any = level != -1
    return Keys(tile, uniform(hides_any.to(gl.int32)) != 0, biases)


@gluon.jit
def _is_kept(ctx, tile, C: gl.constexpr):
    """[keys, 1]. Behind `uniform` it is worked out where it is needed, which is seldom, and takes no register."""
    keys = row_indices(uniform(tile.first), C.tile_m)[:, None]
    if C.mask.packed and not (C.mask.by_query or C.mask.biased):
        return mask_gluon.is_kept(ctx.mask, tile, keys, ctx.params, C)
    else:
        return keys < ctx.params.keys


@gluon.jit
def _terms(ctx, stage, WHICH: gl.constexpr, COUNT: gl.constexpr, C: gl.constexpr):
    return ctx.terms.buffers.index(stage).reshape([TERMS * C.tile_m]).slice(WHICH * C.tile_m, COUNT)


@gluon.jit
def _term(ctx, stage, WHICH: gl.constexpr, C: gl.constexpr):
    """[1, queries]"""
    return _terms(ctx, stage, WHICH, C.tile_m, C).load(gl.SliceLayout(0, accumulator(C.tile_m)))[None, :]


@gluon.jit
def _level(ctx, keys, query, C: gl.constexpr):
    if C.mask.transposed:
        extent = extent_of(ctx.params, C)
        return mask_gluon.load_level(ctx.mask, mask_gluon.strip_of(keys.tile, extent, C), query, extent, C)
    else:
        return 0


@gluon.jit
def _masked(scores, ctx, keys, query, level, C: gl.constexpr):
    """All of the mask but what `keys.hides_any` stands for."""
    params = ctx.params
    batch, head, first = keys.tile
    if C.mask.transposed:
        scores = mask_gluon.apply_packed(scores, ctx.mask, level, keys.tile, query, extent_of(params, C), C)
    elif C.mask.in_place:
        scores = mask_gluon.apply_in_place(scores, ctx.mask, WorkTile(batch, head, query), first, params, C, True)
    elif C.mask.biased:
        scores = gl.fma(scores, params.scale, keys.biases)
    return mask_gluon.apply_band(scores, query_blocks(first, WGMMA_M, params, C), query, first, params, C, True)


@gluon.jit
def _held(channel, position, CONSUMER: gl.constexpr):
    """A consumer's K or V. With a constant index the compiler would keep every slice's descriptor in a register."""
    return channel.buffers.index(CONSUMER + (position >> 31))


@gluon.jit
def _await_ds(ctx, position):
    mbarrier.wait(ctx.ds_full.index(position & 1), position >> 1 & 1)


@gluon.jit
def _p_and_ds(ctx, keys, queries, position, CONSUMER: gl.constexpr, C: gl.constexpr):
    level, seed = _level(ctx, keys, queries.first, C), dropout.load_seed(ctx.seed)
    q = ctx.q.buffers.index(consumer_wait(ctx.q.pipeline, position))
    pending_scores = start_product(_held(ctx.k, position, CONSUMER), q, C.dim)
    stage = consumer_wait(ctx.d_out.pipeline, position)
    # The other consumer's products fill this wait. A mask's entries need the registers that dP is about to take.
    scores = _masked(warpgroup_mma_wait(0, deps=[pending_scores]), ctx, keys, queries.first, level, C)
    v, d_out = _held(ctx.v, position, CONSUMER), ctx.d_out.buffers.index(stage)
    less_delta, _ = gl.broadcast(_term(ctx, stage, LESS_DELTA, C), scores)
    pending_dp = start_product(v, d_out, C.v_dim, onto=None if C.dropout else less_delta)
    is_large = read_scalar(_terms(ctx, stage, LARGE, 1, C), 4) != 0
    pingpong_wait(CONSUMER)
    # Each arm has exponentials of its own, spelled apart. Made after the branch, they sink below the wait for dP.
    if is_large | keys.hides_any:
        scores = gl.where(_is_kept(ctx, keys.tile, C), scores - _term(ctx, stage, ROW_REF, C), float("-inf"))
        exponents = gl.fma(scores, ctx.params.scale_log2, _term(ctx, stage, OFFSET, C))
        p = gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [exponents], gl.float32, True, 1)
    else:
        p = gl.exp2(gl.fma(scores, ctx.params.scale_log2, _term(ctx, stage, OFFSET, C)))
    pingpong_arrive(CONSUMER, C)
    p = mask_gluon.negate_dropped(p, seed, queries, keys.tile.first, ctx.params, C)
    _await_ds(ctx, position - 1)  # Any later, and ptxas would leave half of dS undone across it, and spill.
    dp = warpgroup_mma_wait(0, deps=[pending_dp])
    if C.dropout:
        return dropout.p_and_ds(p, dp, _term(ctx, stage, LESS_DELTA, C), ctx.params)
    else:
        return p, p * dp


@gluon.jit
def _start_dq(ctx, position, CONSUMER: gl.constexpr, C: gl.constexpr):
    """This consumer's half of the share of step `position`: of the queries if they are 128, or else of the channels."""
    part = zeros(WGMMA_M)
    for each in gl.static_range(C.consumers):
        ds, k = ctx.ds.index((position & 1) * C.consumers + each), _held(ctx.k, position + 1, each)
        if C.tile_m > WGMMA_M:
            ds = ds.slice(CONSUMER * WGMMA_M, WGMMA_M, 1)
        else:
            k = k.slice(CONSUMER * WGMMA_M, WGMMA_M, 1)
        part = warpgroup_mma(ds.permute((1, 0)), k, part, use_acc=each > 0, is_async=True)
    return part


@gluon.jit
def step(ctx, keys, acc_dk, acc_dv, queries, position, is_first, CONSUMER: gl.constexpr, C: gl.constexpr):
    """A tile's first step has no dS before it. To keep the products free of branches it makes a share all the same."""
    p, ds = _p_and_ds(ctx, keys, queries, position, CONSUMER, C)
    p, ds = as_operand(p, ctx.ds.dtype, C.v_width), as_operand(ds, ctx.ds.dtype, C.width)
    q = ctx.q.buffers.index(stage_of(ctx.q.pipeline, position))
    d_out = ctx.d_out.buffers.index(stage_of(ctx.d_out.pipeline, position))
    # Stored first, dS is complete before the share takes its registers.
    ctx.ds.index((position & 1) * C.consumers + CONSUMER).store(gl.convert_layout(ds, accumulator(C.tile_m)))
    pending_dq = _start_dq(ctx, position - 1, CONSUMER, C)
    pending_dv = warpgroup_mma(p, d_out, acc_dv, is_async=True)
    pending_dk = warpgroup_mma(ds, q, acc_dk, is_async=True)
    part = warpgroup_mma_wait(2, deps=[pending_dq])
    if not is_first:
        dq_sums.write_part(ctx.shares, position - 1, part, CONSUMER)
    fence_async_shared()
    barrier()
    mbarrier.arrive(ctx.ds_full.index(position & 1))
    if not is_first:
        dq_sums.hand_over(ctx.shares, position - 1, CONSUMER, C)
    acc_dv, p = warpgroup_mma_wait(1, deps=[pending_dv, p])
    consumer_release(ctx.d_out.pipeline, position)
    acc_dk, ds = warpgroup_mma_wait(0, deps=[pending_dk, ds])
    consumer_release(ctx.q.pipeline, position)
    return acc_dk, acc_dv


@gluon.jit
def last_share(ctx, position, CONSUMER: gl.constexpr, C: gl.constexpr):
    """That of a tile's last step, which was at `position`."""
    _await_ds(ctx, position)
    part = warpgroup_mma_wait(0, deps=[_start_dq(ctx, position, CONSUMER, C)])
    dq_sums.write_part(ctx.shares, position, part, CONSUMER)
    fence_async_shared()
    barrier()
    dq_sums.hand_over(ctx.shares, position, CONSUMER, C)
