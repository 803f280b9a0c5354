"""Z-Image: self-attention with a complex rotary table for each sample, and a mask over the shorter samples' ends."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_z_image import ZSingleStreamAttnProcessor
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, WIDTH, keep, tokens
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, is_sdpa_mask, read_complex_rope, read_norms
from attnproc.processors.fused.steps import Layer, attend_alone, project_out
from attnproc.settings import Settings


class ZImageProcessor(ZSingleStreamAttnProcessor):
    attnproc_settings: Settings
    inlines = NORM_CODE

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        layer = Attention(WIDTH, heads=HEADS, dim_head=DIM, qk_norm="rms_norm")
        for batch, mask in (1, None), (2, keep(2, IMAGE)):
            yield layer, tokens(batch, IMAGE), None, mask, torch.empty(batch, IMAGE, DIM // 2, dtype=torch.complex64)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,  # Ignored, as it is by the stock processor.
        attention_mask: Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Tensor:
        x, mask, turns = hidden_states, attention_mask, freqs_cis
        if mask is not None and mask.dim() == 2:
            mask = mask[:, None, None]
        if (
            turns is None
            or not (x.dim() == turns.dim() == 3 and turns.shape[:2] == x.shape[:2])
            or not is_sdpa_mask(mask)
            or len(attn.to_out) != 2
            or (norms := read_norms(attn, QK_NORMS, x.device)) is None
            or (rope := read_complex_rope(turns.flatten(0, 1), x.shape[0] * x.shape[1], x.device)) is None
        ):
            return super().__call__(attn, x, encoder_hidden_states, attention_mask, turns)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1), rope_by_sample=True)
        return project_out(attn, attend_alone(layer, x, rope, mask))


PROCESSORS = (ZImageProcessor,)
