"""Bring one side's tokens into shared memory, ahead of the products that read them.

    start(streams, C)
    for step in range(steps):
        ahead = begin_step(streams, step, C)
        ...  # read view(stream, step, C)
        end_step(streams, step, ahead, C)
    finish(streams, C)

From Ampere on, cp.async fills `stages` buffers in rotation. Turing has no such copy: the next tile waits in registers,
and lands in the only buffer once every warp has read the last. Past the end lie zeros. Tiles come from token 0 on,
or in the order of the `BlockRange` that is given.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from attnproc_kernels.attention.common.block_range import first_token
from attnproc_kernels.attention.mma import pieces
from attnproc_kernels.attention.mma.gluon_private import keep_alive
from attnproc_kernels.attention.mma.tile import opaque

# The first names are Triton 3.9's, and the second 3.6's.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


Stream = tuple[tuple[gl.shared_memory_descriptor, pieces.Tokens], ...]
"""A lane for each piece: (buffers, channels). `streams` are several joined by +, which in Triton drops field names."""


@gluon.jit
def of_tokens(source, DIM: gl.constexpr, C: gl.constexpr):
    lanes = ()
    for i in gl.static_range(pieces.count(DIM)):
        buffers = gl.allocate_shared_memory(
            source.start.dtype.element_ty,
            [C.stages, C.streamed, pieces.widths(DIM)[i]],
            pieces.swizzled(pieces.widths(DIM)[i]),
        )
        lanes += ((buffers, pieces.channels(source, DIM, i, C)),)
    return lanes


@gluon.jit
def of_numbers(starts, counts, C: gl.constexpr):
    """Up to four arrays of one float a token, as the channels of one piece."""
    channel = gl.arange(0, 4, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [32, 1], [1, C.warps], [0, 1])))[None, :]
    start, count = starts[0], gl.where(channel == 0, counts[0], 0)
    for i in gl.static_range(1, len(starts)):
        start, count = gl.where(channel == i, starts[i], start), gl.where(channel == i, counts[i], count)
    buffers = gl.allocate_shared_memory(gl.float32, [C.stages, C.streamed, 4], gl.SwizzledSharedLayout(1, 1, 1, [0, 1]))
    return ((buffers, pieces.Tokens(start, gl.to_tensor(1), count)),)


@gluon.jit
def _fetch(streams, step, C: gl.constexpr, blocks):
    """The tile, if it comes through registers."""
    first = step * C.streamed if blocks is None else first_token(blocks, step, C.streamed)
    tiles, first = (), opaque(gl.to_tensor(first))
    for i in gl.static_range(len(streams)):
        buffers, channels = streams[i]
        pointers, inside = pieces.addresses(channels, first, C.streamed)
        if C.turing:
            tiles += (gl.load(pointers, inside, 0.0),)
        else:
            async_load(buffers.index(step % C.stages), pointers, inside)
    if not C.turing:
        async_copy.commit_group()
    return tiles


@gluon.jit
def _land(streams, tiles):
    for i in gl.static_range(len(tiles)):
        buffers, _ = streams[i]
        buffers.index(0).store(tiles[i])


@gluon.jit
def start(streams, C: gl.constexpr, blocks=None):
    for step in gl.static_range(C.stages):
        _land(streams, _fetch(streams, step, C, blocks))


@gluon.jit
def begin_step(streams, step, C: gl.constexpr, blocks=None):
    ahead = ()
    if C.turing:
        ahead = _fetch(streams, step + 1, C, blocks)
    else:
        async_copy.wait_group(C.stages - 1)
    # Left to itself, the compiler puts this before each first read, and so into branches where warps differ.
    barrier()
    return ahead


@gluon.jit
def view(stream, step, WITHIN: gl.constexpr, C: gl.constexpr):
    """The pieces of one subtile, from token WITHIN of this step's tile."""
    return [lane[0].index(step % C.stages).slice(WITHIN, C.subtile) for lane in stream]


@gluon.jit
def end_step(streams, step, ahead, C: gl.constexpr, blocks=None):
    """Refill the buffers. With no branch before it, this overlaps the step's last products."""
    if C.turing:
        _land(streams, ahead)
    else:
        _fetch(streams, step + C.stages, C, blocks)


@gluon.jit
def take_turns(idle, step, C: gl.constexpr):
    """For two sets of streams with one buffer each, which a step reads in turn: await one, and refill the other."""
    async_copy.wait_group(0)
    barrier()
    _fetch(idle, step, C, None)


@gluon.jit
def finish(streams, C: gl.constexpr):
    """The copies past the end must arrive before their buffers serve anything else."""
    if not C.turing:
        async_copy.wait_group(0)
        for i in gl.static_range(len(streams)):
            buffers, _ = streams[i]
            keep_alive(buffers)
