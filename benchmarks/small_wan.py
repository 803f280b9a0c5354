"""What a tolerance does to a finished video: `python -m benchmarks.small_wan FILE`.

This trains a small transformer of Wan's architecture from a seed, on pixels of synthetic moving scenes. It then makes
the same videos exactly and at each tolerance. On an H100 that takes under five minutes. No weights are kept.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from PIL import Image
from torch import Tensor
from tqdm import trange

import attnproc
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import half_dtype, hardware, positive, synchronize, versions
from attnproc.ops.attention.serving import best_device

TOLERANCES = (0.02, 0.05, 0.1)
PATCH, WAVES, DISCS = 4, 3, 5
# Towards noise. So many tokens say the same that the layout of a scene is settled while they are nearly all noise.
SHIFT = 6.0


class Size(NamedTuple):
    frames: int = 16
    pixels: int = 128
    layers: int = 6
    heads: int = 4
    batch: int = 2
    videos: int = 8
    sampling_steps: int = 20


def scenes(count: int, size: Size, random: torch.Generator) -> Tensor:
    """[count, 3, frames, pixels, pixels], from -1 to 1: discs that cross a panning background of stripes."""

    def draw(*shape: int) -> Tensor:
        return 2 * torch.rand(count, *shape, generator=random, device=random.device) - 1

    axis = torch.linspace(-1, 1, size.pixels, device=random.device)
    place = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))[:, None]
    moment = torch.linspace(-1, 1, size.frames, device=random.device)[:, None, None]
    panned = place + 0.4 * draw(2, 1, 1, 1) * moment
    phases = 12 * torch.einsum("bwa,batyx->bwtyx", draw(WAVES, 2), panned) + math.pi * draw(WAVES, 1, 1, 1)
    video = torch.einsum("bwc,bwtyx->bctyx", draw(WAVES, 3) / WAVES, (3 * phases.sin()).tanh())
    for _ in range(DISCS):
        distance = (place - 0.7 * draw(2, 1, 1, 1) - 0.5 * draw(2, 1, 1, 1) * moment).norm(dim=1, keepdim=True)
        cover = ((0.2 + 0.1 * draw(1, 1, 1, 1) - distance) * size.pixels).sigmoid()
        video = video.lerp(draw(3, 1, 1, 1), cover)
    return video


def new_model(size: Size) -> Any:
    return diffusers.WanTransformer3DModel(
        patch_size=(1, PATCH, PATCH),
        num_attention_heads=size.heads,
        attention_head_dim=64,
        in_channels=3,
        out_channels=3,
        text_dim=64,
        ffn_dim=256 * size.heads,
        num_layers=size.layers,
    )


def velocity(model: Any, noisy: Tensor, noise_level: Tensor) -> Tensor:
    no_prompt, dtype = noisy.new_zeros(len(noisy), 1, 64), half_dtype(noisy.device, torch.bfloat16)
    with torch.autocast(noisy.device.type, dtype, enabled=dtype != torch.float32):
        return model(noisy, 1000 * noise_level.expand(len(noisy)), no_prompt).sample.float()


def shifted(share: Tensor) -> Tensor:
    return SHIFT * share / (1 + (SHIFT - 1) * share)


def train(model: Any, size: Size, steps: int, random: torch.Generator) -> list[float]:
    """Flow matching. Gives the mean loss of each tenth of the steps."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98), fused=True)
    schedule = diffusers.optimization.get_cosine_schedule_with_warmup(optimizer, steps // 30, steps)
    losses = torch.zeros(steps, device=random.device)
    model.train()
    for step in trange(steps, disable=None):
        clean = scenes(size.batch, size, random)
        noise = torch.randn(clean.shape, generator=random, device=random.device)
        level = shifted(torch.rand(size.batch, generator=random, device=random.device))
        loss = (velocity(model, clean.lerp(noise, level.view(-1, 1, 1, 1, 1)), level) - (noise - clean)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses[step] = loss.detach()
    model.eval()
    return [tenth.mean().item() for tenth in losses.chunk(10)]


@torch.no_grad()
def generate(model: Any, noise: Tensor, size: Size, tolerance: float | None, exact_steps: int = 0) -> Tensor:
    """With None, on stock attention."""
    levels, video = shifted(torch.linspace(1, 0, size.sampling_steps + 1, device=noise.device)), noise
    attnproc.unpatch(model) if tolerance is None else attnproc.patch(model)
    for step in range(size.sampling_steps):
        if tolerance and step == exact_steps:
            attnproc.patch(model, tolerance=tolerance)
        video = video + (levels[step + 1] - levels[step]) * velocity(model, video, levels[step])
    return video.clamp(-1, 1)


def psnr(videos: Tensor, exact: Tensor) -> dict[str, float]:
    """In decibels, and 100 for the same bits."""
    each = -10 * ((videos - exact).square().flatten(1).mean(1) / 4).clamp_min(1e-10).log10()
    return {"mean_psnr": each.mean().item(), "worst_psnr": each.min().item()}


def compare(model: Any, size: Size, random: torch.Generator) -> Iterator[tuple[dict[str, Any], Tensor]]:
    shape = (size.videos, 3, size.frames, size.pixels, size.pixels)
    noise = torch.randn(shape, generator=random, device=random.device)
    exact, watch = generate(model, noise, size, 0.0), Stopwatch(noise.device, 0.0)
    yield {"run": "another seed", **psnr(exact.roll(1, 0), exact)}, exact
    tolerant = [(tolerance, first) for first in (0, size.sampling_steps // 5) for tolerance in TOLERANCES]
    for tolerance, first in [(None, 0), (0.0, 0), *tolerant]:
        run = partial(generate, model, noise, size, tolerance, first)
        with attnproc.measure(model) as measured:
            videos = run()
        kept = [layer.kept for layer in measured.layers.values()] or [1.0]
        record = {"run": "stock" if tolerance is None else "attnproc", "tolerance": tolerance, "exact_steps": first}
        seconds = watch.seconds_per_call(run, 1) / size.sampling_steps
        yield record | psnr(videos, exact) | {"kept": sum(kept) / len(kept), "seconds_a_step": seconds}, videos


def run(size: Size, steps: int, seed: int, device: torch.device) -> tuple[dict[str, Any], Image.Image]:
    """(the figures, a picture with a row for each run: the first and last frame of each video)"""
    torch.manual_seed(seed)
    model, random = new_model(size).to(device), torch.Generator(device).manual_seed(seed)
    attnproc.patch(model)
    start = time.perf_counter()
    losses = train(model, size, steps, random)
    synchronize(device)
    training = {"steps": steps, "seconds": time.perf_counter() - start, "losses": losses}
    records, videos = zip(*compare(model, size, random), strict=True)
    frames = torch.stack(videos[1:])[:, :, :, [0, -1]].permute(0, 4, 1, 3, 5, 2).flatten(2, 4).flatten(0, 1)
    figures = {"hardware": hardware(device), "versions": versions(), "seed": seed, "size": size._asdict()}
    figures |= {"parameters": model.num_parameters(), "training": training, "runs": records}
    return figures, Image.fromarray((127.5 * frames + 127.5).round().byte().cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE", help="for the figures. Frames go beside it, as a PNG")
    parser.add_argument("--steps", type=positive(int), default=3000, help="of training (default: 3000)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("a tolerance takes effect only on a GPU")
    args.file.touch()  # A path that cannot be written should fail now.
    figures, picture = run(Size(), args.steps, args.seed, best_device())
    args.file.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
    picture.save(f"{args.file}.png")
    print(figures["training"], *figures["runs"], sep="\n")


if __name__ == "__main__":
    main()
