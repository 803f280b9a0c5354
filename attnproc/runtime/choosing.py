"""Choose a call's backend, and remember the choice. Every operation does that here, each with its own backends."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from attnproc.runtime import autotune, isolation, selfcheck, triton_support, warnings
from attnproc.settings import Settings

# Every new length is a new entry. Making one again takes well under a millisecond.
_MAX_REMEMBERED = 4096


class _Used(set[str]):
    def add(self, name: str) -> None:
        if not isolation.is_checking():  # The calls of a check are not the program's.
            super().add(name)


remembered: dict[Hashable, Any] = {}
"""What an operation made of each choice. A warm call reads this directly, and only `remember` writes it."""
used = _Used()
_kernels: dict[Hashable, Any] = {}


class Call(Protocol):
    """One call of an operation, without its data. Messages name it by `str`."""

    @property
    def device(self) -> torch.device: ...

    def __hash__(self) -> int: ...


CallT = TypeVar("CallT", bound=Call)
Probe = Callable[[Any, CallT], None]
"""Runs kernels on a small input of the call's kind, and raises unless they agree with the operation's reference."""


@dataclass(frozen=True)
class Backend(Generic[CallT]):
    """One family of kernels for one operation."""

    name: str
    refusals: Callable[[CallT], Iterable[str]]  # From facts that are known before anything compiles.
    kernels: Callable[..., Any]  # Imports and compiles them, given the variant.
    variant: Callable[[CallT], tuple[Hashable, ...]] = lambda call: (call,)  # All that decides which code runs.
    accumulation: str = "float32"  # As in `Explanation`.
    own_probe: Probe[CallT] = lambda kernels, call: None  # What it must pass after the operation's.
    ahead: Callable[..., None] = lambda call, *variant: None  # Compiles side by side what `kernels` will need.


def _label(backend: str, accumulation: str) -> str:
    return backend if accumulation == "float32" else f"{backend} with {accumulation} accumulation"


class BackendRefused(RuntimeError):
    """The backend that was asked for by name cannot serve the call."""

    __module__ = "attnproc.dispatch"  # A traceback shows the name to catch.


@dataclass(frozen=True)
class Explanation:
    """The backend that a call gets, and why each faster one refused."""

    backend: str
    refusals: dict[str, tuple[str, ...]]  # Those of "tolerance" say why a call that has one runs exactly.
    tolerance: str | None = None  # What is done with it, if anything.
    accumulation: str = "float32"  # Of a tile's P V, dV, dK and dQ. Tiles always add up in float32.

    def __str__(self) -> str:
        lines = [f"backend: {_label(self.backend, self.accumulation)}"]
        for name, reasons in self.refusals.items():
            lead = "exact, with no use of the tolerance" if name == "tolerance" else f"  not {name}"
            lines += [f"{lead}: {reason}" for reason in reasons]
        return "\n".join([*lines, f"tolerance: {self.tolerance}"] if self.tolerance else lines)


class Choice(NamedTuple):
    explanation: Explanation
    kernels: Any  # None where the operation's reference serves.


def first_able(
    backends: Sequence[Backend[CallT]],
    call: CallT,
    probe: Probe[CallT],
    passed_over: Callable[[Backend[CallT], CallT], Iterable[str]] = lambda backend, call: (),
    warn: bool = True,
) -> Choice:
    """The first backend that is willing, is not passed over, and has kernels that compile, fit and pass the probe."""
    refusals: dict[str, tuple[str, ...]] = {}
    for backend in backends:
        reasons = tuple(backend.refusals(call)) or tuple(passed_over(backend, call))
        if not reasons:
            kernels, cause = _vetted(backend, call, probe, warn)
            if cause is None:
                return Choice(Explanation(backend.name, refusals, accumulation=backend.accumulation), kernels)
            reasons = (cause,)
        refusals[_label(backend.name, backend.accumulation)] = reasons
    return Choice(Explanation("chunked", refusals), None)


def insist_on(ways: Sequence[Backend[CallT]], call: CallT, probe: Probe[CallT]) -> Choice:
    """The first able one of a single backend's `ways`."""
    choice, backend = first_able(ways, call, probe, warn=False), ways[-1]
    if choice.kernels is None:
        reasons = "".join(f"\n  {reason}" for reason in choice.explanation.refusals[backend.name])
        raise BackendRefused(f'backend="{backend.name}" cannot serve this call ({call}):{reasons}')
    return choice


def beside_attention(backend: Backend[CallT], call: CallT, probe: Probe[CallT], settings: Settings) -> Choice:
    """The choice for an operation before or after attention.

    A user's `backend` names attention's kernels. Here it only says whether Triton is wanted, and so never raises.
    """
    key = (backend.name, call, settings)
    if (choice := remembered.get(key)) is None:
        choice = first_able([backend] if triton_support.is_wanted(settings) else [], call, probe)
        remember(key, choice, choice)
    return choice


def _vetted(backend: Backend[CallT], call: CallT, probe: Probe[CallT], warn: bool) -> tuple[Any, str | None]:
    variant = backend.variant(call)
    key = (backend.name, *variant)

    def compile_and_probe() -> None:
        backend.ahead(call, *variant)
        kernels = backend.kernels(*variant)
        probe(kernels, call)
        backend.own_probe(kernels, call)
        _kernels[key] = kernels

    what = f"the {_label(f'{backend.name} kernel', backend.accumulation)} for {call}"
    cause = selfcheck.vet(key, what, call.device, compile_and_probe, warn)
    return _kernels.get(key), cause


def remember(key: Hashable, choice: Choice, value: object) -> None:
    """Keep what was made of a choice, unless a self-check that is still to come could change it."""
    if not any(isinstance(reason, selfcheck.Provisional) for reason in chain(*choice.explanation.refusals.values())):
        if len(remembered) >= _MAX_REMEMBERED:
            remembered.clear()
        remembered[key] = value


def backends_used() -> set[str]:
    """The backends that have served an attention call in this process."""
    return set(used)


def forget() -> None:
    """Drop every decision, verdict and warning given, as if no call had been made."""
    for memory in (remembered, _kernels, used):
        memory.clear()
    selfcheck.forget()
    autotune.forget()
    warnings.forget()
