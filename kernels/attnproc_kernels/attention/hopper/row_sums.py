"""The sum of each query's weights, kept as [64, 8] shares so that no value crosses threads until the tile ends.

Under a fixed softmax reference a row's dominant weight is not exactly 1, and its rounding error cancels only if the sum
holds it too. The weights are then added as the tensor cores see them: by `add_rounded`, or by the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnproc_kernels.attention.hopper.tile import ROWS, accumulator, as_operand

SHARES = gl.constexpr(8)
"""The narrowest wgmma result. Every eighth column of a wider one lies in the same thread."""


@gluon.jit
def shares_of(weights):
    shares = gl.sum(weights.reshape([ROWS, weights.shape[1] // SHARES, SHARES]), 1)
    return gl.convert_layout(shares, accumulator(SHARES), assert_trivial=True)


@gluon.jit
def _add_halves(x):
    """[64, n] to [64, n / 2], two bfloat16 sums an instruction."""
    left, right = x.reshape([ROWS, 2, x.shape[1] // 2]).permute((0, 2, 1)).split()
    return gl.inline_asm_elementwise("add.rn.bf16x2 $0, $1, $2;", "=r,r,r", [left, right], x.dtype, True, 2)


@gluon.jit
def _widen(x):
    """bfloat16 to float32, in two instructions a pair. `.to` takes three or four."""
    return gl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [x], gl.float32, True, 2
    )


@gluon.jit
def add_rounded(shares, weights):
    """Adding in fours first is cheaper than widening every weight. In eights, its rounding would show in sharp rows."""
    return shares + shares_of(_widen(_add_halves(_add_halves(weights))))


@gluon.jit
def new_eighths(DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    """The constant operand of `start_adding`."""
    eighths = gl.full([SHARES, COLUMNS], 1 / SHARES, DTYPE, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    return gl.allocate_shared_memory(DTYPE, [SHARES, COLUMNS], gl.NVMMASharedLayout(128, 16), eighths)


@gluon.jit
def start_adding(shares, weights, eighths):
    """`add_rounded` as one more product, for a kernel whose tensor cores wait for the softmax."""
    return warpgroup_mma(as_operand(weights, weights.dtype, SHARES), eighths.permute((1, 0)), shares, is_async=True)
