"""What serves attention on a device, in words for a report. It compiles nothing, so the self-check is still to come."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from attnproc.ops.attention import backends, torch_kernels
from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.foresight import ExpectedCall
from attnproc.ops.attention.tolerance import choice
from attnproc.runtime import installation, triton_support
from attnproc.runtime.choosing import backends_used
from attnproc.settings import Settings
from attnproc_kernels.attention.mma import tuning as mma_tuning
from attnproc_kernels.runtime import cards

_BLACKWELL = 100


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def served_by(names: Iterable[str]) -> str:
    return ", ".join("torch (not ours)" if name == "torch" else name for name in names)


class ExpectedCalls(NamedTuple):
    """One layer's usual call, and those that its input may bring instead, each with its occasion."""

    usual: ExpectedCall = ExpectedCall()
    others: tuple[tuple[str, ExpectedCall], ...] = ()


Layers = Mapping[str, Mapping[ExpectedCalls | None, int]]
"""For each component, how many layers make which calls. None stands for calls that cannot be foreseen."""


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
        "portable kernels. Their forward pass runs at 0.7 to 0.9 times cuDNN's speed on an H100. "
        'Pass backend="fastest", which also tries torch\'s kernels and keeps the fastest.'
    )


def _foreseen_refusal(settings: Settings) -> str | None:
    """If a backend is named that no device of this machine can run."""
    if (backend := backends.BACKENDS.get(settings.backend)) is None:
        return None
    if torch.cuda.device_count() and not torch.cuda.is_initialized():
        return None  # A backend would ask CUDA about the card. The first call gives its reasons.
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    refusals = [list(backend.refusals(ExpectedCall().on(device))) for device in devices]
    if not all(refusals):
        return None
    cure = 'Every call will raise BackendRefused: pass backend="auto".'
    return f'attnproc cannot run backend="{backend.name}" on this machine: it {"; it ".join(refusals[0])}. {cure}'


def describe(device: torch.device, settings: Settings, layers: Layers | None = None) -> str:
    """Without `layers`, it speaks of a long call in half precision."""
    layers = layers or {"": {ExpectedCalls(): 1}}
    lines = _describe_backend(device, settings, layers), _describe_tolerance(device, settings, layers)
    return "\n".join(filter(None, [*lines, to_install(device)]))


def to_install(device: torch.device) -> str | None:
    """What keeps the machine's card from torch or from our kernels, if an installation would cure it."""
    if wrong_torch := installation.wrong_torch(device):
        return wrong_torch
    has_kernels = device.type == "cuda" and (cards.architecture(device) or backends.TURING) >= backends.TURING
    return f"every kernel of attnproc's {absence}" if has_kernels and (absence := triton_support.absence()) else None


def _describe_tolerance(device: torch.device, settings: Settings, layers: Layers) -> str | None:
    if not settings.tolerance:
        return None

    def refusal(expected: ExpectedCall) -> str | None:
        call = expected._replace(queries=2**15, keys=2**15, dropout=False, training=False).on(device)
        family = _willing(call) if settings.backend in ("auto", "fastest") else settings.backend
        return next(choice.refusals(call, family, settings.tolerance), None)

    reasons: Counter[str | None] = Counter()
    for counts in layers.values():
        for calls, count in counts.items():
            reasons[refusal(calls.usual if calls else ExpectedCall())] += count
    if None not in reasons:
        return f"tolerance {settings.tolerance:g} has no effect: {reasons.most_common()[0][0]}"
    return f"tolerance {settings.tolerance:g}, in long calls of layers in eval mode. attnproc.measure shows it"


def _willing(call: Call) -> str:
    return backend.name if (backend := backends.first_willing(call)) else "chunked"


def _describe_backend(device: torch.device, settings: Settings, layers: Layers) -> str:
    generation = cards.emulated(device) if device.type == "cuda" else None
    where = f"backend on {device.type}" + (f", emulating {generation}" if generation else "")
    if settings.backend == "fastest":
        used = served_by(sorted(backends_used())) or "none"
        return f"{where}: ours or torch's, whichever is faster at a first call. Used so far: {used}"
    if settings.backend != "auto":
        return "\n".join([f"{where}: {served_by([settings.backend])}", *_refused(device, settings.backend, layers)])
    if not torch_kernels.stock_kernels(device):
        return f"{where}: chunked, which is probably slower than stock attention"
    names, details = _backends_of(device, layers)
    untuned = "" if backends.is_tuned(device) else f". {backends.UNTUNED}"
    return "\n".join([f"{where}: {', '.join(names)}{untuned}", *details])


def _backends_of(device: torch.device, layers: Layers) -> tuple[list[str], list[str]]:
    """Those of the usual calls, the commonest first. Unless one serves every call, also a line a kind of layer."""
    usual: Counter[str] = Counter()
    lines: Counter[tuple[str, str]] = Counter()
    varies = False
    for component, counts in layers.items():
        for calls, count in counts.items():
            if calls is None:
                # Where not even the default call gets a kernel, none does.
                name = "chunked" if _willing(ExpectedCall().on(device)) == "chunked" else "unknown"
                words, exceptions = f"{name} (the head dim could not be read)", []
            else:
                name = _willing(calls.usual.on(device))
                others = ((occasion, _willing(call.on(device))) for occasion, call in calls.others)
                exceptions = [f"{other} {occasion}" for occasion, other in others if other != name]
                words = f"{name} ({calls.usual})"
            usual[name] += count
            lines[component, "; ".join([words, *exceptions])] += count
            varies |= bool(exceptions) or name == "unknown"
    details = [f"  {component}: {count} on {words}" for (component, words), count in lines.items()]
    return [name for name, _ in usual.most_common()], details if varies or len(usual) > 1 else []


def _refused(device: torch.device, name: str, layers: Layers) -> list[str]:
    """A line for the layers whose calls a named backend will not take, by the reason."""
    if (backend := backends.BACKENDS.get(name)) is None:
        return []
    lines: Counter[tuple[str, str]] = Counter()
    for component, counts in layers.items():
        for calls, count in counts.items():
            for occasion, call in [("", calls.usual), *calls.others] if calls else []:
                if reason := next(iter(backend.refusals(call.on(device))), None):
                    lines[component, f"{f'refused {occasion}'.rstrip()}: it {reason}"] += count
                    break
    return [f"  {component}: {count} {words}" for (component, words), count in lines.items()]
