"""O = softmax(Q K^T) V. One block a multiprocessor walks over tiles of queries.

Each consumer `bets` for each tile on one of the softmaxes of `sweep`. If it loses, that tile is not stored, and the
block redoes it at its end. The consumer stays careful meanwhile: that costs a sixth more, where a second loss would
cost a whole tile.

With lists each tile has a block of its own, because lists differ in length, and the hardware then balances them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attnproc_kernels.attention.common.softmax import normalisers
from attnproc_kernels.attention.hopper import visits
from attnproc_kernels.attention.hopper.bets import is_trustworthy, looks_sharp, looks_small
from attnproc_kernels.attention.hopper.pipeline import (
    fill,
    matrix,
    new_barriers,
    new_buffers,
    new_ring,
    pingpong_arrive,
    read_scalar,
    receive,
    release,
    specialise,
    uniform,
    write_out,
    write_scalar,
)
from attnproc_kernels.attention.hopper.row_sums import new_eighths
from attnproc_kernels.attention.hopper.sweep import BARE, CAREFUL, QUICK, log_total, start_sweep, sweep
from attnproc_kernels.attention.hopper.tile import ROWS, locate, row_indices, times


class Each(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any


class Rings(NamedTuple):
    q: Any
    k: Any
    v: Any


class Shared(NamedTuple):
    descs: Any
    buffers: Any
    rings: Any
    failed: Any  # each consumer's failed tile, or `layout.tiles` for none
    judged: Any  # a barrier: `failed` is complete
    eighths: Any
    levels: Any
    entries: Any
    lists: Any
    stats: Any
    layout: Any


@gluon.jit
def _next_item(s, item, WARPS: gl.constexpr, C: gl.constexpr):
    """A block's work: its own tiles, then `tiles + t` for each failed tile t in rising order, then `2 * tiles`."""
    tiles = s.layout.tiles
    following = item + gl.num_programs(0)
    if C.always_careful:
        following = gl.where(following < tiles, following, 2 * tiles)
    elif following >= tiles:
        mbarrier.wait(s.judged.index(0), 0)
        following = 2 * tiles
        for group in gl.static_range(C.groups):
            redo = tiles + uniform(read_scalar(s.failed.index(group), WARPS))
            following = gl.where(redo > item, gl.minimum(following, redo), following)
    return following


@gluon.jit
def _tile_of(s, item):
    return gl.where(item < s.layout.tiles, item, item - s.layout.tiles)


@gluon.jit
def _producer(s, C: gl.constexpr):
    layout = s.layout
    item, done, step = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while item < 2 * layout.tiles:
        batch, head, first = locate(_tile_of(s, item), layout.queries, layout.heads, C)
        kv_head = head // (layout.heads // layout.kv_heads)
        for group in gl.static_range(C.groups):
            fill(s.rings.q, done * C.groups + group, s.descs.q, [batch, head, first + group * ROWS, 0], s.buffers.q)
        visit = visits.plan(s, batch, head, first, C)
        for turn in range(visit.turns):
            key = visits.first_key(visit, turn, C)
            fill(s.rings.k, step, s.descs.k, [batch, kv_head, key, 0], s.buffers.k)
            fill(s.rings.v, step, s.descs.v, [batch, kv_head, key, 0], s.buffers.v)
            step += 1
        done += 1
        item = _next_item(s, item, 1, C)


@gluon.jit
def _finish(s, start, tile, held, wanted, GROUP: gl.constexpr, SOFTMAX: gl.constexpr, C: gl.constexpr):
    """Sweep a tile, store it if it is `wanted` and right, and give back its queries. Returns whether it was right."""
    layout, sums = s.layout, sweep(s, start, GROUP, SOFTMAX, C)
    # Behind `uniform` the compiler works this out again, and holds no registers for it across the sweep.
    batch, head, first = locate(uniform(tile), layout.queries, layout.heads, C)
    first += GROUP * ROWS
    if not C.out_by_q:
        release(s.rings.q, held)
    is_right = gl.to_tensor(True) if SOFTMAX == CAREFUL else is_trustworthy(sums, GROUP, C)
    if wanted & is_right:
        out = times(sums.weighted, normalisers(sums.rounded)[0])
        tma.store_wait(0)
        write_out(s.descs.out, [batch, head, first, 0], s.buffers.out, GROUP, out)
        if C.training:
            rows = row_indices(first, C.columns)
            stats, exists = s.stats + (batch * layout.heads + head) * layout.queries + rows, rows < layout.queries
            gl.store(stats, sums.reference, exists)
            stats += layout.all_heads * layout.queries
            gl.store(stats, log_total(sums, layout.exponent, SOFTMAX, C), exists)
    if C.out_by_q:
        tma.store_wait(0)
        release(s.rings.q, held)
    return is_right


@gluon.jit
def _do_tile(s, tile, done, wanted, wary, GROUP: gl.constexpr, C: gl.constexpr):
    """Returns whether it was right."""
    batch, head, first = locate(tile, s.layout.queries, s.layout.heads, C)
    visit, held = visits.plan(s, batch, head, first + GROUP * ROWS, C), done * C.groups + GROUP
    q, step = matrix(s.buffers.q, receive(s.rings.q, held)), done * visit.turns
    start = start_sweep(s, q, visit, step, C)
    if C.always_careful:
        is_right = _finish(s, start, tile, held, wanted, GROUP, CAREFUL, C)
    elif C.base_two and (not wary) & looks_small(start.maxima, s.layout.exponent, GROUP):
        is_right = _finish(s, start, tile, held, wanted, GROUP, BARE, C)
    elif wary | looks_sharp(start.maxima, s.layout.exponent, GROUP):
        is_right = _finish(s, start, tile, held, wanted, GROUP, CAREFUL, C)
    else:
        is_right = _finish(s, start, tile, held, wanted, GROUP, QUICK, C)
    return is_right


@gluon.jit
def _consumer(s, GROUP: gl.constexpr, C: gl.constexpr):
    tiles = s.layout.tiles
    item, done, failed = gl.program_id(0), gl.to_tensor(0), tiles
    if C.groups - 1 == GROUP:  # The first consumer must not wait for a turn that nobody has taken yet.
        pingpong_arrive(GROUP, C)
    while item < 2 * tiles:
        # Consumers share the rings, so all of them go through a redo. Only the one that failed stores it.
        wanted = (item < tiles) | (item == tiles + failed)
        is_right = _do_tile(s, _tile_of(s, item), done, wanted, failed < tiles, GROUP, C)
        failed = gl.where(wanted & (not is_right), item, failed)
        if not C.always_careful and (item < tiles) & (item + gl.num_programs(0) >= tiles):
            write_scalar(s.failed.index(GROUP), failed)
            mbarrier.arrive(s.judged.index(0))
        item = _next_item(s, item, 4, C)
        done += 1
    tma.store_wait(0)


@gluon.jit
def hopper_forward(q, k, v, out, levels, entries, lists, stats, routes, layout, C: gl.constexpr):
    if routes is not None:
        if gl.load(routes + gl.program_id(0) // gl.cdiv(layout.queries, C.groups * ROWS)) != C.route:
            return
    held = new_buffers(q, C.held_stages * C.groups)
    results = held if C.out_by_q else new_buffers(out, C.groups)
    buffers = Each(held, new_buffers(k, C.stages), new_buffers(v, C.stages), results)
    rings = Rings(new_ring(C.held_stages * C.groups, 1), new_ring(C.stages, C.groups), new_ring(C.stages, C.groups))
    failed = gl.allocate_shared_memory(gl.int32, [C.groups, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    judged = new_barriers(1, C.groups)
    eighths = new_eighths(q.dtype, C.columns) if C.sum_by_product else None
    shared = Shared(Each(q, k, v, out), buffers, rings, failed, judged, eighths, levels, entries, lists, stats, layout)
    specialise(_consumer, _producer, shared, C)
