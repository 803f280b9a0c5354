"""What real models bring and random inputs leave out: biases, regional masks, wide heads, trained and sharp scores."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from attnproc.cli.shapes import SHAPES, Inputs, Shape
from benchmarks.clips import Clip

PADDING, BIAS = slice(60, 300), -10_000
REGION_TOKENS = 1200
CLIP = Clip(frames=8)


def key_bias(inputs: Inputs) -> Inputs:
    """As PixArt, Sana and LTX hide a prompt's padding."""
    bias = inputs.k.new_zeros(len(inputs.k), 1, 1, inputs.k.shape[1])
    bias[..., PADDING] = BIAS
    return inputs._replace(mask=bias)


def regions(inputs: Inputs) -> Inputs:
    """Regional prompting: a token sees its own block and the first."""
    block = torch.arange(inputs.q.shape[1], device=inputs.q.device) // REGION_TOKENS
    return inputs._replace(mask=((block[:, None] == block) | (block == 0))[None, None])


def learned_bias(inputs: Inputs) -> Inputs:
    """As T5's position bias: one for each head, which the samples share. In both passes it gets a gradient."""
    (_, queries, heads, _), keys = inputs.q.shape, inputs.k.shape[1]
    return inputs._replace(mask=inputs.q.new_empty(1, heads, queries, keys).normal_().requires_grad_())


def trained(inputs: Inputs) -> Inputs:
    """A clip's layers, side by side as heads. Unlike random scores, these outgrow a fixed maximum."""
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


def offset(inputs: Inputs) -> Inputs:
    """Every score lies some two thousand below zero."""
    return inputs._replace(q=_with_first_channel(inputs.q * 4, 32), k=_with_first_channel(inputs.k, -600))


def _with_first_channel(x: Tensor, value: float) -> Tensor:
    x = x.clone()
    x[..., 0] = value
    return x


_SHARP = {
    "sink": functools.partial(replace, change=sink),
    "few-rows": functools.partial(replace, change=few_rows),
    "all-rows": functools.partial(replace, sharpness=40),
    "offset": functools.partial(replace, change=offset),
}
INPUTS = {
    "bias-flux": replace(SHAPES["flux-joint"], change=key_bias),
    "bias-pixart": Shape(2, 16, 4096, 300, 72, change=key_bias),
    "regions-flux": replace(SHAPES["flux-joint"], change=regions),
    "d256-auraflow": Shape(2, 12, 4360, 4360, 256),
    "learned-bias": Shape(4, 64, 512, 512, 64, change=learned_bias),
    "trained": Shape(1, 72, CLIP.tokens, CLIP.tokens, 64, change=trained),
    **{
        f"{kind}-{model}": sharp(SHAPES[f"{model}-joint"])
        for kind, sharp in _SHARP.items()
        for model in ("sd3", "flux")
    },
}
