"""What a tolerance does to a finished video.

This trains a small transformer of Wan's architecture from a seed, on pixels of synthetic moving scenes. It then makes
the same videos exactly and at each tolerance. On an H100 that takes under five minutes. No weights are kept.
The first and last frame of each video go to build/small-wan.png, with a row for each run.
"""

import math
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
from attnproc.cli.bench.results import Record
from attnproc.cli.bench.timing import Stopwatch
from benchmarks.tolerance import TOLERANCES

PICTURE = Path("build/small-wan.png")
SEED = 0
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
    training_steps: int = 3000
    sampling_steps: int = 20


SIZES = {"small-wan": Size(), "trial": Size(videos=2, training_steps=30, sampling_steps=5)}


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


def velocity(model: Any, dtype: torch.dtype, noisy: Tensor, noise_level: Tensor) -> Tensor:
    no_prompt = noisy.new_zeros(len(noisy), 1, 64)
    with torch.autocast(noisy.device.type, dtype, enabled=dtype != torch.float32):
        return model(noisy, 1000 * noise_level.expand(len(noisy)), no_prompt).sample.float()


def shifted(share: Tensor) -> Tensor:
    return SHIFT * share / (1 + (SHIFT - 1) * share)


def train(model: Any, dtype: torch.dtype, size: Size, random: torch.Generator) -> list[float]:
    """Flow matching. Gives the mean loss of each tenth of the steps."""
    steps = size.training_steps
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98), fused=True)
    schedule = diffusers.optimization.get_cosine_schedule_with_warmup(optimizer, steps // 30, steps)
    losses = torch.zeros(steps, device=random.device)
    model.train()
    for step in trange(steps, disable=None):
        clean = scenes(size.batch, size, random)
        noise = torch.randn(clean.shape, generator=random, device=random.device)
        level = shifted(torch.rand(size.batch, generator=random, device=random.device))
        noisy = clean.lerp(noise, level.view(-1, 1, 1, 1, 1))
        loss = (velocity(model, dtype, noisy, level) - (noise - clean)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses[step] = loss.detach()
    model.eval()
    return [tenth.mean().item() for tenth in losses.chunk(10)]


@torch.no_grad()
def generate(
    model: Any, dtype: torch.dtype, noise: Tensor, size: Size, tolerance: float | None, exact_steps: int
) -> Tensor:
    """With None, on stock attention."""
    levels, video = shifted(torch.linspace(1, 0, size.sampling_steps + 1, device=noise.device)), noise
    attnproc.unpatch(model) if tolerance is None else attnproc.patch(model)
    for step in range(size.sampling_steps):
        if tolerance and step == exact_steps:
            attnproc.patch(model, tolerance=tolerance)
        video = video + (levels[step + 1] - levels[step]) * velocity(model, dtype, video, levels[step])
    return video.clamp(-1, 1)


def psnr(videos: Tensor, exact: Tensor) -> dict[str, float]:
    """In decibels, and 100 for the same bits."""
    each = -10 * ((videos - exact).square().flatten(1).mean(1) / 4).clamp_min(1e-10).log10()
    return {"mean_psnr": each.mean().item(), "worst_psnr": each.min().item()}


def compare(model: Any, dtype: torch.dtype, size: Size, random: torch.Generator) -> Iterator[tuple[Record, Tensor]]:
    shape = (size.videos, 3, size.frames, size.pixels, size.pixels)
    noise = torch.randn(shape, generator=random, device=random.device)
    exact, watch = generate(model, dtype, noise, size, 0.0, 0), Stopwatch(noise.device, 0.0)
    yield {"run": "another seed", **psnr(exact.roll(1, 0), exact)}, exact
    tolerant = [(tolerance, first) for first in (0, size.sampling_steps // 5) for tolerance in TOLERANCES]
    for tolerance, first in [(None, 0), (0.0, 0), *tolerant]:
        run = partial(generate, model, dtype, noise, size, tolerance, first)
        with attnproc.measure(model) as measured:
            videos = run()
        kept = [layer.kept for layer in measured.layers.values()] or [1.0]
        record = {"run": "stock" if tolerance is None else "attnproc", "tolerance": tolerance, "exact_steps": first}
        seconds = watch.seconds_per_call(run, 1) / size.sampling_steps
        yield record | psnr(videos, exact) | {"kept": sum(kept) / len(kept), "seconds_a_step": seconds}, videos


def measure(size: Size, dtype: torch.dtype, against: str, watch: Stopwatch) -> Record:
    torch.manual_seed(SEED)
    model, random = new_model(size).to(watch.device), torch.Generator(watch.device).manual_seed(SEED)
    attnproc.patch(model)
    training = {"losses": train(model, dtype, size, random)}
    runs, videos = zip(*compare(model, dtype, size, random), strict=True)
    print(training, *runs, sep="\n")
    frames = torch.stack(videos[1:])[:, :, :, [0, -1]].permute(0, 4, 1, 3, 5, 2).flatten(2, 4).flatten(0, 1)
    PICTURE.parent.mkdir(exist_ok=True)
    Image.fromarray((127.5 * frames + 127.5).round().byte().cpu().numpy()).save(PICTURE)
    return {"parameters": model.num_parameters(), "training": training, "runs": runs}
