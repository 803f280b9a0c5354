"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO, in one launch with no atomics.

Every result has one writer, so the gradients are deterministic, and P and dP are computed twice. Each consumer holds 64
tokens of one side, and the other side streams past them, 64 tokens a step:

    a key tile     holds (K, V), streams (Q, dO) and gives dK and dV; its scores are transposed, [keys, queries]
    a query tile   holds (Q, dO), streams (K, V) and gives dQ

Key tiles take longer and go first, so that the query tiles fill their last wave. `bwd_preprocess` runs before this.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from attnproc_kernels.attention.common import mask_gluon
from attnproc_kernels.attention.common.block_range import BlockRange, first_token, key_blocks, query_blocks
from attnproc_kernels.attention.common.indexing import WorkTile, locate
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.common.softmax import score_gradients
from attnproc_kernels.attention.hopper.bwd_preprocess import DELTA, LARGE, OFFSET, ROW_REF, TERMS_A_BLOCK
from attnproc_kernels.attention.hopper.compat import async_load
from attnproc_kernels.attention.hopper.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    keep_order,
    matrix,
    new_buffers,
    new_pipeline,
    producer_acquire,
    read_scalar,
    specialise,
    stage_of,
    write_out,
)
from attnproc_kernels.attention.hopper.tile import (
    WGMMA_M,
    accumulator,
    as_operand,
    by_row,
    row_indices,
    start_product,
    zeros,
)


class Side(NamedTuple):
    """A pipeline whose stages each hold (Q, dO, the queries' terms) or (K, V)."""

    pipeline: Pipeline
    first: gl.shared_memory_descriptor
    second: gl.shared_memory_descriptor
    terms: gl.shared_memory_descriptor


class Descriptors(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    d_out: tma.tensor_descriptor
    terms: tma.tensor_descriptor
    dq: tma.tensor_descriptor
    dk: tma.tensor_descriptor
    dv: tma.tensor_descriptor


class Context(NamedTuple):
    """What a block's producer and consumers share."""

    descs: Descriptors
    held: Side
    streamed: Side
    mask: gl.tensor | None
    params: Params


class Keys(NamedTuple):
    """What one consumer holds of a key tile. Its blocks stream past once for each head that shares the keys."""

    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    first: gl.tensor
    blocks: BlockRange
    start: gl.tensor  # positions in the streamed pipeline
    end: gl.tensor


@gluon.jit
def _new_side(descs, STAGES: gl.constexpr, CONSUMERS: gl.constexpr):
    terms = gl.allocate_shared_memory(gl.float32, [STAGES, 1, TERMS_A_BLOCK], descs.terms.layout)
    return Side(new_pipeline(STAGES, CONSUMERS), new_buffers(descs.k, STAGES), new_buffers(descs.v, STAGES), terms)


@gluon.jit
def _locate_keys(index, params, C: gl.constexpr):
    """(the tile, the queries that stream past it)"""
    tile = locate(index, params.keys, params.kv_heads, C.consumers * WGMMA_M, gl.int32)
    return tile, query_blocks(tile.first, C.consumers * WGMMA_M, params, C)


@gluon.jit
def _locate_queries(index, params, C: gl.constexpr):
    tile = locate(index, params.queries, params.heads, C.consumers * WGMMA_M, gl.int32)
    return tile, key_blocks(tile.first, C.consumers * WGMMA_M, params, C)


@gluon.jit
def _load(side, position, first, second, coordinates, EXTRA_BYTES: gl.constexpr):
    stage = producer_acquire(side.pipeline, position, first.block_type.nbytes + second.block_type.nbytes + EXTRA_BYTES)
    async_load(first, coordinates, side.pipeline.full.index(stage), side.first.index(stage))
    async_load(second, coordinates, side.pipeline.full.index(stage), side.second.index(stage))
    return stage


@gluon.jit
def _load_keys(ctx, side, position, batch, kv_head, key):
    _load(side, position, ctx.descs.k, ctx.descs.v, [batch, kv_head, key, 0], 0)


@gluon.jit
def _load_queries(ctx, side, position, batch, head, query):
    descs, params = ctx.descs, ctx.params
    stage = _load(side, position, descs.q, descs.d_out, [batch, head, query, 0], descs.terms.block_type.nbytes)
    m_block = (batch * params.heads + head) * gl.cdiv(params.queries, WGMMA_M) + query // WGMMA_M
    async_load(descs.terms, [m_block, 0], side.pipeline.full.index(stage), side.terms.index(stage))


@gluon.jit
def _producer(ctx, C: gl.constexpr):
    params = ctx.params
    group = params.heads // params.kv_heads
    tiles_done, position = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(gl.program_id(0), params.n_tiles + params.m_tiles, gl.num_programs(0)):
        if item < params.n_tiles:
            tile, blocks = _locate_keys(item, params, C)
            for consumer in gl.static_range(C.consumers):
                first = tile.first + consumer * WGMMA_M
                _load_keys(ctx, ctx.held, tiles_done * C.consumers + consumer, tile.batch, tile.head, first)
            for head in range(tile.head * group, (tile.head + 1) * group):
                for query in range(blocks.start, blocks.end, C.tile_m):
                    _load_queries(ctx, ctx.streamed, position, tile.batch, head, query)
                    position += 1
        else:
            tile, blocks = _locate_queries(item - params.n_tiles, params, C)
            for consumer in gl.static_range(C.consumers):
                first = tile.first + consumer * WGMMA_M
                _load_queries(ctx, ctx.held, tiles_done * C.consumers + consumer, tile.batch, tile.head, first)
            for key in range(blocks.start, blocks.end, C.tile_n):
                _load_keys(ctx, ctx.streamed, position, tile.batch, tile.head // group, key)
                position += 1
        tiles_done += 1


@gluon.jit
def _term(side, stage, START: gl.constexpr, AXIS: gl.constexpr):
    """One of the queries' terms, ready to broadcast against scores whose queries run along AXIS."""
    line = side.terms.index(stage).reshape([TERMS_A_BLOCK]).slice(START, WGMMA_M)
    return gl.expand_dims(line.load(gl.SliceLayout(1 - AXIS, accumulator(WGMMA_M))), 1 - AXIS)


@gluon.jit
def _is_large(side, stage):
    return read_scalar(side.terms.index(stage).reshape([TERMS_A_BLOCK]).slice(LARGE, 1), 4) != 0


@gluon.jit
def _transposed_tiles(ctx, keys, pending_scores, position, C: gl.constexpr):
    """(P^T, dS^T) of one step, as operands. The exponentials overlap the product that gives dP."""
    streamed = ctx.streamed
    stage = stage_of(streamed.pipeline, position)
    pending_dp = start_product(keys.v, matrix(streamed.second, stage), C.v_dim)
    large, offset = _is_large(streamed, stage), _term(streamed, stage, OFFSET, 1)
    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    if large:
        scores -= _term(streamed, stage, ROW_REF, 1)
    query = first_token(keys.blocks, (position - keys.start) % keys.blocks.steps, C.tile_m)
    scores = mask_gluon.apply_band(scores, keys.blocks, query, keys.first, ctx.params, C, TRANSPOSED=True)
    p = gl.exp2(gl.fma(scores, ctx.params.scale_log2, offset))
    delta = _term(streamed, stage, DELTA, 1)
    keep_order(streamed.pipeline, position)
    ds = score_gradients(p, warpgroup_mma_wait(0, deps=[pending_dp]), delta)
    return as_operand(p, keys.v.dtype, C.v_width), as_operand(ds, keys.v.dtype, C.width)


@gluon.jit
def _start_dk_dv(side, stage, operands, acc_dk, acc_dv):
    """What to wait for: the two products, and their operands, which must stay in their registers until then."""
    p, ds = operands
    pending_dv = warpgroup_mma(p, matrix(side.second, stage), acc_dv, is_async=True)
    return warpgroup_mma(ds, matrix(side.first, stage), acc_dk, is_async=True), pending_dv, p, ds


@gluon.jit
def _dkv_mainloop(ctx, keys, C: gl.constexpr):
    """(dK, dV), one step after another. Three consumers cover each other's waits."""
    streamed, acc_dk, acc_dv = ctx.streamed, zeros(C.width), zeros(C.v_width)
    for position in range(keys.start, keys.end):
        stage = consumer_wait(streamed.pipeline, position)
        pending_scores = start_product(keys.k, matrix(streamed.first, stage), C.dim)
        operands = _transposed_tiles(ctx, keys, pending_scores, position, C)
        acc_dk, acc_dv, _, _ = warpgroup_mma_wait(0, deps=_start_dk_dv(streamed, stage, operands, acc_dk, acc_dv))
        consumer_release(streamed.pipeline, position)
    return acc_dk, acc_dv


@gluon.jit
def _dkv_mainloop_overlapped(ctx, keys, C: gl.constexpr):
    """(dK, dV) for two consumers. A step's scores queue up behind the products of the step before."""
    streamed, acc_dk, acc_dv = ctx.streamed, zeros(C.width), zeros(C.v_width)
    stage = consumer_wait(streamed.pipeline, keys.start)
    operands = _transposed_tiles(ctx, keys, start_product(keys.k, matrix(streamed.first, stage), C.dim), keys.start, C)
    for position in range(keys.start + 1, keys.end):
        previous, stage = stage, consumer_wait(streamed.pipeline, position)
        pending = _start_dk_dv(streamed, previous, operands, acc_dk, acc_dv)
        pending_scores = start_product(keys.k, matrix(streamed.first, stage), C.dim)
        acc_dk, acc_dv, _, _ = warpgroup_mma_wait(1, deps=pending)
        consumer_release(streamed.pipeline, position - 1)
        operands = _transposed_tiles(ctx, keys, pending_scores, position, C)
    acc_dk, acc_dv, _, _ = warpgroup_mma_wait(0, deps=_start_dk_dv(streamed, stage, operands, acc_dk, acc_dv))
    consumer_release(streamed.pipeline, keys.end - 1)
    return acc_dk, acc_dv


@gluon.jit
def _key_tile(ctx, index, held, start, CONSUMER: gl.constexpr, C: gl.constexpr):
    """Returns the streamed pipeline's position after it, as `_query_tile` does."""
    params = ctx.params
    tile, blocks = _locate_keys(index, params, C)
    first, end = tile.first + CONSUMER * WGMMA_M, start + params.heads // params.kv_heads * blocks.steps
    keys = Keys(matrix(ctx.held.first, held), matrix(ctx.held.second, held), first, blocks, start, end)
    dk, dv = _dkv_mainloop_overlapped(ctx, keys, C) if C.consumers == 2 else _dkv_mainloop(ctx, keys, C)

    tile, _ = _locate_keys(index, params, C)  # Again, so that no register holds it across the main loop.
    first = tile.first + CONSUMER * WGMMA_M
    # Whatever a key mask's hidden key gave stays in its own row, so the main loop need not apply that mask.
    if C.mask.packed:
        kept = mask_gluon.is_kept(ctx.mask, tile, gl.minimum(row_indices(first, C.width), params.keys - 1), params, C)
        dk, dv = gl.where(by_row(kept, dk), dk, 0.0), gl.where(by_row(kept, dv), dv, 0.0)
    write_out(ctx.descs.dk, [tile.batch, tile.head, first, 0], ctx.held.first, held, dk * params.scale)
    write_out(ctx.descs.dv, [tile.batch, tile.head, first, 0], ctx.held.second, held, dv)
    return end


@gluon.jit
def _query_tile(ctx, index, held, start, CONSUMER: gl.constexpr, C: gl.constexpr):
    params, streamed = ctx.params, ctx.streamed
    tile, blocks = _locate_queries(index, params, C)
    tile = WorkTile(tile.batch, tile.head, tile.first + CONSUMER * WGMMA_M)
    q, d_out = matrix(ctx.held.first, held), matrix(ctx.held.second, held)
    large = _is_large(ctx.held, held)
    row_ref = gl.where(large, _term(ctx.held, held, ROW_REF, 0), 0.0)
    offset, delta = _term(ctx.held, held, OFFSET, 0), _term(ctx.held, held, DELTA, 0)
    acc_dq, rounded_ds = zeros(C.width), as_operand(zeros(C.tile_n), q.dtype, C.width)
    end = start + blocks.steps
    stage = stage_of(streamed.pipeline, start)
    # Each step works out its dS while the step before is added to dQ. The first adds zeros.
    for position in range(start, end):
        key = first_token(blocks, position - start, C.tile_n)
        full = mask_gluon.is_full(ctx.mask, blocks, tile, key, params, C)
        previous, stage = stage, consumer_wait(streamed.pipeline, position)
        pending_scores = start_product(q, matrix(streamed.first, stage), C.dim)
        pending_dp = start_product(d_out, matrix(streamed.second, stage), C.v_dim)
        pending_dq = warpgroup_mma(rounded_ds, matrix(streamed.first, previous), acc_dq, is_async=True)
        scores = warpgroup_mma_wait(2, deps=[pending_scores])
        if large | (not full):
            scores = mask_gluon.apply_partial(scores - row_ref, ctx.mask, blocks, tile, key, params, C)
        p = gl.exp2(gl.fma(scores, params.scale_log2, offset))
        keep_order(streamed.pipeline, position)
        ds = score_gradients(p, warpgroup_mma_wait(1, deps=[pending_dp]), delta)
        acc_dq, rounded_ds = warpgroup_mma_wait(0, deps=[pending_dq, rounded_ds])
        mbarrier.arrive(streamed.pipeline.empty.index(previous), pred=position > start)
        rounded_ds = as_operand(ds, q.dtype, C.width)
    pending_dq = warpgroup_mma(rounded_ds, matrix(streamed.first, stage), acc_dq, is_async=True)
    acc_dq, rounded_ds = warpgroup_mma_wait(0, deps=[pending_dq, rounded_ds])
    consumer_release(streamed.pipeline, end - 1)
    write_out(ctx.descs.dq, [tile.batch, tile.head, tile.first, 0], ctx.held.first, held, acc_dq * params.scale)
    return end


@gluon.jit
def _consumer(ctx, CONSUMER: gl.constexpr, C: gl.constexpr):
    params = ctx.params
    held_position, position = gl.to_tensor(CONSUMER), gl.to_tensor(0)
    for item in range(gl.program_id(0), params.n_tiles + params.m_tiles, gl.num_programs(0)):
        held = consumer_wait(ctx.held.pipeline, held_position)
        if C.held_stages == 1:
            held = gl.to_tensor(CONSUMER)  # the same stage, but as a constant it keeps addresses out of registers
        if item < params.n_tiles:
            position = _key_tile(ctx, item, held, position, CONSUMER, C)
        else:
            position = _query_tile(ctx, item - params.n_tiles, held, position, CONSUMER, C)
        # The results leave through the held buffers.
        tma.store_wait(0)
        consumer_release(ctx.held.pipeline, held_position)
        held_position += C.consumers


@gluon.jit
def hopper_backward(q, k, v, d_out, terms, dq, dk, dv, mask, params, C: gl.constexpr):
    descs = Descriptors(q, k, v, d_out, terms, dq, dk, dv)
    held, streamed = _new_side(descs, C.held_stages * C.consumers, 1), _new_side(descs, C.stages, C.consumers)
    specialise(_consumer, _producer, Context(descs, held, streamed, mask, params), C)
