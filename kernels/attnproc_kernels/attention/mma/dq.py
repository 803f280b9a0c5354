"""dQ = scale dS K, from the dS that `backward` has stored for a panel. A block holds a tile of queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.indexing import kv_head_of
from attnproc_kernels.attention.common.mask import zero_outside_band
from attnproc_kernels.attention.mma import pieces, stored, stream
from attnproc_kernels.attention.mma.tile import opaque


@gluon.jit
def _within_band(ds, first_query, first_key, params, C: gl.constexpr):
    queries = first_query + stored.query_at(gl.arange(0, C.held, gl.SliceLayout(1, ds.type.layout)))[:, None]
    keys = first_key + gl.arange(0, C.subtile, gl.SliceLayout(0, ds.type.layout))[None, :]
    return zero_outside_band(ds, queries, keys, params, C)


@gluon.jit
def mma_dq(ds, k, dq, dq_sums, origin, params, C: gl.constexpr):
    tile = panels.locate_queries(gl.program_id(0), origin, params, C.tile_m)
    if not panels.exists(tile, params.queries, params):
        return
    start, end = panels.keys_for(tile, C.tile_m, C.tile_n, origin, params, C)
    rows = ds + panels.ds_offset(tile.slot, start, tile.first, origin, params)
    scores = stored.stream(rows, end - start, params, C)
    k += start * params.k.token
    keys = stream.of_tokens(
        pieces.tokens_of(k, params.k, tile.batch, kv_head_of(tile.head, params), end - start), C.dim, C
    )

    acc = pieces.zeros(C.dim, C)
    stream.start(scores + keys, C)
    for step in range(gl.cdiv(end - start, C.tile_n)):
        ahead = stream.begin_step(scores + keys, step, C)
        for within in gl.static_range(0, C.tile_n, C.subtile):
            left = stored.load(stream.view(scores, step, within, C)[0], C)
            left = _within_band(left, tile.first, start + step * C.tile_n + within, params, C)
            acc = pieces.accumulate(acc, left, stream.view(keys, step, within, C), C)
        stream.end_step(scores + keys, step, ahead, C)
    stream.finish(scores + keys, C)

    tile = panels.locate_queries(opaque(gl.program_id(0)), origin, params, C.tile_m)
    total = panels.query_sum(dq, dq_sums, tile, origin, params, C.dim)
    pieces.add_to(total, [stored.unshuffled(piece) for piece in acc], params.scale, C.dim, C)
