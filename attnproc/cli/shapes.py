"""The attention shapes of real models, and the exact results that kernels are compared with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    mask: Tensor | None


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    padding: range | None = None  # the keys that a mask hides
    sharpness: float = 1.0  # the standard deviation of the scores

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.heads} x {self.queries} x {self.keys} x {self.dim}"
        masked = f", {len(self.padding)} keys masked" if self.padding else ""
        return sizes + masked + (f", q times {self.sharpness:g}" if self.sharpness != 1 else "")

    def flops(self, backward: bool) -> int:
        """Two matmuls forward and five backward, the usual count, however many a kernel really does."""
        return (7 if backward else 2) * 2 * self.batch * self.heads * self.queries * self.keys * self.dim

    def draw(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        q, k, v, d_out = (
            torch.randn(self.batch, length, self.heads, self.dim, generator=generator, device=device, dtype=dtype)
            for length in (self.queries, self.keys, self.keys, self.queries)
        )
        mask = None
        if self.padding:
            mask = torch.ones(1, 1, 1, self.keys, dtype=torch.bool, device=device)
            mask[..., self.padding.start : self.padding.stop] = False
        return Inputs(q * self.sharpness, k, v, d_out, mask)


SHAPES = {
    "sd15-self-d40": Shape(2, 8, 4096, 4096, 40),
    "sd15-self-d80": Shape(2, 8, 1024, 1024, 80),
    "sd15-self-d160": Shape(2, 8, 256, 256, 160),
    "sd15-cross-d40": Shape(2, 8, 4096, 77, 40),
    "sdxl-self-4096": Shape(2, 10, 4096, 4096, 64),
    "sdxl-self-1024": Shape(2, 20, 1024, 1024, 64),
    "sdxl-cross": Shape(2, 20, 1024, 77, 64),
    "pixart-self-d72": Shape(2, 16, 4096, 4096, 72),
    "sd3-joint": Shape(2, 24, 4429, 4429, 64),
    "sd3-joint-768": Shape(2, 24, 2637, 2637, 64),
    "flux-joint": Shape(1, 24, 4608, 4608, 128),
    "flux-joint-768": Shape(1, 24, 2816, 2816, 128),
    "flux-joint-1536": Shape(1, 24, 9728, 9728, 128),
    # A prompt of 100 tokens padded to 512, ahead of the image's tokens.
    "flux-joint-padded": Shape(1, 24, 4608, 4608, 128, padding=range(100, 512)),
    # Scores so sharp that every tile overflows a softmax reference taken from the first keys.
    "flux-joint-overflow": Shape(1, 24, 4608, 4608, 128, sharpness=64),
    "cogvideox-5b": Shape(2, 48, 17776, 17776, 64),
    "wan-1.3b": Shape(1, 12, 32760, 32760, 128),
    "vae-mid": Shape(1, 1, 16384, 16384, 512),
}


def relative_error(got: Tensor, exact: Tensor) -> float:
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()


def exact_head(inputs: Inputs, backward: bool) -> list[Tensor]:
    """The last head of the last sample, in float64: its output, or its dq, dk and dv."""
    # Apple's GPUs have no float64.
    place = "cpu" if inputs.q.is_mps else inputs.q.device
    q, k, v, d_out = (x[-1, :, -1].to(place).double() for x in inputs[:4])
    q, k, v = (x.requires_grad_(backward) for x in (q, k, v))
    outputs = []
    # A few thousand queries at a time, or a video's scores alone would take 8 GB.
    for rows in torch.arange(len(q), device=place).split(2048):
        scores = q[rows] @ k.T / math.sqrt(q.shape[-1])
        if inputs.mask is not None:
            scores = scores.masked_fill(~inputs.mask.flatten().to(place), -math.inf)
        out = scores.softmax(-1) @ v
        if backward:
            out.backward(d_out[rows])
        outputs.append(out.detach())
    return [x.grad for x in (q, k, v) if x.grad is not None] if backward else [torch.cat(outputs)]


def head_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst relative error of `[batch, tokens, heads, dim]` results against `exact_head`'s. NaN if any is."""
    errors = [relative_error(x[-1, :, -1].to(y.device), y) for x, y in zip(results, exact, strict=True)]
    return torch.tensor(errors, dtype=torch.float64).max().item()
