"""Autotuning: time the candidates for one job, once a process."""

from collections.abc import Callable, Hashable
from time import perf_counter

import torch

from attnproc.runtime.isolation import isolated
from attnproc_kernels.runtime.locks import lock_for

Run = Callable[[], object]

_ROUNDS = 3
# Long enough that the wait for the device at its end is no great part of it.
_SECONDS_A_ROUND = 0.003

_results: dict[Hashable, dict[str, float]] = {}


def times(
    key: Hashable, device: torch.device, bind_candidates: Callable[[], dict[str, Run]]
) -> dict[str, float] | None:
    """The seconds that each candidate takes. None if they are not known, and a graph is being captured or traced."""
    if key not in _results:
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if capturing or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return None
        with lock_for(__name__), isolated(device):  # Two timings at once would disturb each other.
            if key not in _results:
                _results[key] = _benchmark(bind_candidates(), device)
    return _results[key]


def _benchmark(candidates: dict[str, Run], device: torch.device) -> dict[str, float]:
    """Interleaved, and by each one's best round, since other work on the machine only ever adds time."""
    for run in candidates.values():
        run()
    calls = {name: 1 + int(_SECONDS_A_ROUND / _seconds(run, 1, device)) for name, run in candidates.items()}
    rounds = [{name: _seconds(run, calls[name], device) for name, run in candidates.items()} for _ in range(_ROUNDS)]
    return {name: min(seconds[name] for seconds in rounds) for name in candidates}


def _seconds(run: Run, calls: int, device: torch.device) -> float:
    _wait(device)
    start = perf_counter()
    for _ in range(calls):
        run()
    _wait(device)
    return (perf_counter() - start) / calls


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def forget() -> None:
    _results.clear()
