"""`mask` for a Gluon kernel, which must lay out its own indices, and which reads a packed `block_mask`.

The scores are a result of the tensor cores. `tile` is the `WorkTile` of their queries, and `key` their first key.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import block_mask, dropout
from attnproc_kernels.attention.common import mask as masks
from attnproc_kernels.attention.common.block_mask import TILE, TILE_BITS, count_tiles, levels_of, plane_of, row_length
from attnproc_kernels.attention.common.block_range import is_inner


@gluon.jit
def _indices(first, like, AXIS: gl.constexpr):
    """The numbers from `first` along one axis of a tile, ready to broadcast against it."""
    return gl.expand_dims(first + gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout)), 1 - AXIS)


@gluon.jit
def apply_band(scores, blocks, query, key, params, C: gl.constexpr, TRANSPOSED: gl.constexpr = False):
    """Hide what lies outside the band, if there is one. `blocks` is the range of the side along the columns."""
    if C.mask.banded:
        if not is_inner(blocks, query if TRANSPOSED else key, scores.shape[1], C):
            QUERY_AXIS: gl.constexpr = 1 if TRANSPOSED else 0
            queries, keys = _indices(query, scores, QUERY_AXIS), _indices(key, scores, 1 - QUERY_AXIS)
            scores = masks.apply_band(scores, queries, keys, params, C)
    return scores


@gluon.jit
def apply_in_place(scores, mask, tile, key, params, C: gl.constexpr, TRANSPOSED: gl.constexpr = False):
    QUERY_AXIS: gl.constexpr = 1 if TRANSPOSED else 0
    queries, keys = _indices(tile.first, scores, QUERY_AXIS), _indices(key, scores, 1 - QUERY_AXIS)
    return masks.apply_in_place(scores, mask, tile.batch, tile.head, queries, keys, params, C)


@gluon.jit
def apply_dropout(p, seed, tile, key, params, C: gl.constexpr):
    if C.dropout:
        p = dropout.apply(p, seed, tile, key, _indices(0, p, 0), _indices(0, p, 1), params, C)
    return p


@gluon.jit
def negate_dropped(p, seed, tile, key, params, C: gl.constexpr):
    """For `dropout.p_and_ds`. P is transposed."""
    if C.dropout:
        p = dropout.apply(p, seed, tile, key, _indices(0, p, 1), _indices(0, p, 0), params, C, NEGATE=True)
    return p


@gluon.jit
def strip_of(tile, params, C: gl.constexpr):
    """Counted through all planes. It is also the index of the tile's block-sparse list."""
    plane = plane_of(tile, params, C)
    return plane * count_tiles(params.queries) + (tile.first >> TILE_BITS) if C.mask.by_query else plane


@gluon.jit
def load_level(packed, strip, key, params, C: gl.constexpr):
    levels = levels_of(packed, params, C.mask.biased)
    return gl.load(levels + strip.to(gl.int64) * count_tiles(params.keys) + (key >> TILE_BITS))


@gluon.jit
def _rows(tile, params, C: gl.constexpr, like=None):
    """The mask's row for each row of `like`, counted through all planes. One number, if all queries have the same."""
    row = plane_of(tile, params, C)
    if C.mask.by_query:
        row = row * params.queries + gl.minimum(_indices(tile.first, like, 0), params.queries - 1)
    return row.to(gl.int64)


@gluon.jit
def _words(packed, tile, key, params, C: gl.constexpr, like=None):
    return packed + _rows(tile, params, C, like) * row_length(params, False) + (key >> 5)


@gluon.jit
def _apply_bits(scores, packed, tile, key, params, C: gl.constexpr):
    column = _indices(0, scores, 1)
    words = _words(packed, tile, key, params, C, scores)
    word = gl.zeros_like(column) + gl.load(words)
    for i in gl.static_range(1, scores.shape[1] // 32):
        word = gl.where(column >> 5 == i, gl.load(words + i), word)
    if scores.shape[1] < 32:
        word >>= key & 31
    # In two shifts, since the first is the same for all of a thread's columns, and the second is a constant.
    return gl.where(word >> (column & 6) & 1 << (column & 25) != 0, scores, float("-inf"))


@gluon.jit
def _load_biases(scores, packed, tile, key, params, C: gl.constexpr):
    in_eights = gl.zeros(scores.shape, gl.int32, gl.DotOperandLayout(0, scores.type.layout, 8))
    # In whole tiles, which tells the compiler that the entries are aligned.
    tiles_before = _rows(tile, params, C, in_eights) * count_tiles(params.keys) + (key >> TILE_BITS)
    within = key // scores.shape[1] % (TILE // scores.shape[1]) * scores.shape[1]
    x = gl.load(packed + tiles_before * TILE + within + _indices(0, in_eights, 1))
    # Back into the keys' order, which moves nothing: the packer has stored them in the threads'.
    x = x.reshape([x.shape[0], x.shape[1] // 32, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(x.shape)
    return gl.convert_layout(x, scores.type.layout, assert_trivial=True).to(gl.float32)


@gluon.jit
def apply_packed(scores, packed, level, tile, key, params, C: gl.constexpr):
    """Apply any block mask. A main loop loads the tile's `level` early, to hide the wait for it."""
    if not C.mask.biased:
        if level != -1:
            scores = _apply_bits(scores, packed, tile, key, params, C)
    elif level == level:
        # Spelled apart, or the compiler would merge the two branches, and copy the level to a register for each score.
        operands = [scores, params.scale, level.to(gl.float32)]
        scores = gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, True, 1)
    else:
        scores = gl.fma(scores, params.scale, _load_biases(scores, packed, tile, key, params, C))
    return scores


@gluon.jit
def is_full(packed, blocks, tile, key, params, C: gl.constexpr):
    """Whether a tile hides nothing, under a key mask or none. Its own bits say so more finely than a level."""
    full = is_inner(blocks, key, C.tile_n, C)
    if C.mask.packed:
        words = _words(packed, tile, key, params, C)
        common = gl.load(words)
        for i in gl.static_range(1, C.tile_n // 32):
            common &= gl.load(words + i)
        full = full & (common == -1) if C.mask.banded else common == -1
    return full


@gluon.jit
def apply_partial(scores, packed, blocks, tile, key, params, C: gl.constexpr):
    """Hide all that there is to hide in a tile that may not be full."""
    if C.mask.packed:
        scores = _apply_bits(scores, packed, tile, key, params, C)
    else:
        scores = gl.where(_indices(0, scores, 1) < blocks.end - key, scores, float("-inf"))
    return apply_band(scores, blocks, tile.first, key, params, C)


@gluon.jit
def is_kept(packed, tile, keys, params, C: gl.constexpr):
    """Whether a key mask keeps each of `keys`, which must not lie past its last tile."""
    return (gl.load(_words(packed, tile, keys, params, C)) >> (keys & 31)) & 1 != 0


@gluon.jit
def biases_of(packed, level, tile, keys, params, C: gl.constexpr):
    """What a key bias adds to each of `keys`, which lie in one tile of that `level`."""
    places = block_mask.in_thread_order(keys)
    biases = gl.load(packed + _rows(tile, params, C) * row_length(params, True) + places, level != level)
    return gl.where(level != level, biases, level).to(gl.float32)
