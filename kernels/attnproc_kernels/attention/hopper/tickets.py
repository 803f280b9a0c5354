"""Which tile of keys a block of the backward pass takes next.

A tile waits for earlier tiles of its head, and CUDA promises neither that all blocks are resident nor in which order
they start. So the producer draws each tile from an atomic counter. Whatever a tile waits for has a lower ticket, which
a running block holds, and the lowest unfinished ticket never waits.

Consecutive tickets alternate between the heads of a `Panel`, so that few running tiles queue for the same queries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnproc_kernels.attention.common import key_lists, schedule
from attnproc_kernels.attention.common.block_mask import TILE, count_tiles
from attnproc_kernels.attention.common.indexing import WorkTile
from attnproc_kernels.attention.hopper.compat import barrier
from attnproc_kernels.attention.hopper.pipeline import (
    Pipeline,
    await_empty,
    consumer_release,
    consumer_wait,
    new_pipeline,
    read_scalar,
    uniform,
    write_scalar,
)


class Tickets(NamedTuple):
    counter: gl.tensor
    cells: gl.shared_memory_descriptor
    pipeline: Pipeline


class Walk(NamedTuple):
    """The steps of one tile of keys through the queries of some heads. Every warp of a block takes the same ones."""

    head: gl.tensor  # the first
    visits: key_lists.Visits
    start: gl.tensor
    end: gl.tensor


@gluon.jit
def new_tickets(counter, READERS: gl.constexpr):
    cells = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Tickets(counter, cells, new_pipeline(2, READERS))


@gluon.jit
def draw(tickets, position):
    """The producer's next ticket, which it also shows to the other warps."""
    stage = await_empty(tickets.pipeline, position)
    ticket = gl.atomic_add(tickets.counter, 1, sem="relaxed")
    write_scalar(tickets.cells.index(stage), ticket, 1)
    barrier()
    mbarrier.arrive(tickets.pipeline.full.index(stage))
    return uniform(ticket)


@gluon.jit
def read(tickets, position, WARPS: gl.constexpr):
    ticket = uniform(read_scalar(tickets.cells.index(consumer_wait(tickets.pipeline, position)), WARPS))
    barrier()
    consumer_release(tickets.pipeline, position)
    return ticket


@gluon.jit
def is_work(ticket, params):
    return ticket < params.n_tiles * params.splits


@gluon.jit
def locate(ticket, params):
    """(the tile of keys, its split)"""
    index, split = ticket // params.splits, ticket % params.splits
    per_panel = params.panel.kv_heads * count_tiles(params.keys)
    first_head, index = index // per_panel * params.panel.kv_heads, index % per_panel
    heads = gl.minimum(params.panel.kv_heads, params.batch * params.kv_heads - first_head)
    head = first_head + index % heads
    return WorkTile(head // params.kv_heads, head % params.kv_heads, index // heads * TILE), split


@gluon.jit
def _heads_a_walk(params, C: gl.constexpr):
    """Where tiles differ in length, a walk takes all the heads of a group at each strip.

    Head after head, a short tile would wait at each head's start for the longer one before it, and end no sooner.
    """
    return params.heads // params.kv_heads if C.mask.uneven and not C.mask.by_head else 1


@gluon.jit
def walks_of(tile, params, C: gl.constexpr):
    """(start, end, step) of the first heads of a tile's walks."""
    group = params.heads // params.kv_heads
    return tile.head * group, (tile.head + 1) * group, _heads_a_walk(params, C)


@gluon.jit
def walk_of(lists, tile, head, split, params, C: gl.constexpr):
    visits = key_lists.visits_of(lists, WorkTile(tile.batch, head, tile.first), params, C)
    start, end = schedule.share_of(split, visits.count, params)
    steps_a_strip = TILE // C.tile_m * _heads_a_walk(params, C)
    return Walk(head, visits, uniform(start * steps_a_strip), uniform(end * steps_a_strip))


@gluon.jit
def _place(step, params, C: gl.constexpr):
    """(the head within the walk, the step within that head)"""
    heads = gl.to_tensor(_heads_a_walk(params, C)).to(gl.uint32)
    return (step.to(gl.uint32) % heads).to(gl.int32), (step.to(gl.uint32) // heads).to(gl.int32)


@gluon.jit
def queries_at(walk, step, tile, params, C: gl.constexpr):
    STEPS: gl.constexpr = TILE // C.tile_m  # a strip
    member, step = _place(step, params, C)
    first = key_lists.strip_at(walk.visits, step // STEPS, C) * TILE + step % STEPS * C.tile_m
    return WorkTile(tile.batch, walk.head + member, first)


@gluon.jit
def turn_at(walk, step, tile, params, C: gl.constexpr):
    return key_lists.turn_at(walk.visits, _place(step, params, C)[1] // (TILE // C.tile_m), tile.first, params, C)
