"""The prologue for autograd and torch.compile: two operators, and a cheaper Function for eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.prologue import backends, reference
from attnproc.runtime import torch_private
from attnproc.runtime.interception import is_plain
from attnproc.runtime.tangents import may_carry_tangents, register_decomposition
from attnproc.settings import Settings
from attnproc_kernels.prologue import Form, Norm, Rope, Stream

_PER_STREAM = 5


def flatten(streams: Sequence[Stream]) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The tensors that exist, and the other arguments that describe streams of one recipe to an operator.

    A list with None in it would be simpler, but an operator's autograd silently ignores every tensor in such a list.
    """
    slots = [tensor for stream in streams for tensor in stream.tensors()]
    present = [tensor is not None for tensor in slots]
    return [tensor for tensor in slots if tensor is not None], (present, *streams[0].recipe())


def _unflatten(
    tensors: Sequence[Tensor],
    present: list[bool],
    kind: str,
    eps: float,
    across_heads: bool,
    pairwise: bool,
    gain: float = 1.0,
    split: bool = False,
) -> list[Stream]:
    remaining = iter(tensors)
    slots: list[Any] = [next(remaining) if there else None for there in present]
    return [
        Stream(
            x,
            Norm(kind, eps, across_heads, weight, bias, gain),
            None if cos is None else Rope(cos, sin, pairwise, split),
        )
        for x, weight, bias, cos, sin in (slots[i : i + _PER_STREAM] for i in range(0, len(slots), _PER_STREAM))
    ]


@torch.library.custom_op("attnproc::prologue", mutates_args=())
def prologue(
    tensors: list[Tensor],
    backend: str,
    present: list[bool],
    kind: str,
    eps: float,
    across_heads: bool,
    pairwise: bool,
    gain: float = 1.0,
    split: bool = False,
) -> Tensor:
    streams = _unflatten(tensors, present, kind, eps, across_heads, pairwise, gain, split)
    return backends.forward(streams, Settings(backend))


@prologue.register_fake
def _(tensors: list[Tensor], backend: str, *description: Any) -> Tensor:
    batch, _, heads, dim = tensors[0].shape
    tokens = sum(stream.x.shape[1] for stream in _unflatten(tensors, *description))
    return tensors[0].new_empty((batch, tokens, heads, dim))


@torch.library.custom_op("attnproc::prologue_backward", mutates_args=())
def prologue_backward(
    d_out: Tensor,
    affine_grad: bool,
    tensors: list[Tensor],
    backend: str,
    present: list[bool],
    kind: str,
    eps: float,
    across_heads: bool,
    pairwise: bool,
    gain: float = 1.0,
    split: bool = False,
) -> tuple[Tensor, Tensor]:
    """For one stream. The second result is empty unless `affine_grad`."""
    (stream,) = _unflatten(tensors, present, kind, eps, across_heads, pairwise, gain, split)
    dx, d_affine = backends.backward(d_out, stream, affine_grad, Settings(backend))
    return dx, dx.new_empty(0, dtype=reference.wide_dtype(dx)) if d_affine is None else d_affine


@prologue_backward.register_fake
def _(d_out: Tensor, affine_grad: bool, tensors: list[Tensor], backend: str, *description: Any) -> tuple[Tensor, ...]:
    (stream,) = _unflatten(tensors, *description)
    shape = (1 if stream.norm.bias is None else 2, Form.of(stream).norm_width) if affine_grad else (0,)
    return d_out.new_empty(d_out.shape), d_out.new_empty(shape, dtype=reference.wide_dtype(d_out))


def _save(ctx: Any, tensors: Sequence[Tensor], settings: Settings, *description: Any) -> None:
    """Only the inputs: the norm's statistics cost less to recompute than to read."""
    ctx.save_for_backward(*tensors)
    ctx.settings, ctx.description = settings, description


def _gradients(ctx: Any, d_out: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    """One for each of the flattened tensors."""
    streams = _unflatten(ctx.saved_tensors, *ctx.description)
    d_parts = d_out.split_with_sizes([stream.x.shape[1] for stream in streams], 1) if len(streams) > 1 else (d_out,)
    needs_the_reference, present = _needs_the_reference(d_out), ctx.description[0]
    gradients: list[Tensor | None] = []
    for index, (stream, d_part) in enumerate(zip(streams, d_parts, strict=True)):
        count = sum(present[index * _PER_STREAM : (index + 1) * _PER_STREAM])
        wanted = needed[len(gradients) : len(gradients) + count]
        tables = 0 if stream.rope is None else 2
        affine_grad = any(wanted[1 : count - tables])
        if needs_the_reference:
            dx, d_affine = reference.backward(d_part, stream, affine_grad)
        elif is_plain(d_part):
            dx, d_affine = backends.backward(d_part, stream, affine_grad, ctx.settings)
        else:
            tensors, description = flatten([stream])
            dx, d_affine = prologue_backward(d_part, affine_grad, tensors, ctx.settings.backend, *description)
        found = [dx, *d_affine.unbind()] if affine_grad and d_affine is not None else [dx]
        gradients += [*found, *[None] * (count - len(found))]
        if tables and any(wanted[-tables:]):  # They were constants when the call was traced.
            gradients[-tables:] = reference.table_gradients(d_part, stream)
    return gradients


def _needs_the_reference(d_out: Tensor) -> bool:
    """Whether this pass will be differentiated in its turn, in either mode, or is mapped over many gradients."""
    return bool(
        torch.is_grad_enabled()
        or torch_private.may_be_transforming()
        or torch_private.may_be_batched_gradient(d_out)
        or may_carry_tangents(d_out)
    )


prologue.register_autograd(
    lambda ctx, d_out: (_gradients(ctx, d_out, ctx.needs_input_grad[0]), *[None] * (len(ctx.needs_input_grad) - 1)),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], Settings(inputs[1]), *inputs[2:]),
)
register_decomposition("prologue", prologue, lambda tensors, _, *rest: reference.join(_unflatten(tensors, *rest)))


class EagerPrologue(torch.autograd.Function):
    """`prologue` without the dispatcher, which would take more host time than the launches do."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, streams: Sequence[Stream], description: Any, *tensors: Tensor) -> Tensor:
        _save(ctx, tensors, settings, *description)
        return backends.forward(streams, settings)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, d_out, ctx.needs_input_grad[3:])
