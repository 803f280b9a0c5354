"""out = [attended, silu(gate) * value], in one pass over memory and for inference only.

Flux.2's single blocks feed attention and their MLP to one projection. As three torch operators on strided halves,
this step moves twice the bytes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc_kernels.runtime.launch import Pointer, Stride, Variant

VECTOR = 8
_BLOCK = 2048


class Params(NamedTuple):
    attended_width: Stride
    gate_width: Stride
    mlp_stride: Stride
    blocks: int  # in one token's row of the result


@triton.jit
def join_swiglu(attended, mlp, out, params, BLOCK: tl.constexpr):
    token = (tl.program_id(0) // params.blocks).to(tl.int64)
    channels = tl.program_id(0) % params.blocks * BLOCK + tl.arange(0, BLOCK)
    width = params.attended_width + params.gate_width
    copied = channels < params.attended_width
    gated = (channels >= params.attended_width) & (channels < width)
    gates = mlp + token * params.mlp_stride + (channels - params.attended_width)
    gate = tl.load(gates, gated, 0.0).to(tl.float32)
    value = tl.load(gates + params.gate_width, gated, 0.0).to(tl.float32)
    copy = tl.load(attended + token * params.attended_width + channels, copied, 0.0)
    result = tl.where(copied, copy, (gate * tl.sigmoid(gate) * value).to(copy.dtype))
    tl.store(out + token * width + channels, result, channels < width)


def variant(dtype: torch.dtype) -> Variant:
    return Variant(join_swiglu, (Pointer(dtype, VECTOR),) * 3, Params, _BLOCK, VECTOR, warps=8)


def supports(attended: Tensor, mlp: Tensor) -> bool:
    """`attended` is a contiguous [batch, tokens, width]. `mlp` may be a slice of a contiguous tensor's channels."""
    _, tokens, width = attended.shape
    batch_stride, stride, channel_stride = mlp.stride()
    sizes = (width, mlp.shape[2] / 2, stride, mlp.data_ptr() / mlp.itemsize)
    return (
        attended.numel() > 0
        and (mlp.dtype, mlp.shape[:2], channel_stride, batch_stride)
        == (attended.dtype, attended.shape[:2], 1, tokens * stride)
        and not any(size % VECTOR for size in sizes)
    )


def forward(attended: Tensor, mlp: Tensor) -> Tensor:
    batch, tokens, width = attended.shape
    gate_width = mlp.shape[2] // 2
    out = attended.new_empty((batch, tokens, width + gate_width))
    _bind(out.dtype, out.device, batch * tokens, width, gate_width, mlp.stride(1))(attended, mlp, out)
    return out


@functools.lru_cache(maxsize=256)
def _bind(dtype: torch.dtype, device: torch.device, tokens: int, *widths: int) -> Callable[..., None]:
    width, gate_width, stride = map(Stride, widths)
    blocks = triton.cdiv(width + gate_width, _BLOCK)
    return variant(dtype).bind(device, tokens * blocks, Params(width, gate_width, stride, blocks))
