"""O = softmax(Q K^T) V. A persistent block works through tiles of queries.

For each tile, each consumer takes the softmax that `softmax_choice` expects to be right. If the check afterwards fails,
that tile is not stored, and the block redoes it at its end. The consumer stays online meanwhile: that costs a sixth
more, where a second failure would cost a whole tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attnproc_kernels.attention.common import dropout, schedule
from attnproc_kernels.attention.common.block_range import BlockRange, key_blocks, listed_blocks
from attnproc_kernels.attention.common.indexing import WorkTile, kv_head_of, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.mask_gluon import strip_of
from attnproc_kernels.attention.common.softmax import normalisers
from attnproc_kernels.attention.hopper.mainloop import Context, first_key, mainloop, prologue
from attnproc_kernels.attention.hopper.pipeline import (
    Channel,
    consumer_release,
    consumer_wait,
    new_barriers,
    new_buffers,
    new_pipeline,
    pingpong_arrive,
    producer_load,
    read_scalar,
    specialise,
    uniform,
    write_out,
    write_scalar,
)
from attnproc_kernels.attention.hopper.row_sums import new_eighths
from attnproc_kernels.attention.hopper.softmax import ONLINE, log_sum
from attnproc_kernels.attention.hopper.softmax_choice import choose_softmax, stayed_in_range
from attnproc_kernels.attention.hopper.tile import WGMMA_M, row_indices, times


@gluon.jit
def _next_item(ctx, item, WARPS: gl.constexpr, C: gl.constexpr):
    """A block's work: its own tiles, then `tiles + t` for each failed tile t in rising order, then `2 * tiles`."""
    tiles = ctx.params.m_tiles
    following = item + gl.num_programs(0)
    if C.always_online:
        following = gl.where(following < tiles, following, 2 * tiles)
    elif following >= tiles:
        mbarrier.wait(ctx.checked.index(0), 0)
        following = 2 * tiles
        for consumer in gl.static_range(C.consumers):
            redo = tiles + uniform(read_scalar(ctx.failed.index(consumer), WARPS))
            following = gl.where(redo > item, gl.minimum(following, redo), following)
    return following


@gluon.jit
def _index_of(ctx, item):
    return gl.where(item < ctx.params.m_tiles, item, item - ctx.params.m_tiles)


@gluon.jit
def _locate(ctx, index, C: gl.constexpr):
    if C.mask.uneven:
        index = schedule.snake(index, ctx.params.m_tiles)
    return schedule.tile_of_queries(index, ctx.params, C, gl.int32)


@gluon.jit
def _blocks_of(ctx, tile, C: gl.constexpr):
    """The producer and every consumer take these same steps."""
    blocks = key_blocks(tile.first, C.tile_m, ctx.params, C)
    if ctx.lists is not None:
        index = strip_of(tile, ctx.params, C) if C.mask.listed else gl.program_id(0)
        start, end, inner_start, inner_end, steps, listed = listed_blocks(blocks, ctx.lists, index, C)
        blocks = BlockRange(start, end, inner_start, inner_end, uniform(steps), listed)
    return blocks


@gluon.jit
def _producer(ctx, C: gl.constexpr):
    item, tiles_done, position = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while item < 2 * ctx.params.m_tiles:
        tile = _locate(ctx, _index_of(ctx, item), C)
        kv_head = kv_head_of(tile.head, ctx.params)
        for consumer in gl.static_range(C.consumers):
            first = tile.first + consumer * WGMMA_M
            producer_load(ctx.q, tiles_done * C.consumers + consumer, [tile.batch, tile.head, first, 0])
        blocks = _blocks_of(ctx, tile, C)
        for step in range(blocks.steps):
            key = first_key(blocks, step, C)
            producer_load(ctx.k, position, [tile.batch, kv_head, key, 0])
            producer_load(ctx.v, position, [tile.batch, kv_head, key, 0])
            position += 1
        tiles_done += 1
        item = _next_item(ctx, item, 1, C)


@gluon.jit
def _finish(ctx, state, is_online, index, q_position, wanted, consumer, C: gl.constexpr):
    """Store the tile if it is `wanted` and right, and release q. Returns whether it was right."""
    params = ctx.params
    # Behind `uniform` the compiler works this out again, and holds no registers for it across the main loop.
    batch, head, first = _locate(ctx, uniform(index), C)
    first += consumer * WGMMA_M
    if not C.out_by_q:
        consumer_release(ctx.q.pipeline, q_position)
    is_right = gl.to_tensor(True) if C.always_online or is_online else stayed_in_range(state, consumer, C)
    if wanted & is_right:
        out = times(state.acc_o, dropout.scaled(normalisers(state.rounded_sum)[0], params, C))
        tma.store_wait(0)
        write_out(ctx.out, [batch, head, first, 0], ctx.out_buffers, consumer, out)
        if ctx.stats is not None:
            queries = row_indices(first, C.tile_n)
            stats, exists = ctx.stats + row_offsets(batch, head, queries, params), queries < params.queries
            gl.store(stats, state.row_ref, exists)
            gl.store(stats + log_sum_offset(params), log_sum(state, params.scale_log2, is_online, C), exists)
    if C.out_by_q:
        tma.store_wait(0)
        consumer_release(ctx.q.pipeline, q_position)
    return is_right


@gluon.jit
def _do_tile(ctx, index, q_position, position, wanted, wary, consumer, C: gl.constexpr):
    """(whether it was right, the position of the K and V pipelines after it)"""
    tile = _locate(ctx, index, C)
    blocks = _blocks_of(ctx, tile, C)
    q = ctx.q.buffers.index(consumer_wait(ctx.q.pipeline, q_position))
    start = prologue(ctx, q, WorkTile(tile.batch, tile.head, tile.first + consumer * WGMMA_M), blocks, position, C)
    softmax = choose_softmax(start.maxima, ctx.params.scale_log2, wary, consumer, C)
    state = mainloop(ctx, start, softmax, consumer, C)
    is_right = _finish(ctx, state, softmax == ONLINE, index, q_position, wanted, consumer, C)
    return is_right, position + blocks.steps


@gluon.jit
def _consumer(ctx, consumer, C: gl.constexpr):
    tiles = ctx.params.m_tiles
    item, tiles_done, position, failed = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0), tiles
    if C.consumers - 1 == consumer:  # The first consumer must not wait for a turn that nobody has taken yet.
        pingpong_arrive(consumer, C)
    while item < 2 * tiles:
        # Consumers share the pipelines, so all of them go through a redo. Only the one that failed stores it.
        wanted = (item < tiles) | (item == tiles + failed)
        index, q_position = _index_of(ctx, item), tiles_done * C.consumers + consumer
        is_right, position = _do_tile(ctx, index, q_position, position, wanted, failed < tiles, consumer, C)
        failed = gl.where(wanted & (not is_right), item, failed)
        if not C.always_online and (item < tiles) & (item + gl.num_programs(0) >= tiles):
            write_scalar(ctx.failed.index(consumer), failed)
            mbarrier.arrive(ctx.checked.index(0))
        item = _next_item(ctx, item, 4, C)
        tiles_done += 1
    tma.store_wait(0)


@gluon.jit
def hopper_forward(q, k, v, out, stats, seed, mask, lists, routes, params, C: gl.constexpr):
    if routes is not None:
        if gl.load(routes + gl.program_id(0) // gl.cdiv(params.queries, C.tile_m)) != C.route:
            return
    q_buffers = new_buffers(q, C.held_stages * C.consumers)
    out_buffers = q_buffers if C.out_by_q else new_buffers(out, C.consumers)
    k_buffers, v_buffers = new_buffers(k, C.stages), new_buffers(v, C.stages)
    ctx = Context(
        Channel(q, q_buffers, new_pipeline(C.held_stages * C.consumers, 1)),
        Channel(k, k_buffers, new_pipeline(C.stages, C.consumers)),
        Channel(v, v_buffers, new_pipeline(C.stages, C.consumers)),
        out,
        out_buffers,
        gl.allocate_shared_memory(gl.int32, [C.consumers, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(1, C.consumers),
        new_eighths(q.dtype, C.tile_n) if C.sum_by_product else None,
        stats,
        seed,
        mask,
        lists,
        params,
    )
    specialise(_consumer, _producer, ctx, C)
