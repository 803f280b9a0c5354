"""What the Hopper kernels share: their configuration, and the register layouts of a warpgroup's tiles."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnproc_kernels.attention.common import params

WGMMA_M = gl.constexpr(64)
"""The rows of one wgmma, and so of one consumer."""


@dataclass(frozen=True, kw_only=True)
class Config(params.Config):
    """The tile that is held, of queries in the forward pass and of keys in the backward, is that of all consumers."""

    consumers: int
    stages: int
    held_stages: int  # 2 lets the producer fetch a consumer's next tile during its current one
    width: int  # of q's and k's tiles, in channels
    v_width: int
    float16: bool
    always_online: bool = False  # no other softmax is tried
    base_two: bool = False  # scale_log2 is 1
    exact_sums: bool = False  # the statistics hold the sum of P before rounding
    out_by_q: bool = False  # the output leaves through the queries' buffer, since there is no room for another
    sum_by_product: bool = False  # the tensor cores make the forward pass's row sums
    v_tail: int = 0  # if set, P V takes only so many channels of v's second half
    in_place: bool = False  # there are no registers for a tile of P beside the next tile of scores


@gluon.constexpr_function
def accumulator(columns):
    """Of a wgmma result, [64, columns]."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def as_result(tile):
    """A tile in the layout of a wgmma result. It fails to compile if data would have to move between threads."""
    return gl.convert_layout(tile, accumulator(tile.shape[1]), assert_trivial=True)


@gluon.jit
def as_operand(tile, DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    """A result as the left operand of a wgmma whose own result has COLUMNS. No data moves between threads.

    Do not hold an operand in registers across a loop to save reading it from shared memory: ptxas 12.8 can reuse those
    registers for another operand of the same shape, and the results are then wrong.
    """
    return gl.convert_layout(
        tile.to(DTYPE), gl.DotOperandLayout(operand_index=0, parent=accumulator(COLUMNS), k_width=2)
    )


@gluon.jit
def round_in_pairs(tile, DTYPE: gl.constexpr):
    """`tile.to(DTYPE)`, into the registers that a product will read. Triton rounds singly, and packs at the product."""
    if DTYPE.is_fp16():
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [tile], gl.float16, True, 2)
    else:
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [tile], gl.bfloat16, True, 2)


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([WGMMA_M, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def start_product(held, streamed, DIM: gl.constexpr, over=None, onto=None):
    """Start held @ streamed^T. Of the padded channels it takes 48 for head dim 40, and 80 for 72 and 80.

    The result overwrites `over`, a tile that is no longer needed. That makes ptxas keep the tile in the result's
    registers, where it would otherwise scatter it over others, and spill. Or else it is added `onto` a tile.
    """
    CHANNELS: gl.constexpr = (DIM + 15) // 16 * 16
    result = zeros(streamed.shape[0]) if over is None else over
    # Never true, but the compiler cannot tell, and so must have `over` ready to be added to.
    add = False if over is None else gl.program_id(0) == gl.num_programs(0)
    if onto is not None:
        result, add = onto, True
    # Slices must be powers of two: one for each bit of CHANNELS.
    for bit in gl.static_range(5):
        if CHANNELS & (256 >> bit):
            result = _add_product(result, held, streamed, CHANNELS & -(512 >> bit), 256 >> bit, add)
    return result


@gluon.jit
def _add_product(result, held, streamed, START: gl.constexpr, COUNT: gl.constexpr, add):
    left, right = held.slice(START, COUNT, 1), streamed.slice(START, COUNT, 1).permute((1, 0))
    return warpgroup_mma(left, right, result, use_acc=True if START > 0 else add, is_async=True)


@gluon.jit
def row_indices(first, COLUMNS: gl.constexpr):
    return first + gl.arange(0, WGMMA_M, gl.SliceLayout(1, accumulator(COLUMNS)))


@gluon.jit
def by_row(values, tile):
    """One value a row, ready to broadcast against `tile`."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def times(tile, factors):
    return tile * by_row(factors, tile)
