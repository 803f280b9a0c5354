"""CogVideoX: text and video share their projections, and only the video is rotated."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models import embeddings
from diffusers.models.attention_processor import Attention, CogVideoXAttnProcessor2_0
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, rope_tables, tokens
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, attend_alone, project_out
from attnproc.settings import Settings


class CogVideoXProcessor(CogVideoXAttnProcessor2_0):
    attnproc_settings: Settings
    inlines = (*NORM_CODE, (embeddings, "apply_rotary_emb"))

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        layer = Attention(WIDTH, heads=HEADS, dim_head=DIM, qk_norm="layer_norm", bias=True)
        yield layer, tokens(1, IMAGE), tokens(1, TEXT)
        yield layer, tokens(2, IMAGE), tokens(2, TEXT), None, rope_tables(IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        text, video, tables = encoder_hidden_states, hidden_states, image_rotary_emb
        norms = read_norms(attn, QK_NORMS, video.device)
        rope = None if tables is None else read_rope(tables, video.shape[1], video.device)
        unusual_rope = tables is not None and (rope is None or attn.is_cross_attention)
        if norms is None or unusual_rope or attention_mask is not None:
            return super().__call__(attn, video, text, attention_mask, tables)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1))
        out = project_out(attn, attend_alone(layer, torch.cat([text, video], 1), rope))
        text, video = out.split_with_sizes([text.shape[1], video.shape[1]], 1)
        return video, text


PROCESSORS = (CogVideoXProcessor,)
