"""HunyuanVideo's double and single blocks. The text follows the video, and only the video is rotated."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import embeddings
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, keep, rope_tables, tokens
from attnproc.processors.fused.parts import JOINT_NORMS, NORM_CODE, QK_NORMS, is_sdpa_mask, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, attend_alone, attend_jointly, project_out
from attnproc.settings import Settings
from attnproc_kernels.prologue import Rope


class HunyuanVideoProcessor(HunyuanVideoAttnProcessor2_0):
    attnproc_settings: Settings
    inlines = (*NORM_CODE, (embeddings, "apply_rotary_emb"))

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        single = Attention(WIDTH, heads=HEADS, dim_head=DIM, bias=True, qk_norm="rms_norm", pre_only=True)
        for layer, batch in (double_block_example(), 1), (double_block_example(), 2), (single, 2):
            yield layer, tokens(batch, IMAGE), tokens(batch, TEXT), keep(batch, 1, 1, IMAGE + TEXT), rope_tables(IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        video, text, mask, tables = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        if text is None or not is_sdpa_mask(mask) or not (read := read_block(self, attn, video, text, tables)):
            return super().__call__(attn, video, text, mask, tables)

        layer, rope = read
        if attn.add_q_proj is not None:
            text, video = attend_jointly(layer, text, video, None, rope, mask)
            return project_out(attn, video), attn.to_add_out(text)
        # Rows that leave the text as it is.
        rows = (0, 0, 0, text.shape[1])
        rope = Rope(F.pad(rope.cos, rows, value=1.0), F.pad(rope.sin, rows))
        out = attend_alone(layer, torch.cat([video, text], 1), rope, mask)
        return out[:, : video.shape[1]], out[:, video.shape[1] :]


def read_block(processor: Any, attn: Any, video: Tensor, text: Tensor, tables: Any) -> tuple[Layer, Rope] | None:
    """A double block, which projects both of its outputs, or a single block, which projects neither."""
    is_single = attn.add_q_proj is None
    if tables is None or not text.shape[1] or not is_single == (attn.to_out is None) == (attn.to_add_out is None):
        return None
    norms = read_norms(attn, QK_NORMS if is_single else JOINT_NORMS, video.device)
    rope = read_rope(tables, video.shape[1], video.device)
    if norms is None or rope is None:
        return None
    return Layer(attn, processor.attnproc_settings, norms, (attn.heads, -1), text_last=True), rope


def double_block_example() -> Attention:
    joint = {"added_kv_proj_dim": WIDTH, "context_pre_only": False}
    return Attention(WIDTH, heads=HEADS, dim_head=DIM, bias=True, qk_norm="rms_norm", **joint)


PROCESSORS = (HunyuanVideoProcessor,)
