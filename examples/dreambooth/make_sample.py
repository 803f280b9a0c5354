"""Make a tiny model with random weights in FOLDER/model, and five pictures in FOLDER/images. Downloads nothing."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import CLIPTextModel, CLIPTextModelWithProjection

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The examples are not installed with the library.

from examples.common.tiny import COLOURS, ball, clip, t5

BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
# Attention only at a quarter of the latents' size, which keeps 512 pixels quick on a CPU.
UNET = {
    "sample_size": 8,
    "block_out_channels": (8, 16, 32),
    "down_block_types": ("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,  # The number of heads, despite the name.
}


def vae(**config: Any) -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(4, 4, 8, 8),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=2,
        mid_block_add_attention=False,
        **config,
    )


def sd(text_width: int = 16, **unet: Any) -> Any:
    return diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(**UNET | unet, cross_attention_dim=text_width),
        vae=vae(),
        scheduler=diffusers.DDIMScheduler(**BETAS, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **clip(CLIPTextModel, text_width),
    )


def sdxl(clip_widths: tuple[int, int] = (16, 24), time_width: int = 8, **unet: Any) -> Any:
    return diffusers.StableDiffusionXLPipeline(
        unet=diffusers.UNet2DConditionModel(
            **UNET | unet,
            cross_attention_dim=sum(clip_widths),
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=time_width,
            projection_class_embeddings_input_dim=clip_widths[1] + 6 * time_width,
        ),
        vae=vae(scaling_factor=0.13025),
        scheduler=diffusers.EulerDiscreteScheduler(**BETAS),
        **clip(CLIPTextModel, clip_widths[0]),
        **clip(CLIPTextModelWithProjection, clip_widths[1], "_2"),
    )


def sd3(
    clip_widths: tuple[int, int] = (16, 24), t5_width: int = 48, heads: int = 2, head_dim: int = 16, layers: int = 2
) -> Any:
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=8,
            num_layers=layers,
            num_attention_heads=heads,
            attention_head_dim=head_dim,
            caption_projection_dim=heads * head_dim,
            joint_attention_dim=t5_width,
            pooled_projection_dim=sum(clip_widths),
            pos_embed_max_size=64,
            qk_norm="rms_norm",
            dual_attention_layers=tuple(range(layers // 2)),
        ),
        vae=vae(latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **clip(CLIPTextModelWithProjection, clip_widths[0]),
        **clip(CLIPTextModelWithProjection, clip_widths[1], "_2"),
        **t5(t5_width, "_3"),
    )


def flux(clip_width: int = 16, t5_width: int = 32, heads: int = 2, rope: tuple[int, ...] = (4, 6, 6)) -> Any:
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            num_layers=1,
            num_single_layers=2,
            num_attention_heads=heads,
            attention_head_dim=sum(rope),
            axes_dims_rope=rope,
            joint_attention_dim=t5_width,
            pooled_projection_dim=clip_width,
            guidance_embeds=True,
        ),
        vae=vae(latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        **clip(CLIPTextModel, clip_width),
        **t5(t5_width, "_2"),
    )


PIPELINES: dict[str, Callable[..., Any]] = {"sd": sd, "sdxl": sdxl, "sd3": sd3, "flux": flux}


def make_images(folder: Path, colours: tuple[str, ...] = COLOURS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, colour in enumerate(colours):
        ball(colour, 0.3 + 0.1 * number, height=96, width=128).save(folder / f"{colour}.png")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--family", choices=PIPELINES, default="sd")
    args = parser.parse_args()
    if (args.folder / "model").exists() or (args.folder / "images").exists():
        parser.error(f"{args.folder} already holds a model or images")
    torch.manual_seed(0)
    PIPELINES[args.family]().save_pretrained(args.folder / "model")
    make_images(args.folder / "images")
