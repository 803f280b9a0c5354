"""The prologue for autograd and torch.compile: two operators, and a cheaper Function for eager calls.

Both take streams flattened into five tensors each, in the order of `Stream.tensors()`, and their shared settings.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnproc.functional import is_plain
from attnproc.prologue import dispatch, spec
from attnproc_kernels.prologue import Form, Norm, Rope, Stream

_PER_STREAM = 5


def settings(stream: Stream) -> tuple[str, float, bool, bool]:
    _, norm, rope = stream
    return norm.kind, norm.eps, norm.across_heads, rope is not None and rope.pairwise


def _streams(tensors: Sequence[Any], kind: str, eps: float, across_heads: bool, pairwise: bool) -> list[Stream]:
    groups = (tensors[start : start + _PER_STREAM] for start in range(0, len(tensors), _PER_STREAM))
    return [
        Stream(x, Norm(kind, eps, across_heads, weight, bias), None if cos is None else Rope(cos, sin, pairwise))
        for x, weight, bias, cos, sin in groups
    ]


@torch.library.custom_op("attnproc::prologue", mutates_args=())
def prologue(
    tensors: list[Tensor | None], kind: str, eps: float, across_heads: bool, pairwise: bool, backend: str
) -> Tensor:
    return dispatch.forward(_streams(tensors, kind, eps, across_heads, pairwise), backend)


@prologue.register_fake
def _(tensors: list[Tensor], *_: Any) -> Tensor:
    batch, _tokens, heads, dim = tensors[0].shape
    return tensors[0].new_empty((batch, sum(x.shape[1] for x in tensors[::_PER_STREAM]), heads, dim))


@torch.library.custom_op("attnproc::prologue_backward", mutates_args=())
def prologue_backward(
    d_out: Tensor,
    affine_grad: bool,
    tensors: list[Tensor | None],
    kind: str,
    eps: float,
    across_heads: bool,
    pairwise: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """For one stream. The second result is empty unless `affine_grad`."""
    (stream,) = _streams(tensors, kind, eps, across_heads, pairwise)
    dx, d_affine = dispatch.backward(d_out, stream, affine_grad, backend)
    return dx, dx.new_empty(0, dtype=spec.wide_dtype(dx)) if d_affine is None else d_affine


@prologue_backward.register_fake
def _(d_out: Tensor, affine_grad: bool, tensors: list[Tensor], *options: Any) -> tuple[Tensor, Tensor]:
    (stream,) = _streams(tensors, *options[:-1])
    shape = (1 if stream.norm.bias is None else 2, Form.of(stream).norm_width) if affine_grad else (0,)
    return d_out.new_empty(d_out.shape), d_out.new_empty(shape, dtype=spec.wide_dtype(d_out))


def _save(ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> None:
    """Only the inputs: the norm's statistics cost less to recompute than to read."""
    ctx.save_for_backward(*tensors)
    ctx.options = options
    ctx.needs = [tensor is not None and tensor.requires_grad for tensor in tensors]


def _gradients(ctx: Any, d_out: Tensor) -> list[Tensor | None]:
    *shared, backend = ctx.options
    streams = _streams(ctx.saved_tensors, *shared)
    d_outs = d_out.split_with_sizes([stream.x.shape[1] for stream in streams], 1)
    gradients: list[Tensor | None] = [None] * len(ctx.needs)
    for start, stream, d_part in zip(range(0, len(gradients), _PER_STREAM), streams, d_outs, strict=True):
        needs_x, needs_weight, needs_bias = ctx.needs[start : start + 3]
        affine_grad = needs_weight or needs_bias
        if not (needs_x or affine_grad):
            continue
        if torch.is_grad_enabled():  # This pass will be differentiated in its turn, which the specification can be.
            dx, d_affine = spec.backward(d_part, stream, affine_grad)
        elif is_plain(d_part):
            dx, d_affine = dispatch.backward(d_part, stream, affine_grad, backend)
        else:
            dx, d_affine = prologue_backward(d_part, affine_grad, list(stream.tensors()), *ctx.options)
        gradients[start] = dx if needs_x else None
        if d_affine is not None:
            gradients[start + 1] = d_affine[0] if needs_weight else None
            gradients[start + 2] = d_affine[1] if needs_bias else None
    return gradients


prologue.register_autograd(
    lambda ctx, d_out: (_gradients(ctx, d_out), *[None] * len(ctx.options)),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1:]),
)


class EagerPrologue(torch.autograd.Function):
    """`prologue` without the dispatcher, which would take more host time than the launches do."""

    @staticmethod
    def forward(ctx: Any, options: tuple, *tensors: Tensor | None) -> Tensor:
        _save(ctx, tensors, options)
        return dispatch.forward(_streams(tensors, *options[:-1]), options[-1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, d_out)
