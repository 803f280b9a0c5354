"""Random streams, and the prologue's results for them by our code and by autograd over torch's own norms."""

import torch
import torch.nn.functional as F

from attnproc.ops.prologue.function import prologue
from attnproc.settings import Settings
from attnproc_kernels.prologue import Norm, Rope, Stream


def stream(
    device,
    dtype=torch.float32,
    shape=(2, 13, 3, 16),
    kind="rms",
    across_heads=False,
    affine=True,
    rotated=None,
    pairwise=False,
    weight_dtype=None,
    table_dtype=torch.float32,
    gain=1.0,
    split=False,
):
    """`rotated` is the number of tokens that the tables cover: all unless given, and with 0 there are no tables."""
    _, tokens, heads, dim = shape
    width = heads * dim if across_heads else dim

    def parameter():
        return (1 + 0.5 * torch.randn(width)).to(device, weight_dtype or dtype).requires_grad_()

    x = (0.5 + 2 * torch.randn(shape)).to(device, dtype).requires_grad_()
    weight, bias = parameter() if affine else None, parameter() if affine and kind == "layer" else None
    angles = 7 * torch.rand(tokens if rotated is None else rotated, *((heads, dim // 2) if split else (dim,)))
    tables = (table.to(device, table_dtype) for table in (angles.cos(), angles.sin()))
    norm = Norm(kind, 1e-2, across_heads, weight, bias, gain)
    return Stream(x, norm, None if rotated == 0 else Rope(*tables, pairwise, split))


def trainable(streams):
    return [t for s in streams for t in s.tensors() if t is not None and t.requires_grad]


def ours(streams, d_out, backend="triton"):
    out = prologue(*streams, settings=Settings(backend))
    return out, *torch.autograd.grad(out, trainable(streams), d_out)


def exact(streams, d_out):
    out = torch.cat([_exact_forward(*s) for s in streams], 1)
    return out, *torch.autograd.grad(out, trainable(streams), d_out.double())


def _exact_forward(x, norm, rope):
    y = x.double().flatten(2) if norm.across_heads else x.double()
    y = (F.layer_norm if norm.kind == "layer" else F.rms_norm)(y, y.shape[-1:], eps=norm.eps)
    y = y if norm.weight is None else y * norm.weight.double()
    y = (y if norm.bias is None else y + norm.bias.double()).reshape(x.shape) * norm.gain
    if rope is None:
        return y
    still, moving = y.split([x.shape[1] - len(rope.cos), len(rope.cos)], 1)
    if rope.split:
        turned = torch.complex(*moving.chunk(2, -1)) * torch.complex(rope.cos.double(), rope.sin.double())
        return torch.cat([still, torch.cat([turned.real, turned.imag], -1)], 1)
    a, b = moving[..., 0::2], moving[..., 1::2]
    cos, sin = rope.cos.double()[:, None], rope.sin.double()[:, None]
    first = a * cos[..., 0::2] - b * (sin[..., 1::2] if rope.pairwise else sin[..., 0::2])
    second = a * sin[..., 1::2] + b * (cos[..., 0::2] if rope.pairwise else cos[..., 1::2])
    return torch.cat([still, torch.stack([first, second], -1).flatten(3)], 1)


def incoming(streams):
    return torch.randn_like(torch.cat([s.x for s in streams], 1))


def assert_exact_to_rounding(streams, d_out=None, backend="triton"):
    """Each result is rounded once, so it is within one step of its dtype, plus float32's error in the sums."""
    d_out = incoming(streams) if d_out is None else d_out
    for result, reference in zip(ours(streams, d_out, backend), exact(streams, d_out), strict=True):
        rtol, atol = torch.finfo(result.dtype).eps, 4e-6 * (reference.abs().max().item() if reference.numel() else 0)
        torch.testing.assert_close(result.double(), reference.double(), rtol=rtol, atol=atol)
