"""HunyuanVideo 1.5: HunyuanVideo's double block, in which the text's padding neither is seen nor sees anything.

The stock processor says so with a [queries, keys] mask. Here a key mask hides the padding, whose results are then set
to the zeros that a query gets when it sees no key.
"""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from diffusers.models.transformers.transformer_hunyuan_video15 import HunyuanVideo15AttnProcessor2_0
from torch import Tensor

from attnproc.processors.examples import IMAGE, TEXT, keep, rope_tables, tokens
from attnproc.processors.fused.hunyuan_video import HunyuanVideoProcessor, double_block_example, read_block
from attnproc.processors.fused.steps import attend_jointly, project_out
from attnproc.settings import Settings


class HunyuanVideo15Processor(HunyuanVideo15AttnProcessor2_0):
    attnproc_settings: Settings
    inlines = HunyuanVideoProcessor.inlines

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        layer = double_block_example()
        for batch in 1, 2:
            yield layer, tokens(batch, IMAGE), tokens(batch, TEXT), keep(batch, TEXT), rope_tables(IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        video, text, text_mask, tables = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        if (
            text is None
            or text_mask is None
            or text_mask.shape != text.shape[:2]
            or attn.add_q_proj is None
            or not (read := read_block(self, attn, video, text, tables))
        ):
            return super().__call__(attn, video, text, text_mask, tables)

        (layer, rope), text_mask = read, text_mask.bool()
        mask = F.pad(text_mask, (video.shape[1], 0), value=True)[:, None, None]
        text, video = attend_jointly(layer, text, video, None, rope, mask)
        return project_out(attn, video), attn.to_add_out(text.where(text_mask[..., None], 0))


PROCESSORS = (HunyuanVideo15Processor,)
