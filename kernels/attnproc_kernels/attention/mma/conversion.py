"""Float16 copies of the bfloat16 tensors that a kernel multiplies P or dS by, for `accumulation`.

Each channel of a head is divided by a power of two that brings it just under LIMIT, so an outlier channel costs the
others nothing, and entries down to 2^-22 of their channel's largest keep every bit. A copy is [heads, 1 + tokens, dim],
and each head's first row holds its scales, in bfloat16.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.indexing import head_of, locate

LIMIT = tl.constexpr(64.0)
CHANNELS = tl.constexpr(16)
"""Of one program, which reads them twice: a sector of the cache for each token."""
WARPS = 16
_TOKENS = tl.constexpr(256)  # 16 bytes a thread
_IN_FLIGHT = tl.constexpr(6)
_LEAST_SCALE = tl.constexpr(2.0**-120)
_LEAST_EXACT = tl.constexpr(2.0**-17)  # Below it, float16 has fewer bits than bfloat16.


@dataclass(frozen=True)
class Config:
    dim: int
    v_dim: int
    route: int


@triton.jit
def _power_of_two_below(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def head_in(copy, head, length, DIM: tl.constexpr):
    """Its first token."""
    return copy + (tl.cast(head, tl.int64) * (1 + length) + 1) * DIM


@triton.jit
def scales_of(head, channels, DIM: tl.constexpr):
    """0 for a channel of zeros, and NaN for one that float16 cannot hold."""
    return tl.load(head - DIM + channels, channels < DIM, 0.0).to(tl.bfloat16, bitcast=True).to(tl.float32)


@triton.jit
def _load(x, stride, first, count, channels, DIM: tl.constexpr):
    """Several tiles, all asked for before any is needed. So few programs are bound by the latency of memory."""
    tiles = ()
    for i in tl.static_range(_IN_FLIGHT):
        tokens = first + i * _TOKENS + tl.arange(0, _TOKENS)[:, None]
        tiles += (tl.load(x + tokens.to(tl.int64) * stride + channels, (tokens < count) & (channels < DIM), 0.0),)
    return tiles


@triton.jit
def _convert(x, strides, count, copy, slot, length, group, first_channel, DIM: tl.constexpr):
    """`count` tokens of a `group` of heads from x on. They share their scales, as they share dK and dV."""
    channels = first_channel + tl.arange(0, CHANNELS)[None, :]
    largest = tl.zeros([_TOKENS, CHANNELS], tl.float32)
    for member in range(group):
        for first in range(0, count, _IN_FLIGHT * _TOKENS):
            tiles = _load(x + member * strides.head, strides.token, first, count, channels, DIM)
            for i in tl.static_range(_IN_FLIGHT):
                largest = tl.maximum(largest, tl.abs(tiles[i].to(tl.float32)))
    largest = tl.max(largest, 0, keep_dims=True)
    scales = tl.maximum(_power_of_two_below(largest) * (2 / LIMIT), _LEAST_SCALE)

    inverses, lead = tl.div_rn(1.0, scales), tl.zeros([_TOKENS, CHANNELS], tl.float32)
    for member in range(group):
        head = head_in(copy, slot * group + member, length, DIM)
        for first in range(0, count, _IN_FLIGHT * _TOKENS):
            tiles = _load(x + member * strides.head, strides.token, first, count, channels, DIM)
            for i in tl.static_range(_IN_FLIGHT):
                tile, tokens = tiles[i].to(tl.float32), first + i * _TOKENS + tl.arange(0, _TOKENS)[:, None]
                inside = (tokens < count) & (channels < DIM)
                tl.store(head + tokens.to(tl.int64) * DIM + channels, (tile * inverses).to(tl.float16), inside)
                # Of the entries that keep their bits, over those that do not. Zeros count for neither.
                lead += tl.where(tl.abs(tile * inverses) >= _LEAST_EXACT, 1.0, tl.where(tile != 0, -1.0, 0.0))

    # Where a few huge entries cost most others their bits, a sum may be wrong although those around it are large.
    scales = tl.where(tl.sum(lead, 0, keep_dims=True) < 0, float("nan"), tl.where(largest == 0, 0.0, scales))
    for member in range(group):
        head = head_in(copy, slot * group + member, length, DIM)
        tl.store(head - DIM + channels, scales.to(tl.bfloat16).to(tl.float16, bitcast=True), channels < DIM)


@triton.jit
def convert_values(v, v16, routes, params, C: tl.constexpr):
    batch, head, channel = locate(tl.program_id(0), C.v_dim, params.kv_heads, CHANNELS)
    v, slot = head_of(v, params.v, batch, head), batch * params.kv_heads + head
    if routes is not None:  # Under a tolerance, a launch serves only the heads on its route.
        group, takers = params.heads // params.kv_heads, 0
        for member in range(group):
            takers += tl.load(routes + slot * group + member) == C.route
        if takers == 0:
            return
    _convert(v, params.v, params.keys, v16, slot, params.keys, 1, channel, C.v_dim)


@triton.jit
def convert_panel(q, d_out, k, q16, d_out16, k16, origin, params, C: tl.constexpr):
    panel, group = params.panel, params.heads // params.kv_heads
    which, slot, channel = locate(tl.program_id(0), max(C.dim, C.v_dim), panel.kv_heads, CHANNELS)
    batch, head = (origin.kv_head + slot) // params.kv_heads, (origin.kv_head + slot) % params.kv_heads
    if batch >= params.batch:
        return
    query, key = origin.queries * panels.GRAIN, origin.keys * panels.GRAIN
    queries, keys = tl.minimum(panel.queries, params.queries - query), tl.minimum(panel.keys, params.keys - key)
    if which == 0:
        q = head_of(q, params.q, batch, head * group) + query * params.q.token
        _convert(q, params.q, queries, q16, slot, panel.queries, group, channel, C.dim)
    elif which == 1:
        d_out = head_of(d_out, params.d_out, batch, head * group) + query * params.d_out.token
        _convert(d_out, params.d_out, queries, d_out16, slot, panel.queries, group, channel, C.v_dim)
    else:
        k = head_of(k, params.k, batch, head) + key * params.k.token
        _convert(k, params.k, keys, k16, slot, panel.keys, 1, channel, C.dim)
