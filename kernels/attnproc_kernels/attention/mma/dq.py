"""dQ = scale dS K, from the dS that `backward` has stored for a panel. A block holds a tile of queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.block_range import is_inner, key_blocks
from attnproc_kernels.attention.common.indexing import kv_head_of
from attnproc_kernels.attention.common.mask import zero_outside_band
from attnproc_kernels.attention.mma import accumulation, conversion, pieces, stored, stream
from attnproc_kernels.attention.mma.tile import opaque, row_indices


@gluon.jit
def _within_band(ds, first_query, first_key, params, C: gl.constexpr):
    if C.mask.banded:
        if not is_inner(key_blocks(first_query, C.held, params, C), first_key, C.subtile, C):
            queries = first_query + stored.query_at(gl.arange(0, C.held, gl.SliceLayout(1, ds.type.layout)))[:, None]
            keys = first_key + gl.arange(0, C.subtile, gl.SliceLayout(0, ds.type.layout))[None, :]
            ds = zero_outside_band(ds, queries, keys, params, C)
    return ds


@gluon.jit
def _own_queries(origin, params, C: gl.constexpr):
    return panels.locate_queries(opaque(gl.program_id(0)), origin, params, C.tile_m, C.mask.banded)


@gluon.jit
def _converted_head(k16, tile, params, C: gl.constexpr):
    return conversion.head_in(k16, kv_head_of(tile.slot, params), params.panel.keys, C.dim)


@gluon.jit
def _mainloop(ds, k, k16, origin, params, C: gl.constexpr):
    tile = _own_queries(origin, params, C)
    start, end = panels.keys_for(tile, C.tile_m, C.tile_n, origin, params, C)
    rows = ds + panels.ds_offset(tile.slot, start, tile.first, origin, params)
    scores = stored.stream(rows, end - start, params, C)
    if C.converted:
        k16 = _converted_head(k16, tile, params, C) + (start - origin.keys * panels.GRAIN).to(gl.int64) * C.dim
        tokens = pieces.converted_tokens(k16, end - start, C.dim)
    else:
        k += start * params.k.token
        tokens = pieces.tokens_of(k, params.k, tile.batch, kv_head_of(tile.head, params), end - start)
    keys = stream.of_tokens(tokens, C.dim, C)

    acc = accumulation.empty(C.dim, C)
    stream.start(scores + keys, C)
    for step in range(gl.cdiv(end - start, C.tile_n)):
        ahead = stream.begin_step(scores + keys, step, C)
        for within in gl.static_range(0, C.tile_n, C.subtile):
            left = stored.load(stream.view(scores, step, within, C)[0], C)
            left = _within_band(left, tile.first, start + step * C.tile_n + within, params, C)
            right = stream.view(keys, step, within, C)
            acc = accumulation.add(acc, accumulation.as_left(left, left.dtype, C), right, C)
        stream.end_step(scores + keys, step, ahead, C)
    stream.finish(scores + keys, C)
    return acc


@gluon.jit
def _finish_float16(acc, k16, origin, params, C: gl.constexpr):
    tile = _own_queries(origin, params, C)
    exists = stored.query_at(row_indices(tile.first, C)) < params.queries
    return accumulation.finish(acc, _converted_head(k16, tile, params, C), exists, C.dim, C)


@gluon.jit
def _epilogue(terms, dq, dq_sums, origin, params, C: gl.constexpr):
    total = panels.query_sum(dq, dq_sums, _own_queries(origin, params, C), C.tile_m, origin, params, C)
    pieces.add_to(total, [stored.unshuffled(piece) for piece in terms], params.scale, C.dim, C)


@gluon.jit
def mma_dq(ds, k, dq, dq_sums, k16, origin, params, C: gl.constexpr):
    if not panels.queries_take_part(_own_queries(origin, params, C), C.tile_m, origin, params, C):
        return
    if C.float16_accumulation:
        terms, stands = _finish_float16(_mainloop(ds, k, k16, origin, params, C), k16, origin, params, C)
        if stands:
            _epilogue(terms, dq, dq_sums, origin, params, C)
            return
    F: gl.constexpr = accumulation.in_float32(C)
    _epilogue(_mainloop(ds, k, k16, origin, params, F).sums, dq, dq_sums, origin, params, F)
