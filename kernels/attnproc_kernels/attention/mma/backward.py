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
from attnproc_kernels.attention.mma import pieces, stored, stream
from attnproc_kernels.attention.mma.pieces import Held
from attnproc_kernels.attention.mma.stream import Stream
from attnproc_kernels.attention.mma.tile import accumulator, as_operand, opaque, row_indices, zeros


class Queries(NamedTuple):
    q: Stream
    d_out: Stream
    terms: Stream  # row_ref, log_sum and -delta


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
        p = recompute_p(scores, _term(terms, 0, C), _term(terms, 1, C), params.scale_log2)
        # dS = P * (dP - delta). The tensor cores subtract for nothing, by starting their sums there.
        less_delta, _ = gl.broadcast(_term(terms, 2, C), p)
        ds = (p * pieces.dot_all(keys.v, d_out, less_delta, C)).to(q[0].dtype)
        acc_dv = pieces.accumulate(acc_dv, as_operand(p, ds.dtype, C), d_out, C)
        acc_dk = pieces.accumulate(acc_dk, as_operand(ds, ds.dtype, C), q, C)
        stored.store(first_patch + stored.patches_before(gl.to_tensor(within)), ds, params.keys - keys.first, C)
    return acc_dk, acc_dv


@gluon.jit
def _stream_queries(q, d_out, stats, less_deltas, batch, head, first, count, params, C: gl.constexpr):
    offset = row_offsets(batch, head, first.to(gl.int64), params)
    q = pieces.tokens_of(q + first * params.q.token, params.q, batch, head, count)
    d_out = pieces.tokens_of(d_out + first * params.d_out.token, params.d_out, batch, head, count)
    terms = stats + offset, stats + log_sum_offset(params) + offset, less_deltas + offset
    return Queries(
        stream.of_tokens(q, C.dim, C), stream.of_tokens(d_out, C.v_dim, C), stream.of_numbers(terms, count, C)
    )


@gluon.jit
def mma_backward(
    q, k, v, d_out, mask, stats, less_deltas, ds, dk, dv, dk_sums, dv_sums, origin, params, C: gl.constexpr
):
    tile = _own_keys(origin, params, C)
    if not panels.exists(tile, params.keys, params):
        return
    k = pieces.load(pieces.tokens_of(k, params.k, tile.batch, tile.head, params.keys), tile.first, C.dim, C)
    v = pieces.load(pieces.tokens_of(v, params.v, tile.batch, tile.head, params.keys), tile.first, C.v_dim, C)
    kept = mask_gluon.is_kept(mask, tile, row_indices(tile.first, C), params, C)[:, None] if C.mask.packed else ()
    keys = Keys(pieces.hold(k, C.resident, C), pieces.hold(v, C.resident - pieces.count(C.dim), C), tile.first, kept)

    acc_dk, acc_dv = pieces.zeros(C.dim, C), pieces.zeros(C.v_dim, C)
    for member in range(params.heads // params.kv_heads):
        own, group = _own_keys(origin, params, C), params.heads // params.kv_heads
        start, end = panels.queries_for(own, C.tile_n, C.tile_m, origin, params, C)
        head, count, panel_start = own.head * group + member, end - start, origin.queries * panels.GRAIN
        queries = _stream_queries(q, d_out, stats, less_deltas, own.batch, head, start, count, params, C)
        ds_rows = ds + panels.ds_offset(own.slot * group + member, own.first, panel_start, origin, params)
        streams = queries.q + queries.d_out + queries.terms
        stream.start(streams, C)
        for step in range(gl.cdiv(count, C.tile_m)):
            ahead = stream.begin_step(streams, step, C)
            seen = WorkTile(own.batch, head, start + step * C.tile_m)
            strip = ds_rows + (seen.first - panel_start) // panels.STRIP * panels.strip_stride(params)
            first_patch = strip + stored.patches_before(seen.first)
            acc_dk, acc_dv = _step(acc_dk, acc_dv, keys, queries, mask, first_patch, seen, step, params, C)
            stream.end_step(streams, step, ahead, C)
        stream.finish(streams, C)

    tile = _own_keys(origin, params, C)
    pieces.add_to(panels.key_sum(dk, dk_sums, tile, origin, params, C.dim), acc_dk, params.scale, C.dim, C)
    pieces.add_to(panels.key_sum(dv, dv_sums, tile, origin, params, C.v_dim), acc_dv, 1.0, C.v_dim, C)
