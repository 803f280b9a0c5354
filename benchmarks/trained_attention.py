"""Time the forward pass on a trained model's attention, and add the result to a file of `attnproc bench`.

    python -m benchmarks.trained_attention FILE

Random scores never outgrow a softmax reference, and trained ones do. These are a `Clip`'s, with its layers side by side
as heads.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import torch
from PIL import Image
from torch import Tensor

from attnproc import dispatch
from attnproc.cli.bench.kernels import measure_passes
from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import Results, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import as_stock_would, hardware, versions
from attnproc.cli.shapes import Inputs, Shape
from benchmarks.clips import Clip

CASE = Case("forward", "trained", "fp16", "sdpa")


@dataclass(frozen=True)
class Captured(Shape):
    tensors: tuple[Tensor, ...] = field(default=(), compare=False)

    def draw(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        q, k, v = (x.to(device, dtype) for x in self.tensors)
        return Inputs(q, k, v, torch.zeros_like(q), None)


def capture(clip: Clip, device: torch.device, model: str, picture: numpy.ndarray | None) -> Captured:
    q, k, v = (torch.cat(by_layer, dim=2) for by_layer in zip(*clip.layers(device, model, picture), strict=True))
    _, tokens, heads, dim = q.shape
    return Captured(1, heads, tokens, tokens, dim, tensors=(q, k, v))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the Hub, or a folder")
    parser.add_argument("--photo", type=Path, help="default: scikit-image's astronaut (NASA, public domain)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    device = torch.device("cuda")
    results = Results(hardware(device), versions())
    if args.file.exists():
        results.continue_from(args.file)

    picture = numpy.asarray(Image.open(args.photo).convert("RGB")) if args.photo else None
    shape = capture(Clip(frames=8), device, args.model, picture)
    with as_stock_would(device):
        figures = measure_passes(shape, torch.float16, CASE.against, Stopwatch(device, 0.15), backward=False)
    results.records[CASE] = {"workload": str(shape), "backends": sorted(dispatch.backends_used())} | figures
    results.write(args.file)
    print(row(CASE, results.records[CASE]))


if __name__ == "__main__":
    main()
