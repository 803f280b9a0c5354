"""What each measured denoiser is called with, given its config and the size of its latent."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from torch import Tensor

Draw = Callable[..., Tensor]

PROMPT_TOKENS = 40  # of a prompt that is padded to its pipeline's length


def unet(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    inputs: dict[str, Any] = {
        "sample": draw(2, config.in_channels, height, width),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": draw(2, 77, config.cross_attention_dim),
    }
    if config.addition_embed_type:
        inputs["added_cond_kwargs"] = {"text_embeds": draw(2, 1280), "time_ids": draw(2, 6)}
    return inputs


def sd3(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    return {
        "hidden_states": draw(2, config.in_channels, height, width),
        "encoder_hidden_states": draw(2, 333, config.joint_attention_dim),
        "pooled_projections": draw(2, config.pooled_projection_dim),
        "timestep": torch.full((2,), 500.0),
    }


def flux(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    """For Flux.1, whose positions have three axes, and Flux.2, whose positions have four."""
    axes = len(config.axes_dims_rope)
    positions = torch.zeros(height // 2 * (width // 2), axes)
    positions[:, 1:3] = torch.cartesian_prod(torch.arange(height // 2), torch.arange(width // 2))
    inputs = {
        "hidden_states": draw(1, len(positions), config.in_channels),
        "encoder_hidden_states": draw(1, 512, config.joint_attention_dim),
        "timestep": draw(1).fill_(0.5),
        "img_ids": positions,
        "txt_ids": torch.zeros(512, axes),
    }
    if "pooled_projection_dim" in config:
        inputs["pooled_projections"] = draw(1, config.pooled_projection_dim)
    if config.get("guidance_embeds"):
        inputs["guidance"] = torch.full((1,), 4.0)
    return inputs


def cogvideox(config: Any, draw: Draw, frames: int, height: int, width: int) -> dict[str, Any]:
    inputs = {
        "hidden_states": draw(2, frames, config.in_channels, height, width),
        "encoder_hidden_states": draw(2, config.max_text_seq_length, config.text_embed_dim),
        "timestep": torch.full((2,), 500),
    }
    if config.use_rotary_positional_embeddings:
        grid = (height // 2, width // 2)
        inputs["image_rotary_emb"] = get_3d_rotary_pos_embed(
            config.attention_head_dim, ((0, 0), grid), grid, frames, device=inputs["timestep"].device
        )
    return inputs


def wan(config: Any, draw: Draw, frames: int, height: int, width: int) -> dict[str, Any]:
    return {
        "hidden_states": draw(1, config.in_channels, frames, height, width),
        "encoder_hidden_states": draw(1, 512, config.text_dim),
        "timestep": torch.full((1,), 500),
    }


def qwen_image(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    return {
        "hidden_states": draw(1, height // 2 * (width // 2), config.in_channels),
        "encoder_hidden_states": draw(1, 128, config.joint_attention_dim),
        "encoder_hidden_states_mask": (torch.arange(128) < 100)[None],
        "timestep": draw(1).fill_(0.5),
        "img_shapes": [[(1, height // 2, width // 2)]],
    }


def chroma(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    """The model makes a [queries, keys] mask of this one, which covers the prompt and then the image."""
    inputs = flux(config, draw, height, width)
    places = torch.arange(len(inputs["txt_ids"]) + len(inputs["img_ids"]))
    return inputs | {"attention_mask": ((places < PROMPT_TOKENS) | (places >= len(inputs["txt_ids"])))[None]}


def auraflow(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    return {
        "hidden_states": draw(2, config.in_channels, height, width),
        "encoder_hidden_states": draw(2, 256, config.joint_attention_dim),
        "timestep": draw(2).fill_(0.5),
    }


def pixart(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    return _padded_captions(config, draw, 300) | {
        "hidden_states": draw(2, config.in_channels, height, width),
        "timestep": torch.full((2,), 500.0),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }


def ltx(config: Any, draw: Draw, frames: int, height: int, width: int) -> dict[str, Any]:
    return _padded_captions(config, draw, 128) | {
        "hidden_states": draw(2, frames * height * width, config.in_channels),
        "timestep": torch.full((2,), 500.0),
        "num_frames": frames,
        "height": height,
        "width": width,
    }


def ltx2(config: Any, draw: Draw, frames: int, height: int, width: int) -> dict[str, Any]:
    return {
        "hidden_states": draw(2, frames * height * width, config.in_channels),
        "encoder_hidden_states": draw(2, 1024, config.caption_channels),
        "audio_hidden_states": draw(2, 126, config.audio_in_channels),
        "audio_encoder_hidden_states": draw(2, 1024, config.caption_channels),
        "timestep": torch.full((2,), 500.0),
        "num_frames": frames,
        "height": height,
        "width": width,
        "audio_num_frames": 126,
    }


def z_image(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    return {
        "x": [draw(config.in_channels, 1, height, width)],
        "cap_feats": [draw(PROMPT_TOKENS, config.cap_feat_dim)],
        "t": draw(1).fill_(0.5),
    }


def krea2(config: Any, draw: Draw, height: int, width: int) -> dict[str, Any]:
    patches = height // 2 * (width // 2)
    return {
        "hidden_states": draw(1, patches, config.in_channels),
        "encoder_hidden_states": draw(1, 512, config.num_text_layers, config.text_hidden_dim),
        "encoder_attention_mask": _prompt_mask(1, 512).bool(),
        "timestep": draw(1).fill_(0.5),
        "position_ids": torch.randint(64, (512 + patches, 3)),
    }


def hunyuan_video(config: Any, draw: Draw, frames: int, height: int, width: int) -> dict[str, Any]:
    return {
        "hidden_states": draw(1, config.in_channels, frames, height, width),
        "encoder_hidden_states": draw(1, 256, config.text_embed_dim),
        "encoder_attention_mask": _prompt_mask(1, 256),
        "pooled_projections": draw(1, config.pooled_projection_dim),
        "timestep": draw(1).fill_(500),
        "guidance": draw(1).fill_(6000),
    }


def hunyuan_video_15(config: Any, draw: Draw, frames: int, height: int, width: int) -> dict[str, Any]:
    """From text alone, which an image of zeros tells the model."""
    return {
        "hidden_states": draw(1, config.in_channels, frames, height, width),
        "encoder_hidden_states": draw(1, 1000, config.text_embed_dim),
        "encoder_attention_mask": _prompt_mask(1, 1000),
        "encoder_hidden_states_2": draw(1, 256, config.text_embed_2_dim),
        "encoder_attention_mask_2": _prompt_mask(1, 256),
        "image_embeds": draw(1, 729, config.image_embed_dim).zero_(),
        "timestep": draw(1).fill_(500),
    }


def _prompt_mask(batch: int, tokens: int) -> Tensor:
    """Of integers, as a tokenizer makes it."""
    return (torch.arange(tokens) < PROMPT_TOKENS).long().repeat(batch, 1)


def _padded_captions(config: Any, draw: Draw, tokens: int) -> dict[str, Tensor]:
    """The model turns their mask into a bias."""
    return {
        "encoder_hidden_states": draw(2, tokens, config.caption_channels),
        "encoder_attention_mask": _prompt_mask(2, tokens),
    }
