"""The prologue in plain PyTorch: the specification of its kernels, and the fallback.

Everything is computed in float32 or wider and rounded once.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc_kernels.prologue import Norm, Rope, Stream


def join(streams: Sequence[Stream]) -> Tensor:
    parts = [forward(stream) for stream in streams]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def forward(stream: Stream) -> Tensor:
    x, norm, rope = stream
    if norm.kind == "none" and rope is None:
        return x
    y = x.to(wide_dtype(x))
    if norm.kind != "none":
        y, _ = _standardize(y, norm)
        if norm.weight is not None:
            y = y * norm.weight
        if norm.bias is not None:
            y = y + norm.bias
        y = (y if norm.gain == 1 else y * norm.gain).reshape(x.shape)
    if rope is not None:
        cos, sin = _tables(rope, y)
        y = torch.addcmul(_quarter_turn(y, rope.split) * sin, y, cos)
    return y.to(x.dtype)


def backward(d_out: Tensor, stream: Stream, affine_grad: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient of a normed stream's x and, if asked for, those of the weight and any bias as a tensor's rows."""
    x, norm, rope = stream
    dy = d_out.to(wide_dtype(x)) * norm.gain
    if rope is not None:
        cos, sin = _tables(rope, dy)
        dy = dy * cos - _quarter_turn(dy * sin, rope.split)
    unit, inverse_rms = _standardize(x.to(wide_dtype(x)), norm)
    dy = dy.reshape(unit.shape)
    d_affine = None
    if affine_grad:
        terms = [dy * unit] if norm.bias is None else [dy * unit, dy]
        d_affine = torch.stack([term.reshape(-1, term.shape[-1]).sum(0) for term in terms])
    if norm.weight is not None:
        dy = dy * norm.weight
    dx = dy - unit * (dy * unit).mean(-1, keepdim=True)
    if norm.kind == "layer":
        dx = dx - dy.mean(-1, keepdim=True)
    return (dx * inverse_rms).reshape(x.shape).to(x.dtype).contiguous(), d_affine


def table_gradients(d_out: Tensor, stream: Stream) -> tuple[Tensor, Tensor]:
    """Of a rotated stream's cos and sin. No kernel computes them."""
    assert stream.rope is not None
    cos, sin, *pairing = stream.rope
    return torch.func.vjp(lambda c, s: forward(stream._replace(rope=Rope(c, s, *pairing))), cos, sin)[1](d_out)


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _standardize(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """x with a mean square of one along the last axis, which is what the norm spans, and the factor that did it."""
    if norm.across_heads:
        x = x.flatten(2)
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    inverse_rms = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    return x * inverse_rms, inverse_rms


def _tables(rope: Rope, x: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin for every token and channel of x, as [tokens, 1 or heads, dim]."""
    cos, sin = rope.cos.to(x.dtype), rope.sin.to(x.dtype)
    if rope.split:
        cos, sin = torch.cat([cos, cos], 2), torch.cat([sin, sin], 2)
    elif rope.pairwise:
        cos, sin = cos[:, None, 0::2].repeat_interleave(2, 2), sin[:, None, 1::2].repeat_interleave(2, 2)
    else:
        cos, sin = cos[:, None], sin[:, None]
    unrotated = (0, 0, 0, 0, x.shape[1] - cos.shape[0], 0)
    return F.pad(cos, unrotated, value=1.0), F.pad(sin, unrotated)


def _quarter_turn(x: Tensor, split: bool) -> Tensor:
    if split:
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)
    even, odd = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2).unbind(-1)  # `is_grads_batched` has no `unflatten`.
    return torch.stack([-odd, even], -1).reshape(x.shape)
