"""The prologue's part of the self-check."""

from typing import Any, NamedTuple

import torch

from attnproc.ops.prologue import reference
from attnproc.runtime.selfcheck import compare, generator
from attnproc_kernels.prologue import Form, Norm, Rope, Stream


class Call(NamedTuple):
    form: Form
    task: str  # "forward", "backward" or "affine backward"
    device: torch.device

    def __str__(self) -> str:
        return str(self.form)


def check(launchers: Any, call: Call) -> None:
    """Compare with the reference on the CPU: a ragged length, some tokens unrotated, a mean, a large eps, a gain."""
    form, task, device = call
    random, dtype = generator(), form.dtypes[0]
    shape, width, table = (2, 11, form.heads, form.dim), (form.norm_width,), form.table_shape(8)
    x, weight, bias, cos, sin, d_out = (
        None if kind is None else (torch.randn(size, generator=random, dtype=torch.float32, device="cpu") + 1).to(kind)
        for size, kind in zip((shape, width, width, table, table, shape), (*form.dtypes, dtype), strict=True)
    )

    def moved(*where: Any) -> tuple[Stream, Any]:
        to: list = [t if t is None else t.to(*where) for t in (x, weight, bias, cos, sin, d_out)]
        rope = None if cos is None else Rope(to[3], to[4], form.pairwise, form.split)
        return Stream(to[0], Norm(form.kind, 0.25, form.across_heads, to[1], to[2], 0.75), rope), to[5]

    (stream, d_out_there), (exact, exact_d_out) = moved(device), moved(torch.float32)

    def run(last: Any) -> Any:
        tensors = *stream.tensors(), last
        return launchers.bind(form, task, stream.norm.eps, stream.norm.gain, *tensors)(*tensors)

    if task == "forward":
        out = stream.x.new_zeros((2, 12, form.heads, form.dim))[:, 1:]
        run(out)
        compare("normed output", out, reference.forward(exact), dtype)
    else:
        results = run(d_out_there)
        expected = reference.backward(exact_d_out, exact, task == "affine backward")
        for result, wanted in zip(results, expected, strict=True):
            if wanted is not None:
                compare("norm's gradient", result, wanted, dtype)
