"""CogVideoX: text and video share their projections, and only the video is rotated."""

from typing import Any

import torch
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0
from torch import Tensor

from attnproc.processors.fused.parts import QK_NORMS, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, attend_alone, project_out
from attnproc.processors.stand_ins import needs_twin
from attnproc.settings import Settings


class CogVideoXProcessor(CogVideoXAttnProcessor2_0):
    attnproc_settings: Settings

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
        if norms is None or unusual_rope or attention_mask is not None or needs_twin(self):
            return super().__call__(attn, video, text, attention_mask, tables)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1))
        out = project_out(attn, attend_alone(layer, torch.cat([text, video], 1), rope))
        text, video = out.split_with_sizes([text.shape[1], video.shape[1]], 1)
        return video, text


PROCESSORS = (CogVideoXProcessor,)
