"""AuraFlow's joint and single blocks: float32 layer norms, no rotary embedding, and the layer's own scale."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.attention_processor import Attention, AuraFlowAttnProcessor2_0
from diffusers.models.normalization import FP32LayerNorm
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, keep, tokens
from attnproc.processors.fused.parts import JOINT_NORMS, QK_NORMS, read_norms
from attnproc.processors.fused.steps import Layer, attend_alone, attend_jointly, project_out
from attnproc.settings import Settings

# Not among every family's norms: Wan has this class outside attention, and stays fused if someone replaces its code.
_NORM_KINDS: dict[type, str] = {FP32LayerNorm: "layer"}


class AuraFlowProcessor(AuraFlowAttnProcessor2_0):
    attnproc_settings: Settings
    inlines = ((FP32LayerNorm, "forward"),)

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        sizes = {"query_dim": WIDTH, "heads": HEADS, "dim_head": DIM, "qk_norm": "fp32_layer_norm", "scale_qk": False}
        yield Attention(**sizes), tokens(2, IMAGE)
        joint = Attention(**sizes, added_kv_proj_dim=WIDTH, context_pre_only=False)
        for batch in 1, 2:
            yield joint, tokens(batch, IMAGE), tokens(batch, TEXT), keep(batch, 1, 1, TEXT + IMAGE)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        *args: Any,  # These and the keywords, a mask among them, are ignored, as they are by the stock processor.
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        image, text = hidden_states, encoder_hidden_states
        norms = read_norms(attn, QK_NORMS if text is None else JOINT_NORMS, image.device, kinds=_NORM_KINDS)
        if norms is None or image.dim() != 3 or not (text is None or text.dim() == 3):
            return super().__call__(attn, image, text, *args, **kwargs)

        layer = Layer(attn, self.attnproc_settings, norms, (attn.heads, -1), scale=attn.scale)
        if text is None:
            return project_out(attn, attend_alone(layer, image))
        text, image = attend_jointly(layer, text, image)
        return project_out(attn, image), attn.to_add_out(text)


PROCESSORS = (AuraFlowProcessor,)
