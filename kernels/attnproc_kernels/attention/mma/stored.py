"""Tiles of dS in the workspace of a panel, in an order that suits both the kernel that stores and the one that loads.

A warp makes dS for 8 keys by 16 queries at a time, and a copy into shared memory is quick only if it takes whole lines.
So a line holds a patch of 4 keys by 16 queries, and the four rows of 4 keys in a strip hold its four patches.

Of those 16 queries a thread has two in each half, and it stores the four side by side. That shuffles the queries. The
product dS K does not care, and `unshuffled` puts its rows back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.panels import STRIP
from attnproc_kernels.attention.mma.pieces import Tokens
from attnproc_kernels.attention.mma.tile import accumulator, operand

_KEYS, _QUERIES = gl.constexpr(4), gl.constexpr(16)  # of a patch


@gluon.jit
def patches_before(query):
    """The offset of a query's patch among those of its strip."""
    return query % STRIP // _QUERIES * STRIP


@gluon.jit
def store(first_patch, ds, keys_left, C: gl.constexpr):
    """`ds` is [keys, queries]."""
    IN_FOURS: gl.constexpr = gl.DotOperandLayout(0, accumulator(C), 4)
    ds = ds.reshape([C.held, C.subtile // _QUERIES, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(ds.shape)
    keys = gl.arange(0, C.held, gl.SliceLayout(1, IN_FOURS))[:, None]
    places = gl.arange(0, C.subtile, gl.SliceLayout(0, IN_FOURS))[None, :]
    offsets = keys // _KEYS * (_KEYS * STRIP) + keys % _KEYS * _QUERIES + (patches_before(places) + places % _QUERIES)
    # Among many keys the ragged tile is not worth the predicates.
    inside = keys < keys_left if C.few_keys else None
    gl.store(first_patch + offsets, gl.convert_layout(ds, IN_FOURS, assert_trivial=True), inside)


@gluon.jit
def stream(first_row, keys, params, C: gl.constexpr):
    """A `Stream` of the block's strips, side by side and line for line. The keys past `keys` get zeros."""
    columns = gl.arange(0, C.held, gl.SliceLayout(0, gl.BlockedLayout([1, 8], [4, 8], [C.warps, 1], [1, 0])))[None, :]
    start = first_row + (columns // STRIP * panels.strip_stride(params) + columns % STRIP)
    rows = (keys - columns // _QUERIES % _KEYS + (_KEYS - 1)) // _KEYS * _KEYS
    # One ldmatrix reads every other 16 bytes of two patches, four rows apart.
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 4, 2, [1, 0])
    buffers = gl.allocate_shared_memory(first_row.dtype.element_ty, [C.stages, C.streamed, C.held], SWIZZLED)
    return ((buffers, Tokens(start, STRIP, rows)),)


@gluon.jit
def load(lines, C: gl.constexpr):
    """A subtile of the stream as a left operand, [shuffled queries, keys]. Only the indices are permuted."""
    STRIPS: gl.constexpr = C.held // STRIP
    like = gl.zeros([C.held, C.subtile], lines.dtype, operand(C, 0))
    by_patch = like.reshape([STRIPS, STRIP // _QUERIES, _QUERIES, C.subtile // _KEYS, _KEYS])
    as_stored = by_patch.permute((3, 1, 0, 4, 2))
    ds = lines.load(as_stored.reshape(lines.shape).type.layout).reshape(as_stored.shape).permute((2, 1, 4, 0, 3))
    return gl.convert_layout(ds.reshape(like.shape), operand(C, 0), assert_trivial=True)


@gluon.jit
def query_at(places):
    return places & ~14 | places << 2 & 8 | places >> 1 & 6


@gluon.jit
def unshuffled(rows):
    return (
        rows.reshape([rows.shape[0] // _QUERIES, 4, 2, 2, rows.shape[1]]).permute((0, 2, 1, 3, 4)).reshape(rows.shape)
    )
