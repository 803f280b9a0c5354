"""How two callables are compared: in alternation, so that both meet a card at the same heat and power limit."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attnproc.cli.common import synchronize

Call = Callable[[], Any]

ROUNDS = 7
HEATING_ROUNDS = 2
# Few enough launches to fit the driver's queue. Once that is full, a launch waits for the GPU.
BURST = 100


def spread(repeats: Sequence[float]) -> float:
    """Their range, relative to their median."""
    return (max(repeats) - min(repeats)) / statistics.median(repeats)


def typical(times: Sequence[float]) -> dict[str, float]:
    return {"seconds": statistics.median(times), "spread": spread(times)}


def summarise(theirs: Sequence[float], ours: Sequence[float]) -> dict[str, Any]:
    """Each side's median time and the median of their ratios, each with its spread."""
    ratios = [their_time / our_time for their_time, our_time in zip(theirs, ours, strict=True)]
    sides = {"theirs": typical(theirs), "ours": typical(ours)}
    return {"speedup": statistics.median(ratios), "spread": spread(ratios), **sides}


class Peak(NamedTuple):
    """The tensor rate of a slowed card, with float32 accumulation."""

    flops_a_second: float  # of the whole card
    flops_a_clock: float  # of one multiprocessor

    def __str__(self) -> str:
        return f"{self.flops_a_second / 1e12:.1f} TFLOP/s, or {self.flops_a_clock:.0f} FLOP a clock and multiprocessor"


@dataclass(frozen=True)
class Stopwatch:
    device: torch.device
    seconds: float  # what one side gets in one round
    peak: Peak | None = None  # On a slowed card, our kernels are set against this, and nobody else's are timed.

    def seconds_per_call(self, call: Call, calls: int) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(self.device)
        return (time.perf_counter() - start) / calls

    def host_seconds_per_call(self, call: Call, calls: int) -> float:
        """The time until a call returns, without the work that it leaves queued on the GPU."""
        bursts = []
        for _ in range(max(1, calls // BURST)):
            synchronize(self.device)
            start = time.perf_counter()
            for _ in range(BURST):
                call()
            bursts.append(time.perf_counter() - start)
        return statistics.mean(bursts) / BURST

    def compare(self, theirs: Call, ours: Call, *, host: bool = False) -> dict[str, Any]:
        """Both must have been called before."""
        return summarise(*self.alternate(theirs, ours, host=host))

    def alternate(self, *sides: Call, host: bool = False) -> list[Sequence[float]]:
        """For each warm callable, the seconds that a call took in each round."""
        clock = self.host_seconds_per_call if host else self.seconds_per_call
        counted = [(call, max(2, int(self.seconds / self.seconds_per_call(call, 2)))) for call in sides]
        rounds = [[clock(call, calls) for call, calls in counted] for _ in range(ROUNDS)][HEATING_ROUNDS:]
        return [*zip(*rounds, strict=True)]

    def graphed(self, call: Call) -> Call:
        """A warm call as the replay of a CUDA graph, which leaves host time out."""
        if self.device.type != "cuda":
            return call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        graph.replay()
        return graph.replay

    def peak_memory(self, call: Call) -> int | None:
        """The most bytes that a warm call holds at once, its result included. Only a GPU counts them."""
        if self.device.type != "cuda":
            return None
        gc.collect()  # garbage that was freed in the middle of the call would lower its peak
        torch.cuda.reset_peak_memory_stats()
        # Requested, not allocated: the allocator adds up to 1 MiB to a block, by chance of what it has cached.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
