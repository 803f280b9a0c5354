"""dQ as a float32 sum, to which each tile of keys adds its share when its turn comes. `key_lists` defines the turns.

A consumer leaves its part of a share, 64 queries by 64 channels, in shared memory. An adder warp waits for the turn,
and has the copy engine add it. The first tile stores, so nothing is zeroed. To wait, add and pass the turn on takes
longer than a step of the main loop, so two adders take steps in alternation.

The sums are [blocks of 64 queries, head dim / 4, 256], in the order in which the threads hold them. A warp then writes
shared memory with no bank conflict, and the copy engine leaves out the channels past the head dim.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attnproc_kernels.attention.common.deltas import locate_rows
from attnproc_kernels.attention.hopper.bwd_preprocess import block_index, in_chain
from attnproc_kernels.attention.hopper.compat import async_store
from attnproc_kernels.attention.hopper.gluon_private import async_add
from attnproc_kernels.attention.hopper.pipeline import new_barriers
from attnproc_kernels.attention.hopper.tile import WGMMA_M

ADDERS = gl.constexpr(2)
ROW = gl.constexpr(256)
PART = (1, WGMMA_M.value**2 // ROW.value, ROW.value)
"""The block of the sums' descriptor."""

# The copy engine is another proxy than the threads are, so a release or an acquire alone does not order its accesses.
_AWAIT_TURN = gl.constexpr("""{
    .reg .pred early;
    again: ld.acquire.gpu.global.b32 $0, [$1];
    setp.lt.s32 early, $0, $2;
    @early bra again;
    fence.proxy.async.global;
}""")
# Unlike `tma.store_wait`, this waits until the copies have written, and not only until they have read.
_PASS_TURN = gl.constexpr("""{
    .reg .pred elected;
    cp.async.bulk.wait_group 0;
    fence.proxy.async.global;
    bar.warp.sync -1;
    elect.sync $0|elected, -1;
    @elected st.release.gpu.global.b32 [$1], $2;
}""")


class Shares(NamedTuple):
    """One buffer for each consumer."""

    desc: tma.tensor_descriptor
    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # for each adder and consumer, since a waiter must see every phase of a barrier
    empty: gl.shared_memory_descriptor
    turns: gl.tensor


@gluon.jit
def new_shares(desc, turns, C: gl.constexpr):
    SHAPE: gl.constexpr = desc.block_type.shape
    buffers = gl.allocate_shared_memory(gl.float32, [C.consumers, 1, SHAPE[1], SHAPE[2]], desc.layout)
    return Shares(desc, buffers, new_barriers(ADDERS * C.consumers, 1), new_barriers(C.consumers, 1), turns)


@gluon.jit
def write_part(shares, position, part, CONSUMER: gl.constexpr):
    mbarrier.wait(shares.empty.index(CONSUMER), ~position & 1)
    # A row is (warp, upper half, lane / 4), and a column is (group of eight, lane % 4, pair).
    in_thread_order = part.reshape([4, 2, 8, 8, 4, 2]).permute((3, 0, 2, 4, 1, 5))
    shares.buffers.index(CONSUMER).store(in_thread_order.reshape(shares.desc.block_type.shape))


@gluon.jit
def hand_over(shares, position, CONSUMER: gl.constexpr, C: gl.constexpr):
    mbarrier.arrive(shares.full.index((position & ADDERS - 1) * C.consumers + CONSUMER))


@gluon.jit
def _at_counter(CODE: gl.constexpr, counter, value):
    gl.inline_asm_elementwise(CODE, "=&r,l,r,~{memory}", [counter.to(gl.int64), value], gl.int32, False, 1)


@gluon.jit
def add_share(shares, position, block, turn, next_turn, ADDER: gl.constexpr, C: gl.constexpr):
    _at_counter(_AWAIT_TURN, shares.turns + block, turn)
    for consumer in gl.static_range(C.consumers):
        mbarrier.wait(shares.full.index(ADDER * C.consumers + consumer), position >> 1 & 1)
        if C.tile_m > WGMMA_M:
            coordinates = [block * C.consumers + consumer, 0, 0]
        else:
            coordinates = [block, consumer * shares.desc.block_type.shape[1], 0]
        if turn == 0:
            async_store(shares.desc, coordinates, shares.buffers.index(consumer))
        else:
            async_add(shares.desc, coordinates, shares.buffers.index(consumer))
        tma.store_wait(0)
        mbarrier.arrive(shares.empty.index(consumer))
    _at_counter(_PASS_TURN, shares.turns + block, next_turn)


@triton.jit
def finish_dq(sums, counters, dq, params, C: tl.constexpr):
    batch, head, first = locate_rows(params, WGMMA_M)
    offsets = tl.arange(0, WGMMA_M * C.width)
    total = tl.zeros(offsets.shape, tl.float32)
    for chain in range(params.chains):
        block = in_chain(block_index(batch, head, first, params, C), chain, params)
        inside = (tl.load(counters + 1 + block) > 0) & (offsets < WGMMA_M * C.dim)  # A mask can leave a block no share.
        total += tl.load(sums + (block * C.tile_m + first % C.tile_m) * C.dim + offsets, inside, 0.0)
    tile = (total * params.scale).to(dq.dtype.element_ty)
    tile = tile.reshape([C.width // 8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5)).reshape([WGMMA_M, C.width])
    queries, channels = first + tl.arange(0, WGMMA_M)[:, None], tl.arange(0, C.width)[None, :]
    dq += ((batch * params.queries + queries) * params.heads + head) * C.dim + channels
    tl.store(dq, tile, (queries < params.queries) & (channels < C.dim))
