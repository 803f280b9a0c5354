"""Tiny but complete pipelines and denoisers with random weights. Nothing is downloaded.

    pipe, arguments = pipeline("flux")       generate(pipe, arguments) -> pixels in [0, 1]
    model, inputs = denoiser("flux")         predict(model, inputs) -> the model's output

Equal arguments give equal weights and inputs. `size` is the side of the grid of tokens that the denoiser attends over.
"""

import string
from contextlib import contextmanager

import diffusers
import torch
import transformers
from diffusers.models.embeddings import get_3d_rotary_pos_embed

FAMILIES = ("sd", "sd35", "flux", "cogvideox-5b")
NAMES = ("sd", "sdxl", "sd3", "sd35", "flux", "cogvideox-2b", "cogvideox-5b", "cogvideox-1.5")
HEADS = 2
TEXT_WIDTH = 32
TEXT_TOKENS = 7
CHANNELS = 4
FRAMES = 2
# By default a short schedule starts from an almost clean picture, where the denoiser's output hardly matters.
FROM_PURE_NOISE = {"timestep_spacing": "trailing", "clip_sample": False}


@contextmanager
def no_sdpa():
    """Fail if this thread calls torch's scaled_dot_product_attention. Replacing it would make layers run stock code."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    # The raw events, since building the profiler's tree of them takes longer than most tests do.
    events = profile.profiler.kineto_results.events()
    calls = sum(event.name() == "aten::scaled_dot_product_attention" for event in events)
    assert not calls, f"torch's scaled_dot_product_attention was called {calls} times"


@torch.no_grad()
def sharpen(model):
    """Default initialisation gives near-uniform attention and identical norms, which would hide most faults."""
    for name, module in model.named_modules():
        if name.endswith(("to_q", "to_k", "q_proj", "k_proj")):
            module.weight.mul_(3)
        elif "Norm" in type(module).__name__:
            for parameter in module.parameters(recurse=False):
                parameter.add_(0.25 * torch.randn_like(parameter))
    return model.eval()


def cast(model, device, dtype):
    return torch.nn.Module.to(model, device, dtype)  # Diffusers' own `to` logs a warning whenever it is given a dtype.


def denoiser(name, *, head_dim=16, batch=2, size=4, device="cpu", dtype=torch.float32):
    """A denoiser and the keyword arguments of one call."""
    torch.manual_seed(0)
    model = cast(sharpen(_denoiser(name, head_dim, size)), device, dtype)

    def random(*shape):
        return torch.randn(batch, *shape).to(device, dtype)

    inputs = {
        "timestep": torch.full((batch,), 0.5 if name == "flux" else 500.0, device=device),
        "encoder_hidden_states": random(TEXT_TOKENS, 2 * TEXT_WIDTH if name in ("sdxl", "sd3", "sd35") else TEXT_WIDTH),
    }
    if name in ("sd", "sdxl"):
        inputs["sample"] = random(CHANNELS, size, size)
        if name == "sdxl":
            inputs["added_cond_kwargs"] = {"text_embeds": random(TEXT_WIDTH), "time_ids": random(6)}
    elif name in ("sd3", "sd35"):
        inputs["hidden_states"] = random(CHANNELS, 2 * size, 2 * size)
        inputs["pooled_projections"] = random(2 * TEXT_WIDTH)
    elif name == "flux":
        side = torch.arange(float(size))
        inputs["hidden_states"] = random(size * size, 4 * CHANNELS)
        inputs["pooled_projections"] = random(TEXT_WIDTH)
        inputs["img_ids"] = torch.cartesian_prod(torch.zeros(1), side, side).to(device)
        inputs["txt_ids"] = torch.zeros(TEXT_TOKENS, 3, device=device)
    else:
        inputs["hidden_states"] = random(FRAMES * (model.config.patch_size_t or 1), CHANNELS, 2 * size, 2 * size)
        if model.config.use_rotary_positional_embeddings:
            grid = (size, size)
            inputs["image_rotary_emb"] = get_3d_rotary_pos_embed(head_dim, ((0, 0), grid), grid, FRAMES, device=device)
    return model, inputs


def predict(model, inputs):
    return model(**inputs, return_dict=False)[0]


def pipeline(name, *, head_dim=16, size=4, device="cpu", dtype=torch.float32):
    """A pipeline and the keyword arguments of a two-step call."""
    torch.manual_seed(0)
    model = _denoiser(name, head_dim, size)
    arguments = {"prompt": "a red fox", "num_inference_steps": 2, "output_type": "pt"}
    if name in ("sd", "sdxl"):
        scheduler = diffusers.DDIMScheduler(steps_offset=1, **FROM_PURE_NOISE)
        parts = {"unet": model, "vae": _vae(head_dim), "scheduler": scheduler} | _clip()
        arguments |= {"height": 2 * size, "width": 2 * size, "guidance_scale": 2.0}
        if name == "sd":
            unused = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
            pipe = diffusers.StableDiffusionPipeline(**parts, **unused)
        else:
            pipe = diffusers.StableDiffusionXLPipeline(**parts, **_clip("_2", projection=True), add_watermarker=False)
    elif name in ("sd3", "sd35", "flux"):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        parts = {"transformer": model, "vae": _vae(head_dim, shift_factor=0.1), "scheduler": scheduler}
        arguments |= {"height": 4 * size, "width": 4 * size, "max_sequence_length": TEXT_TOKENS}
        if name == "flux":
            pipe = diffusers.FluxPipeline(**parts, **_clip(), **_t5("_2"))
        else:
            parts |= _clip(projection=True) | _clip("_2", projection=True) | _t5("_3", 2 * TEXT_WIDTH)
            pipe = diffusers.StableDiffusion3Pipeline(**parts)
            arguments["guidance_scale"] = 2.0
    else:
        scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", **FROM_PURE_NOISE)
        pipe = diffusers.CogVideoXPipeline(transformer=model, vae=_video_vae(), scheduler=scheduler, **_t5())
        arguments |= {"height": 16 * size, "width": 16 * size, "num_frames": 5}
        arguments |= {"max_sequence_length": TEXT_TOKENS, "guidance_scale": 2.0}
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            cast(sharpen(component), device, dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe, arguments


def generate(pipe, arguments, **more):
    return pipe(**arguments | more, generator=torch.Generator().manual_seed(0), return_dict=False)[0]


def _denoiser(name, head_dim, size):
    width = HEADS * head_dim
    if name in ("sd", "sdxl"):
        sdxl = {
            "cross_attention_dim": 2 * TEXT_WIDTH,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": TEXT_WIDTH + 6 * 8,
        }
        return diffusers.UNet2DConditionModel(
            sample_size=size,
            block_out_channels=(width, width),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            attention_head_dim=HEADS,  # This model's name for the number of heads.
            norm_num_groups=4,
            **(sdxl if name == "sdxl" else {"cross_attention_dim": TEXT_WIDTH}),
        )
    heads = {"num_attention_heads": HEADS, "attention_head_dim": head_dim}
    if name in ("sd3", "sd35"):
        return diffusers.SD3Transformer2DModel(
            sample_size=2 * size,
            in_channels=CHANNELS,
            out_channels=CHANNELS,
            num_layers=2,
            joint_attention_dim=2 * TEXT_WIDTH,
            caption_projection_dim=width,
            pooled_projection_dim=2 * TEXT_WIDTH,
            pos_embed_max_size=32,
            **heads,
            **({"qk_norm": "rms_norm", "dual_attention_layers": (0,)} if name == "sd35" else {}),
        )
    if name == "flux":
        return diffusers.FluxTransformer2DModel(
            in_channels=4 * CHANNELS,
            num_layers=1,
            num_single_layers=1,
            joint_attention_dim=TEXT_WIDTH,
            pooled_projection_dim=TEXT_WIDTH,
            axes_dims_rope=(head_dim // 4, 3 * head_dim // 8, 3 * head_dim // 8),
            **heads,
        )
    assert name in NAMES, f"unknown model {name!r}"
    return diffusers.CogVideoXTransformer3DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_layers=2,
        time_embed_dim=8,
        text_embed_dim=TEXT_WIDTH,
        max_text_seq_length=TEXT_TOKENS,
        sample_height=2 * size,
        sample_width=2 * size,
        sample_frames=5,
        use_rotary_positional_embeddings=name != "cogvideox-2b",
        patch_size_t=2 if name == "cogvideox-1.5" else None,
        **heads,
    )


def _vae(head_dim, **config):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, head_dim),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        latent_channels=CHANNELS,
        norm_num_groups=4,
        **config,
    )


def _video_vae():
    return diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=CHANNELS, layers_per_block=1, norm_num_groups=2
    )


def _clip(suffix="", projection=False):
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=16)
    return {f"text_encoder{suffix}": model(config), f"tokenizer{suffix}": tokenizer}


def _t5(suffix="", width=TEXT_WIDTH):
    vocab = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁a", "▁red", "▁fox", "▁", *string.ascii_lowercase)]
    config = transformers.T5Config(
        vocab_size=len(vocab), d_model=width, d_kv=16, d_ff=32, num_layers=1, num_heads=HEADS
    )
    tokenizer = transformers.T5Tokenizer(vocab=vocab, extra_ids=0)
    return {f"text_encoder{suffix}": transformers.T5EncoderModel(config), f"tokenizer{suffix}": tokenizer}
