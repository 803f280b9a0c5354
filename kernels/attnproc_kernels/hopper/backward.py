"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO, in two launches with no atomics.

Both launches hold one pair of tiles and stream the other past it: (Q, dO) against (K, V) for dQ, and the reverse, with
the scores transposed, for dK and dV. The dQ launch goes first. It computes delta = rowsum(dO * O), and leaves it
beside the row statistics in `terms`, [3, batch x heads, queries], laid out for the other launch's copy engine.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from attnproc_kernels.hopper.compat import async_load
from attnproc_kernels.hopper.key_mask import hide_keys, is_kept, is_whole
from attnproc_kernels.hopper.pipeline import (
    claim,
    matrix,
    new_buffers,
    new_ring,
    receive,
    release,
    specialise,
    write_out,
)
from attnproc_kernels.hopper.tile import ROWS, accumulator, by_row, locate, operand, row_indices, zeros
from attnproc_kernels.softmax import final_weights, score_gradients


class Pair(NamedTuple):
    """(Q, dO) or (K, V): the tensor that makes scores, and the one that makes dP."""

    descs: Any
    buffers: Any
    ring: Any


class ForDq(NamedTuple):
    held: Any
    streamed: Any
    dq: Any
    out: Any
    stats: Any
    terms: Any
    words: Any
    layout: Any


class ForDkv(NamedTuple):
    held: Any
    streamed: Any
    dk: Any
    dv: Any
    terms: Any
    term_buffers: Any
    words: Any
    layout: Any


@gluon.jit
def _new_pair(first, second, STAGES: gl.constexpr, READERS: gl.constexpr):
    return Pair((first, second), (new_buffers(first, STAGES), new_buffers(second, STAGES)), new_ring(STAGES, READERS))


@gluon.jit
def _fill_pair(pair, step, batch, head, first, EXTRA_BYTES: gl.constexpr):
    slot = claim(pair.ring, step, pair.descs[0].block_type.nbytes + pair.descs[1].block_type.nbytes + EXTRA_BYTES)
    for i in gl.static_range(2):
        async_load(pair.descs[i], [batch, head, first, 0], pair.ring.full.index(slot), pair.buffers[i].index(slot))
    return slot


@gluon.jit
def _receive_pair(pair, step):
    slot = receive(pair.ring, step)
    return matrix(pair.buffers[0], slot), matrix(pair.buffers[1], slot), slot


@gluon.jit
def _start_product(held, streamed, C: gl.constexpr):
    return warpgroup_mma(held, streamed.permute((1, 0)), zeros(C.columns), use_acc=False, is_async=True)


@gluon.jit
def _dq_producer(s, C: gl.constexpr):
    layout = s.layout
    batch, head, first = locate(gl.program_id(0), layout.queries, layout.heads, C)
    for group in gl.static_range(C.groups):
        _fill_pair(s.held, gl.to_tensor(group), batch, head, first + group * ROWS, 0)
    kv_head = head // (layout.heads // layout.kv_heads)
    for step in range(gl.cdiv(layout.keys, C.columns)):
        _fill_pair(s.streamed, step, batch, kv_head, step * C.columns, 0)


@gluon.jit
def _load_out(s, batch, head, first, C: gl.constexpr):
    layout = s.layout
    rows = row_indices(first, C.v_width)[:, None]
    channels = gl.arange(0, C.v_width, gl.SliceLayout(0, accumulator(C.v_width)))[None, :]
    offsets = ((batch.to(gl.int64) * layout.queries + rows) * layout.heads + head) * C.v_dim + channels
    return gl.load(s.out + offsets, (rows < layout.queries) & (channels < C.v_dim), 0.0)


@gluon.jit
def _dq_consumer(s, GROUP: gl.constexpr, C: gl.constexpr):
    layout = s.layout
    batch, head, first = locate(gl.program_id(0), layout.queries, layout.heads, C)
    first += GROUP * ROWS
    rows, sample_head = row_indices(first, C.columns), batch * layout.heads + head
    inside = rows < layout.queries
    stats = s.stats + sample_head * layout.queries + rows
    reference = gl.load(stats, inside, 0.0)
    log_total = gl.load(stats + layout.all_heads * layout.queries, inside, 0.0)
    out = _load_out(s, batch, head, first, C)
    q, d_out, _ = _receive_pair(s.held, gl.to_tensor(GROUP))
    delta = gl.sum(out.to(gl.float32) * d_out.load(out.type.layout).to(gl.float32), 1)
    delta = gl.convert_layout(delta, rows.type.layout)
    terms = (reference, log_total, delta)
    for i in gl.static_range(3):
        gl.store(s.terms + (i * layout.all_heads + sample_head) * layout.pitch + rows, terms[i], inside)

    if C.x_regs >= 1:
        q = q.load(operand(C.columns))
    if C.x_regs >= 2:
        d_out = d_out.load(operand(C.columns))
    dq = zeros(C.width)
    for step in range(gl.cdiv(layout.keys, C.columns)):
        whole = is_whole(s.words, layout, batch, step * C.columns, C)
        k, v, slot = _receive_pair(s.streamed, step)
        pending_scores = _start_product(q, k, C)
        pending_d_weights = _start_product(d_out, v, C)
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        if not whole:
            scores = hide_keys(scores, s.words, layout, batch, step * C.columns, C)
        weights = final_weights(scores, reference[:, None], log_total[:, None], layout.exponent)
        receive(
            s.streamed.ring, step
        )  # Passes at once. It keeps ptxas from hoisting the next wait above the exponentials.
        d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
        d_scores = gl.convert_layout(score_gradients(weights, d_weights, delta[:, None]).to(k.dtype), operand(C.width))
        dq, d_scores = warpgroup_mma_wait(0, deps=[warpgroup_mma(d_scores, k, dq, is_async=True), d_scores])
        release(s.streamed.ring, step)
    write_out(s.dq, [batch, head, first, 0], s.held.buffers[0], GROUP, dq * layout.scale)
    tma.store_wait(0)


@gluon.jit
def hopper_dq(q, d_out, k, v, dq, out, stats, terms, words, layout, C: gl.constexpr):
    held, streamed = _new_pair(q, d_out, C.groups, 1), _new_pair(k, v, C.stages, C.groups)
    specialise(_dq_consumer, _dq_producer, ForDq(held, streamed, dq, out, stats, terms, words, layout), C)


@gluon.jit
def _dkv_producer(s, C: gl.constexpr):
    layout = s.layout
    batch, kv_head, first = locate(gl.program_id(0), layout.keys, layout.kv_heads, C)
    for group in gl.static_range(C.groups):
        _fill_pair(s.held, gl.to_tensor(group), batch, kv_head, first + group * ROWS, 0)
    sharing, step = layout.heads // layout.kv_heads, gl.to_tensor(0)
    for head in range(kv_head * sharing, (kv_head + 1) * sharing):
        for row in range(0, layout.queries, C.columns):
            slot = _fill_pair(s.streamed, step, batch, head, row, 3 * s.terms.block_type.nbytes)
            for i in gl.static_range(3):
                line = i * layout.all_heads + batch * layout.heads + head
                async_load(s.terms, [line, row], s.streamed.ring.full.index(slot), s.term_buffers.index(3 * slot + i))
            step += 1


@gluon.jit
def _term(s, slot, INDEX: gl.constexpr, C: gl.constexpr):
    return s.term_buffers.index(3 * slot + INDEX).load(accumulator(C.columns))


@gluon.jit
def _dkv_consumer(s, GROUP: gl.constexpr, C: gl.constexpr):
    """No mask is needed in the loop. Queries past the end read as zeros, and add nothing; a key spoils only its own row."""
    layout = s.layout
    k, v, _ = _receive_pair(s.held, gl.to_tensor(GROUP))
    if C.x_regs >= 1:
        k = k.load(operand(C.columns))
    if C.x_regs >= 2:
        v = v.load(operand(C.columns))
    dk, dv = zeros(C.width), zeros(C.v_width)
    for step in range(layout.heads // layout.kv_heads * gl.cdiv(layout.queries, C.columns)):
        q, d_out, slot = _receive_pair(s.streamed, step)
        pending_scores = _start_product(k, q, C)
        pending_d_weights = _start_product(v, d_out, C)
        if C.x_mode & 2:
            reference, log_total = _term(s, slot, 0, C), _term(s, slot, 1, C)
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        if not C.x_mode & 2:
            reference, log_total = _term(s, slot, 0, C), _term(s, slot, 1, C)
        exact = final_weights(scores, reference, log_total, layout.exponent)
        weights = gl.convert_layout(exact.to(q.dtype), operand(C.v_width))
        if C.x_mode & 1:
            pending_dv = warpgroup_mma(weights, d_out, dv, is_async=True)
            delta = _term(s, slot, 2, C)
            d_weights = warpgroup_mma_wait(1, deps=[pending_d_weights])
        else:
            delta = _term(s, slot, 2, C)
            receive(s.streamed.ring, step)
            d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
        d_scores = gl.convert_layout(score_gradients(exact, d_weights, delta).to(q.dtype), operand(C.width))
        if not C.x_mode & 1:
            pending_dv = warpgroup_mma(weights, d_out, dv, is_async=True)
        pending_dk = warpgroup_mma(d_scores, q, dk, is_async=True)
        dk, dv, weights, d_scores = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv, weights, d_scores])
        release(s.streamed.ring, step)

    batch, kv_head, first = locate(gl.program_id(0), layout.keys, layout.kv_heads, C)
    first += GROUP * ROWS
    if C.masked:
        keys = gl.minimum(row_indices(first, C.width), layout.keys - 1)
        kept = is_kept(s.words, layout, batch, keys)
        dk, dv = gl.where(by_row(kept, dk), dk, 0.0), gl.where(by_row(kept, dv), dv, 0.0)
    write_out(s.dk, [batch, kv_head, first, 0], s.held.buffers[0], GROUP, dk * layout.scale)
    write_out(s.dv, [batch, kv_head, first, 0], s.held.buffers[1], GROUP, dv)
    tma.store_wait(0)


@gluon.jit
def hopper_dkv(k, v, q, d_out, dk, dv, terms, words, layout, C: gl.constexpr):
    held, streamed = _new_pair(k, v, C.groups, 1), _new_pair(q, d_out, C.stages, C.groups)
    term_buffers = gl.allocate_shared_memory(gl.float32, [3 * C.stages, 1, C.columns], terms.layout)
    specialise(_dkv_consumer, _dkv_producer, ForDkv(held, streamed, dk, dv, terms, term_buffers, words, layout), C)
