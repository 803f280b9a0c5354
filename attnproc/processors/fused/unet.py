"""Self- and cross-attention of the UNets and their VAE. An eager UNet step waits for Python, so this does little."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, tokens
from attnproc.processors.fused.operations import attend_merged
from attnproc.processors.fused.parts import is_ready_mask
from attnproc.processors.fused.steps import project_out
from attnproc.settings import Settings


class UNetProcessor(AttnProcessor2_0):
    attnproc_settings: Settings
    inlines = ((Attention, "prepare_attention_mask"),)

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        layer = Attention(WIDTH, heads=HEADS, dim_head=DIM)
        yield layer, tokens(1, IMAGE)
        yield layer, tokens(2, IMAGE), tokens(2, TEXT), torch.empty(2, 1, TEXT)
        vae = {"bias": True, "norm_num_groups": 4, "residual_connection": True, "rescale_output_factor": 2.0}
        yield Attention(WIDTH, heads=1, dim_head=WIDTH, **vae), torch.empty(2, WIDTH, 2, 3)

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
        attended = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        if (
            args
            or kwargs
            or not (attn.spatial_norm is attn.norm_cross is attn.norm_q is attn.norm_k is None)
            or not (attention_mask is None or is_ready_mask(attn, Attention, attention_mask, attended))
        ):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, temb, *args, **kwargs)

        is_picture = hidden_states.dim() == 4
        tokens = hidden_states.flatten(2).mT if is_picture else hidden_states
        if attn.group_norm is not None:
            # One copy here, where each of the three projections would make its own.
            tokens = attn.group_norm(tokens.mT).mT.contiguous()
        context = tokens if encoder_hidden_states is None else encoder_hidden_states

        q, k, v = attn.to_q(tokens), attn.to_k(context), attn.to_v(context)
        mask = None if attention_mask is None else attention_mask[:, None]
        out = attend_merged(q, k, v, attn.heads, self.attnproc_settings.in_layer(attn), mask)
        del q, k, v
        out = project_out(attn, out)

        if is_picture:
            out = out.mT.reshape(hidden_states.shape)
        if attn.residual_connection:
            out = out + hidden_states
        return out if attn.rescale_output_factor == 1 else out / attn.rescale_output_factor


PROCESSORS = (UNetProcessor,)
