"""SD3 and SD3.5: joint attention with no rotary embedding, and SD3.5's second attention over the image alone."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.attention_processor import Attention, JointAttnProcessor2_0
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, keep, tokens
from attnproc.processors.fused.parts import JOINT_NORMS, NORM_CODE, QK_NORMS, read_norms
from attnproc.processors.fused.steps import Layer, attend_alone, attend_jointly, project_out
from attnproc.settings import Settings


class SD3Processor(JointAttnProcessor2_0):
    attnproc_settings: Settings
    inlines = NORM_CODE

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        sizes = {"query_dim": WIDTH, "heads": HEADS, "dim_head": DIM, "bias": True}
        yield Attention(**sizes, qk_norm="rms_norm"), tokens(2, IMAGE)
        for batch, norm, is_last in (1, "rms_norm", False), (2, None, True):
            layer = Attention(**sizes, qk_norm=norm, added_kv_proj_dim=WIDTH, context_pre_only=is_last)
            yield layer, tokens(batch, IMAGE), tokens(batch, TEXT), keep(batch, 1, 1, TEXT + IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,  # Ignored, as it is by the stock processor.
        *args: Any,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        norms = read_norms(attn, QK_NORMS if encoder_hidden_states is None else JOINT_NORMS, hidden_states.device)
        if norms is None:
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, *args, **kwargs)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1))
        if encoder_hidden_states is None:
            return project_out(attn, attend_alone(layer, hidden_states))
        # The last block discards its text output, but hooks and other callers see it, so it is computed all the same.
        text, image = attend_jointly(layer, encoder_hidden_states, hidden_states)
        return project_out(attn, image), text if attn.context_pre_only else attn.to_add_out(text)


PROCESSORS = (SD3Processor,)
