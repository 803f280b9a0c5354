"""How the producer and the consumers meet: pipelines of buffers, each guarded by a `full` and an `empty` barrier.

Each side counts its own position in a pipeline, through all its tiles, so tiles may differ in length. Position n uses
stage n % stages, in phase n // stages % 2.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from attnproc_kernels.attention.hopper.compat import async_load, async_store


class Pipeline(NamedTuple):
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Channel(NamedTuple):
    """A pipeline whose stages each hold one block of a tensor."""

    desc: tma.tensor_descriptor
    buffers: gl.shared_memory_descriptor
    pipeline: Pipeline


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, CONSUMERS: gl.constexpr):
    return Pipeline(new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS))


@gluon.jit
def new_buffers(desc, COUNT: gl.constexpr):
    """Room for COUNT blocks of a [batch, heads, tokens, dim] descriptor, each as the matrix that a product reads.

    Triton 3.9 analyses every view of a buffer byte by byte, and the consumers would need more views than the producer.
    """
    SHAPE: gl.constexpr = desc.block_type.shape
    return gl.allocate_shared_memory(desc.dtype, [COUNT, SHAPE[2], SHAPE[3]], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def block_of(desc, buffers, stage):
    """A buffer as the copy engine takes it."""
    return buffers.index(stage).reshape(desc.block_type.shape)


@gluon.jit
def stage_of(pipeline, position):
    # Unsigned, because signed division costs extra instructions in the inner loops.
    return (position.to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(pipeline, position):
    return (position.to(gl.uint32) // pipeline.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def await_empty(pipeline, position):
    stage = stage_of(pipeline, position)
    mbarrier.wait(pipeline.empty.index(stage), _phase_of(pipeline, position) ^ 1)
    return stage


@gluon.jit
def producer_acquire(pipeline, position, BYTES: gl.constexpr):
    """Wait until the position's stage is free, and announce the bytes that will fill it."""
    stage = await_empty(pipeline, position)
    mbarrier.expect(pipeline.full.index(stage), BYTES)
    return stage


@gluon.jit
def producer_load(channel, position, coordinates):
    desc, buffers, pipeline = channel
    stage = producer_acquire(pipeline, position, desc.block_type.nbytes)
    async_load(desc, coordinates, pipeline.full.index(stage), block_of(desc, buffers, stage))


@gluon.jit
def consumer_wait(pipeline, position):
    """Wait until the position's stage is full, and return it."""
    stage = stage_of(pipeline, position)
    mbarrier.wait(pipeline.full.index(stage), _phase_of(pipeline, position))
    return stage


@gluon.jit
def consumer_release(pipeline, position):
    mbarrier.arrive(pipeline.empty.index(stage_of(pipeline, position)))


@gluon.jit
def _at_barrier_of(consumer, INSTRUCTION: gl.constexpr):
    # Triton numbers its own from 0, and `votes` takes the last three.
    gl.inline_asm_elementwise(INSTRUCTION, "=r,n", [gl.to_tensor(10 + consumer)], gl.int32, False, 1)


@gluon.jit
def pingpong_wait(consumer):
    """Wait for this consumer's turn, which the one before it passes on. All must do so equally often.

    Left alone, consumers can fall into lockstep, and do their exponentials at once while the tensor cores idle. Whether
    they do depends on how a release of ptxas happens to order the instructions.
    """
    _at_barrier_of(consumer, "bar.sync $1, 256; mov.b32 $0, 0;")


@gluon.jit
def pingpong_arrive(consumer, C: gl.constexpr):
    """Give the next consumer its turn."""
    _at_barrier_of((consumer + 1) % C.consumers, "bar.arrive $1, 256; mov.b32 $0, 0;")


@gluon.jit
def read_scalar(cell, WARPS: gl.constexpr):
    """The one value in a shared buffer. Every thread loads it, so the reduction is only a change of type."""
    return gl.max(cell.load(gl.BlockedLayout([1], [32], [WARPS], [0])), 0)


@gluon.jit
def uniform(value):
    """An int32 that every lane holds, in a form that tells ptxas so. Loops that depend on it keep uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def write_scalar(cell, value, WARPS: gl.constexpr = 4):
    cell.store(gl.zeros([1], value.dtype, gl.BlockedLayout([1], [32], [WARPS], [0])) + value)


@gluon.jit
def write_out(desc, coordinates, buffers, stage, tile):
    """Start storing a tile by way of a buffer. The copy engine clips it at the tensor's edges."""
    buffers.index(stage).store(tile.to(desc.dtype))
    fence_async_shared()
    async_store(desc, coordinates, block_of(desc, buffers, stage))


@gluon.jit
def _run(role: gl.constexpr, ctx, CONSUMER: gl.constexpr, C: gl.constexpr):
    # `warp_specialize` takes functions by name only, not as arguments of its caller.
    if CONSUMER is None:
        role(ctx, C)
    else:
        role(ctx, gl.to_tensor(CONSUMER), C)  # Triton's front end would read the role anew for each constexpr.


@gluon.jit
def specialise(consumer: gl.constexpr, producer: gl.constexpr, ctx, C: gl.constexpr):
    """Run `consumer(ctx, index, C)` on each warpgroup, and `producer(ctx, C)` on one warp with few registers."""
    fence_async_shared()
    if C.consumers == 2:
        gl.warp_specialize(
            [
                (_run, (consumer, ctx, 0, C)),
                (_run, (consumer, ctx, 1, C)),
                (_run, (producer, ctx, None, C)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_run, (consumer, ctx, 0, C)),
                (_run, (consumer, ctx, 1, C)),
                (_run, (consumer, ctx, 2, C)),
                (_run, (producer, ctx, None, C)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def registers_at_launch(consumers: int) -> int:
    """A thread's even share of the 65,536 registers, before `specialise` moves the producer's to the consumers."""
    return 65536 // (128 * (consumers + 1)) // 8 * 8
