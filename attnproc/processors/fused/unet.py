"""Self- and cross-attention of the UNets and their VAE. An eager UNet step waits for Python, so this does little."""

from typing import Any

from diffusers.models.attention_processor import AttnProcessor2_0
from torch import Tensor

from attnproc.ops.attention.function import attend
from attnproc.processors.fused.steps import project_out
from attnproc.processors.stand_ins import needs_twin
from attnproc.settings import Settings


class UNetProcessor(AttnProcessor2_0):
    attnproc_settings: Settings

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if (
            args
            or kwargs
            or needs_twin(self)
            or not (attn.spatial_norm is attn.norm_cross is attn.norm_q is attn.norm_k is None)
            or not (attention_mask is None or _spans_keys(attention_mask, hidden_states, encoder_hidden_states))
        ):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, temb, *args, **kwargs)

        is_picture = hidden_states.dim() == 4
        tokens = hidden_states.flatten(2).mT if is_picture else hidden_states
        if attn.group_norm is not None:
            # One copy here, where each of the three projections would make its own.
            tokens = attn.group_norm(tokens.mT).mT.contiguous()
        context = tokens if encoder_hidden_states is None else encoder_hidden_states

        q, k, v = attn.to_q(tokens), attn.to_k(context), attn.to_v(context)
        (batch, queries, width), heads, keys = q.shape, attn.heads, k.shape[1]
        out = attend(
            q.view(batch, queries, heads, width // heads),
            k.view(batch, keys, heads, width // heads),
            v.view(batch, keys, heads, width // heads),
            self.attnproc_settings,
            None if attention_mask is None else attention_mask[:, None],
        )
        del q, k, v
        out = project_out(attn, out.flatten(2))

        if is_picture:
            out = out.mT.reshape(hidden_states.shape)
        if attn.residual_connection:
            out = out + hidden_states
        return out if attn.rescale_output_factor == 1 else out / attn.rescale_output_factor


def _spans_keys(mask: Tensor, tokens: Tensor, context: Tensor | None) -> bool:
    """Whether the mask is [batch, 1 or queries, keys]. The stock code pads other lengths and takes a mask a head."""
    keys = tokens if context is None else context
    return mask.dim() == keys.dim() == 3 and mask.shape[0] == keys.shape[0] and mask.shape[2] == keys.shape[1]


PROCESSORS = (UNetProcessor,)
