"""What serves attention on a device, in words for a report. It compiles nothing, so the self-check is still to come."""

import os
from collections.abc import Iterable

import torch

from attnproc.ops.attention import backends, torch_kernels
from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.tolerance import choice
from attnproc.runtime import installation, triton_support
from attnproc.runtime.choosing import backends_used
from attnproc.settings import Settings
from attnproc_kernels.attention.mma import tuning as mma_tuning
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards

_BLACKWELL = 100


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def served_by(names: Iterable[str]) -> str:
    return ", ".join("torch (not ours)" if name == "torch" else name for name in names)


def _usual_call(device: torch.device, tokens: int = 4096) -> Call:
    """Half precision, many keys and no mask. Every backend takes it where it runs at all."""
    shape = torch.Size([1, tokens, 8, 64])
    return Call(Problem(torch.float16, 64, 64), device, shape, shape)


def forewarning(settings: Settings) -> str | None:
    """What whoever patches with these settings should hear at once. Asking compiles nothing and starts no CUDA."""
    return _foreseen_slowdown() if settings.backend == "auto" else _foreseen_refusal(settings)


def _foreseen_slowdown() -> str | None:
    """Stock attention has kernels for the tensor cores of a B200 and its relatives, and we have none."""
    found = installation.architectures() if torch.backends.cuda.is_built() else ()
    if not found or os.environ.get(cards.VARIABLE):
        return None
    if any(architecture < _BLACKWELL or architecture in mma_tuning.TABLES for architecture in found):
        return None
    return (
        f"attnproc is probably slower than stock attention on this card (sm{found[0]}), for which it has only its "
        "portable kernels. Their forward pass runs at 0.7 to 0.9 times cuDNN's speed on an H200. "
        'Pass backend="fastest", which also tries torch\'s kernels and keeps the fastest.'
    )


def _foreseen_refusal(settings: Settings) -> str | None:
    """If a backend is named that no device of this machine can run."""
    if (backend := backends.BACKENDS.get(settings.backend)) is None:
        return None
    if torch.cuda.device_count() and not torch.cuda.is_initialized():
        return None  # A backend would ask CUDA about the card. The first call gives its reasons.
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    refusals = [list(backend.refusals(_usual_call(device))) for device in devices]
    if not all(refusals):
        return None
    cure = 'Every call will raise BackendRefused: pass backend="auto".'
    return f'attnproc cannot run backend="{backend.name}" on this machine: it {"; it ".join(refusals[0])}. {cure}'


def describe(device: torch.device, settings: Settings) -> str:
    lines = _describe_backend(device, settings), _describe_tolerance(device, settings), to_install(device)
    return "\n".join(filter(None, lines))


def to_install(device: torch.device) -> str | None:
    """What keeps the machine's card from torch or from our kernels, if an installation would cure it."""
    if wrong_torch := installation.wrong_torch(device):
        return wrong_torch
    has_kernels = device.type == "cuda" and (cards.architecture(device) or backends.TURING) >= backends.TURING
    return f"every kernel of attnproc's {absence}" if has_kernels and (absence := triton_support.absence()) else None


def _describe_tolerance(device: torch.device, settings: Settings) -> str | None:
    if not settings.tolerance:
        return None
    call = _usual_call(device, 2**15)
    family = _willing(call) if settings.backend in ("auto", "fastest") else settings.backend
    if reason := next(choice.refusals(call, family, settings.tolerance), None):
        return f"tolerance {settings.tolerance:g} has no effect: {reason}"
    return f"tolerance {settings.tolerance:g}, in long calls of layers in eval mode. attnproc.measure shows it"


def _willing(call: Call) -> str:
    for name, backend in backends.BACKENDS.items():
        if not [*backend.refusals(call), *backends.passed_over(backend, call)]:
            return name
    return "chunked"


def _describe_backend(device: torch.device, settings: Settings) -> str:
    generation = cards.emulated(device) if device.type == "cuda" else None
    where = f"backend on {device.type}" + (f", emulating {generation}" if generation else "")
    if settings.backend == "fastest":
        used = served_by(sorted(backends_used())) or "none"
        return f"{where}: ours or torch's, whichever is faster at a first call. Used so far: {used}"
    if settings.backend != "auto":
        return f"{where}: {served_by([settings.backend])}"
    if not torch_kernels.stock_kernels(device):
        return f"{where}: chunked, which is probably slower than stock attention"
    return f"{where}: {_willing(_usual_call(device))}" + ("" if backends.is_tuned(device) else f". {backends.UNTUNED}")
