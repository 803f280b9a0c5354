"""What a tolerance gains on trained attention, and what it costs where there is nothing to skip."""

import functools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnproc
from attnproc.cli.bench import kernels, steps
from attnproc.cli.bench.results import Record
from attnproc.cli.bench.timing import Call, Stopwatch
from attnproc.cli.models import MODELS, Denoiser
from attnproc.cli.shapes import SHAPES, Shape
from benchmarks.clips import Clip
from benchmarks.profiles import seconds_by_kernel

TOLERANCES = (0.02, 0.05, 0.1)


class Trained(NamedTuple):
    clip: Clip
    form: str  # one of the clip's methods
    tolerance: float

    def __str__(self) -> str:
        return f"{self.clip.photo}, {self.clip.tokens:,} tokens" + f", {self.form}" * (self.form != "plain")


class Noise(NamedTuple):
    workload: Shape | Denoiser
    tolerance: float

    def __str__(self) -> str:
        return str(self.workload)


_FORMS = {
    Clip(): ("plain", "widened", "rotated"),
    Clip("coffee", 24, 27): ("widened",),
    Clip("chelsea", 48, 33): ("plain",),
}
CLIPS = {
    f"{clip.photo}-{form}-{tolerance:g}": Trained(clip, form, tolerance)
    for clip, forms in _FORMS.items()
    for form in forms
    for tolerance in TOLERANCES
}
NOISE = {
    f"{name}-{tolerance:g}": Noise(SHAPES.get(name) or MODELS[name], tolerance)
    for name in ("flux-joint", "wan-1.3b", "wan")
    for tolerance in (0.0, 0.05)
}

_layers = functools.lru_cache(1)(Clip.layers)


def measure_clip(case: Trained, dtype: torch.dtype, against: str, watch: Stopwatch) -> Record:
    """The clip's twelve layers as one CUDA graph, with their six heads repeated to twelve."""
    clip, form, tolerance = case
    layers = [[x.to(dtype).repeat(1, 1, 2, 1) for x in getattr(clip, form)(y)] for y in _layers(clip, watch.device)]

    def attend_all(attend: Callable[..., Tensor]) -> list[Tensor]:
        return [attend(*layer) for layer in layers]

    theirs = partial(attend_all, kernels.heads_last(scaled_dot_product_attention))
    ours = partial(attend_all, partial(attnproc.attention, tolerance=tolerance))
    # Every head is compared with stock's. Stock's own error of 0.2% counts against us.
    stock = torch.cat(theirs())[:, :, :6].float()
    with attnproc.measure() as measured:
        errors = (torch.cat(ours())[:, :, :6] - stock).norm(dim=(1, 3)) / stock.norm(dim=(1, 3))
    if not measured.layers:
        return {"refused": "a tolerance takes no effect here"}
    (outcome,) = measured.layers.values()
    return {
        "tolerance": tolerance,
        "kept": outcome.kept,
        "estimated_error": outcome.error,
        "heads": errors.numel(),
        "heads_over": int((errors > tolerance).sum()),
        "mean_error": errors.mean().item(),
        "worst_error": errors.max().item(),
        **watch.compare(watch.graphed(theirs), watch.graphed(ours)),
        "kernels": _kernels(ours),
    }


def measure_noise(case: Noise, dtype: torch.dtype, against: str, watch: Stopwatch) -> Record:
    workload, tolerance = case
    if isinstance(workload, Denoiser):
        return {"tolerance": tolerance} | steps.measure_eager(workload, dtype, against, watch, tolerance)
    figures = kernels.measure_passes(workload, dtype, "sdpa", watch, backward=False, tolerance=tolerance)
    call = partial(attnproc.attention, *workload.draw(watch.device, dtype)[:3], tolerance=tolerance)
    return {"tolerance": tolerance} | figures | {"kernels": _kernels(call)}


def _kernels(call: Call) -> dict[str, float]:
    """Ours by name. The others are torch's, and belong to the plan's sort."""
    by_name: Counter[str] = Counter()
    for name, seconds in seconds_by_kernel(call).items():
        by_name.update({name if name.isidentifier() else "sort": seconds})
    return dict(by_name)
