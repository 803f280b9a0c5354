"""Wan's self-attention, whose norms span all heads. Its cross-attention has no rotation, so nothing to fuse."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, WIDTH, pack, rope_tables, tokens
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, attend_alone, project_out
from attnproc.settings import Settings
from attnproc_kernels.prologue import Rope


class WanProcessor(WanAttnProcessor):
    attnproc_settings: Settings
    inlines = NORM_CODE

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        yield WanAttention(WIDTH, HEADS, DIM), tokens(2, IMAGE), None, None, rope_tables(1, IMAGE, 1)
        yield pack(WanAttention(WIDTH, HEADS, DIM), "to_qkv"), tokens(1, IMAGE), None, None, rope_tables(1, IMAGE, 1)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if (
            not (encoder_hidden_states is attention_mask is attn.add_k_proj is None)
            or attn.is_cross_attention
            or (norms := read_norms(attn, QK_NORMS, hidden_states.device, across_heads=True)) is None
            or (rope := _read_rope(rotary_emb, hidden_states)) is None
        ):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1), attn.fused_projections)
        return project_out(attn, attend_alone(layer, hidden_states, rope))


def _read_rope(tables: tuple[Tensor, Tensor] | None, tokens: Tensor) -> Rope | None:
    if tables is None or any(table.shape[:-1] != (1, tokens.shape[1], 1) for table in tables):
        return None
    return read_rope([table[0, :, 0] for table in tables], tokens.shape[1], tokens.device, pairwise=True)


PROCESSORS = (WanProcessor,)
