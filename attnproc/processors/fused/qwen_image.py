"""Qwen-Image: joint attention with a complex rotary table for each stream, and a mask over the text's padding."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, keep, tokens
from attnproc.processors.fused.parts import JOINT_NORMS, NORM_CODE, read_complex_rope, read_norms
from attnproc.processors.fused.steps import Layer, attend_jointly, project_out
from attnproc.settings import Settings


class QwenImageProcessor(QwenDoubleStreamAttnProcessor2_0):
    attnproc_settings: Settings
    inlines = NORM_CODE

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        joint = {"added_kv_proj_dim": WIDTH, "context_pre_only": False, "qk_norm": "rms_norm"}
        layer = Attention(WIDTH, heads=HEADS, dim_head=DIM, bias=True, **joint)
        turns = [torch.empty(length, DIM // 2, dtype=torch.complex64) for length in (IMAGE, TEXT)]
        for batch, mask in (1, None), (2, keep(2, TEXT)):
            yield layer, tokens(batch, IMAGE), tokens(batch, TEXT), mask, None, turns

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        image, text, text_mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
        if (
            text is None
            or image_rotary_emb is None
            or attention_mask is not None
            or not (text_mask is None or text_mask.dtype == torch.bool)
            or (norms := read_norms(attn, JOINT_NORMS, image.device)) is None
            or (image_rope := read_complex_rope(image_rotary_emb[0], image.shape[1], image.device)) is None
            or (text_rope := read_complex_rope(image_rotary_emb[1], text.shape[1], text.device)) is None
        ):
            return super().__call__(attn, image, text, text_mask, attention_mask, image_rotary_emb)

        mask = None if text_mask is None else F.pad(text_mask, (0, image.shape[1]), value=True)[:, None, None]
        layer = Layer(attn, self.attnproc_settings, norms, (-1, attn.inner_dim // attn.heads))
        text, image = attend_jointly(layer, text, image, text_rope, image_rope, mask)
        return project_out(attn, image), attn.to_add_out(text)


PROCESSORS = (QwenImageProcessor,)
