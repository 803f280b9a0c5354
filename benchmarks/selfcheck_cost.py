"""What the first-use check costs a variant beyond compilation: python -m benchmarks.selfcheck_cost FILE.

The variants are those of each family's attention and prologue, in inference and in training.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import attnproc
from attnproc.cli.common import hardware, versions
from attnproc.cli.shapes import SHAPES
from attnproc.ops.prologue.function import prologue
from attnproc.runtime import selfcheck
from attnproc.settings import Settings
from attnproc_kernels.attention.hopper import kernels  # noqa: F401  Loading Gluon is no part of the check.
from attnproc_kernels.prologue import Norm, Rope, Stream
from attnproc_kernels.runtime import launch

NAMES = ["flux-joint", "flux-joint-padded", "sd3-joint", "sd15-self-d40", "sd15-self-d160", "sdxl-cross", "vae-mid"]


def use_every_variant(device: torch.device) -> None:
    for name, training in itertools.product(NAMES, (False, True)):
        q, k, v, _, mask = SHAPES[name].draw(device, torch.bfloat16)
        attnproc.explain(q.requires_grad_(training), k, v, mask=mask)
    for kind, heads, dim in ("rms", 24, 128), ("layer", 48, 64):
        x = torch.ones(1, 64, heads, dim, device=device, dtype=torch.bfloat16, requires_grad=True)
        weight, table = x.new_ones(dim, requires_grad=True), torch.ones(64, dim, device=device)
        stream = Stream(x, Norm(kind, 1e-6, False, weight), Rope(table, table, False))
        prologue(stream, settings=Settings()).sum().backward()


def timed(function: Callable[..., Any], log: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        log.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the JSON file to write")
    path, device = parser.parse_args().file, torch.device("cuda")
    records: list[dict[str, Any]] = []
    checks: list[float] = []
    compilations: list[float] = []
    judge = timed(selfcheck._judge, checks)

    def record(what: str, *arguments: Any) -> Any:
        compilations.clear()
        verdict = judge(what, *arguments)
        records.append({"variant": what, "seconds": checks[-1] - sum(compilations), "cause": verdict[0]})
        print(f"{records[-1]['seconds'] * 1000:6.1f} ms  {what}")
        return verdict

    with (
        mock.patch.object(launch, "_compile", timed(launch._compile, compilations)),
        mock.patch.object(selfcheck, "_judge", record),
    ):
        use_every_variant(device)
    document = {"hardware": hardware(device), "versions": versions(), "records": records}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
