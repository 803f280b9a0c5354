"""From a tile to one yes or no, for a Gluon kernel to branch on.

Triton's own way from a tile to a scalar goes through shared memory and two barriers, and cannot serve a single warp.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# These share a predicate, in a scope that `_OPEN` opens and a vote closes.
_OPEN = gl.constexpr("{ .reg .pred seen; setp.ne.u32 seen, 0, 0; mov.b32 $0, 0;")
_SEE_LIMIT = gl.constexpr("setp.geu.or.f32 seen, $1, $2, seen; mov.b32 $0, 0;")
_SEE_FLAG = gl.constexpr("setp.ne.or.u32 seen, $1, 0, seen; mov.b32 $0, 0;")
_WARP_VOTE = gl.constexpr("vote.sync.any.pred seen, seen, -1; selp.b32 $0, 1, 0, seen; }")
_GROUP_VOTE = gl.constexpr("bar.red.or.pred seen, $1, 128, seen; selp.b32 $0, 1, 0, seen; }")


@gluon.jit
def reached_in_warp(values, LIMIT: gl.constexpr):
    """Whether any of this warp's values is NaN or at least LIMIT. Other warps may answer, and so branch, otherwise."""
    gl.inline_asm_elementwise(_OPEN, "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise(_SEE_LIMIT, "=r,f,f", [values, gl.full_like(values, LIMIT)], gl.int32, False, 1)
    return gl.inline_asm_elementwise(_WARP_VOTE, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def any_in_warpgroup(flags, warpgroup):
    """1 if any of this warpgroup's flags is set, and otherwise 0."""
    gl.inline_asm_elementwise(_OPEN, "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise(_SEE_FLAG, "=r,r", [flags.to(gl.int32)], gl.int32, False, 1)
    barrier = 15 - warpgroup  # Triton numbers its own from 0.
    return gl.inline_asm_elementwise(_GROUP_VOTE, "=r,r", [barrier], gl.int32, False, 1)
