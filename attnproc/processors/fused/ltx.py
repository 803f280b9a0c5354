"""LTX-Video's self- and cross-attention. The norms span all heads, and each sample and head has its own rotation."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx import LTXAttention, LTXVideoAttnProcessor
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, tokens
from attnproc.processors.fused.operations import attend
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, is_ready_mask, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, fold_scale, project_out, prologue_by_sample
from attnproc.settings import Settings
from attnproc_kernels.prologue import Norm, Rope, Stream


class LTXProcessor(LTXVideoAttnProcessor):
    attnproc_settings: Settings
    inlines = (*NORM_CODE, (LTXAttention, "prepare_attention_mask"))

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        layer = LTXAttention(WIDTH, HEADS, HEADS, DIM)
        yield layer, tokens(2, IMAGE), None, None, (tokens(2, IMAGE), tokens(2, IMAGE))
        yield layer, tokens(2, IMAGE), tokens(2, TEXT), torch.empty(2, 1, TEXT)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        video, text, mask, tables = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        context = video if text is None else text
        rope = None if tables is None or text is not None else read_wide_rope(tables, video, attn.inner_dim)
        if (
            (tables is not None and rope is None)
            or not is_usual(attn, LTXAttention, video, context, mask)
            or (norms := read_norms(attn, QK_NORMS, video.device)) is None
        ):
            return super().__call__(attn, video, text, mask, tables)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1))
        return project_out(attn, attend_to(layer, video, context, mask, rope, rope).flatten(2))


def is_usual(attn: Any, layer_class: type, x: Tensor, context: Tensor, mask: Tensor | None) -> bool:
    if not x.dim() == context.dim() == 3 or x.shape[0] != context.shape[0]:
        return False
    return mask is None or is_ready_mask(attn, layer_class, mask, context)


def read_wide_rope(tables: tuple[Tensor, Tensor], x: Tensor, width: int) -> Rope | None:
    """From tables [batch, tokens, width], with a row for each token of each sample."""
    if any(table.shape != (*x.shape[:2], width) for table in tables):
        return None
    return read_rope([table.flatten(0, 1) for table in tables], x.shape[0] * x.shape[1], x.device)


def attend_to(
    layer: Layer, x: Tensor, context: Tensor, mask: Tensor | None, q_rope: Rope | None, k_rope: Rope | None
) -> Tensor:
    """The attention of x over the context, as [batch, tokens, heads, dim]."""
    attn, settings = layer.attn, layer.settings.in_layer(layer.attn)
    q = attn.to_q(x)
    q_norm, scale = fold_scale(q, layer.norms[0], scale=(q.shape[2] // attn.heads) ** -0.5)
    q = _norm_and_rotate(layer, q, q_norm, q_rope)
    k = _norm_and_rotate(layer, attn.to_k(context), layer.norms[1], k_rope)
    v = torch.unflatten(attn.to_v(context), 2, layer.head_shape)
    return attend(q, k, v, settings, None if mask is None else mask[:, None], scale=scale)


def _norm_and_rotate(layer: Layer, x: Tensor, norm: Norm, rope: Rope | None) -> Tensor:
    """Only split tables have heads. The prologue shares others among its heads, so it is given one wide head."""
    heads = rope.cos.shape[1] if rope is not None and rope.split else 1
    out = prologue_by_sample(Stream(torch.unflatten(x, 2, (heads, -1)), norm, rope), settings=layer.settings)
    return torch.unflatten(out.flatten(2), 2, layer.head_shape)


PROCESSORS = (LTXProcessor,)
