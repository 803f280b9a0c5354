"""Some tokens of one head, as a tuple of tiles that lie side by side along the channels.

A tile's sides are powers of two, and the tensor cores take 16 channels at a time. So head dim 40 is 32 + 16, and 160 is
64 + 64 + 32, where one tile would take 64 and 256. Channels past the head dim hold zeros.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.indexing import head_of
from attnproc_kernels.attention.mma import tile
from attnproc_kernels.attention.mma.gluon_private import mma

Pieces = Sequence[gl.tensor]
Held = tuple[gl.tensor | gl.shared_memory_descriptor, ...]


class Tokens(NamedTuple):
    """One head of a tensor in global memory, or each channel of a piece of it."""

    start: gl.tensor  # a pointer to token 0
    stride: gl.tensor
    count: gl.tensor


@gluon.constexpr_function
def widths(dim):
    """64 channels are one line of the cache, and one row across all banks of shared memory."""
    channels = (dim + 15) // 16 * 16
    return (64,) * (channels // 64) + tuple(width for width in (32, 16) if channels & width)


@gluon.constexpr_function
def count(dim):
    return len(widths(dim))


@gluon.constexpr_function
def first_channel(dim, piece):
    return sum(widths(dim)[:piece])


@gluon.constexpr_function
def swizzled(width):
    """Eight rows of 16 bytes, which is what one ldmatrix reads, lie in different banks."""
    return gl.SwizzledSharedLayout(8, 64 // width, width // 8, [1, 0])


@gluon.jit
def tokens_of(x, strides, batch, head, length):
    return Tokens(head_of(x, strides, batch, head), strides.token, length)


@gluon.jit
def contiguous_tokens(x, batch, head, heads, length, DIM: gl.constexpr):
    return Tokens(x + (batch * length * heads + head) * DIM, heads.to(gl.int64) * DIM, length)


@gluon.jit
def converted_tokens(start, length, DIM: gl.constexpr):
    return Tokens(start, gl.to_tensor(DIM), length)


@gluon.jit
def _channel_indices(DIM: gl.constexpr, PIECE: gl.constexpr, C: gl.constexpr):
    """[1, width], laid out for 16 bytes a thread."""
    WIDTH: gl.constexpr = widths(DIM)[PIECE]
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [C.warps, 1], [1, 0])
    return first_channel(DIM, PIECE) + gl.arange(0, WIDTH, gl.SliceLayout(0, COALESCED))[None, :]


@gluon.jit
def channels(tokens, DIM: gl.constexpr, PIECE: gl.constexpr, C: gl.constexpr):
    """The `Tokens` of each channel of a piece."""
    indices = _channel_indices(DIM, PIECE, C)
    return Tokens(tokens.start + indices, tokens.stride, gl.where(indices < DIM, tokens.count, 0))


@gluon.jit
def addresses(piece, first, COUNT: gl.constexpr):
    """(pointers, whether they exist) of COUNT tokens. Made for each tile anew, which saves a loop registers."""
    start, stride, count = piece
    rows = first + gl.arange(0, COUNT, gl.SliceLayout(1, start.type.layout))[:, None]
    return start + rows.to(gl.uint32).to(gl.int64) * stride, rows < count


@gluon.jit
def load(tokens, first, DIM: gl.constexpr, C: gl.constexpr):
    """The block's own rows."""
    pieces = ()
    for i in gl.static_range(count(DIM)):
        pointers, inside = addresses(channels(tokens, DIM, i, C), first, C.held)
        pieces += (gl.load(pointers, inside, 0.0),)
    return pieces


@gluon.jit
def store(tokens, first, pieces, factor, DIM: gl.constexpr, C: gl.constexpr):
    for i in gl.static_range(len(pieces)):
        pointers, inside = addresses(channels(tokens, DIM, i, C), first, C.held)
        values = (pieces[i] * factor).to(tokens.start.dtype.element_ty)
        gl.store(pointers, gl.convert_layout(values, pointers.type.layout), inside)


@gluon.jit
def add_to(total, pieces, factor, DIM: gl.constexpr, C: gl.constexpr):
    """`total` is a `panels.Sum`."""
    for i in gl.static_range(len(pieces)):
        columns = _channel_indices(DIM, i, C)
        rows = gl.arange(0, C.held, gl.SliceLayout(1, columns.type.layout))[:, None]
        panels.add_to(total, gl.convert_layout(pieces[i] * factor, columns.type.layout), rows, columns, DIM)


@gluon.jit
def hold(pieces, RESIDENT: gl.constexpr, C: gl.constexpr):
    """Keep the first RESIDENT pieces in registers, and the rest in shared memory for each product to read."""
    held = ()
    for i in gl.static_range(len(pieces)):
        if i < RESIDENT:
            held += (gl.convert_layout(pieces[i], tile.operand(C, 0)),)
        else:
            held += (
                gl.allocate_shared_memory(pieces[i].dtype, pieces[i].shape, swizzled(pieces[i].shape[1]), pieces[i]),
            )
    return held


@gluon.constexpr_function
def _is_in_registers(kind):
    return isinstance(kind, gl.distributed_type)


@gluon.jit
def dot_all(held, streamed, sums, C: gl.constexpr):
    """sums + held @ streamed^T: every token of one with every token of the other."""
    for i in gl.static_range(len(held)):
        left = held[i] if _is_in_registers(held[i].type) else held[i].load(tile.operand(C, 0))
        sums = mma(left, streamed[i].permute((1, 0)).load(tile.operand(C, 1)), sums)
    return sums


@gluon.jit
def zeros(DIM: gl.constexpr, C: gl.constexpr):
    pieces = ()
    for i in gl.static_range(count(DIM)):
        pieces += (tile.zeros(widths(DIM)[i], C),)
    return pieces
