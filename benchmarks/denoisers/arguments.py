"""A recipe for calling a denoiser, and the arguments that follow from it and from the model's signature."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnproc.cli.model_inputs import PROMPT_TOKENS

Arguments = dict[str, Any]

_TEXT_WIDTHS = (
    *("caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim", "in_text_dim"),
    *("context_in_dim", "text_in_dim", "dit_text_dim", "cond_token_dim", "cross_attention_dim"),
)
_LATENTS = ("hidden_states", "sample")
_TIMES = ("timestep", "timesteps", "r_timestep", "timestep_ratio", "t")
_PROMPT_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask", "encoder_mask")


def blank(*size: int) -> Tensor:
    """An activation."""
    return torch.empty(size, dtype=torch.bfloat16, device="meta")


def places(*size: int) -> Tensor:
    """Positions or ids, whose values decide no shape."""
    return torch.zeros(size, dtype=torch.long)


def prompt_mask(batch: int, tokens: int, dtype: torch.dtype = torch.long) -> Tensor:
    return (torch.arange(tokens) < PROMPT_TOKENS).to(dtype).repeat(batch, 1)


@dataclass(frozen=True)
class Recipe:
    latent: tuple[int, ...]  # the shape of the first argument, whose first size is the batch
    prompt: int = PROMPT_TOKENS  # with its padding, if the pipeline pads
    mask: torch.dtype | None = None  # of the prompt's mask, if the pipeline passes one
    config: Arguments = field(default_factory=dict)  # what the default config leaves open, or cannot run without
    more: Arguments | Callable[[Any], Arguments] = field(default_factory=dict)  # or made from the model

    def arguments(self, model: Any) -> Arguments:
        """Those of the usual arguments that the model takes, and `more`."""
        config, batch = model.config, self.latent[0]
        usual: Arguments = dict.fromkeys(_LATENTS, blank(*self.latent)) | dict.fromkeys(_TIMES, blank(batch))
        usual |= dict.fromkeys(("original_size", "target_size", "crop_coords"), blank(batch, 2))
        if isinstance(width := _first(config, *_TEXT_WIDTHS), int):
            usual["encoder_hidden_states"] = blank(batch, self.prompt, width)
        if self.mask:
            usual |= dict.fromkeys(_PROMPT_MASKS, prompt_mask(batch, self.prompt, self.mask))
        if width := _first(config, "pooled_projection_dim", "in_text_dim2"):
            usual["pooled_projections"] = blank(batch, width)
        if config.get("guidance_embeds"):
            usual["guidance"] = blank(batch)
        if axes := config.get("axes_dims_rope"):
            usual |= {
                "img_ids": places(math.prod(self.latent[1:-1]), len(axes)),
                "txt_ids": places(self.prompt, len(axes)),
            }
        taken = inspect.signature(model.forward).parameters
        more = self.more(model) if callable(self.more) else self.more
        return {name: value for name, value in usual.items() if name in taken} | more


def _first(config: Any, *names: str) -> Any:
    return next((config[name] for name in names if config.get(name)), None)
