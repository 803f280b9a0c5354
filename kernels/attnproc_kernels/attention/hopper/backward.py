"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO, in one launch with no atomics.

Every result has one writer, so the bits never vary. The price is that P and dP are computed twice. A piece of work
holds one side and streams the other past it, 64 tokens a step:

    a key tile     holds (K, V), streams (Q, dO) and gives dK and dV; its scores are transposed, [keys, queries]
    a query tile   holds (Q, dO), streams (K, V) and gives dQ

Key tiles take longer and go first, so that the query tiles fill their last wave. `row_terms` runs before this.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from attnproc_kernels.attention.common.softmax import score_gradients
from attnproc_kernels.attention.hopper.compat import async_load
from attnproc_kernels.attention.hopper.pipeline import (
    claim,
    keep_order,
    matrix,
    new_buffers,
    new_ring,
    read_scalar,
    receive,
    release,
    slot_of,
    specialise,
    write_out,
)
from attnproc_kernels.attention.hopper.row_terms import DELTA, LARGE, OFFSET, REFERENCE, TERMS_A_BLOCK
from attnproc_kernels.attention.hopper.tile import (
    ROWS,
    accumulator,
    as_operand,
    by_row,
    locate,
    row_indices,
    start_product,
    zeros,
)
from attnproc_kernels.attention.key_mask import hide_keys, is_kept, is_whole


class Side(NamedTuple):
    """A ring whose slots each hold (Q, dO, row terms) or (K, V)."""

    ring: Any
    first: Any
    second: Any
    terms: Any


class Descriptors(NamedTuple):
    q: Any
    k: Any
    v: Any
    d_out: Any
    terms: Any
    dq: Any
    dk: Any
    dv: Any


class Shared(NamedTuple):
    descs: Any
    held: Any
    streamed: Any
    words: Any
    layout: Any


@gluon.jit
def _new_side(descs, STAGES: gl.constexpr, READERS: gl.constexpr):
    terms = gl.allocate_shared_memory(gl.float32, [STAGES, 1, TERMS_A_BLOCK], descs.terms.layout)
    return Side(new_ring(STAGES, READERS), new_buffers(descs.k, STAGES), new_buffers(descs.v, STAGES), terms)


@gluon.jit
def _fill(side, step, first, second, coordinates, EXTRA_BYTES: gl.constexpr):
    slot = claim(side.ring, step, first.block_type.nbytes + second.block_type.nbytes + EXTRA_BYTES)
    async_load(first, coordinates, side.ring.full.index(slot), side.first.index(slot))
    async_load(second, coordinates, side.ring.full.index(slot), side.second.index(slot))
    return slot


@gluon.jit
def _fill_keys(s, side, step, batch, kv_head, key):
    _fill(side, step, s.descs.k, s.descs.v, [batch, kv_head, key, 0], 0)


@gluon.jit
def _fill_queries(s, side, step, batch, head, query):
    slot = _fill(side, step, s.descs.q, s.descs.d_out, [batch, head, query, 0], s.descs.terms.block_type.nbytes)
    block = (batch * s.layout.heads + head) * gl.cdiv(s.layout.queries, ROWS) + query // ROWS
    async_load(s.descs.terms, [block, 0], side.ring.full.index(slot), side.terms.index(slot))


@gluon.jit
def _producer(s, C: gl.constexpr):
    layout = s.layout
    sharing = layout.heads // layout.kv_heads
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(gl.program_id(0), layout.key_tiles + layout.tiles, gl.num_programs(0)):
        if item < layout.key_tiles:
            batch, kv_head, first = locate(item, layout.keys, layout.kv_heads, C)
            for group in gl.static_range(C.groups):
                _fill_keys(s, s.held, done * C.groups + group, batch, kv_head, first + group * ROWS)
            for head in range(kv_head * sharing, (kv_head + 1) * sharing):
                for query in range(0, layout.queries, ROWS):
                    _fill_queries(s, s.streamed, step, batch, head, query)
                    step += 1
        else:
            batch, own_head, first = locate(item - layout.key_tiles, layout.queries, layout.heads, C)
            for group in gl.static_range(C.groups):
                _fill_queries(s, s.held, done * C.groups + group, batch, own_head, first + group * ROWS)
            for key in range(0, layout.keys, ROWS):
                _fill_keys(s, s.streamed, step, batch, own_head // sharing, key)
                step += 1
        done += 1


@gluon.jit
def _term(side, slot, START: gl.constexpr, AXIS: gl.constexpr):
    """One of the row terms, ready to broadcast against scores whose queries run along AXIS."""
    line = side.terms.index(slot).reshape([TERMS_A_BLOCK]).slice(START, ROWS)
    return gl.expand_dims(line.load(gl.SliceLayout(1 - AXIS, accumulator(ROWS))), 1 - AXIS)


@gluon.jit
def _is_large(side, slot):
    return read_scalar(side.terms.index(slot).reshape([TERMS_A_BLOCK]).slice(LARGE, 1), 4) != 0


@gluon.jit
def _transposed_tiles(s, pending_scores, v, step, C: gl.constexpr):
    """(P^T, dS^T) of one step, as operands. The exponentials overlap the product that gives dP."""
    streamed = s.streamed
    slot = slot_of(streamed.ring, step)
    pending_d_weights = start_product(v, matrix(streamed.second, slot), C.v_dim)
    large, offset = _is_large(streamed, slot), _term(streamed, slot, OFFSET, 1)
    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    if large:
        scores -= _term(streamed, slot, REFERENCE, 1)
    weights = gl.exp2(gl.fma(scores, s.layout.exponent, offset))
    delta = _term(streamed, slot, DELTA, 1)
    keep_order(streamed.ring, step)
    d_scores = score_gradients(weights, warpgroup_mma_wait(0, deps=[pending_d_weights]), delta)
    return as_operand(weights, v.dtype, C.v_width), as_operand(d_scores, v.dtype, C.width)


@gluon.jit
def _start_dk_dv(side, slot, operands, dk, dv):
    """What to wait for: the two products, and their operands, which must stay in their registers until then."""
    weights, d_scores = operands
    pending_dv = warpgroup_mma(weights, matrix(side.second, slot), dv, is_async=True)
    return warpgroup_mma(d_scores, matrix(side.first, slot), dk, is_async=True), pending_dv, weights, d_scores


@gluon.jit
def _sweep_queries(s, k, v, start, end, C: gl.constexpr):
    """(dK, dV), one step after another. Three consumers cover each other's waits."""
    streamed, dk, dv = s.streamed, zeros(C.width), zeros(C.v_width)
    for step in range(start, end):
        slot = receive(streamed.ring, step)
        operands = _transposed_tiles(s, start_product(k, matrix(streamed.first, slot), C.dim), v, step, C)
        dk, dv, _, _ = warpgroup_mma_wait(0, deps=_start_dk_dv(streamed, slot, operands, dk, dv))
        release(streamed.ring, step)
    return dk, dv


@gluon.jit
def _sweep_queries_overlapped(s, k, v, start, end, C: gl.constexpr):
    """(dK, dV) for two consumers. A step's scores queue up behind the products of the step before."""
    streamed, dk, dv = s.streamed, zeros(C.width), zeros(C.v_width)
    slot = receive(streamed.ring, start)
    operands = _transposed_tiles(s, start_product(k, matrix(streamed.first, slot), C.dim), v, start, C)
    for step in range(start + 1, end):
        previous, slot = slot, receive(streamed.ring, step)
        pending = _start_dk_dv(streamed, previous, operands, dk, dv)
        pending_scores = start_product(k, matrix(streamed.first, slot), C.dim)
        dk, dv, _, _ = warpgroup_mma_wait(1, deps=pending)
        release(streamed.ring, step - 1)
        operands = _transposed_tiles(s, pending_scores, v, step, C)
    dk, dv, _, _ = warpgroup_mma_wait(0, deps=_start_dk_dv(streamed, slot, operands, dk, dv))
    release(streamed.ring, end - 1)
    return dk, dv


@gluon.jit
def _key_tile(s, tile, held, start, GROUP: gl.constexpr, C: gl.constexpr):
    """The loop needs no mask: whatever a masked key gives stays in that key's own row."""
    layout = s.layout
    k, v = matrix(s.held.first, held), matrix(s.held.second, held)
    end = start + layout.heads // layout.kv_heads * gl.cdiv(layout.queries, ROWS)
    if C.groups == 2:
        dk, dv = _sweep_queries_overlapped(s, k, v, start, end, C)
    else:
        dk, dv = _sweep_queries(s, k, v, start, end, C)

    batch, kv_head, first = locate(tile, layout.keys, layout.kv_heads, C)
    first += GROUP * ROWS
    if C.masked:
        kept = is_kept(s.words, layout, batch, gl.minimum(row_indices(first, C.width), layout.keys - 1))
        dk, dv = gl.where(by_row(kept, dk), dk, 0.0), gl.where(by_row(kept, dv), dv, 0.0)
    write_out(s.descs.dk, [batch, kv_head, first, 0], s.held.first, held, dk * layout.scale)
    write_out(s.descs.dv, [batch, kv_head, first, 0], s.held.second, held, dv)
    return end


@gluon.jit
def _query_tile(s, tile, held, start, GROUP: gl.constexpr, C: gl.constexpr):
    layout, streamed = s.layout, s.streamed
    batch, head, first = locate(tile, layout.queries, layout.heads, C)
    q, d_out = matrix(s.held.first, held), matrix(s.held.second, held)
    large = _is_large(s.held, held)
    reference = gl.where(large, _term(s.held, held, REFERENCE, 0), 0.0)
    offset, delta = _term(s.held, held, OFFSET, 0), _term(s.held, held, DELTA, 0)
    dq, d_scores = zeros(C.width), as_operand(zeros(ROWS), q.dtype, C.width)
    end = start + gl.cdiv(layout.keys, ROWS)
    slot = slot_of(streamed.ring, start)
    # Each step works out its dS while the step before is added to dQ. The first adds zeros.
    for step in range(start, end):
        key = (step - start) * ROWS
        whole = is_whole(s.words, layout, batch, key, C)
        previous, slot = slot, receive(streamed.ring, step)
        pending_scores = start_product(q, matrix(streamed.first, slot), C.dim)
        pending_d_weights = start_product(d_out, matrix(streamed.second, slot), C.v_dim)
        pending_dq = warpgroup_mma(d_scores, matrix(streamed.first, previous), dq, is_async=True)
        scores = warpgroup_mma_wait(2, deps=[pending_scores])
        if large | (not whole):
            scores = hide_keys(scores - reference, s.words, layout, batch, key, C)
        weights = gl.exp2(gl.fma(scores, layout.exponent, offset))
        keep_order(streamed.ring, step)
        exact = score_gradients(weights, warpgroup_mma_wait(1, deps=[pending_d_weights]), delta)
        dq, d_scores = warpgroup_mma_wait(0, deps=[pending_dq, d_scores])
        mbarrier.arrive(streamed.ring.empty.index(previous), pred=step > start)
        d_scores = as_operand(exact, q.dtype, C.width)
    pending_dq = warpgroup_mma(d_scores, matrix(streamed.first, slot), dq, is_async=True)
    dq, d_scores = warpgroup_mma_wait(0, deps=[pending_dq, d_scores])
    release(streamed.ring, end - 1)
    write_out(s.descs.dq, [batch, head, first + GROUP * ROWS, 0], s.held.first, held, dq * layout.scale)
    return end


@gluon.jit
def _consumer(s, GROUP: gl.constexpr, C: gl.constexpr):
    layout = s.layout
    turn, step = gl.to_tensor(GROUP), gl.to_tensor(0)
    for item in range(gl.program_id(0), layout.key_tiles + layout.tiles, gl.num_programs(0)):
        held = receive(s.held.ring, turn)
        if C.held_stages == 1:
            held = gl.to_tensor(GROUP)  # the same slot, but as a constant it keeps addresses out of registers
        if item < layout.key_tiles:
            step = _key_tile(s, item, held, step, GROUP, C)
        else:
            step = _query_tile(s, item - layout.key_tiles, held, step, GROUP, C)
        # The results leave through the held buffers.
        tma.store_wait(0)
        release(s.held.ring, turn)
        turn += C.groups


@gluon.jit
def hopper_backward(q, k, v, d_out, terms, dq, dk, dv, words, layout, C: gl.constexpr):
    descs = Descriptors(q, k, v, d_out, terms, dq, dk, dv)
    held, streamed = _new_side(descs, C.held_stages * C.groups, 1), _new_side(descs, C.stages, C.groups)
    specialise(_consumer, _producer, Shared(descs, held, streamed, words, layout), C)
