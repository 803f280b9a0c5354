"""Run each stream on its kernel if there is one that passed the self-check, and otherwise on the reference.

The backward pass needs only the forward pass's inputs, so either pass can fall back without the other.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from attnproc.ops.prologue import probe, reference
from attnproc.ops.prologue.probe import Call
from attnproc.runtime import triton_support
from attnproc.runtime.choosing import Backend, kernels_beside_attention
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
    batch, _, heads, dim = streams[0].x.shape
    lengths = [stream.x.shape[1] for stream in streams]
    out = streams[0].x.new_empty((batch, sum(lengths), heads, dim))
    for stream, part in zip(streams, out.split_with_sizes(lengths, 1) if len(streams) > 1 else [out], strict=True):
        form = Form.of(stream)
        if launchers := _vetted_launchers(form, stream, "forward", settings):
            launchers.forward(form, stream, part)
        else:
            part.copy_(reference.forward(stream))
    return out


def backward(d_out: Tensor, stream: Stream, affine_grad: bool, settings: Settings) -> tuple[Tensor, Tensor | None]:
    form = Form.of(stream)
    if launchers := _vetted_launchers(form, stream, "affine backward" if affine_grad else "backward", settings):
        return launchers.backward(form, d_out, stream, affine_grad)
    return reference.backward(d_out, stream, affine_grad)


def _vetted_launchers(form: Form, stream: Stream, task: str, settings: Settings) -> Any:
    if not _in_bounds(form, stream):
        return None
    return kernels_beside_attention(TRITON, Call(form, task, stream.x.device), probe.check, settings)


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
