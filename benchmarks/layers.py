"""The host time of one patched attention layer in both passes, beside the stock layer's.

The layers have their real widths, and so few tokens that the card never keeps the host waiting.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_flux import FluxAttention

import attnproc
from attnproc.cli.bench.results import Record
from attnproc.cli.bench.timing import Stopwatch


class Layer(NamedTuple):
    title: str
    build: Callable[[], Any]
    streams: tuple[tuple[int, int], ...]  # The tokens and the width of each input.
    rotated_dim: int = 0

    def __str__(self) -> str:
        return self.title


_sdxl = partial(Attention, 1280, heads=20)
_flux = partial(FluxAttention, 3072, 24, 128, bias=True)
LAYERS = {
    "sdxl-self": Layer("SDXL's self-attention", _sdxl, ((1024, 1280),)),
    "sdxl-cross": Layer("SDXL's cross-attention", partial(_sdxl, 2048), ((1024, 1280), (77, 2048))),
    "flux-double": Layer(
        "Flux's double block", partial(_flux, added_kv_proj_dim=3072), ((512, 3072), (128, 3072)), 128
    ),
    "flux-single": Layer("Flux's single block", partial(_flux, pre_only=True), ((640, 3072),), 128),
}


def measure(layer: Layer, dtype: torch.dtype, against: str, watch: Stopwatch) -> Record:
    """The weights are frozen, as under LoRA, and the inputs get gradients."""
    with watch.device:
        stock = layer.build().to(dtype).requires_grad_(False)
        inputs = [torch.randn(1, *size, dtype=dtype, requires_grad=True) for size in layer.streams]
        angles = torch.randn(sum(tokens for tokens, _ in layer.streams), layer.rotated_dim)
    options = {"image_rotary_emb": (angles.cos(), angles.sin())} if layer.rotated_dim else {}
    d_outs = [torch.randn_like(x) for x in inputs]
    attnproc.patch(patched := copy.deepcopy(stock))

    def both_passes(module: Any) -> None:
        out = module(*inputs, **options)
        outs = out if isinstance(out, tuple) else (out,)
        torch.autograd.grad(outs, inputs, d_outs[: len(outs)])

    theirs, ours = partial(both_passes, stock), partial(both_passes, patched)
    theirs()
    ours()
    return watch.compare(theirs, ours, host=True)
