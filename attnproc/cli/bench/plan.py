"""What can be measured, and which of it a command line asks for."""

import fnmatch
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from attnproc.cli.bench import kernels, steps
from attnproc.cli.bench.peers import PEERS
from attnproc.cli.common import DTYPES, UsageError, half_dtype
from attnproc.cli.language_models import LANGUAGE_MODELS
from attnproc.cli.models import MODELS, Denoiser
from attnproc.cli.shapes import LANGUAGE_SHAPES, SHAPES
from attnproc.ops.attention.serving import best_device


class Case(NamedTuple):
    section: str
    name: str
    dtype: str
    against: str


@dataclass(frozen=True)
class Section:
    summary: str
    measure: Callable[..., dict[str, Any]]  # (workload, dtype, against, stopwatch) -> figures
    workloads: Mapping[str, Any]  # shapes or models, by name
    usual: Sequence[str]  # the workloads that are measured when none is named, but the large ones only by --full
    rivals: Sequence[str]  # the first is the default
    has_shares: bool = False  # whether it can report shares of a slowed card's peak


_forward = partial(kernels.measure_passes, backward=False)
_backward = partial(kernels.measure_passes, backward=True)
_fastest = partial(_forward, backend="fastest")
_fastest_both = partial(_backward, backend="fastest")
_TRAINING_RIVALS = (*kernels.RIVALS, "fa3-deterministic")
_MASK_SHAPES = ["sd3-joint", "cogvideox-5b", "flux-joint", "flux-joint-padded"]
_UNET_SHAPES = ["sd15-self-d80", "sdxl-self-1024", "sdxl-cross"]
_CPU_SHAPES = ["sd15-self-d40", "sd15-self-d80", "sd15-cross-d40"]
_COMPILED = ["sd35", "flux", "flux-full", "cogvideox", "wan"]
_TRAINED = ["sdxl", "flux", "flux-full", "cogvideox"]
_COLD = ["sd15", "flux", "cogvideox"]
_LANGUAGE_INFERRED = [name for name, shape in LANGUAGE_SHAPES.items() if not shape.dropout]
_LANGUAGE_TRAINED = ["causal-4096", "causal-512", "causal-d64", "causal-padded", "dropout", "dropout-padded"]

# A checkout's `python -m benchmarks` adds its own.
SECTIONS = {
    "forward": Section("the forward kernel", _forward, SHAPES, [*SHAPES], kernels.RIVALS, has_shares=True),
    "backward": Section(
        "the forward and backward kernels", _backward, SHAPES, [*SHAPES], _TRAINING_RIVALS, has_shares=True
    ),
    "mask": Section("what a key-padding mask costs", kernels.measure_mask, SHAPES, _MASK_SHAPES, ["unmasked"]),
    "host": Section("the host time of a warm call", kernels.measure_host, SHAPES, _UNET_SHAPES, ["sdpa"]),
    "cpu": Section("chunked math on the CPU", kernels.measure_cpu, SHAPES, _CPU_SHAPES, ["sdpa"]),
    "fastest": Section('the forward pass on backend="fastest"', _fastest, SHAPES, _CPU_SHAPES, ["sdpa"]),
    "fastest-both": Section('both passes on backend="fastest"', _fastest_both, SHAPES, _CPU_SHAPES, ["sdpa"]),
    "step": Section("an eager denoising step", steps.measure_eager, MODELS, [*MODELS], ["stock"]),
    "graphed": Section("a denoising step in a CUDA graph", steps.measure_graphed, MODELS, ["sd15", "sdxl"], ["stock"]),
    "compiled": Section("a denoising step compiled by block", steps.measure_compiled, MODELS, _COMPILED, ["stock"]),
    "lora": Section("a LoRA training step", steps.measure_lora, MODELS, _TRAINED, ["stock"]),
    "cold": Section("a first step, with an empty Triton cache", steps.measure_cold, MODELS, _COLD, ["warm"]),
    "cold-lora": Section(
        "the same in LoRA training", partial(steps.measure_cold, lora=True), MODELS, ["sd15"], ["warm"]
    ),
    "lm-forward": Section(
        "the forward kernel on language models' calls", _forward, LANGUAGE_SHAPES, _LANGUAGE_INFERRED, ["sdpa"]
    ),
    "lm-backward": Section("both passes on those", _backward, LANGUAGE_SHAPES, _LANGUAGE_TRAINED, ["sdpa"]),
    "lm-step": Section(
        "an eager step of a transformers model", steps.measure_language, LANGUAGE_MODELS, [*LANGUAGE_MODELS], ["stock"]
    ),
}

WITH_TOLERANCE = ("forward", "step", "compiled")
ON_ANY_DEVICE = ("cpu", "fastest", "fastest-both")
LONG_SHAPES = ("sd3-joint", "flux-joint", "cogvideox-5b", "wan-1.3b")
MAIN_MODELS = ("sd15", "sdxl", "sd35", "flux", "cogvideox")


def select(
    sections: Sequence[str], patterns: Sequence[str], dtypes: Sequence[str], rivals: Sequence[str], full: bool
) -> list[Case]:
    """The cases to measure, in the order to measure them. No patterns, dtypes or rivals means the usual ones."""
    for section in sections:
        if section not in SECTIONS:
            raise UsageError(f"no section is called {section!r}; choose from {', '.join(SECTIONS)}")
    known = {name: None for section in sections for name in SECTIONS[section].workloads}
    for pattern in patterns:
        if not fnmatch.filter(known, pattern):
            raise UsageError(f"{pattern!r} is not measured by {', '.join(sections)}; choose from {', '.join(known)}")
    names = [name for pattern in patterns for name in fnmatch.filter(known, pattern)]

    if full:
        cases = [case for case in _product(sections, names, [*DTYPES], kernels.RIVALS) if _is_published(case)]
    else:
        unasked = {name for name, denoiser in MODELS.items() if denoiser.large and name not in names}
        cases = [case for case in _product(sections, names, dtypes, rivals) if case.name not in unasked]
    # Kernels first. Then all that one model is needed for, so that it is built once.
    families = [(denoiser.model_class, denoiser.config) for denoiser in MODELS.values()]

    def position(case: Case) -> tuple[bool, int, str]:
        if not isinstance(denoiser := SECTIONS[case.section].workloads[case.name], Denoiser):
            return False, -1, ""
        return case.section.startswith("cold"), families.index((denoiser.model_class, denoiser.config)), case.dtype

    return sorted(dict.fromkeys(cases), key=position)


def _product(
    sections: Sequence[str], names: Sequence[str], dtypes: Sequence[str], rivals: Sequence[str]
) -> Iterator[Case]:
    if "fa3" in rivals:  # Its quicker backward pass is not deterministic, as ours is, so both are shown.
        rivals = [*rivals, "fa3-deterministic"]
    for title in sections:
        section = SECTIONS[title]
        yield from itertools.starmap(
            partial(Case, title),
            itertools.product(
                [name for name in names or section.usual if name in section.workloads],
                dtypes or [_usual_dtype(title)],
                [rival for rival in rivals if rival in section.rivals] or section.rivals[:1],
            ),
        )


def _usual_dtype(section: str) -> str:
    device = best_device()
    if section == "cpu" or (section in ON_ANY_DEVICE and device.type != "cuda"):
        return "fp32"
    return "fp16" if half_dtype(device, torch.bfloat16) == torch.float16 else "bf16"


def _is_published(case: Case) -> bool:
    """Everything in its usual dtype and beside its usual rival; float16 and other rivals where they matter most."""
    if case.section.startswith("fastest"):  # The published card is tuned, so "auto" serves it.
        return False
    if case.section == "backward" and case.against in PEERS and not PEERS[case.against].has_backward:
        return False
    usual_rival = case.against == SECTIONS[case.section].rivals[0]
    if case.dtype == _usual_dtype(case.section):
        # Default SDPA is cuDNN on these shapes, on the card that the published figures come from.
        return usual_rival or (case.name in LONG_SHAPES and case.against != "cudnn")
    in_fp16 = case.section in ("forward", "backward", "step") and case.name in (*LONG_SHAPES, *MAIN_MODELS)
    return case.dtype == "fp16" and usual_rival and in_fp16
