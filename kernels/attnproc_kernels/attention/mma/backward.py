"""dK = scale dS^T Q, dV = P^T dO and dS itself, for one of the `panels`. Tiles are transposed: [keys, queries].

A block holds a tile of keys, and the queries stream past it. `dq` then makes the fifth product. With float16
`accumulation` the main loop is there twice, and the second, in float32, runs only where the first one's sums fail.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import dropout, mask_gluon, panels
from attnproc_kernels.attention.common.block_range import query_blocks
from attnproc_kernels.attention.common.indexing import WorkTile, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.softmax import recompute_p
from attnproc_kernels.attention.mma import accumulation, conversion, offsets, pieces, stored, stream
from attnproc_kernels.attention.mma.pieces import Held
from attnproc_kernels.attention.mma.stream import Stream
from attnproc_kernels.attention.mma.tile import accumulator, opaque, row_indices, zeros


class Inputs(NamedTuple):
    q: gl.tensor
    k: gl.tensor
    v: gl.tensor
    d_out: gl.tensor
    seed: gl.tensor | None
    mask: gl.tensor | None
    stats: gl.tensor
    less_deltas: gl.tensor
    offsets: gl.tensor | None  # The last three are the panel's, for float16 accumulation.
    q16: gl.tensor | None
    d_out16: gl.tensor | None


class Queries(NamedTuple):
    q: Stream
    d_out: Stream
    terms: Stream  # -delta, then row_ref and log_sum, or their offset
    q16: Stream  # These two are empty unless there are copies.
    d_out16: Stream


class Keys(NamedTuple):
    k: Held
    v: Held
    first: gl.tensor
    kept: gl.tensor | tuple[()]  # [keys, 1], under a key mask
    seed: gl.tensor | tuple[()]  # its value


@gluon.jit
def _own_keys(origin, params, C: gl.constexpr):
    """Ask again after the main loop, which has no registers to keep this in."""
    return panels.locate_keys(opaque(gl.program_id(0)), origin, params, C.tile_n, C.mask.banded)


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
def _p_and_ds(keys, queries, mask, tile, step, WITHIN: gl.constexpr, params, C: gl.constexpr):
    """`tile` is that of the queries. One past the end has no dS, since its dO and its delta are 0."""
    q, d_out = stream.view(queries.q, step, WITHIN, C), stream.view(queries.d_out, step, WITHIN, C)
    terms = stream.view(queries.terms, step, WITHIN, C)[0]
    subtile = WorkTile(tile.batch, tile.head, tile.first + WITHIN)
    scores = _masked(pieces.dot_all(keys.k, q, zeros(C.subtile, C), C), keys, mask, subtile, params, C)
    if C.float16_accumulation:
        p = gl.exp2(gl.fma(scores, params.scale_log2, _term(terms, 1, C)))
    else:
        p = recompute_p(scores, _term(terms, 1, C), _term(terms, 2, C), params.scale_log2)
    less_delta, _ = gl.broadcast(_term(terms, 0, C), p)
    if C.dropout:
        p = mask_gluon.negate_dropped(p, keys.seed, subtile, keys.first, params, C)
        return dropout.p_and_ds(p, pieces.dot_all(keys.v, d_out, zeros(C.subtile, C), C), less_delta, params)
    else:
        # dS = P * (dP - delta). The tensor cores subtract for nothing, by starting their sums there.
        return p, p * pieces.dot_all(keys.v, d_out, less_delta, C)


@gluon.jit
def _add_products(acc_dk, acc_dv, p, ds, q, d_out, keys, patch, params, DTYPE: gl.constexpr, C: gl.constexpr):
    acc_dv = accumulation.add(acc_dv, accumulation.as_left(p, DTYPE, C), d_out, C)
    acc_dk = accumulation.add(acc_dk, accumulation.as_left(ds, DTYPE, C), q, C)
    stored.store(patch, ds.to(DTYPE), params.keys - keys.first, C)
    return acc_dk, acc_dv


@gluon.jit
def _step(acc_dk, acc_dv, keys, queries, mask, first_patch, tile, step, params, C: gl.constexpr):
    streams = queries.q + queries.d_out + queries.terms
    ahead = stream.begin_step(streams, step, C)
    for within in gl.static_range(0, C.tile_m, C.subtile):
        p, ds = _p_and_ds(keys, queries, mask, tile, step, within, params, C)
        q, d_out = stream.view(queries.q, step, within, C), stream.view(queries.d_out, step, within, C)
        patch = first_patch + stored.patches_before(gl.to_tensor(within))
        acc_dk, acc_dv = _add_products(acc_dk, acc_dv, p, ds, q, d_out, keys, patch, params, q[0].dtype, C)
    stream.end_step(streams, step, ahead, C)
    return acc_dk, acc_dv


@gluon.jit
def _converted_step(acc_dk, acc_dv, keys, queries, mask, first_patch, tile, step, params, C: gl.constexpr):
    """The scores read q and dO, and the sums their copies. Each pair arrives while the other is read."""
    gl.static_assert(C.stages == 1 and C.subtile == C.tile_m)
    stream.take_turns(queries.q16 + queries.d_out16, step, C)
    p, ds = _p_and_ds(keys, queries, mask, tile, step, 0, params, C)
    stream.take_turns(queries.q + queries.d_out + queries.terms, step + 1, C)
    q, d_out = stream.view(queries.q16, step, 0, C), stream.view(queries.d_out16, step, 0, C)
    return _add_products(acc_dk, acc_dv, p, ds, q, d_out, keys, first_patch, params, gl.bfloat16, C)


@gluon.jit
def _stream_copy(copy, slot, first, count, origin, params, DIM: gl.constexpr, C: gl.constexpr):
    if C.converted:
        start = conversion.head_in(copy, slot, params.panel.queries, DIM)
        start += (first - origin.queries * panels.GRAIN).to(gl.int64) * DIM
        return stream.of_tokens(pieces.converted_tokens(start, count, DIM), DIM, C)
    else:
        return ()


@gluon.jit
def _stream_queries(x, batch, head, slot, first, count, origin, params, C: gl.constexpr):
    row = row_offsets(batch, head, first.to(gl.int64), params)
    if C.float16_accumulation:
        terms = x.less_deltas + row, x.offsets + offsets.place_of(slot, first, origin, params)
        counts = count, gl.cdiv(count, C.tile_m) * C.tile_m
    else:
        terms = x.less_deltas + row, x.stats + row, x.stats + log_sum_offset(params) + row
        counts = count, count, count
    q = pieces.tokens_of(x.q + first * params.q.token, params.q, batch, head, count)
    d_out = pieces.tokens_of(x.d_out + first * params.d_out.token, params.d_out, batch, head, count)
    return Queries(
        stream.of_tokens(q, C.dim, C),
        stream.of_tokens(d_out, C.v_dim, C),
        stream.of_numbers(terms, counts, C),
        _stream_copy(x.q16, slot, first, count, origin, params, C.dim, C),
        _stream_copy(x.d_out16, slot, first, count, origin, params, C.v_dim, C),
    )


@gluon.jit
def _mainloop(x, ds, origin, params, C: gl.constexpr):
    STEP: gl.constexpr = _converted_step if C.converted else _step
    tile = _own_keys(origin, params, C)
    k = pieces.load(pieces.tokens_of(x.k, params.k, tile.batch, tile.head, params.keys), tile.first, C.dim, C)
    v = pieces.load(pieces.tokens_of(x.v, params.v, tile.batch, tile.head, params.keys), tile.first, C.v_dim, C)
    kept = mask_gluon.is_kept(x.mask, tile, row_indices(tile.first, C), params, C)[:, None] if C.mask.packed else ()
    k, v = pieces.hold(k, C.resident, C), pieces.hold(v, C.resident - pieces.count(C.dim), C)
    keys = Keys(k, v, tile.first, kept, dropout.load_seed(x.seed))

    acc_dk, acc_dv = accumulation.empty(C.dim, C), accumulation.empty(C.v_dim, C)
    for member in range(params.heads // params.kv_heads):
        own, group = _own_keys(origin, params, C), params.heads // params.kv_heads
        start, end = panels.queries_for(own, C.tile_n, C.tile_m, origin, params, C)
        head, slot, panel_start = own.head * group + member, own.slot * group + member, origin.queries * panels.GRAIN
        queries = _stream_queries(x, own.batch, head, slot, start, end - start, origin, params, C)
        ds_rows = ds + panels.ds_offset(slot, own.first, panel_start, origin, params)
        streams = queries.q + queries.d_out + queries.terms
        stream.start(streams, C)
        for step in range(gl.cdiv(end - start, C.tile_m)):
            seen = WorkTile(own.batch, head, start + step * C.tile_m)
            strip = ds_rows + (seen.first - panel_start).to(gl.uint32) // panels.STRIP * panels.strip_stride(params)
            first_patch = strip + stored.patches_before(seen.first.to(gl.uint32))
            acc_dk, acc_dv = STEP(acc_dk, acc_dv, keys, queries, x.mask, first_patch, seen, step, params, C)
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
    dk_sum = panels.key_sum(dk, dk_sums, tile, C.tile_n, origin, params, C.dim, C)
    pieces.add_to(dk_sum, k_terms, params.scale, C.dim, C)
    dv_sum = panels.key_sum(dv, dv_sums, tile, C.tile_n, origin, params, C.v_dim, C)
    pieces.add_to(dv_sum, v_terms, dropout.scaled(1.0, params, C), C.v_dim, C)


@gluon.jit
def mma_backward(
    q, k, v, d_out, seed, mask, stats, less_deltas, offsets, q16, d_out16, ds, dk, dv, dk_sums, dv_sums, origin,
    params, C: gl.constexpr,
):  # fmt: skip
    if not panels.keys_take_part(_own_keys(origin, params, C), C.tile_n, origin, params, C):
        return
    inputs = Inputs(q, k, v, d_out, seed, mask, stats, less_deltas, offsets, q16, d_out16)
    if C.float16_accumulation:
        acc_dk, acc_dv = _mainloop(inputs, ds, origin, params, C)
        k_terms, dk_stands = _finish_float16(acc_dk, q16, origin, params, C.dim, C)
        v_terms, dv_stands = _finish_float16(acc_dv, d_out16, origin, params, C.v_dim, C)
        if dk_stands & dv_stands:
            _epilogue(k_terms, v_terms, dk, dv, dk_sums, dv_sums, origin, params, C)
            return
    F: gl.constexpr = accumulation.in_float32(C)
    acc_dk, acc_dv = _mainloop(inputs, ds, origin, params, F)
    _epilogue(acc_dk.sums, acc_dv.sums, dk, dv, dk_sums, dv_sums, origin, params, F)
