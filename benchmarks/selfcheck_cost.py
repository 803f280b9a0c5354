"""What the self-check costs each variant beyond compilation: attention and the prologue, in inference and training."""

import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch

import attnproc
from attnproc.cli.bench.results import Record
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.shapes import SHAPES, Shape
from attnproc.ops.prologue.function import prologue
from attnproc.runtime import selfcheck
from attnproc.settings import Settings
from attnproc_kernels.prologue import Norm, Rope, Stream


class Prologue(NamedTuple):
    norm: str
    heads: int
    dim: int


_SHAPES = ["flux-joint", "flux-joint-padded", "sd3-joint", "sd15-self-d40", "sd15-self-d160", "sdxl-cross", "vae-mid"]
USES: dict[str, Shape | Prologue] = {name: SHAPES[name] for name in _SHAPES}
USES |= {"prologue-rms": Prologue("rms", 24, 128), "prologue-layer": Prologue("layer", 48, 64)}


def use(what: Shape | Prologue, dtype: torch.dtype, device: torch.device) -> None:
    if isinstance(what, Shape):
        q, k, v, _, mask = what.draw(device, dtype)
        for training in False, True:
            attnproc.explain(q.requires_grad_(training), k, v, mask=mask)
    else:
        x = torch.ones(1, 64, what.heads, what.dim, device=device, dtype=dtype, requires_grad=True)
        weight, table = x.new_ones(what.dim, requires_grad=True), torch.ones(64, what.dim, device=device)
        stream = Stream(x, Norm(what.norm, 1e-6, False, weight), Rope(table, table, False))
        prologue(stream, settings=Settings()).sum().backward()


def measure(what: Shape | Prologue, dtype: torch.dtype, against: str, watch: Stopwatch) -> Record:
    from attnproc_kernels.runtime import compiler, launch  # They need Triton, which other sections do not.

    if watch.device.type == "cuda":
        import_module("attnproc_kernels.attention.hopper.passes")  # Loading Gluon is no part of the check.
    compilations: list[float] = []
    judgements: list[float] = []
    judge, checks = _timed(selfcheck._judge, judgements), []

    def check(variant: str, *arguments: Any) -> Any:
        compilations.clear()
        verdict = judge(variant, *arguments)
        checks.append({"variant": variant, "seconds": judgements[-1] - sum(compilations), "cause": verdict.cause})
        return verdict

    with (
        mock.patch.object(launch, "_compile", _timed(launch._compile, compilations)),
        mock.patch.object(compiler, "side_by_side", _timed(compiler.side_by_side, compilations)),
        mock.patch.object(selfcheck, "_judge", check),
    ):
        use(what, dtype, watch.device)
    print(*checks, sep="\n")
    return {"checks": checks}


def _timed(function: Callable[..., Any], log: list[float]) -> Callable[..., Any]:
    """Only in this thread. What it waits for in others is part of its time."""
    thread = threading.current_thread()

    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        if threading.current_thread() is thread:
            log.append(time.perf_counter() - start)
        return result

    return call
