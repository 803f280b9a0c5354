"""What serves attention on a device, in words for a report. It compiles nothing, so the self-check is still to come."""

from collections.abc import Iterable

import torch

from attnproc.ops.attention import backends
from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.tolerance import choice
from attnproc.runtime.choosing import backends_used
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def served_by(names: Iterable[str]) -> str:
    return ", ".join("torch (not ours)" if name == "torch" else name for name in names)


def _usual_call(device: torch.device, tokens: int = 4096) -> Call:
    """Half precision, many keys and no mask. Every backend takes it where it runs at all."""
    shape = torch.Size([1, tokens, 8, 64])
    return Call(Problem(torch.float16, 64, 64), device, shape, shape)


def foreseen_refusal(settings: Settings) -> str | None:
    """A warning if a backend is named that no device of this machine can run. Nothing is compiled to find out."""
    if (backend := backends.BACKENDS.get(settings.backend)) is None:
        return None
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    refusals = [list(backend.refusals(_usual_call(device))) for device in devices]
    if not all(refusals):
        return None
    cure = 'Every call will raise BackendRefused: pass backend="auto".'
    return f'attnproc cannot run backend="{backend.name}" on this machine: it {"; it ".join(refusals[0])}. {cure}'


def describe(device: torch.device, settings: Settings) -> str:
    backend = _describe_backend(device, settings)
    if not settings.tolerance:
        return backend
    call = _usual_call(device, 2**15)
    family = _willing(call) if settings.backend in ("auto", "fastest") else settings.backend
    if reason := next(choice.refusals(call, family, settings.tolerance), None):
        return f"{backend}\ntolerance {settings.tolerance:g} has no effect: {reason}"
    return (
        f"{backend}\ntolerance {settings.tolerance:g}, in long calls of layers in eval mode. attnproc.measure shows it"
    )


def _willing(call: Call) -> str:
    for name, backend in backends.BACKENDS.items():
        if not [*backend.refusals(call), *backends.passed_over(backend, call)]:
            return name
    return "chunked"


def _describe_backend(device: torch.device, settings: Settings) -> str:
    generation = cards.stand_in(device) if device.type == "cuda" else None
    where = f"backend on {device.type}" + (f", standing in for {generation}" if generation else "")
    if settings.backend == "fastest":
        used = served_by(sorted(backends_used())) or "none"
        return f"{where}: ours or torch's, whichever is faster at a first call. Used so far: {used}"
    if settings.backend != "auto":
        return f"{where}: {served_by([settings.backend])}"
    return f"{where}: {_willing(_usual_call(device))}" + ("" if backends.is_tuned(device) else f". {backends.UNTUNED}")
