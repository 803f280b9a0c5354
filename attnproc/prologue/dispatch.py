"""Run each stream on its kernel if there is one that passed the self-check, and otherwise on the specification.

The backward pass needs only the forward pass's inputs, so either pass can fall back without the other.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnproc import backends, selfcheck
from attnproc.prologue import spec
from attnproc_kernels.prologue import Form, Norm, Rope, Stream


def forward(streams: Sequence[Stream], backend: str) -> Tensor:
    batch, _, heads, dim = streams[0].x.shape
    lengths = [stream.x.shape[1] for stream in streams]
    out = streams[0].x.new_empty((batch, sum(lengths), heads, dim))
    for stream, part in zip(streams, out.split_with_sizes(lengths, 1) if len(streams) > 1 else [out], strict=True):
        form = Form.of(stream)
        if launchers := _vetted_launchers(form, stream, "forward", backend):
            launchers.forward(form, stream, part)
        else:
            part.copy_(spec.forward(stream))
    return out


def backward(d_out: Tensor, stream: Stream, affine_grad: bool, backend: str) -> tuple[Tensor, Tensor | None]:
    form = Form.of(stream)
    if launchers := _vetted_launchers(form, stream, "affine backward" if affine_grad else "backward", backend):
        return launchers.backward(form, d_out, stream, affine_grad)
    return spec.backward(d_out, stream, affine_grad)


def _vetted_launchers(form: Form, stream: Stream, task: str, backend: str) -> Any:
    device = stream.x.device
    launchers, name = _launchers(form, device, backend)
    if launchers is None or not _in_bounds(form, stream):
        return None
    check = functools.partial(_check, launchers, form, task, device)
    return launchers if selfcheck.vet((form, task, device), name, device, check) is None else None


@functools.cache
def _launchers(form: Form, device: torch.device, backend: str) -> tuple[Any, str]:
    """The module that launches this form's kernels, or None, and what a warning calls them."""
    if not backends.runs_triton(backend, device, form.dtypes[0]):
        return None, ""
    from attnproc_kernels.prologue import launchers

    return launchers if launchers.supports(form) else None, f"the prologue kernel for {form}"


def _in_bounds(form: Form, stream: Stream) -> bool:
    """Whether the kernel would read only what exists. For anything else the specification broadcasts or raises."""
    x, norm, rope = stream
    shapes: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (norm.weight, (form.norm_width,)),
        (norm.bias, (form.norm_width,)),
    ]
    if rope is not None:
        rows = rope.cos.shape[0]
        if not 0 < rows <= x.shape[1]:
            return False
        shapes += [(rope.cos, (rows, form.dim)), (rope.sin, (rows, form.dim))]
    device = x.device
    return x.numel() > 0 and all(t is None or (t.shape == shape and t.device == device) for t, shape in shapes)


def _check(launchers: Any, form: Form, task: str, device: torch.device) -> None:
    """Compare with the specification on the CPU: a ragged length, some tokens unrotated, a mean and a large eps."""
    random, dtype = selfcheck.generator(), form.dtypes[0]
    shape, width, table = (2, 11, form.heads, form.dim), (form.norm_width,), (8, form.dim)
    x, weight, bias, cos, sin, d_out = (
        None if kind is None else (torch.randn(size, generator=random, dtype=torch.float32, device="cpu") + 1).to(kind)
        for size, kind in zip((shape, width, width, table, table, shape), (*form.dtypes, dtype), strict=True)
    )

    def moved(*where: Any) -> tuple[Stream, Any]:
        to: list = [t if t is None else t.to(*where) for t in (x, weight, bias, cos, sin, d_out)]
        rope = None if cos is None else Rope(to[3], to[4], form.pairwise)
        return Stream(to[0], Norm(form.kind, 0.25, form.across_heads, to[1], to[2]), rope), to[5]

    (stream, d_out_there), (exact, exact_d_out) = moved(device), moved(torch.float32)
    if task == "forward":
        out = stream.x.new_zeros((2, 12, form.heads, form.dim))[:, 1:]
        launchers.forward(form, stream, out)
        selfcheck.compare("normed output", out, spec.forward(exact), dtype)
    else:
        results = launchers.backward(form, d_out_there, stream, task == "affine backward")
        references = spec.backward(exact_d_out, exact, task == "affine backward")
        for result, reference in zip(results, references, strict=True):
            if reference is not None:
                selfcheck.compare("norm's gradient", result, reference, dtype)
