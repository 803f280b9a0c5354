"""Flux's double and single blocks. One rotary table covers the text and then the image."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, keep, pack, rope_tables, tokens
from attnproc.processors.fused.parts import JOINT_NORMS, NORM_CODE, QK_NORMS, is_sdpa_mask, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, attend_alone, attend_jointly, project_out
from attnproc.settings import Settings
from attnproc_kernels.prologue import Rope


class FluxProcessor(FluxAttnProcessor):
    attnproc_settings: Settings
    inlines = NORM_CODE

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        yield from double_block_examples(FluxAttention)
        single = FluxAttention(WIDTH, HEADS, DIM, bias=True, pre_only=True)
        yield single, tokens(2, IMAGE), None, None, rope_tables(IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        call = attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        out = run_block(self, *call)
        return super().__call__(*call) if out is None else out


def run_block(
    processor: Any, attn: Any, image: Tensor, text: Tensor | None, mask: Tensor | None, tables: Any
) -> Tensor | tuple[Tensor, Tensor] | None:
    """A double block's two outputs or a single block's unprojected one. None if the call is one for the twin."""
    if (text is None) != (attn.added_kv_proj_dim is None) or not is_usual(mask, tables):
        return None
    text_tokens = 0 if text is None else text.shape[1]
    norms = read_norms(attn, QK_NORMS if text is None else JOINT_NORMS, image.device)
    rope = read_rope(tables, text_tokens + image.shape[1], image.device)
    if norms is None or rope is None:
        return None

    layer = Layer(attn, processor.attnproc_settings, norms, (-1, attn.head_dim), attn.fused_projections)
    if text is None:
        return attend_alone(layer, image, rope, mask)
    text_rope = Rope(rope.cos[:text_tokens], rope.sin[:text_tokens])
    image_rope = Rope(rope.cos[text_tokens:], rope.sin[text_tokens:])
    text, image = attend_jointly(layer, text, image, text_rope, image_rope, mask)
    return project_out(attn, image), attn.to_add_out(text)


def double_block_examples(layer_class: type) -> Iterator[tuple[Any, ...]]:
    for batch, mask in (1, None), (2, keep(2, 1, 1, TEXT + IMAGE)):
        layer = layer_class(WIDTH, HEADS, DIM, bias=True, added_kv_proj_dim=WIDTH)
        if batch == 2:
            pack(layer, "to_qkv", "to_added_qkv")
        yield layer, tokens(batch, IMAGE), tokens(batch, TEXT), mask, rope_tables(TEXT + IMAGE)


def is_usual(mask: Tensor | None, tables: Any) -> bool:
    return tables is not None and is_sdpa_mask(mask)


PROCESSORS = (FluxProcessor,)
