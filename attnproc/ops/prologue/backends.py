"""Run each stream on its kernel if there is one that passed the self-check, and otherwise on the reference.

The backward pass needs only the forward pass's inputs, so either pass can fall back without the other. The first call
with a layout is checked and bound. A later one is a look-up and a launch.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.prologue import probe, reference
from attnproc.ops.prologue.probe import Call
from attnproc.runtime import choosing, triton_support
from attnproc.runtime.choosing import Backend, remembered
from attnproc.runtime.layouts import bind_readable, layout
from attnproc.settings import Settings
from attnproc_kernels.prologue import Form, Stream


def _refusals(call: Call) -> Iterator[str]:
    if reasons := list(triton_support.refusals(call.device, call.form.dtypes[0])):
        yield from reasons
    elif not _launchers(call).supports(call.form):
        yield "needs an even head dim, a token that fits its registers, and nothing in float64"


def _launchers(call: Call) -> Any:
    return import_module("attnproc_kernels.prologue.launchers")


TRITON = Backend("prologue", _refusals, _launchers)


def forward(streams: Sequence[Stream], settings: Settings) -> Tensor:
    x = streams[0].x
    if len(streams) == 1:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        parts: Sequence[Tensor] = (out,)
    else:
        (batch, _, heads, dim), lengths = x.shape, [stream.x.shape[1] for stream in streams]
        out = x.new_empty((batch, sum(lengths), heads, dim))
        parts = out.split_with_sizes(lengths, 1)
    for stream, part in zip(streams, parts, strict=True):
        tensors = *stream.tensors(), part
        if launch := _bound("forward", stream, tensors, settings):
            launch(*tensors)
        else:
            part.copy_(reference.forward(stream))
    return out


def backward(d_out: Tensor, stream: Stream, affine_grad: bool, settings: Settings) -> tuple[Tensor, Tensor | None]:
    tensors = *stream.tensors(), d_out
    if run := _bound("affine backward" if affine_grad else "backward", stream, tensors, settings):
        return run(*tensors)
    return reference.backward(d_out, stream, affine_grad)


def _bound(task: str, stream: Stream, tensors: Sequence[Any], settings: Settings) -> Callable[..., Any] | None:
    """A function of the stream's tensors, and then of the output or its gradient. None where the reference serves."""
    key = task, settings, stream.recipe(), *[x is None or layout(x) for x in tensors]
    if run := remembered.get(key):
        return run
    if not _in_bounds(form := Form.of(stream), stream):
        return None
    choice = choosing.beside_attention(TRITON, Call(form, task, stream.x.device), probe.check, settings)
    if (launchers := choice.kernels) is None:
        return None
    bind = partial(launchers.bind, form, task, stream.norm.eps, stream.norm.gain)
    run = bind_readable(bind, tensors, launchers.readable(form, task, tensors))
    choosing.remember(key, choice, run)
    return run


def _in_bounds(form: Form, stream: Stream) -> bool:
    """Whether the kernel would read only what exists. For anything else the reference broadcasts or raises."""
    x, norm, rope = stream
    shapes: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (norm.weight, (form.norm_width,)),
        (norm.bias, (form.norm_width,)),
    ]
    if rope is not None:
        rows = rope.cos.shape[0]
        if not 0 < rows <= x.shape[1]:
            return False
        shapes += [(rope.cos, form.table_shape(rows)), (rope.sin, form.table_shape(rows))]
    device = x.device
    return x.numel() > 0 and all(t is None or (t.shape == shape and t.device == device) for t, shape in shapes)
