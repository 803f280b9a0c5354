"""The sum of each query's weights, kept as four shares so that no value crosses threads until the tile ends.

Under a fixed softmax reference a row's dominant weight is not exactly 1, and its rounding error cancels only if the sum
holds it too. So the weights are added as the tensor cores see them. The tensor cores could do that themselves, but on a
GeForce card they are what bounds the kernel.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Two sums an instruction. Before Hopper, bfloat16 has an fma but no add.
_ADD_FLOAT16 = gl.constexpr("add.rn.f16x2 $0, $1, $2;")
_ADD_BFLOAT16 = gl.constexpr("{ .reg .b32 ones; mov.b32 ones, 0x3f803f80; fma.rn.bf16x2 $0, $1, ones, $2; }")
# Two instructions a pair, where `.to` takes three or four.
_WIDEN_BFLOAT16 = gl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")
# These share a predicate, in a scope that the first opens and the last closes.
_OPEN = gl.constexpr("{ .reg .pred seen; setp.ne.u32 seen, 0, 0; mov.b32 $0, 0;")
_SEE_OVERFLOW = gl.constexpr("setp.geu.or.f32 seen, $1, 0f7F800000, seen; mov.b32 $0, 0;")
_VOTE = gl.constexpr("vote.sync.any.pred seen, seen, -1; selp.b32 $0, 1, 0, seen; }")


@gluon.jit
def _add_halves(x):
    """[rows, n] to [rows, n / 2]"""
    left, right = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)).split()
    return gl.inline_asm_elementwise(
        _ADD_FLOAT16 if x.dtype == gl.float16 else _ADD_BFLOAT16, "=r,r,r", [left, right], x.dtype, True, 2
    )


@gluon.jit
def _widen(x):
    if x.dtype == gl.float16:
        return x.to(gl.float32)
    else:
        return gl.inline_asm_elementwise(_WIDEN_BFLOAT16, "=r,=r,r", [x], gl.float32, True, 2)


@gluon.jit
def shares_of(weights):
    """Adding in fours first is cheaper than widening every weight. In eights, its rounding would show in sharp rows."""
    sums = _add_halves(weights)
    if sums.shape[1] > 8:
        sums = _add_halves(sums)
    return gl.sum(gl.sum(_widen(sums).reshape([sums.shape[0], sums.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def overflowed_in_warp(shares):
    """Whether any of this warp's shares is infinite or NaN. Other warps may answer otherwise, and branch otherwise.

    Triton's own way from a tile to a scalar serves only a whole block, through shared memory and two barriers.
    """
    gl.inline_asm_elementwise(_OPEN, "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise(_SEE_OVERFLOW, "=r,f", [shares], gl.int32, False, 1)
    return gl.inline_asm_elementwise(_VOTE, "=r", [], gl.int32, False, 1) != 0
