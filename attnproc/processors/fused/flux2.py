"""Flux.2: double blocks like Flux's, and single blocks in which attention and the MLP share their projections."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux2 import (
    Flux2Attention,
    Flux2AttnProcessor,
    Flux2ParallelSelfAttention,
    Flux2ParallelSelfAttnProcessor,
    Flux2SwiGLU,
)
from torch import Tensor, nn

from attnproc.ops.swiglu.function import join_swiglu
from attnproc.processors.examples import DIM, HEADS, IMAGE, WIDTH, keep, rope_tables, tokens
from attnproc.processors.fused import flux
from attnproc.processors.fused.operations import attend, prologue
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, is_hooked, read_norms, read_rope
from attnproc.processors.fused.steps import fold_scale
from attnproc.settings import Settings
from attnproc_kernels.prologue import Stream


class Flux2Processor(Flux2AttnProcessor):
    attnproc_settings: Settings
    inlines = NORM_CODE

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        return flux.double_block_examples(Flux2Attention)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        call = attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        out = None if encoder_hidden_states is None else flux.run_block(self, *call)
        return super().__call__(*call) if out is None else out


class Flux2ParallelProcessor(Flux2ParallelSelfAttnProcessor):
    attnproc_settings: Settings
    inlines = (*NORM_CODE, (Flux2SwiGLU, "forward"), (nn.SiLU, "forward"))

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        layer = Flux2ParallelSelfAttention(WIDTH, HEADS, DIM)
        yield layer, tokens(1, IMAGE), None, rope_tables(IMAGE)
        yield layer, tokens(2, IMAGE), keep(2, 1, 1, IMAGE), rope_tables(IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        device, settings = hidden_states.device, self.attnproc_settings.in_layer(attn)
        if (
            not flux.is_usual(attention_mask, image_rotary_emb)
            or not _is_stock_swiglu(attn.mlp_act_fn)
            or (norms := read_norms(attn, QK_NORMS, device)) is None
            or (rope := read_rope(image_rotary_emb, hidden_states.shape[1], device)) is None
        ):
            return super().__call__(attn, hidden_states, attention_mask, image_rotary_emb)

        projected = attn.to_qkv_mlp_proj(hidden_states)
        # Tensor parallelism narrows the projection and keeps its proportions.
        total = projected.shape[-1]
        width = total * attn.inner_dim // (3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor)
        *qkv, mlp = projected.split_with_sizes([width, width, width, total - 3 * width], -1)
        q, k, v = (torch.unflatten(x, -1, (-1, attn.head_dim)) for x in qkv)
        q_norm, scale = fold_scale(q, norms[0])
        q = prologue(Stream(q, q_norm, rope), settings=settings)
        k = prologue(Stream(k, norms[1], rope), settings=settings)
        attended = attend(q, k, v, settings, attention_mask, scale=scale).flatten(2)
        del projected, qkv, q, k, v
        return attn.to_out(join_swiglu(attended, mlp, settings))


def _is_stock_swiglu(module: Any) -> bool:
    return [type(part) for part in module.modules() if not is_hooked(part)] == [Flux2SwiGLU, nn.SiLU]


PROCESSORS = (Flux2Processor, Flux2ParallelProcessor)
