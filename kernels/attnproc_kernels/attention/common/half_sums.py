"""Adding up P as the tensor cores see it, in 16 bits and two sums an instruction, for the Gluon kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Before Hopper, bfloat16 has an fma but no add.
_ADD_FLOAT16 = gl.constexpr("add.rn.f16x2 $0, $1, $2;")
_ADD_BFLOAT16 = gl.constexpr("{ .reg .b32 ones; mov.b32 ones, 0x3f803f80; fma.rn.bf16x2 $0, $1, ones, $2; }")
# Two instructions a pair, where `.to` takes three or four.
_WIDEN_BFLOAT16 = gl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")


@gluon.jit
def add_halves(x):
    """[rows, n] to [rows, n / 2]"""
    left, right = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)).split()
    return gl.inline_asm_elementwise(
        _ADD_FLOAT16 if x.dtype == gl.float16 else _ADD_BFLOAT16, "=r,r,r", [left, right], x.dtype, True, 2
    )


@gluon.jit
def widen(x):
    if x.dtype == gl.float16:
        return x.to(gl.float32)
    else:
        return gl.inline_asm_elementwise(_WIDEN_BFLOAT16, "=r,=r,r", [x], gl.float32, True, 2)
