"""Time attention on what real models bring, beside default SDPA: `python -m benchmarks.real_inputs FILE`.

Biases, regional masks, wide heads, float16, trained scores and sharp ones; and the portable kernels, which a card
with no tuned ones gets. FILE has the format of `attnproc bench`, and one from the same machine is updated. Errors are
against float64, on a sample of the queries of every head.
"""

import argparse
import fnmatch
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import HEADER, Record, Results, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import DTYPES, UsageError, as_stock_would, hardware, one_line, positive, synchronize, versions
from attnproc.cli.shapes import SHAPES, Inputs, Shape
from benchmarks import beside_sdpa
from benchmarks.clips import Clip

PADDING, BIAS = slice(60, 300), -10_000
REGION_TOKENS = 1200
CLIP = Clip(frames=8)


def unchanged(inputs: Inputs) -> Inputs:
    return inputs


def key_bias(inputs: Inputs) -> Inputs:
    """As PixArt, Sana and LTX hide a prompt's padding."""
    bias = inputs.k.new_zeros(len(inputs.k), 1, 1, inputs.k.shape[1])
    bias[..., PADDING] = BIAS
    return inputs._replace(mask=bias)


def regions(inputs: Inputs) -> Inputs:
    """Regional prompting: a token sees its own block and the first."""
    block = torch.arange(inputs.q.shape[1], device=inputs.q.device) // REGION_TOKENS
    return inputs._replace(mask=((block[:, None] == block) | (block == 0))[None, None])


def trained(inputs: Inputs) -> Inputs:
    q, k, v = (x.to(inputs.q.dtype) for x in layers_as_heads(inputs.q.device))
    return inputs._replace(q=q, k=k, v=v)


@functools.cache
def layers_as_heads(device: torch.device) -> list[Tensor]:
    return [torch.cat(by_layer, dim=2) for by_layer in zip(*CLIP.layers(device), strict=True)]


def sink(inputs: Inputs) -> Inputs:
    """One key, well past the first tile, scores 80 above the rest for every query."""
    q, k = _with_first_channel(inputs.q, 8), _with_first_channel(inputs.k, 0)
    k[:, 700, :, 0] = 10 * q.shape[3] ** 0.5
    return inputs._replace(q=q, k=k)


def few_rows(inputs: Inputs) -> Inputs:
    """One query in 997 has scores a hundred times as large."""
    q = inputs.q.clone()
    q[:, ::997] *= 100
    return inputs._replace(q=q)


def all_rows(inputs: Inputs) -> Inputs:
    return inputs._replace(q=inputs.q * 40)


def offset(inputs: Inputs) -> Inputs:
    """Every score lies some two thousand below zero."""
    return inputs._replace(q=_with_first_channel(inputs.q * 4, 32), k=_with_first_channel(inputs.k, -600))


def _with_first_channel(x: Tensor, value: float) -> Tensor:
    x = x.clone()
    x[..., 0] = value
    return x


class Workload(NamedTuple):
    shape: Shape
    change: Callable[[Inputs], Inputs] = unchanged  # of random inputs
    dtype: str = "bf16"
    backend: str = "auto"


_TRAINED_SHAPE = Shape(1, 72, CLIP.frames * CLIP.side**2, CLIP.frames * CLIP.side**2, 64)
_SHARP = {"sink": sink, "few-rows": few_rows, "all-rows": all_rows, "offset": offset}

WORKLOADS = {
    "bias-flux": Workload(SHAPES["flux-joint"], key_bias),
    "bias-pixart": Workload(Shape(2, 16, 4096, 300, 72), key_bias),
    "regions-flux": Workload(SHAPES["flux-joint"], regions),
    "d256-auraflow": Workload(Shape(2, 12, 4360, 4360, 256)),
    "fp16-sdxl": Workload(SHAPES["sdxl-self-4096"], dtype="fp16"),
    "fp16-sd3": Workload(SHAPES["sd3-joint"], dtype="fp16"),
    "fp16-flux": Workload(SHAPES["flux-joint"], dtype="fp16"),
    "fp16-cogvideox": Workload(SHAPES["cogvideox-5b"], dtype="fp16"),
    "trained-bf16": Workload(_TRAINED_SHAPE, trained),
    "trained-fp16": Workload(_TRAINED_SHAPE, trained, "fp16"),
    **{
        f"{kind}-{model}": Workload(SHAPES[f"{model}-joint"], change)
        for kind, change in _SHARP.items()
        for model in ("sd3", "flux")
    },
    "portable-sdxl": Workload(SHAPES["sdxl-self-4096"], backend="triton"),
    "portable-sd3": Workload(SHAPES["sd3-joint"], backend="triton"),
    "portable-flux": Workload(SHAPES["flux-joint"], backend="triton"),
}


def select(patterns: list[str], backward: bool) -> Iterator[Case]:
    for pattern in patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            raise UsageError(f"no input is called {pattern!r}; choose from {', '.join(WORKLOADS)}")
    for section in ("forward", "backward") if backward else ("forward",):
        for name, workload in WORKLOADS.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                yield Case(section, name, workload.dtype, "sdpa")


def measure(case: Case, watch: Stopwatch) -> Record:
    shape, change, _, backend = WORKLOADS[case.name]
    backward = case.section == "backward"
    try:
        with as_stock_would(watch.device):
            inputs = change(shape.draw(watch.device, DTYPES[case.dtype]))
            figures = beside_sdpa.compare(inputs, watch, backward=backward, backend=backend)
            figures["flops"] = shape.flops(backward)
    except Exception as error:
        traceback.print_exc()
        figures = {"failed": one_line(error)}
    return {"workload": str(shape)} | figures


def measure_all(cases: list[Case], watch: Stopwatch, path: Path) -> int:
    results = Results(hardware(watch.device), versions())
    if path.exists():
        results.continue_from(path)
    results.write(path)  # A path that cannot be written should fail now.
    print(HEADER)
    for case in cases:
        results.records[case] = measure(case, watch)
        results.write(path)
        print(row(case, results.records[case]), flush=True)
        synchronize(watch.device)  # Raises after a bad memory access, before more failures replace good records.
    return int(any("failed" in results.records[case] for case in cases))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--only", nargs="+", default=["*"], metavar="NAME", help=f"or a pattern, as 'fp16-*': {', '.join(WORKLOADS)}")
    add("--backward", action="store_true", help="also time both passes together, with the error of dQ")
    add("--seconds", type=positive(float), default=0.15, help="what each side gets in each round (default: 0.15)")
    args = parser.parse_args()
    try:
        cases = list(select(args.only, args.backward))
        if not torch.cuda.is_available():
            raise UsageError("torch sees no GPU")
        return measure_all(cases, Stopwatch(torch.device("cuda", 0), args.seconds), args.file)
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
