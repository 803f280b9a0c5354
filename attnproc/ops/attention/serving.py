"""What serves attention on a device, in words for a report. It compiles nothing, so the self-check is still to come."""

from collections.abc import Iterable

import torch

from attnproc.ops.attention import backends
from attnproc.ops.attention.arguments import Call
from attnproc.runtime.choosing import backends_used
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def served_by(names: Iterable[str]) -> str:
    return ", ".join("torch (not ours)" if name == "torch" else name for name in names)


def describe(device: torch.device, settings: Settings) -> str:
    """For a model's usual call: half precision, many keys and no mask."""
    generation = cards.stand_in(device) if device.type == "cuda" else None
    where = f"backend on {device.type}" + (f", standing in for {generation}" if generation else "")
    if settings.backend == "fastest":
        used = served_by(sorted(backends_used())) or "none"
        return f"{where}: ours or torch's, whichever is faster at a first call. Used so far: {used}"
    if settings.backend != "auto":
        return f"{where}: {served_by([settings.backend])}"
    shape = torch.Size([1, 4096, 8, 64])
    call = Call(Problem(torch.float16, 64, 64), device, shape, shape)
    willing = (
        name
        for name, backend in backends.BACKENDS.items()
        if not [*backend.refusals(call), *backends.passed_over(backend, call)]
    )
    return f"{where}: {next(willing, 'chunked')}" + ("" if backends.is_tuned(device) else f". {backends.UNTUNED}")
