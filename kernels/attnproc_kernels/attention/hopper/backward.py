"""dQ, dK and dV in five products. A persistent block holds 128 keys at a time, and the queries stream past them.

    the producer   draws `tickets`, and loads K and V once a tile, and Q, dO and the queries' terms once a step
    two consumers  run `bwd_mainloop`, each on 64 of the keys, and store dK and dV
    two adders     add the tile's shares of dQ to `dq_sums`, in the order of the tiles, so that the bits repeat

`bwd_preprocess` runs before this, and `dq_sums.finish_dq` after it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnproc_kernels.attention.common import dropout, split_q
from attnproc_kernels.attention.common.block_mask import TILE
from attnproc_kernels.attention.common.indexing import WorkTile
from attnproc_kernels.attention.hopper import bwd_mainloop, dq_sums, tickets
from attnproc_kernels.attention.hopper.bwd_mainloop import Context, Results
from attnproc_kernels.attention.hopper.bwd_preprocess import block_index, in_chain
from attnproc_kernels.attention.hopper.compat import async_load
from attnproc_kernels.attention.hopper.pipeline import (
    Channel,
    block_of,
    consumer_release,
    consumer_wait,
    new_barriers,
    new_buffers,
    new_pipeline,
    pingpong_arrive,
    producer_acquire,
    producer_load,
    uniform,
)
from attnproc_kernels.attention.hopper.tile import WGMMA_M, zeros

# Shared memory has no room for as many as Q has. A step needs its dO later than its Q, and gives it back sooner.
_D_OUT_STAGES = gl.constexpr(2)


@gluon.jit
def _load_keys(ctx, tile, position, C: gl.constexpr):
    BYTES: gl.constexpr = C.consumers * (ctx.k.desc.block_type.nbytes + ctx.v.desc.block_type.nbytes)
    full = ctx.k.pipeline.full.index(producer_acquire(ctx.k.pipeline, position, BYTES))
    for consumer in gl.static_range(C.consumers):
        coordinates = [tile.batch, tile.head, tile.first + consumer * WGMMA_M, 0]
        async_load(ctx.k.desc, coordinates, full, block_of(ctx.k.desc, ctx.k.buffers, consumer))
        async_load(ctx.v.desc, coordinates, full, block_of(ctx.v.desc, ctx.v.buffers, consumer))


@gluon.jit
def _load_queries(ctx, queries, position, C: gl.constexpr):
    batch, head, query = queries
    d_out, terms = ctx.d_out, ctx.terms
    producer_load(ctx.q, position, [batch, head, query, 0])
    stage = producer_acquire(d_out.pipeline, position, d_out.desc.block_type.nbytes + terms.desc.block_type.nbytes)
    full = d_out.pipeline.full.index(stage)
    async_load(d_out.desc, [batch, head, query, 0], full, block_of(d_out.desc, d_out.buffers, stage))
    row = block_index(batch, head, query, ctx.params, C) * terms.desc.block_type.shape[0]
    async_load(terms.desc, [row, 0], full, terms.buffers.index(stage))


@gluon.jit
def _producer(ctx, C: gl.constexpr):
    params, tiles_done, position = ctx.params, gl.to_tensor(0), gl.to_tensor(0)
    ticket = tickets.draw(ctx.tickets, tiles_done)
    while tickets.is_work(ticket, params):
        tile, split = tickets.locate(ticket, params)
        _load_keys(ctx, tile, tiles_done, C)
        first_head, end_head, heads_a_walk = tickets.walks_of(tile, params, C)
        for head in range(first_head, end_head, heads_a_walk):
            walk = tickets.walk_of(ctx.lists, tile, head, split, params, C)
            for step in range(walk.start, walk.end):
                _load_queries(ctx, tickets.queries_at(walk, step, tile, params, C), position, C)
                position += 1
        tiles_done += 1
        ticket = tickets.draw(ctx.tickets, tiles_done)


@gluon.jit
def _adder(ctx, ADDER: gl.constexpr, C: gl.constexpr):
    params, tiles_done, position = ctx.params, gl.to_tensor(0), gl.to_tensor(0)
    ticket = tickets.read(ctx.tickets, tiles_done, 1)
    while tickets.is_work(ticket, params):
        tile, split = tickets.locate(ticket, params)
        n_block = tile.first // TILE
        chain = n_block % params.chains
        first_head, end_head, heads_a_walk = tickets.walks_of(tile, params, C)
        for head in range(first_head, end_head, heads_a_walk):
            walk = tickets.walk_of(ctx.lists, tile, head, split, params, C)
            for step in range(walk.start, walk.end):
                if position & dq_sums.ADDERS - 1 == ADDER:
                    queries = tickets.queries_at(walk, step, tile, params, C)
                    block = block_index(queries.batch, queries.head, queries.first, params, C)
                    turn = tickets.turn_at(walk, step, tile, params, C)
                    dq_sums.add_share(ctx.shares, position, in_chain(block, chain, params), turn, n_block + 1, ADDER, C)
                position += 1
        tiles_done += 1
        ticket = tickets.read(ctx.tickets, tiles_done, 1)


@gluon.jit
def _store_rows(rows, tile, keys, params, DIM: gl.constexpr):
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    gl.store(rows + channels, tile, (keys < params.keys) & (channels < DIM))


@gluon.jit
def _store(result, sums, acc, tile, split, params, DIM: gl.constexpr):
    """Straight from the registers, so that the next tile's K and V can be on their way meanwhile."""
    if params.splits > 1:
        keys = tile.first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, acc.type.layout))[:, None]
        offsets = split_q.sums_offsets(split, tile.batch * params.kv_heads + tile.head, keys, params, DIM)
        _store_rows(sums + offsets, acc, keys, params, DIM)
    else:
        in_eights = gl.convert_layout(acc.to(result.dtype.element_ty), gl.DotOperandLayout(0, acc.type.layout, 8))
        tokens = tile.first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, in_eights.type.layout))[:, None]
        rows = (tile.batch.to(gl.int64) * params.keys + tokens) * params.kv_heads + tile.head
        _store_rows(result + rows * DIM, in_eights, tokens, params, DIM)


@gluon.jit
def _consumer(ctx, CONSUMER: gl.constexpr, C: gl.constexpr):
    params, tiles_done, position = ctx.params, gl.to_tensor(0), gl.to_tensor(0)
    if C.consumers - 1 == CONSUMER:  # The first consumer must not wait for a turn that nobody has taken yet.
        pingpong_arrive(CONSUMER, C)
    ticket = tickets.read(ctx.tickets, tiles_done, 4)
    while tickets.is_work(ticket, params):
        tile, split = tickets.locate(ticket, params)
        acc_dk, acc_dv, start = zeros(C.width), zeros(C.v_width), position
        consumer_wait(ctx.k.pipeline, tiles_done)
        first_head, end_head, heads_a_walk = tickets.walks_of(tile, params, C)
        for head in range(first_head, end_head, heads_a_walk):
            walk = tickets.walk_of(ctx.lists, tile, head, split, params, C)
            keys = bwd_mainloop.keys_of(ctx, WorkTile(tile.batch, head, tile.first + CONSUMER * WGMMA_M), C)
            for step in range(walk.start, walk.end):
                queries, is_first = tickets.queries_at(walk, step, tile, params, C), position == start
                acc_dk, acc_dv = bwd_mainloop.step(ctx, keys, acc_dk, acc_dv, queries, position, is_first, CONSUMER, C)
                position += 1
        if position > start:
            bwd_mainloop.last_share(ctx, position - 1, CONSUMER, C)
        consumer_release(ctx.k.pipeline, tiles_done)

        # Behind `uniform` the compiler works this out again, and holds no registers for it across the main loop.
        tile, split = tickets.locate(uniform(ticket), params)
        tile, results = WorkTile(tile.batch, tile.head, tile.first + CONSUMER * WGMMA_M), ctx.results
        _store(results.dk, results.dk_sums, acc_dk * params.scale, tile, split, params, C.dim)
        _store(results.dv, results.dv_sums, dropout.scaled(acc_dv, params, C), tile, split, params, C.v_dim)
        tiles_done += 1
        ticket = tickets.read(ctx.tickets, tiles_done, 4)


@gluon.jit
def hopper_backward(
    q, k, v, d_out, terms, dq, dk, dv, dk_sums, dv_sums, counters, seed, mask, lists, params, C: gl.constexpr
):
    held, with_d_out = new_pipeline(1, C.consumers), new_pipeline(_D_OUT_STAGES, C.consumers)
    TERMS_SHAPE: gl.constexpr = [_D_OUT_STAGES, terms.block_type.shape[0], terms.block_type.shape[1]]
    DS_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    ctx = Context(
        Channel(q, new_buffers(q, C.stages), new_pipeline(C.stages, C.consumers)),
        Channel(k, new_buffers(k, C.consumers), held),
        Channel(v, new_buffers(v, C.consumers), held),
        Channel(d_out, new_buffers(d_out, _D_OUT_STAGES), with_d_out),
        Channel(terms, gl.allocate_shared_memory(gl.float32, TERMS_SHAPE, terms.layout), with_d_out),
        gl.allocate_shared_memory(q.dtype, [2 * C.consumers, WGMMA_M, C.tile_m], DS_LAYOUT),
        new_barriers(2, C.consumers),
        dq_sums.new_shares(dq, counters + 1, C),
        tickets.new_tickets(counters, C.consumers + dq_sums.ADDERS),
        Results(dk, dv, dk_sums, dv_sums),
        seed,
        mask,
        lists,
        params,
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (ctx, 0, C)),
            (_consumer, (ctx, 1, C)),
            (_producer, (ctx, C)),
            (_adder, (ctx, 0, C)),
            (_adder, (ctx, 1, C)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
