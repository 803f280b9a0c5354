"""dQ = scale dS K, from the dS that `backward` has stored for a panel. A block holds a tile of queries.

Of 16 columns of a product, a thread holds two in each half. It stores those four side by side, so that a warp writes
whole sectors with no pass through shared memory. That shuffles the queries, and the epilogue here puts them back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.indexing import kv_head_of
from attnproc_kernels.attention.common.mask import zero_outside_band
from attnproc_kernels.attention.mma import pieces, stream
from attnproc_kernels.attention.mma.tile import accumulator, opaque, operand

_SHUFFLED = panels.FEWEST_QUERIES


@gluon.jit
def store_ds(start, ds, first_key, params, C: gl.constexpr):
    """`start` points at the tile's first score."""
    IN_FOURS: gl.constexpr = gl.DotOperandLayout(0, accumulator(C), 4)
    ds = ds.reshape([C.held, C.subtile // _SHUFFLED, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(ds.shape)
    keys = gl.arange(0, C.held, gl.SliceLayout(1, IN_FOURS))[:, None]
    queries = gl.arange(0, C.subtile, gl.SliceLayout(0, IN_FOURS))[None, :]
    pointers = start + panels.within_tile(keys, queries, params)
    # With many keys the ragged tile is not worth the predicates.
    inside = keys < params.keys - first_key if C.few_keys else None
    gl.store(pointers, gl.convert_layout(ds, IN_FOURS, assert_trivial=True), inside)


@gluon.jit
def _stream_ds(rows, count, params, C: gl.constexpr):
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [C.warps, 1], [1, 0])
    queries = gl.arange(0, C.held, gl.SliceLayout(0, COALESCED))[None, :]
    buffers = gl.allocate_shared_memory(rows.dtype.element_ty, [C.stages, C.streamed, C.held], pieces.swizzled(64))
    return ((buffers, pieces.Tokens(rows + panels.within_tile(0, queries, params), panels.STRIP, count)),)


@gluon.jit
def _within_band(ds, first_query, first_key, params, C: gl.constexpr):
    places = gl.arange(0, C.held, gl.SliceLayout(1, ds.type.layout))[:, None]
    queries = first_query + (places & ~14 | places << 2 & 8 | places >> 1 & 6)
    keys = first_key + gl.arange(0, C.subtile, gl.SliceLayout(0, ds.type.layout))[None, :]
    return zero_outside_band(ds, queries, keys, params, C)


@gluon.jit
def _unshuffled(piece):
    in_runs = piece.reshape([piece.shape[0] // _SHUFFLED, 4, 2, 2, piece.shape[1]])
    return in_runs.permute((0, 2, 1, 3, 4)).reshape(piece.shape)


@gluon.jit
def mma_dq(ds, k, dq, dq_sums, origin, params, C: gl.constexpr):
    tile = panels.locate_queries(gl.program_id(0), origin, params, C.tile_m)
    if not panels.exists(tile, params.queries, params):
        return
    start, end = panels.keys_for(tile, C.tile_m, C.tile_n, origin, params, C)
    rows = ds + panels.ds_offset(tile.slot, start, tile.first, origin, params)
    scores = _stream_ds(rows, end - start, params, C)
    k += start * params.k.token
    keys = stream.of_tokens(
        pieces.tokens_of(k, params.k, tile.batch, kv_head_of(tile.head, params), end - start), C.dim, C
    )

    acc = pieces.zeros(C.dim, C)
    stream.start(scores + keys, C)
    for step in range(gl.cdiv(end - start, C.tile_n)):
        ahead = stream.begin_step(scores + keys, step, C)
        for within in gl.static_range(0, C.tile_n, C.subtile):
            left = stream.view(scores, step, within, C)[0].permute((1, 0)).load(operand(C, 0))
            left = _within_band(left, tile.first, start + step * C.tile_n + within, params, C)
            acc = pieces.accumulate(acc, left, stream.view(keys, step, within, C), C)
        stream.end_step(scores + keys, step, ahead, C)
    stream.finish(scores + keys, C)

    tile = panels.locate_queries(opaque(gl.program_id(0)), origin, params, C.tile_m)
    total = panels.query_sum(dq, dq_sums, tile, origin, params, C.dim)
    pieces.add_to(total, [_unshuffled(piece) for piece in acc], params.scale, C.dim, C)
