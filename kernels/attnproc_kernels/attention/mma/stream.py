"""Bring one side's tokens into shared memory, ahead of the products that read them.

    start(streams, C)
    for turn in range(turns):
        ahead = begin_turn(streams, turn, C)
        ...  # read view(stream, turn, C)
        end_turn(streams, turn, ahead, C)
    finish(streams, C)

From Ampere on, cp.async fills a ring of `stages` buffers. Turing has no such copy: the next tile waits in registers,
and lands in the only buffer once every warp has read the last. Past the end lie zeros. Tiles come in their own order,
unless `visit` is a walk that lists them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from attnproc_kernels.attention.common import block_sparse as walk
from attnproc_kernels.attention.mma import pieces
from attnproc_kernels.attention.mma.gluon_private import keep_alive
from attnproc_kernels.attention.mma.tile import opaque

# The first names are Triton 3.9's, and the second 3.6's.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def of_tokens(source, DIM: gl.constexpr, C: gl.constexpr):
    """A stream is a tuple of lanes, one a piece: (buffers, channels). `streams` are several, joined by +."""
    lanes = ()
    for i in gl.static_range(pieces.count(DIM)):
        buffers = gl.allocate_shared_memory(
            source.start.dtype.element_ty,
            [C.stages, C.columns, pieces.widths(DIM)[i]],
            pieces.swizzled(pieces.widths(DIM)[i]),
        )
        lanes += ((buffers, pieces.channels(source, DIM, i, C)),)
    return lanes


@gluon.jit
def of_numbers(starts, count, C: gl.constexpr):
    """Up to four arrays of one float a token, as the channels of one piece."""
    channel = gl.arange(0, 4, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [32, 1], [1, C.warps], [0, 1])))[None, :]
    start = starts[0]
    for i in gl.static_range(1, len(starts)):
        start = gl.where(channel == i, starts[i], start)
    buffers = gl.allocate_shared_memory(gl.float32, [C.stages, C.columns, 4], gl.SwizzledSharedLayout(1, 1, 1, [0, 1]))
    return ((buffers, (start, gl.to_tensor(1), gl.where(channel < len(starts), count, 0))),)


@gluon.jit
def first_token(turn, C: gl.constexpr, visit=None):
    return turn * C.columns if visit is None else walk.first_key(visit, turn, C.columns)


@gluon.jit
def _fetch(streams, turn, C: gl.constexpr, visit):
    """The tile, if it comes through registers."""
    tiles, first = (), opaque(gl.to_tensor(first_token(turn, C, visit)))
    for i in gl.static_range(len(streams)):
        buffers, channels = streams[i]
        pointers, inside = pieces.addresses(channels, first, C.columns)
        if C.turing:
            tiles += (gl.load(pointers, inside, 0.0),)
        else:
            async_load(buffers.index(turn % C.stages), pointers, inside)
    if not C.turing:
        async_copy.commit_group()
    return tiles


@gluon.jit
def _land(streams, tiles):
    for i in gl.static_range(len(tiles)):
        buffers, _ = streams[i]
        buffers.index(0).store(tiles[i])


@gluon.jit
def start(streams, C: gl.constexpr, visit=None):
    for turn in gl.static_range(C.stages):
        _land(streams, _fetch(streams, turn, C, visit))


@gluon.jit
def begin_turn(streams, turn, C: gl.constexpr, visit=None):
    ahead = ()
    if C.turing:
        ahead = _fetch(streams, turn + 1, C, visit)
    else:
        async_copy.wait_group(C.stages - 1)
    # Left to itself, the compiler puts this before each first read, and so into branches where warps differ.
    barrier()
    return ahead


@gluon.jit
def view(stream, turn, FIRST: gl.constexpr, C: gl.constexpr):
    """The pieces of one step, from token FIRST of this turn's tile."""
    return [lane[0].index(turn % C.stages).slice(FIRST, C.step) for lane in stream]


@gluon.jit
def end_turn(streams, turn, ahead, C: gl.constexpr, visit=None):
    """Refill the buffers. With no branch before it, this overlaps the turn's last products."""
    if C.turing:
        _land(streams, ahead)
    else:
        _fetch(streams, turn + C.stages, C, visit)


@gluon.jit
def finish(streams, C: gl.constexpr):
    """The copies past the end must arrive before their buffers serve anything else."""
    if not C.turing:
        async_copy.wait_group(0)
        for i in gl.static_range(len(streams)):
            buffers, _ = streams[i]
            keep_alive(buffers)
