"""The denoisers that are measured: real widths and resolutions, random weights, and fewer layers where stated."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import diffusers
import torch

from attnproc.cli import model_inputs
from attnproc.integrations.diffusers_private import kept_in_float32

# What a miniature gets for each of these settings, if its class has the setting. Head dims are not among them.
_MINIATURE = {
    "num_attention_heads": 2,
    "num_layers": 2,
    "num_single_layers": 1,
    "dual_attention_layers": (0,),
    "caption_projection_dim": 128,
    "pos_embed_max_size": 8,
    "joint_attention_dim": 32,
    "text_dim": 32,
    "text_embed_dim": 32,
    "ffn_dim": 32,
    "caption_channels": 32,
    "num_mmdit_layers": 1,
    "num_single_dit_layers": 1,
    "approximator_hidden_dim": 32,
    "num_refiner_layers": 1,
}
_MINIATURE_UNET = {
    "block_out_channels": (32, 128),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": 2,  # which in a UNet is the number of heads
    "transformer_layers_per_block": 1,
    "layers_per_block": 1,
}


def cast_as_loaded(model: Any, dtype: torch.dtype) -> Any:
    """As from_pretrained casts it, which model.to() does not."""
    in_float32 = kept_in_float32(model)
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_floating_point() and in_float32.isdisjoint(name.split(".")):
            tensor.data = tensor.data.to(dtype)
    return model


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def stack_samples(model: Any, inputs: Any, output: Any) -> tuple[torch.Tensor]:
    return (torch.stack(output[0]),)


@dataclass(frozen=True)
class Denoiser:
    model_class: str
    config: dict[str, Any]
    make_inputs: Callable[..., dict[str, Any]]
    latent: tuple[int, ...]  # (height, width) or (frames, height, width), in latent pixels
    description: str
    miniature_config: dict[str, Any] = field(default_factory=dict)  # settings that must match the narrower width
    # Too large for most cards. Its weights are drawn in their own dtype, and not in float32, which takes twice as much.
    large: bool = False
    lists_samples: bool = False  # Its prediction is a list of tensors, which is stacked to be like the others'.

    def __str__(self) -> str:
        return self.description

    def miniature(self) -> "Denoiser":
        """The same kinds of layer with two heads, on a few pixels: small enough for any machine."""
        settings = inspect.signature(getattr(diffusers, self.model_class)).parameters
        smaller = _MINIATURE_UNET if "block_out_channels" in settings else _MINIATURE
        config = self.config | {key: value for key, value in smaller.items() if key in settings} | self.miniature_config
        return replace(self, config=config, latent=(2, 6, 10)[-len(self.latent) :], large=False)

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        with device, _default_dtype(dtype if self.large else torch.float32):
            model = getattr(diffusers, self.model_class)(**self.config)
        if self.lists_samples:
            model.register_forward_hook(stack_samples)
        return cast_as_loaded(model, dtype).eval().requires_grad_(False)

    def inputs(self, model: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        torch.manual_seed(0)
        with device:
            # Drawn in float32, so that every dtype gets the same numbers.
            return self.make_inputs(model.config, lambda *size: torch.randn(size).to(dtype), *self.latent)


_SD15 = Denoiser(
    "UNet2DConditionModel",
    {"sample_size": 64, "cross_attention_dim": 768},
    model_inputs.unet,
    (64, 64),
    "SD 1.5, 512 x 512, batch 2",
)
_SDXL = Denoiser(
    "UNet2DConditionModel",
    {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "attention_head_dim": (5, 10, 20),
        "transformer_layers_per_block": (1, 2, 10),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    model_inputs.unet,
    (128, 128),
    "SDXL, 1024 x 1024, batch 2",
)
_SD35 = Denoiser(
    "SD3Transformer2DModel",
    {
        "num_layers": 24,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 384,
        "qk_norm": "rms_norm",
        "dual_attention_layers": tuple(range(13)),
    },
    model_inputs.sd3,
    (128, 128),
    "SD3.5 Medium, 1024 x 1024, batch 2",
)
_FLUX = Denoiser(
    "FluxTransformer2DModel",
    {"num_layers": 4, "num_single_layers": 8},
    model_inputs.flux,
    (128, 128),
    "Flux.1, 1024 x 1024, 12 of 57 layers",
)
_LTX2 = Denoiser(
    "LTX2VideoTransformer3DModel",
    {"num_layers": 4, "rope_type": "split"},
    model_inputs.ltx2,
    (16, 16, 24),
    "LTX-2, 121 frames of 768 x 512 with audio, batch 2, 4 of 48 layers",
    {"num_layers": 1, "cross_attention_dim": 256, "audio_num_attention_heads": 2, "audio_cross_attention_dim": 128},
)

MODELS = {
    "sd15": _SD15,
    "sdxl": _SDXL,
    "sdxl-832x1216": replace(_SDXL, latent=(152, 104), description="SDXL, 832 x 1216, batch 2"),
    "sd35": _SD35,
    "sd35-832x1216": replace(_SD35, latent=(152, 104), description="SD3.5 Medium, 832 x 1216, batch 2"),
    "flux": _FLUX,
    "flux-768": replace(_FLUX, latent=(96, 96), description="Flux.1, 768 x 768, 12 of 57 layers"),
    "flux-full": replace(
        _FLUX,
        config={"num_layers": 19, "num_single_layers": 38},
        description="Flux.1 at full depth, 1024 x 1024, 57 layers",
        large=True,
    ),
    "cogvideox": Denoiser(
        "CogVideoXTransformer3DModel",
        {"num_layers": 4, "num_attention_heads": 48, "use_rotary_positional_embeddings": True},
        model_inputs.cogvideox,
        (13, 60, 90),
        "CogVideoX-5b, 49 frames of 720 x 480, batch 2, 4 of 42 layers",
    ),
    "wan": Denoiser(
        "WanTransformer3DModel",
        {"num_layers": 4, "num_attention_heads": 12, "ffn_dim": 8960},
        model_inputs.wan,
        (21, 60, 104),
        "Wan 1.3B, 81 frames of 832 x 480, 4 of 30 layers",
    ),
    "qwen-image": Denoiser(
        "QwenImageTransformer2DModel",
        {"num_layers": 8},
        model_inputs.qwen_image,
        (128, 128),
        "Qwen-Image, 1024 x 1024, padded prompt, 8 of 60 layers",
    ),
    "flux2": Denoiser(
        "Flux2Transformer2DModel",
        {"num_layers": 1, "num_single_layers": 6},
        model_inputs.flux,
        (128, 128),
        "Flux.2, 1024 x 1024, 7 of 56 layers",
    ),
    "chroma": Denoiser(
        "ChromaTransformer2DModel",
        {"num_layers": 2, "num_single_layers": 4},
        model_inputs.chroma,
        (128, 128),
        "Chroma, 1024 x 1024, padded prompt, 6 of 57 layers",
    ),
    "auraflow": Denoiser(
        "AuraFlowTransformer2DModel",
        {"num_mmdit_layers": 1, "num_single_dit_layers": 5, "pos_embed_max_size": 9216},
        model_inputs.auraflow,
        (128, 128),
        "AuraFlow, 1024 x 1024, batch 2, 6 of 36 layers",
        {"caption_projection_dim": 512, "pos_embed_max_size": 64},
    ),
    "pixart": Denoiser(
        "PixArtTransformer2DModel",
        {"num_layers": 14, "caption_channels": 4096, "use_additional_conditions": False},
        model_inputs.pixart,
        (128, 128),
        "PixArt-Sigma, 1024 x 1024, batch 2, padded prompt, 14 of 28 layers",
        {"cross_attention_dim": 144},
    ),
    "ltx": Denoiser(
        "LTXVideoTransformer3DModel",
        {"num_layers": 6},
        model_inputs.ltx,
        (21, 16, 22),
        "LTX-Video, 161 frames of 704 x 512, batch 2, padded prompt, 6 of 28 layers",
        {"cross_attention_dim": 128},
    ),
    "ltx2": _LTX2,
    "ltx2-interleaved": replace(
        _LTX2,
        config=_LTX2.config | {"rope_type": "interleaved"},
        description="LTX-2 with interleaved rope, 121 frames of 768 x 512 with audio, batch 2, 4 of 48 layers",
    ),
    "z-image": Denoiser(
        "ZImageTransformer2DModel",
        {"n_layers": 6},
        model_inputs.z_image,
        (128, 128),
        "Z-Image, 1024 x 1024, 6 of 30 layers",
        {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 1, "n_refiner_layers": 1, "cap_feat_dim": 32},
        lists_samples=True,
    ),
    "krea2": Denoiser(
        "Krea2Transformer2DModel",
        {"num_layers": 4},
        model_inputs.krea2,
        (128, 128),
        "Krea 2, 1024 x 1024, padded prompt, 4 of 28 layers",
        {
            "num_key_value_heads": 1,
            "intermediate_size": 32,
            "num_text_layers": 2,
            "text_hidden_dim": 128,
            "text_num_attention_heads": 1,
            "text_num_key_value_heads": 1,
            "text_intermediate_size": 32,
        },
    ),
    "hunyuan-video": Denoiser(
        "HunyuanVideoTransformer3DModel",
        {"num_layers": 1, "num_single_layers": 2},
        model_inputs.hunyuan_video,
        (16, 60, 106),
        "HunyuanVideo, 61 frames of 848 x 480, padded prompt, 3 of 60 layers",
    ),
    "hunyuan-video-1.5": Denoiser(
        "HunyuanVideo15Transformer3DModel",
        {"num_layers": 3},
        model_inputs.hunyuan_video_15,
        (16, 30, 53),
        "HunyuanVideo 1.5, 61 frames of 848 x 480, padded prompt, 3 of 54 layers",
        {"num_layers": 1, "text_embed_2_dim": 32, "image_embed_dim": 32},
    ),
}
