"""Time the forward pass on a trained model's attention, and add the result to a file of `attnproc bench`.

    python -m benchmarks.trained_attention FILE

Random scores never outgrow a softmax reference, and trained ones do. For want of a small trained video model,
DINOv2-small (Meta, Apache 2.0) watches a pan over a photo: its frames are joined into one sequence, and its
layers lie side by side as heads.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from attnproc import dispatch
from attnproc.cli.bench.kernels import measure_passes
from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import Results, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import as_stock_would, hardware, versions
from attnproc.cli.shapes import Inputs, Shape

CASE = Case("forward", "trained", "fp16", "sdpa")
FRAMES, FRAME_PIXELS = 8, 448
PAN = (100, 330)  # pixels down and to the right


@dataclass(frozen=True)
class Captured(Shape):
    tensors: tuple[Tensor, ...] = field(default=(), compare=False)

    def draw(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        q, k, v = (x.to(device, dtype) for x in self.tensors)
        return Inputs(q, k, v, torch.zeros_like(q), None)


def pan_over(photo: numpy.ndarray) -> Tensor:
    """Noisy, normalised frames, as [frames, 3, height, width]."""
    picture = torch.tensor(photo).movedim(2, 0)[None] / 255
    scene = functional.interpolate(picture, [FRAME_PIXELS + way for way in PAN], mode="bicubic")[0]
    corners = ([way * frame // FRAMES for way in PAN] for frame in range(FRAMES))
    frames = torch.stack([scene.narrow(1, y, FRAME_PIXELS).narrow(2, x, FRAME_PIXELS) for y, x in corners])
    noise = torch.randn(frames.shape, generator=torch.Generator().manual_seed(0))
    return (frames + 0.05 * noise - 0.45) / 0.226


@torch.no_grad()
def capture(model: str, frames: Tensor) -> Captured:
    network = AutoModel.from_pretrained(model, attn_implementation="sdpa").to(frames.device, torch.float32)
    sdpa = functional.scaled_dot_product_attention
    with mock.patch.object(functional, sdpa.__name__, wraps=sdpa) as watched:
        network(frames)
    by_layer = (call.args[:3] for call in watched.call_args_list)
    # Each is [frames, heads, 1 + patches, dim], where the first token is the class's.
    q, k, v = (torch.cat(x, 1)[:, :, 1:].transpose(1, 2).flatten(0, 1)[None] for x in zip(*by_layer, strict=True))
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

    if args.photo:
        photo = numpy.asarray(Image.open(args.photo).convert("RGB"))
    else:
        from skimage.data import astronaut  # optional: nothing else here needs it

        photo = astronaut()
    shape = capture(args.model, pan_over(photo).to(device))
    with as_stock_would(device):
        figures = measure_passes(shape, torch.float16, CASE.against, Stopwatch(device, 0.15), backward=False)
    results.records[CASE] = {"workload": str(shape), "backends": sorted(dispatch.backends_used())} | figures
    results.write(args.file)
    print(row(CASE, results.records[CASE]))


if __name__ == "__main__":
    main()
