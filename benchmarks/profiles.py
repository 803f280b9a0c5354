"""Where the time goes, on an NVIDIA GPU: python -m benchmarks.profiles FILE. It needs nvidia-ml-py.

For each side of a case it records the time of a call, the time of each GPU kernel in it, and the clock and the power
that the card settles at. A call that is longer than its kernels waits for the host.
"""

import argparse
import collections
import json
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from attnproc.cli.bench.plan import SECTIONS
from attnproc.cli.bench.timing import Call, Stopwatch
from attnproc.cli.common import hardware, versions

CASES = {
    "forward": ["flux-joint", "cogvideox-5b"],
    "backward": ["flux-joint", "sd3-joint", "sd15-self-d160"],
    "step": ["sd15", "sdxl", "cogvideox"],
    "compiled": ["sd35"],
    "lora": ["flux"],
}
# The first kind whose pattern is found in a kernel's name takes it.
KINDS = {
    "attention": "hopper_|portable_|pack_row_terms|add_parts|sdpa|fmha|flash|dot_do_o|convert_dq",
    "prologue": "^forward$",
    "products": "nvjet|gemm|xmma|cutlass",
    "other": "",
}
PROFILED_CALLS = 5
READINGS = 20


@dataclass(frozen=True)
class Profiler(Stopwatch):
    """Stands in for the benchmark's stopwatch, so that both see the very same calls."""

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
        # The driver averages power over a second, so only the later readings speak of this call alone.
        seconds, clock, power = map(statistics.median, zip(*readings[-READINGS // 4 :], strict=True))
        return {"seconds": seconds, "megahertz": clock, "watts": power} | _kernel_seconds(call)


def _kernel_seconds(call: Call) -> dict[str, Any]:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    by_name: dict[str, float] = collections.defaultdict(float)
    by_kind = dict.fromkeys(KINDS, 0.0)
    for event in trace.key_averages():
        seconds = event.device_time_total / PROFILED_CALLS / 1e6
        by_name[event.key[:100]] += seconds
        by_kind[next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))] += seconds
    longest = sorted((item for item in by_name.items() if item[1]), key=lambda item: -item[1])[:6]
    return {"kinds": by_kind, "longest": dict(longest)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the JSON file to write")
    path, device = parser.parse_args().file, torch.device("cuda")
    records: list[dict[str, Any]] = []
    for section, names in CASES.items():
        for name in names:
            measured = SECTIONS[section]
            figures = measured.measure(
                measured.workloads[name], torch.bfloat16, measured.rivals[0], Profiler(device, 2)
            )
            records.append({"section": section, "name": name} | figures)
            document = {"hardware": hardware(device), "versions": versions(), "records": records}
            path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
