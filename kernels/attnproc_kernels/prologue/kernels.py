"""The prologue's two kernels. A tile is [tokens, heads, dim] and holds every head of its tokens.

    unit = (x - mean(x)) * r,  r = rsqrt(mean((x - mean(x))^2) + eps)     an RMS norm leaves mean(x) out
    y    = (unit * weight + bias) * gain
    out  = y * cos + turn(y) * sin                                        turn(a, b) = (-b, a) on adjacent channels

Both are bound by memory: each element is read once and written once, 16 bytes at a time, and stays in its thread.
Under a split rotation the two halves of a head are interleaved as they are loaded, which makes its pairs adjacent.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.runtime.launch import Strides


@dataclass(frozen=True)
class Config:
    heads: int
    dim: int
    centered: bool
    across_heads: bool
    pairwise: bool
    split: bool
    tile_tokens: int
    tile_heads: int
    tile_dim: int
    tiles: int  # For each program.


class Params(NamedTuple):
    tokens: int
    programs_per_sample: int
    unrotated: int
    eps: float
    gain: float
    x: Strides
    out: Strides  # Of the result: out, or dx.
    d_out: Strides


class Tile(NamedTuple):
    sample: tl.tensor
    token: tl.tensor
    head: tl.tensor
    channel: tl.tensor  # Of one load or store, which under a split rotation takes half of each head.
    accessed: tl.tensor  # The mask of that load or store.
    inside: tl.tensor


@triton.jit
def forward(x_ptr, weight_ptr, bias_ptr, cos_ptr, sin_ptr, out_ptr, params, C: tl.constexpr):
    tile = _locate(0, params, C)
    x = _load(x_ptr, params.x, tile, C)
    # Every load is issued before the first reduction, which has to wait for x.
    weight = _load_affine(weight_ptr, 1.0, tile, C)
    bias = _load_affine(bias_ptr, 0.0, tile, C)
    if cos_ptr is not None:
        cos, sin = _load_tables(cos_ptr, sin_ptr, params, tile, C)

    y, _ = _standardize(x, params.eps, tile, C)
    y = tl.fma(y, weight, bias) * params.gain
    if cos_ptr is not None:
        y = tl.fma(y, cos, _turn(y) * sin)
    _store(out_ptr, params.out, y, tile, C)


@triton.jit
def backward(x_ptr, weight_ptr, bias_ptr, cos_ptr, sin_ptr, dx_ptr, d_out_ptr, sums_ptr, params, C: tl.constexpr):
    """`sums` is [programs, 1 or 2, norm width]: each program's share of the weight's gradient, then of the bias's."""
    d_weight = tl.zeros([C.tile_tokens, C.tile_heads, C.tile_dim], tl.float32)
    d_bias = tl.zeros_like(d_weight)
    for step in range(C.tiles):
        tile = _locate(step, params, C)
        x = _load(x_ptr, params.x, tile, C)
        dy = _load(d_out_ptr, params.d_out, tile, C) * params.gain
        weight = _load_affine(weight_ptr, 1.0, tile, C)
        if cos_ptr is not None:
            cos, sin = _load_tables(cos_ptr, sin_ptr, params, tile, C)
            dy = tl.fma(dy, cos, -_turn(dy * sin))

        unit, inverse_rms = _standardize(x, params.eps, tile, C)
        d_weight = tl.fma(dy, unit, d_weight)
        d_bias += dy
        d_unit = dy * weight
        dx = tl.fma(unit, -_mean(d_unit * unit, C), d_unit)
        if C.centered:
            dx -= _mean(d_unit, C)
        _store(dx_ptr, params.out, dx * inverse_rms, tile, C)

    if sums_ptr is not None:
        row = tl.program_id(0).to(tl.int64)
        if bias_ptr is None:
            _store_sum(sums_ptr, row, d_weight, C)
        else:
            _store_sum(sums_ptr, 2 * row, d_weight, C)
            _store_sum(sums_ptr, 2 * row + 1, d_bias, C)


@triton.jit
def _locate(step, params, C: tl.constexpr):
    sample = tl.program_id(0) // params.programs_per_sample
    first = (tl.program_id(0) % params.programs_per_sample * C.tiles + step) * C.tile_tokens
    token = first + tl.arange(0, C.tile_tokens)[:, None, None]
    head = tl.arange(0, C.tile_heads)[None, :, None]
    exists = (token < params.tokens) & (head < C.heads)
    channel = _channels(C.tile_dim, C)
    inside = exists & (channel < C.dim)
    if C.split:
        half = _channels(C.tile_dim // 2, C)
        tile = Tile(sample, token, head, half, exists & (half < C.dim // 2), inside)
    else:
        tile = Tile(sample, token, head, channel, inside, inside)
    return tile


@triton.jit
def _channels(count: tl.constexpr, C: tl.constexpr):
    # At the tile's full shape, weights and tables load straight into the threads that use them, and the compiler
    # merges a thread's equal loads. At their own shape they would be redistributed through shared memory.
    return tl.broadcast_to(tl.arange(0, count)[None, None, :], [C.tile_tokens, C.tile_heads, count])


@triton.jit
def _offsets(strides, tile):
    sample, token, head = tile.sample.to(tl.int64), tile.token.to(tl.int64), tile.head.to(tl.int64)
    return sample * strides.batch + token * strides.token + head * strides.head + tile.channel


@triton.jit
def _load(pointer, strides, tile, C: tl.constexpr):
    return _load_heads(pointer + _offsets(strides, tile), tile, C)


@triton.jit
def _load_heads(pointers, tile, C: tl.constexpr):
    values = tl.load(pointers, tile.accessed, 0.0).to(tl.float32)
    if C.split:
        values = tl.interleave(values, tl.load(pointers + C.dim // 2, tile.accessed, 0.0).to(tl.float32))
    return values


@triton.jit
def _store(pointer, strides, values, tile, C: tl.constexpr):
    pointers = pointer + _offsets(strides, tile)
    if C.split:
        first, second = _split_pairs(values)
        tl.store(pointers, first, tile.accessed)
        tl.store(pointers + C.dim // 2, second, tile.accessed)
    else:
        tl.store(pointers, values, tile.accessed)


@triton.jit
def _load_for_all_heads(pointer, tile, C: tl.constexpr):
    if C.dim == C.tile_dim:
        values = tl.load(pointer + tile.channel)  # Loads with a mask are not merged.
    else:
        values = tl.load(pointer + tile.channel, tile.channel < C.dim, 0.0)
    return values.to(tl.float32)


@triton.jit
def _load_affine(pointer, default: tl.constexpr, tile, C: tl.constexpr):
    if pointer is None:
        values = tl.full(tile.inside.shape, default, tl.float32)
    elif C.across_heads:
        values = _load_heads(pointer + tile.head * C.dim + tile.channel, tile, C)
    elif C.split:
        values = _load_heads(pointer + tile.channel, tile, C)
    else:
        values = _load_for_all_heads(pointer, tile, C)
    return values


@triton.jit
def _load_tables(cos_ptr, sin_ptr, params, tile, C: tl.constexpr):
    row = tl.minimum(tile.token, params.tokens - 1) - params.unrotated
    read = tl.maximum(row, 0).to(tl.int64)
    if C.split:
        pair = (read * C.heads + tile.head) * (C.dim // 2) + tile.channel
        cos = _for_both_channels(tl.load(cos_ptr + pair, tile.accessed, 0.0).to(tl.float32))
        sin = _for_both_channels(tl.load(sin_ptr + pair, tile.accessed, 0.0).to(tl.float32))
    else:
        cos = _load_for_all_heads(cos_ptr + read * C.dim, tile, C)
        sin = _load_for_all_heads(sin_ptr + read * C.dim, tile, C)
        if C.pairwise:
            even, _ = _split_pairs(cos)
            _, odd = _split_pairs(sin)
            cos, sin = _for_both_channels(even), _for_both_channels(odd)
    return tl.where(row < 0, 1.0, cos), tl.where(row < 0, 0.0, sin)


@triton.jit
def _for_both_channels(by_pair):
    return tl.interleave(by_pair, by_pair)


@triton.jit
def _split_pairs(x):
    return tl.split(tl.reshape(x, [x.shape[0], x.shape[1], x.shape[2] // 2, 2]))


@triton.jit
def _turn(x):
    even, odd = _split_pairs(x)
    return tl.interleave(-odd, even)


@triton.jit
def _mean(x, C: tl.constexpr):
    mean = tl.sum(x, 2, keep_dims=True) * (1 / C.dim)
    if C.across_heads:
        mean = tl.sum(mean, 1, keep_dims=True) * (1 / C.heads)
    return mean


@triton.jit
def _standardize(x, eps, tile, C: tl.constexpr):
    """`unit` and `r` of the formula. Both are 0 outside the tensor."""
    if C.centered:
        x = tl.where(tile.inside, x - _mean(x, C), 0.0)
    inverse_rms = tl.where(tile.inside, tl.rsqrt(_mean(x * x, C) + eps), 0.0)
    return x * inverse_rms, inverse_rms


@triton.jit
def _store_sum(pointer, row, terms, C: tl.constexpr):
    head, channel = tl.arange(0, C.tile_heads)[:, None], tl.arange(0, C.tile_dim)[None, :]
    by_head, inside = tl.sum(terms, 0), channel < C.dim
    if C.split:
        channel = channel // 2 + channel % 2 * (C.dim // 2)
    if C.across_heads:
        tl.store(pointer + (row * C.heads + head) * C.dim + channel, by_head, (head < C.heads) & inside)
    else:
        tl.store(pointer + row * C.dim + channel, tl.sum(by_head, 0, keep_dims=True), inside)
