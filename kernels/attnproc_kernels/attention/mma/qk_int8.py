"""Scores from 8-bit q and k, at twice the tensor cores' rate. `tolerance/quantisation.py` defines them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.mma import pieces
from attnproc_kernels.attention.mma.gluon_private import mma
from attnproc_kernels.attention.mma.tile import accumulator
from attnproc_kernels.attention.tolerance.quantisation import step_of, to_int8

ORIGIN = gl.constexpr(1.5 * 2**23)
"""A float32 whose last bit is worth 1. Integer products are added to its bits, and then need no conversion."""


@gluon.constexpr_function
def _operand(config, side):
    return gl.DotOperandLayout(side, accumulator(config), 4)


@gluon.jit
def quantise_queries(q, units, C: gl.constexpr):
    """(q's pieces as operands, each row's scale)"""
    scaled = ()
    for i in gl.static_range(len(q)):
        channels = pieces.first_channel(C.dim, i) + gl.arange(0, q[i].shape[1], gl.SliceLayout(0, q[i].type.layout))
        scaled += (q[i].to(gl.float32) * gl.load(units + channels)[None, :],)
    largest = gl.abs(scaled[0])
    for i in gl.static_range(1, len(q)):
        largest = gl.maximum(largest, gl.abs(scaled[i]))
    scales = step_of(gl.max(largest, 1))
    held = [gl.convert_layout(to_int8(x * (1 / scales)[:, None]), _operand(C, 0)) for x in scaled]
    return held, gl.convert_layout(scales, gl.SliceLayout(1, accumulator(C)))


@gluon.jit
def stream_of(k8, count, C: gl.constexpr):
    """As `stream.of_tokens`, of a contiguous head. It is one lane, since 128 channels are one line of the cache."""
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(16, 128 // C.dim, C.dim // 16, [1, 0])
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 16], [512 // C.dim, C.dim // 16], [C.warps, 1], [1, 0])
    buffers = gl.allocate_shared_memory(gl.int8, [C.stages, C.streamed, C.dim], SWIZZLED)
    channels = gl.arange(0, C.dim, gl.SliceLayout(0, COALESCED))[None, :]
    return ((buffers, pieces.Tokens(k8 + channels, gl.to_tensor(C.dim), count)),)


@gluon.jit
def dot_all(held, streamed, C: gl.constexpr):
    """ORIGIN + held @ streamed^T"""
    sums = gl.full([C.held, C.subtile], ORIGIN, gl.float32, accumulator(C)).to(gl.int32, bitcast=True)
    for i in gl.static_range(len(held)):
        keys = streamed[0].slice(pieces.first_channel(C.dim, i), held[i].shape[1], 1)
        sums = mma(held[i], keys.permute((1, 0)).load(_operand(C, 1)), sums)
    return sums.to(gl.float32, bitcast=True)
