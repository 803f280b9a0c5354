"""The attention shapes of real models, and the exact results that kernels are compared with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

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
    """One attention call: what every benchmark of a kernel runs on."""

    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    kv_heads: int | None = None  # where they are fewer than the heads
    v_dim: int | None = None  # where it is not `dim`
    causal: bool = False
    padding: range | None = None  # the keys that a mask hides
    sharpness: float = 1.0  # the standard deviation of the scores
    change: Callable[[Inputs], Inputs] | None = None  # makes other inputs of the random ones
    padded: Literal["left", "right"] | None = None  # where a batch's shorter samples have their padding
    dropout: float = 0.0

    def __str__(self) -> str:
        heads, dim = (
            "/".join(map(str, filter(None, x))) for x in ((self.heads, self.kv_heads), (self.dim, self.v_dim))
        )
        sizes = f"{self.batch} x {heads} x {self.queries} x {self.keys} x {dim}" + ", causal" * self.causal
        masked = f", {len(self.padding)} keys masked" if self.padding else ""
        masked += f", {self.padded}-padded" if self.padded else ""
        dropout = f", dropout {self.dropout:g}" if self.dropout else ""
        return sizes + masked + dropout + (f", q times {self.sharpness:g}" if self.sharpness != 1 else "")

    @property
    def is_causal(self) -> bool:
        """The flag that a kernel gets. For a padded batch, transformers puts the causal pattern in the mask instead."""
        return self.causal and not self.padded

    def flops(self, backward: bool) -> int:
        """Two matmuls forward and five backward, the usual count, however many a kernel really does."""
        over_dim, over_v_dim = (4, 3) if backward else (1, 1)
        channels = over_dim * self.dim + over_v_dim * (self.v_dim or self.dim)
        diagonal = min(self.queries, self.keys)
        hidden = diagonal * self.keys - diagonal * (diagonal + 1) // 2 if self.causal else 0
        return 2 * self.batch * self.heads * (self.queries * self.keys - hidden) * channels

    def draw(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
        kv_heads, v_dim = self.kv_heads or self.heads, self.v_dim or self.dim
        q = random(self.batch, self.queries, self.heads, self.dim)
        k, v = (random(self.batch, self.keys, kv_heads, dim) for dim in (self.dim, v_dim))
        d_out = random(self.batch, self.queries, self.heads, v_dim)
        mask = None
        if self.padding:
            mask = torch.ones(1, 1, 1, self.keys, dtype=torch.bool, device=device)
            mask[..., self.padding.start : self.padding.stop] = False
        if self.padded:
            mask = self._batch_mask(device)
            d_out = d_out * mask.any(-1).mT[..., None]  # No loss counts a query that sees no key.
        inputs = Inputs(q * self.sharpness, k, v, d_out, mask)
        return self.change(inputs) if self.change else inputs

    def _batch_mask(self, device: torch.device) -> Tensor:
        """As transformers makes it, [batch, 1, queries, keys]. The first sample is whole, and the last over half."""
        samples, queries, keys = (torch.arange(size, device=device) for size in (self.batch, self.queries, self.keys))
        padding = samples[:, None, None, None] * (self.keys // (2 * self.batch - 1))
        mask = keys >= padding if self.padded == "left" else keys < self.keys - padding
        return mask & (keys <= queries[:, None]) if self.causal else mask.repeat(1, 1, self.queries, 1)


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


def from_cache(inputs: Inputs) -> Inputs:
    """A cache of transformers' holds keys and values with heads before tokens."""
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (inputs.k, inputs.v))
    return inputs._replace(k=k, v=v)


LANGUAGE_SHAPES = {
    "causal-4096": Shape(2, 32, 4096, 4096, 128, kv_heads=8, causal=True),
    "causal-512": Shape(1, 32, 512, 512, 128, kv_heads=8, causal=True),
    "causal-d64": Shape(4, 16, 1999, 1999, 64, causal=True),
    "causal-clip": Shape(2, 12, 77, 77, 64, causal=True),
    "causal-padded": Shape(4, 32, 2048, 2048, 128, kv_heads=8, causal=True, padded="left"),
    "decode-8192": Shape(1, 32, 1, 8192, 128, kv_heads=8, change=from_cache),
    "decode-batch": Shape(16, 32, 1, 2048, 128, kv_heads=8, change=from_cache),
    "decode-padded": Shape(8, 32, 1, 3001, 128, kv_heads=8, change=from_cache, padded="left"),
    "decode-d64": Shape(4, 16, 1, 4099, 64, change=from_cache),
    "few-queries": Shape(1, 16, 64, 16384, 64),
    "dropout": Shape(16, 12, 512, 512, 64, dropout=0.1),
    "dropout-padded": Shape(16, 12, 512, 512, 64, padded="right", dropout=0.1),
}


def relative_error(got: Tensor, exact: Tensor) -> float:
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()


def exact_head(inputs: Inputs, backward: bool, causal: bool = False, dropout: Tensor | None = None) -> list[Tensor]:
    """The last head of the last sample, in float64: its output, or its dq, dk and dv.

    A query that sees no key gets zeros. `dropout` multiplies that sample's weights, [heads, queries, keys].
    """
    # Apple's GPUs have no float64.
    place = "cpu" if inputs.q.is_mps else inputs.q.device
    k, v = (x[-1, :, -1].to(place).double().requires_grad_(backward) for x in (inputs.k, inputs.v))
    heads = inputs.q.shape[2]
    # dk and dv sum over the heads that share them.
    for head in range(heads - (heads // inputs.k.shape[2] if backward else 1), heads):
        q, d_out = (x[-1, :, head].to(place).double() for x in (inputs.q, inputs.d_out))
        q.requires_grad_(backward)
        outputs = []
        # A few thousand queries at a time, or a video's scores alone would take 8 GB.
        for rows in torch.arange(len(q), device=place).split(2048):
            scores = q[rows] @ k.T / math.sqrt(q.shape[-1])
            if inputs.mask is not None:
                mask = inputs.mask[-1].detach().expand(heads, len(q), -1)[head].to(place)[rows]
                scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
            if causal:
                scores = scores.masked_fill(torch.arange(len(k), device=place) > rows[:, None], -math.inf)
            blind = scores.isneginf().all(-1, keepdim=True)
            p = scores.masked_fill(blind, 0).softmax(-1)
            out = (p if dropout is None else p * dropout[head].to(place)[rows]) @ v * ~blind
            if backward:
                out.backward(d_out[rows])
            outputs.append(out.detach())
    return [x.grad for x in (q, k, v) if x.grad is not None] if backward else [torch.cat(outputs)]


def head_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst relative error of `[batch, tokens, heads, dim]` results against `exact_head`'s. NaN if any is."""
    errors = [relative_error(x[-1, :, -1].to(y.device), y) for x, y in zip(results, exact, strict=True)]
    return torch.tensor(errors, dtype=torch.float64).max().item()
