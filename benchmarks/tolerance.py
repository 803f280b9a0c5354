"""Measure what a tolerance gains and what it costs: `python -m benchmarks.tolerance FILE`.

Each clip's twelve layers are timed as one CUDA graph beside stock SDPA's, in bfloat16, with the heads repeated to 12.
Noise and a Wan step with random weights have nothing to skip, and show the price of finding that out.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnproc
from attnproc.cli.bench import kernels, steps
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import as_stock_would, hardware, versions
from attnproc.cli.models import MODELS
from attnproc.cli.shapes import SHAPES
from benchmarks.clips import Clip

GPU = torch.device("cuda", 0)
WATCH = Stopwatch(GPU, 0.15)
TOLERANCES = (0.02, 0.05, 0.1)
CLIPS = {
    Clip(): ("plain", "widened", "rotated"),
    Clip("coffee", 24, 27): ("widened",),
    Clip("chelsea", 48, 33): ("plain",),
}

Record = dict[str, Any]


def seconds_by_kernel(call: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call()
        torch.cuda.synchronize()
    seconds: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type.name == "CUDA":
            seconds[event.name if event.name.isidentifier() else "sort"] += event.device_time / 1e6
    return dict(seconds)


def measure_clip(clip: Clip, form: str, layers: list[list[Tensor]]) -> Iterator[Record]:
    def attend_all(attend: Callable[..., Tensor]) -> list[Tensor]:
        return [attend(*layer) for layer in layers]

    stock = kernels.heads_last(scaled_dot_product_attention)
    # Stock stands in for exact attention. Its own error of 0.2% counts against us.
    exact, theirs = torch.cat(attend_all(stock))[:, :, :6].float(), WATCH.graphed(partial(attend_all, stock))
    for tolerance in TOLERANCES:
        ours = partial(attend_all, partial(attnproc.attention, tolerance=tolerance))
        with attnproc.measure() as measured:
            errors = (torch.cat(ours())[:, :, :6] - exact).norm(dim=(1, 3)) / exact.norm(dim=(1, 3))
        (outcome,) = measured.layers.values()
        yield {
            **clip._asdict(),
            "form": form,
            "dim": layers[0][0].shape[3],
            "tolerance": tolerance,
            "kept": outcome.kept,
            "estimated_error": outcome.error,
            "heads": errors.numel(),
            "heads_over": int((errors > tolerance).sum()),
            "mean_error": errors.mean().item(),
            "worst_error": errors.max().item(),
            **WATCH.compare(theirs, WATCH.graphed(ours)),
            "kernels": seconds_by_kernel(ours),
        }


def measure_clips() -> Iterator[Record]:
    for clip, forms in CLIPS.items():
        layers = clip.layers(GPU)
        for form in forms:
            shaped = [[x.bfloat16().repeat(1, 1, 2, 1) for x in getattr(clip, form)(layer)] for layer in layers]
            yield from measure_clip(clip, form, shaped)


def measure_noise() -> Iterator[Record]:
    for tolerance in 0.0, 0.05:
        for name in "flux-joint", "wan-1.3b":
            figures = kernels.measure_passes(SHAPES[name], torch.bfloat16, "sdpa", WATCH, False, tolerance=tolerance)
            call = partial(attnproc.attention, *SHAPES[name].draw(GPU, torch.bfloat16)[:3], tolerance=tolerance)
            yield {"name": name, "tolerance": tolerance, **figures, "kernels": seconds_by_kernel(call)}
        figures = steps.measure_eager(MODELS["wan"], torch.bfloat16, "stock", WATCH, tolerance)
        yield {"name": "wan", "tolerance": tolerance, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    path = parser.parse_args().file
    if not torch.cuda.is_available():
        parser.error("a tolerance takes effect only on a GPU")
    path.touch()  # A path that cannot be written should fail now.
    saved: Record = {"hardware": hardware(GPU), "versions": versions(), "clips": [], "noise": []}
    with as_stock_would(GPU):
        for kind, records in ("clips", measure_clips()), ("noise", measure_noise()):
            for record in records:
                saved[kind].append(record)
                print(*(f"{x:.3g}" if type(x) is float else x for x in record.values() if type(x) is not dict))
                path.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
