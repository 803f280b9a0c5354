"""What the mma kernels share: their configuration, and the register layouts of a block's tiles."""

from dataclasses import dataclass, replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import mask_gluon, params
from attnproc_kernels.attention.common.block_range import first_token
from attnproc_kernels.attention.common.schedule import tile_of_queries


@dataclass(frozen=True, kw_only=True)
class Config(params.Config):
    """`tuning.Tiles` explains the first six."""

    held: int
    streamed: int
    subtile: int
    warps: int
    resident: int
    stages: int
    turing: bool
    few_keys: bool
    always_online: bool  # no other softmax is tried
    sums_in_pairs: bool  # as `row_sums` explains
    float16_accumulation: bool
    converted: bool  # whether that takes copies of bfloat16 inputs

    def in_float32(self) -> "Config":
        """For the loop that a block falls back to. Kernels reach it through `accumulation.in_float32`."""
        return replace(self, float16_accumulation=gl.constexpr(False), converted=gl.constexpr(False))


@gluon.constexpr_function
def accumulator(config):
    """Of a product. A row lies in four threads of one warp, so its sum and its maximum need no shared memory."""
    return gl.NVMMADistributedLayout([2, 1 if config.turing else 0], [int(config.warps), 1], [16, 8])


@gluon.constexpr_function
def operand(config, side):
    """Of a product's left (0) or right (1) side. A result becomes a left side without moving between threads."""
    return gl.DotOperandLayout(side, accumulator(config), 2)


@gluon.jit
def as_operand(tile, DTYPE: gl.constexpr, C: gl.constexpr):
    return gl.convert_layout(tile.to(DTYPE), operand(C, 0))


@gluon.jit
def zeros(COLUMNS: gl.constexpr, C: gl.constexpr):
    return gl.zeros([C.held, COLUMNS], gl.float32, accumulator(C))


@gluon.jit
def row_indices(first, C: gl.constexpr):
    return first + gl.arange(0, C.held, gl.SliceLayout(1, accumulator(C)))


@gluon.jit
def by_row(values, tile):
    """One value a row, ready to broadcast against `tile`."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def opaque(number):
    """The same number. The compiler cannot tell, so it keeps no register filled with what it derived from it before."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, False, 1)


@gluon.jit
def own_tile(params, C: gl.constexpr):
    """This block's `WorkTile`. Ask again after a main loop, which has no registers to keep it in."""
    return tile_of_queries(opaque(gl.program_id(0)), params, C)


@gluon.jit
def is_full_step(mask, blocks, tile, step, params, C: gl.constexpr):
    """Whether this step's tile of keys exists, and hides none."""
    if len(blocks.listed) > 0:
        return (step < blocks.steps) & ((step > 0) | (blocks.end % C.tile_n == 0))
    else:
        last = (blocks.end - blocks.start - 1) // C.tile_n
        key = first_token(blocks, gl.minimum(step, last), C.tile_n)
        return (step <= last) & mask_gluon.is_full(mask, blocks, tile, key, params, C)


@gluon.jit
def has_step(blocks, step, C: gl.constexpr):
    """`step < blocks.steps`, in a form that needs no register for the count of a dense range."""
    return step < blocks.steps if len(blocks.listed) > 0 else first_token(blocks, step, C.tile_n) < blocks.end
