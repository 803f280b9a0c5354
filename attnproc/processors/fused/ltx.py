"""LTX-Video's self- and cross-attention. The norms span all heads, and each sample and head has its own rotation."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx import LTXAttention, LTXVideoAttnProcessor
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, tokens
from attnproc.processors.fused.operations import attend, prologue
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, is_ready_mask, read_norms, read_rope
from attnproc.processors.fused.steps import fold_scale, project_out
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
        rope = None if tables is None or text is not None else _read_rope(tables, video, attn.inner_dim)
        if (
            (tables is not None and rope is None)
            or not video.dim() == context.dim() == 3
            or video.shape[0] != context.shape[0]
            or not (mask is None or is_ready_mask(attn, LTXAttention, mask, context))
            or (norms := read_norms(attn, QK_NORMS, video.device)) is None
        ):
            return super().__call__(attn, video, text, mask, tables)

        settings = self.attnproc_settings.in_layer(attn)
        q = attn.to_q(video)
        q_norm, scale = fold_scale(q, norms[0], scale=(q.shape[2] // attn.heads) ** -0.5)
        q = _norm_and_rotate(q, q_norm, rope, attn.heads, settings)
        k = _norm_and_rotate(attn.to_k(context), norms[1], rope, attn.heads, settings)
        v = torch.unflatten(attn.to_v(context), 2, (attn.heads, -1))
        out = attend(q, k, v, settings, None if mask is None else mask[:, None], scale=scale)
        del q, k, v
        return project_out(attn, out.flatten(2))


def _read_rope(tables: tuple[Tensor, Tensor], video: Tensor, width: int) -> Rope | None:
    """With a row for each token of each sample."""
    if any(table.shape != (*video.shape[:2], width) for table in tables):
        return None
    return read_rope([table.flatten(0, 1) for table in tables], video.shape[0] * video.shape[1], video.device)


def _norm_and_rotate(x: Tensor, norm: Norm, rope: Rope | None, heads: int, settings: Settings) -> Tensor:
    """The prologue shares its tables among samples and heads, so it is given one long sample with one wide head."""
    batch, length, width = x.shape
    out = prologue(Stream(x.reshape(1, batch * length, 1, width), norm, rope), settings=settings)
    return out.reshape(batch, length, heads, width // heads)


PROCESSORS = (LTXProcessor,)
