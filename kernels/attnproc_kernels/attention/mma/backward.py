"""dK = scale dS^T Q, dV = P^T dO and dS itself, for one of the `panels`. Tiles are transposed: [keys, queries].

A block holds a tile of keys, and the queries stream past it. `dq` then makes the fifth product.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import mask_gluon, panels
from attnproc_kernels.attention.common.block_range import query_blocks
from attnproc_kernels.attention.common.indexing import WorkTile, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.softmax import recompute_p
from attnproc_kernels.attention.mma import accumulation, conversion, pieces, stored, stream
from attnproc_kernels.attention.mma.pieces import Held
from attnproc_kernels.attention.mma.stream import Stream
from attnproc_kernels.attention.mma.tile import accumulator, opaque, row_indices, zeros


class Queries(NamedTuple):
    q: Stream
    d_out: Stream
    terms: Stream  # row_ref, log_sum and -delta
    q16: Stream  # These two are empty unless there are copies.
    d_out16: Stream


class Keys(NamedTuple):
    k: Held
    v: Held
    first: gl.tensor
    kept: gl.tensor | tuple[()]  # [keys, 1], under a key mask


@gluon.jit
def _own_keys(origin, params, C: gl.constexpr):
    """Ask again after the main loop, which has no registers to keep this in."""
    return panels.locate_keys(opaque(gl.program_id(0)), origin, params, C.tile_n)


@gluon.jit
def _term(terms, WHICH: gl.constexpr, C: gl.constexpr):
    """[1, queries]"""
    return terms.slice(WHICH, 1, 1).permute((1, 0)).load(accumulator(C))


@gluon.jit
def _masked(scores, keys, mask, tile, params, C: gl.constexpr):
    """`tile` is that of the queries. Nothing reads the rows of keys past the end, so they need no mask."""
    if C.mask.packed:
        scores = gl.where(keys.kept, scores, float("-inf"))
    elif C.mask.in_place:
        scores = mask_gluon.apply_in_place(scores, mask, tile, keys.first, params, C, TRANSPOSED=True)
    blocks = query_blocks(keys.first, C.tile_n, params, C)
    return mask_gluon.apply_band(scores, blocks, tile.first, keys.first, params, C, TRANSPOSED=True)


@gluon.jit
def _step(acc_dk, acc_dv, keys, queries, mask, first_patch, tile, step, params, C: gl.constexpr):
    """`tile` is that of the queries. One past the end adds nothing, since its dO and its delta are 0."""
    for within in gl.static_range(0, C.tile_m, C.subtile):
        q, d_out = stream.view(queries.q, step, within, C), stream.view(queries.d_out, step, within, C)
        terms = stream.view(queries.terms, step, within, C)[0]
        subtile = WorkTile(tile.batch, tile.head, tile.first + within)
        scores = _masked(pieces.dot_all(keys.k, q, zeros(C.subtile, C), C), keys, mask, subtile, params, C)
        log_sum = _term(terms, 1, C)
        if C.float16_accumulation:  # Its P would be 1, and set the weight of the whole row.
            columns = gl.arange(0, C.subtile, gl.SliceLayout(0, accumulator(C)))[None, :]
            log_sum = gl.where(columns < params.queries - subtile.first, log_sum, float("inf"))
        p = recompute_p(scores, _term(terms, 0, C), log_sum, params.scale_log2)
        # dS = P * (dP - delta). The tensor cores subtract for nothing, by starting their sums there.
        less_delta, _ = gl.broadcast(_term(terms, 2, C), p)
        ds = p * pieces.dot_all(keys.v, d_out, less_delta, C)
        rounded = ds.to(q[0].dtype)
        if C.converted:
            q, d_out = stream.view(queries.q16, step, within, C), stream.view(queries.d_out16, step, within, C)
        acc_dv = accumulation.add(acc_dv, accumulation.as_left(p, rounded.dtype, C), d_out, C)
        acc_dk = accumulation.add(acc_dk, accumulation.as_left(ds, rounded.dtype, C), q, C)
        stored.store(first_patch + stored.patches_before(gl.to_tensor(within)), rounded, params.keys - keys.first, C)
    return acc_dk, acc_dv


@gluon.jit
def _stream_copy(copy, slot, first, count, params, DIM: gl.constexpr, C: gl.constexpr):
    """`first` is counted in the panel."""
    if C.converted:
        start = conversion.head_in(copy, slot, params.panel.queries, DIM) + first.to(gl.int64) * DIM
        return stream.of_tokens(pieces.converted_tokens(start, count, DIM), DIM, C)
    else:
        return ()


@gluon.jit
def _stream_queries(q, d_out, stats, less_deltas, batch, head, first, count, params, C: gl.constexpr):
    offset = row_offsets(batch, head, first.to(gl.int64), params)
    q = pieces.tokens_of(q + first * params.q.token, params.q, batch, head, count)
    d_out = pieces.tokens_of(d_out + first * params.d_out.token, params.d_out, batch, head, count)
    terms = stats + offset, stats + log_sum_offset(params) + offset, less_deltas + offset
    return stream.of_tokens(q, C.dim, C), stream.of_tokens(d_out, C.v_dim, C), stream.of_numbers(terms, count, C)


@gluon.jit
def _mainloop(q, k, v, d_out, mask, stats, less_deltas, ds, q16, d_out16, origin, params, C: gl.constexpr):
    tile = _own_keys(origin, params, C)
    k = pieces.load(pieces.tokens_of(k, params.k, tile.batch, tile.head, params.keys), tile.first, C.dim, C)
    v = pieces.load(pieces.tokens_of(v, params.v, tile.batch, tile.head, params.keys), tile.first, C.v_dim, C)
    kept = mask_gluon.is_kept(mask, tile, row_indices(tile.first, C), params, C)[:, None] if C.mask.packed else ()
    keys = Keys(pieces.hold(k, C.resident, C), pieces.hold(v, C.resident - pieces.count(C.dim), C), tile.first, kept)

    acc_dk, acc_dv = accumulation.empty(C.dim, C), accumulation.empty(C.v_dim, C)
    for member in range(params.heads // params.kv_heads):
        own, group = _own_keys(origin, params, C), params.heads // params.kv_heads
        start, end = panels.queries_for(own, C.tile_n, C.tile_m, origin, params, C)
        head, slot = own.head * group + member, own.slot * group + member
        count, panel_start = end - start, origin.queries * panels.GRAIN
        queries = Queries(
            *_stream_queries(q, d_out, stats, less_deltas, own.batch, head, start, count, params, C),
            _stream_copy(q16, slot, start - panel_start, count, params, C.dim, C),
            _stream_copy(d_out16, slot, start - panel_start, count, params, C.v_dim, C),
        )
        ds_rows = ds + panels.ds_offset(slot, own.first, panel_start, origin, params)
        streams = queries.q + queries.d_out + queries.terms + queries.q16 + queries.d_out16
        stream.start(streams, C)
        for step in range(gl.cdiv(count, C.tile_m)):
            ahead = stream.begin_step(streams, step, C)
            seen = WorkTile(own.batch, head, start + step * C.tile_m)
            strip = ds_rows + (seen.first - panel_start) // panels.STRIP * panels.strip_stride(params)
            first_patch = strip + stored.patches_before(seen.first)
            acc_dk, acc_dv = _step(acc_dk, acc_dv, keys, queries, mask, first_patch, seen, step, params, C)
            stream.end_step(streams, step, ahead, C)
        stream.finish(streams, C)
    return acc_dk, acc_dv


@gluon.jit
def _finish_float16(acc, copy, origin, params, DIM: gl.constexpr, C: gl.constexpr):
    tile, group = _own_keys(origin, params, C), params.heads // params.kv_heads
    head = conversion.head_in(copy, tile.slot * group, params.panel.queries, DIM) if C.converted else None
    return accumulation.finish(acc, head, row_indices(tile.first, C) < params.keys, DIM, C)


@gluon.jit
def _epilogue(k_terms, v_terms, dk, dv, dk_sums, dv_sums, origin, params, C: gl.constexpr):
    tile = _own_keys(origin, params, C)
    pieces.add_to(panels.key_sum(dk, dk_sums, tile, origin, params, C.dim), k_terms, params.scale, C.dim, C)
    pieces.add_to(panels.key_sum(dv, dv_sums, tile, origin, params, C.v_dim), v_terms, 1.0, C.v_dim, C)


@gluon.jit
def mma_backward(
    q, k, v, d_out, mask, stats, less_deltas, ds, dk, dv, dk_sums, dv_sums, q16, d_out16, origin, params, C: gl.constexpr
):
    if not panels.exists(_own_keys(origin, params, C), params.keys, params):
        return
    if C.float16_accumulation:
        acc_dk, acc_dv = _mainloop(q, k, v, d_out, mask, stats, less_deltas, ds, q16, d_out16, origin, params, C)
        k_terms, dk_stands = _finish_float16(acc_dk, q16, origin, params, C.dim, C)
        v_terms, dv_stands = _finish_float16(acc_dv, d_out16, origin, params, C.v_dim, C)
        if dk_stands & dv_stands:
            _epilogue(k_terms, v_terms, dk, dv, dk_sums, dv_sums, origin, params, C)
            return
    F: gl.constexpr = accumulation.in_float32(C)
    acc_dk, acc_dv = _mainloop(q, k, v, d_out, mask, stats, less_deltas, ds, q16, d_out16, origin, params, F)
    _epilogue(acc_dk.sums, acc_dv.sums, dk, dv, dk_sums, dv_sums, origin, params, F)
