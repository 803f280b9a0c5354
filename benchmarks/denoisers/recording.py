"""Rewrite benchmarks/denoiser-calls.json, in a few minutes on a CPU: `python -m benchmarks.denoisers.recording`.

Each denoiser that diffusers exports runs once on its stock processors, in bfloat16 and with no weights. The configs
are the classes' defaults, which are not always a released checkpoint's. The sizes are the pipelines' defaults, or usual
ones where there are none, and the prompt has 40 tokens. Only calls of SDPA are recorded: not FlexAttention, nor
attention that is written as matrix products.
"""

import contextlib
import itertools
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
from torch.nn.attention import flex_attention

from attnproc.cli.common import one_line
from attnproc.cli.models import cast_as_loaded
from attnproc.cli.shapes import Shape
from benchmarks.denoisers.calls import RECORDED, Calls, describe, write
from benchmarks.denoisers.recipes import RECIPES
from benchmarks.denoisers.recorder import Recorder

NOT_DENOISERS = {
    "a part of other models": ("DreamLiteTransformer2DModel", "TransformerTemporalModel", "MotionAdapter"),
    "makes a denoiser's condition": (
        *("AceStepAudioTokenDetokenizer", "AceStepAudioTokenizer", "Ideogram4PromptEnhancerHead"),
        *("MiniMaxMusic3RVQDepthDecoder", "MultiAdapter", "T2IAdapter", "UniDiffuserTextDecoder"),
    ),
}
NOT_RECORDED = {"Kandinsky6SRTransformer3DModel": "calls only FlexAttention, with a mask made from its activations"}
_OTHER_PACKAGES = {"autoencoders", "controlnets", "condition_embedders", "latent_upscaler"}


def exported_denoisers() -> list[str]:
    """Every model that is not known to be something else, so that a new release's are not overlooked."""
    others = set(itertools.chain(*NOT_DENOISERS.values()))
    exported = {name: getattr(diffusers, name) for name in dir(diffusers) if _may_be_a_model(name)}
    return [
        name
        for name, cls in exported.items()
        if isinstance(cls, type)
        and issubclass(cls, diffusers.ModelMixin)
        and _OTHER_PACKAGES.isdisjoint(cls.__module__.split("."))
        and name not in others
    ]


def _may_be_a_model(name: str) -> bool:
    """Importing every pipeline is slow, and some of them need other libraries."""
    return name[0].isupper() and name != "ModelMixin" and not any(word in name for word in ("Pipeline", "Blocks"))


def build(name: str) -> Any:
    cls = getattr(diffusers, name)
    with torch.device("meta"):
        model = cls(**RECIPES[name].config)
    return cast_as_loaded(model, torch.bfloat16).eval()


@torch.no_grad()
def calls_of(name: str) -> Counter[Shape]:
    model = build(name)
    with (
        # Neither of these takes the meta device. attnproc leaves calls of FlexAttention alone, so they are not noted.
        mock.patch.object(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext()),
        mock.patch.object(flex_attention, "flex_attention", lambda query, **others: torch.empty_like(query)),
        Recorder() as recorder,
    ):
        model(**RECIPES[name].arguments(model))
    return recorder.calls


def record(names: list[str], path: Path) -> int:
    """The exit status is 1 if a model has no recipe, or fails on the one that it has."""
    calls: Calls = {}
    left_out = {name: reason for name, reason in NOT_RECORDED.items() if name in names}
    failures = {name: "has no recipe" for name in names if name not in RECIPES and name not in left_out}
    for name in filter(RECIPES.__contains__, names):
        try:
            found = calls_of(name)
        except Exception as error:
            traceback.print_exc()
            failures[name] = one_line(error)
            continue
        print(name, *(f"{count:5} of {describe(shape)}" for shape, count in found.items()), sep="\n", flush=True)
        if not found:
            left_out[name] = "runs, and makes no call of SDPA"
        for shape, count in found.items():
            calls.setdefault(shape, {})[name] = count
    for name, reason in (left_out | failures).items():
        print(f"Left out: {name}: {reason}")
    header = {"diffusers": diffusers.__version__, "denoisers": len(names), "left_out": left_out | failures}
    write(path, header, calls)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(record(exported_denoisers(), RECORDED))
