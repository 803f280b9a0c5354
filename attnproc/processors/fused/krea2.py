"""Krea 2: self-attention with grouped heads, which are never repeated, and a sigmoid gate on every channel."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_krea2 import Krea2Attention, Krea2AttnProcessor, Krea2RMSNorm
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, WIDTH, keep, rope_tables, tokens
from attnproc.processors.fused.operations import sigmoid_gate
from attnproc.processors.fused.parts import computable, is_hooked, is_readable, is_sdpa_mask, read_rope
from attnproc.processors.fused.steps import Layer, attend_alone
from attnproc.settings import Settings
from attnproc_kernels.prologue import Norm


class Krea2Processor(Krea2AttnProcessor):
    attnproc_settings: Settings
    inlines = ((Krea2RMSNorm, "forward"),)

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        yield _with_float32_norms(Krea2Attention(WIDTH, HEADS)), tokens(1, IMAGE)
        grouped = _with_float32_norms(Krea2Attention(2 * WIDTH, 2 * HEADS, HEADS))
        yield grouped, torch.empty(2, IMAGE, 2 * WIDTH), keep(2, 1, 1, IMAGE), rope_tables(IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        x, mask, tables = hidden_states, attention_mask, image_rotary_emb
        rope = None if tables is None else read_rope(tables, x.shape[1], x.device)
        if (
            (tables is not None and rope is None)
            or not is_sdpa_mask(mask)
            or (q_norm := _read_norm(attn.norm_q, x.device)) is None
            or (k_norm := _read_norm(attn.norm_k, x.device)) is None
        ):
            return super().__call__(attn, x, mask, tables)

        layer = Layer(attn, self.attnproc_settings, [q_norm, k_norm], (-1, attn.head_dim))
        out = sigmoid_gate(attend_alone(layer, x, rope, mask), attn.to_gate(x))
        return attn.to_out[0](out)  # The stock processor leaves the layer's dropout out too.


def _read_norm(module: Any, device: torch.device) -> Norm | None:
    """Its weight is stored as the difference from one."""
    if type(module) is not Krea2RMSNorm or module.eps is None or is_hooked(module):
        return None
    weight = computable(module.weight) if is_readable(module.weight, device) else None
    return None if weight is None else Norm("rms", module.eps, weight=weight + 1)


def _with_float32_norms(layer: Any) -> Any:
    """As plain tensors, since an example's parameters are filled in float64, of which the stock norm would warn."""
    for norm, last in (layer.norm_q, 0.5), (layer.norm_k, -0.25):
        del norm.weight
        norm.weight = torch.linspace(-last, last, DIM, dtype=torch.float32, device="cpu", requires_grad=True)
    return layer


PROCESSORS = (Krea2Processor,)
