"""Where the time goes, on an NVIDIA GPU. It needs nvidia-ml-py.

For each side of a case it records the time of a call, the time of each GPU kernel in it, and the clock and the power
that the card settles at. A call that is longer than its kernels waits for the host.
"""

import collections
import re
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from attnproc.cli.bench.plan import SECTIONS
from attnproc.cli.bench.timing import Call, Stopwatch, spread

_PROFILED = {
    "forward": ["flux-joint", "cogvideox-5b"],
    "backward": ["flux-joint", "sd3-joint", "sd15-self-d160"],
    "step": ["sd15", "sdxl", "cogvideox"],
    "compiled": ["sd35"],
    "lora": ["flux"],
}
# The first kind whose pattern is found in a kernel's name takes it.
KINDS = {
    "attention": "hopper_|portable_|_(tiles|strips|deltas|dq|splits)$|preprocess_|sdpa|fmha|flash|dot_do_o|convert_dq",
    "prologue": "^forward$",
    "products": "nvjet|gemm|xmma|cutlass",
    "other": "",
}
PROFILED_CALLS = 5
SECONDS, READINGS = 2, 20  # The driver averages power over a second, so `--seconds` does not shorten this.


class Profiled(NamedTuple):
    section: str
    name: str

    def __str__(self) -> str:
        return f"{self.name}, {SECTIONS[self.section].summary}"


CASES = {f"{section}-{name}": Profiled(section, name) for section, names in _PROFILED.items() for name in names}


@dataclass(frozen=True)
class Profiler(Stopwatch):
    """Replaces a section's stopwatch, and so sees the very same calls."""

    def compare(self, theirs: Call, ours: Call, *, host: bool = False) -> dict[str, Any]:
        return {"theirs": self.describe(theirs), "ours": self.describe(ours)}

    def describe(self, call: Call) -> dict[str, Any]:
        calls = max(1, int(self.seconds / READINGS / self.seconds_per_call(call, 2)))
        readings = []
        for _ in range(READINGS):
            start = time.perf_counter()
            for _ in range(calls):
                call()
            clock, power = torch.cuda.clock_rate(), torch.cuda.power_draw() / 1000
            torch.cuda.synchronize()
            readings.append(((time.perf_counter() - start) / calls, clock, power))
        times, clocks, powers = zip(*readings[-READINGS // 4 :], strict=True)  # The earlier ones have not settled.
        by_name, by_kind = seconds_by_kernel(call, PROFILED_CALLS), dict.fromkeys(KINDS, 0.0)
        for name, seconds in by_name.items():
            by_kind[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += seconds
        medians = map(statistics.median, (times, clocks, powers))
        return dict(zip(("seconds", "megahertz", "watts"), medians, strict=True)) | {
            "spread": spread(times),
            "kinds": by_kind,
            "longest": {name[:100]: by_name[name] for name in sorted(by_name, key=lambda name: -by_name[name])[:6]},
        }


def seconds_by_kernel(call: Call, calls: int = 1) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    seconds: dict[str, float] = collections.defaultdict(float)
    for event in trace.events():
        if event.device_type.name == "CUDA":
            seconds[event.name] += event.device_time / calls / 1e6
    return seconds


def measure(case: Profiled, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    section = SECTIONS[case.section]
    return section.measure(section.workloads[case.name], dtype, section.rivals[0], Profiler(watch.device, SECONDS))
