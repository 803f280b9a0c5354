"""Tiny denoisers of every fused family, and ways to compare a patched one with its stock self."""

import copy
from contextlib import ExitStack, contextmanager
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F

import attnproc
from attnproc.cli.models import stack_samples
from attnproc.processors.fused import FUSED
from tests import pipelines
from tests.conftest import ARCHITECTURE
from tests.pipelines import HEADS, TEXT_TOKENS, TEXT_WIDTH

NEWER = ("wan", "qwen-image", "flux2", "ltx", "auraflow")
# "ltx2" has the split rotation. "ltx2-gated" has the interleaved one, gates, and the processor that can be perturbed.
NEWEST = ("z-image", "ltx2", "ltx2-gated", "krea2", "hunyuan-video", "hunyuan-video-1.5")
NEWER += NEWEST
NAMES = (*pipelines.NAMES, *NEWER, "chroma")  # Chroma has Flux's processor.
FAMILIES = (*pipelines.FAMILIES, *NEWER)
PROJECTIONS = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]


def denoiser(name, *, head_dim=16, batch=2, size=4, device="cpu", dtype=torch.float32):
    """As tests.pipelines.denoiser, for more families."""
    if name in pipelines.NAMES:
        return pipelines.denoiser(name, head_dim=head_dim, batch=batch, size=size, device=device, dtype=dtype)
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(batch, *shape).to(device, dtype)

    common = {"num_attention_heads": HEADS, "attention_head_dim": head_dim, "in_channels": 4, "num_layers": 2}
    inputs = {
        "hidden_states": random(size * size, 4),
        "encoder_hidden_states": random(TEXT_TOKENS, TEXT_WIDTH),
        "timestep": torch.full((batch,), 0.5, device=device),
    }
    prompt_mask = (torch.arange(TEXT_TOKENS) < TEXT_TOKENS - 2 - torch.arange(batch)[:, None]).to(device)
    axes = (head_dim // 4, 3 * head_dim // 8, 3 * head_dim // 8)
    width = HEADS * head_dim
    if name == "wan":
        sizes = {"out_channels": 4, "text_dim": TEXT_WIDTH, "freq_dim": 8, "ffn_dim": 32, "rope_max_seq_len": 64}
        model = diffusers.WanTransformer3DModel(**common, **sizes)
        inputs["hidden_states"] = random(4, 2, 2 * size, 2 * size)
    elif name == "qwen-image":
        sizes = {"out_channels": 1, "joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": axes}
        model = diffusers.QwenImageTransformer2DModel(**common, **sizes)
        inputs["encoder_hidden_states_mask"] = prompt_mask
        inputs["img_shapes"] = [[(1, size, size)]] * batch
    elif name == "ltx":
        sizes = {"out_channels": 4, "cross_attention_dim": width, "caption_channels": TEXT_WIDTH}
        model = diffusers.LTXVideoTransformer3DModel(**common | {"num_layers": 1}, **sizes)
        inputs["encoder_attention_mask"] = prompt_mask
        inputs["video_coords"] = 20 * torch.rand(batch, 3, size * size).to(device)  # Each sample has its own.
    elif name == "auraflow":
        del common["num_layers"]
        sizes = {"joint_attention_dim": TEXT_WIDTH, "caption_projection_dim": width, "pos_embed_max_size": size * size}
        model = diffusers.AuraFlowTransformer2DModel(**common, **sizes, num_mmdit_layers=1, num_single_dit_layers=1)
        inputs["hidden_states"] = random(4, 2 * size, 2 * size)
    elif name == "z-image":
        sizes = {"dim": width, "n_heads": HEADS, "n_kv_heads": HEADS, "cap_feat_dim": TEXT_WIDTH, "axes_dims": axes}
        model = diffusers.ZImageTransformer2DModel(
            **sizes, in_channels=4, n_layers=1, n_refiner_layers=1, axes_lens=(128, 32, 32)
        )
        torch.nn.init.normal_(model.x_pad_token), torch.nn.init.normal_(model.cap_pad_token)
        model.register_forward_hook(stack_samples)
        # Captions are padded to multiples of 32, so these differ in their masks and in the image's positions.
        captions = [text[: 7 + 33 * sample] for sample, text in enumerate(random(33 * batch, TEXT_WIDTH))]
        inputs = {"x": list(random(4, 1, 2 * size, 2 * size)), "t": inputs["timestep"], "cap_feats": captions}
    elif name.startswith("ltx2"):
        sizes = {"out_channels": 4, "cross_attention_dim": width, "caption_channels": TEXT_WIDTH, "rope_type": "split"}
        audio = {"in_channels": 4, "out_channels": 4, "num_attention_heads": HEADS, "attention_head_dim": head_dim // 2}
        sizes |= {f"audio_{key}": value for key, value in (audio | {"cross_attention_dim": width // 2}).items()}
        if name == "ltx2-gated":
            sizes |= {"rope_type": "interleaved", "gated_attn": True, "audio_gated_attn": True, "perturbed_attn": True}
        model = diffusers.LTX2VideoTransformer3DModel(**common | {"num_layers": 1}, **sizes)
        model.register_forward_hook(_join_video_and_audio)
        inputs["audio_hidden_states"] = random(5, 4)
        inputs["audio_encoder_hidden_states"] = random(TEXT_TOKENS, TEXT_WIDTH)
        inputs["encoder_attention_mask"] = inputs["audio_encoder_attention_mask"] = prompt_mask
        inputs["video_coords"] = 20 * torch.rand(batch, 3, size * size).to(device)
        inputs["audio_coords"] = 20 * torch.rand(batch, 1, 5).to(device)
    elif name == "krea2":
        sizes = {"num_attention_heads": 2 * HEADS, "num_key_value_heads": HEADS, "num_layers": 1}
        sizes |= {"intermediate_size": 16, "timestep_embed_dim": 8, "axes_dims_rope": axes}
        text = {"hidden_dim": width, "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "intermediate_size": 8}
        sizes |= {f"text_{key}": value for key, value in text.items()}
        blocks = {"num_text_layers": 3, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
        model = diffusers.Krea2Transformer2DModel(**common | sizes, **blocks)
        inputs["encoder_hidden_states"] = random(TEXT_TOKENS, 3, width)
        inputs["encoder_attention_mask"] = prompt_mask
        inputs["position_ids"] = torch.randint(9, (TEXT_TOKENS + size * size, 3)).to(device)
    elif name.startswith("hunyuan-video"):
        sizes = {"out_channels": 4, "text_embed_dim": TEXT_WIDTH, "rope_axes_dim": axes, "patch_size": 1}
        sizes |= common | {"num_layers": 1, "num_refiner_layers": 0}  # The refiner has the UNets' processor.
        inputs |= {"hidden_states": random(4, 2, size, size // 2), "encoder_attention_mask": prompt_mask.long()}
        inputs["timestep"] = inputs["timestep"].to(dtype)
        if name == "hunyuan-video":
            model = diffusers.HunyuanVideoTransformer3DModel(
                **sizes, num_single_layers=1, pooled_projection_dim=8, guidance_embeds=False
            )
            inputs["pooled_projections"] = random(8)
        else:
            model = diffusers.HunyuanVideo15Transformer3DModel(
                **sizes | {"num_layers": 2}, text_embed_2_dim=8, image_embed_dim=8
            )
            # Its projection is 2,048 wide whatever the model's size, and would take most of a test's time.
            model.context_embedder_2 = torch.nn.Linear(8, width)
            inputs |= {"encoder_hidden_states_2": random(TEXT_TOKENS, 8), "encoder_attention_mask_2": prompt_mask}
            inputs["image_embeds"] = random(3, 8)
    elif name == "chroma":
        sizes = {"joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": axes, "num_single_layers": 1}
        approximator = {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1}
        model = diffusers.ChromaTransformer2DModel(**common | {"num_layers": 1}, **sizes, **approximator)
        inputs["img_ids"] = torch.randint(9, (size * size, 3)).to(device)
        inputs["txt_ids"] = torch.zeros(TEXT_TOKENS, 3, device=device)
        # Ones and zeros in the model's dtype, as its pipeline makes them.
        inputs["attention_mask"] = F.pad(prompt_mask, (0, size * size), value=True).to(dtype)
    else:
        sizes = {"joint_attention_dim": TEXT_WIDTH, "timestep_guidance_channels": 8, "num_single_layers": 1}
        model = diffusers.Flux2Transformer2DModel(
            **common | {"num_layers": 1}, **sizes, axes_dims_rope=(head_dim // 4,) * 4, guidance_embeds=False
        )
        inputs["img_ids"] = torch.randint(9, (size * size, 4)).to(device)
        inputs["txt_ids"] = torch.randint(9, (TEXT_TOKENS, 4)).to(device)
    return pipelines.cast(pipelines.sharpen(model), device, dtype), inputs


def _join_video_and_audio(model, inputs, output):
    return (torch.cat(output, 1),)


def real_head_dim(name):
    return {"ltx": 64, "auraflow": 256}.get(name, 128 if name in ("flux", "chroma", *NEWER) else 64)


def patched(model, backend="auto"):
    model = copy.deepcopy(model)
    attnproc.patch(model, backend=backend)
    return model


def with_lora(model):
    """Both factors start random, so that both get a gradient."""
    import peft

    model.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=PROJECTIONS, init_lora_weights=False))
    return model


def gradients(model, inputs, autocast=None):
    """The output and every parameter's gradient, by name."""
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        out = pipelines.predict(model, inputs)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    out.backward(direction.to(out))
    return {"output": out.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(results, references, tolerance=1e-4):
    """Each tensor is within `tolerance` of its own norm.

    Some gradients, such as a key bias's, are zero but for rounding. Those are measured against the typical norm.
    """
    assert results.keys() == references.keys()
    floor = 0.05 * torch.stack([reference.norm() for reference in references.values()]).median()
    for name, reference in references.items():
        assert (results[name] - reference).norm() <= tolerance * (reference.norm() + floor), name


@contextmanager
def twin_calls(model):
    """The layers whose calls reach the twin, as a list that fills while the context is open."""
    layers = []

    def recording(call):
        return lambda self, attn, *args, **kwargs: layers.append(attn) or call(self, attn, *args, **kwargs)

    with ExitStack() as stack:
        for kind in {type(module.processor) for module in model.modules() if hasattr(module, "processor")}:
            twin = kind.__mro__[kind.__mro__.index(FUSED[kind.__mro__[-2]]) + 1]
            stack.enter_context(mock.patch.object(twin, "__call__", recording(twin.__call__)))
        yield layers


# Turing has no kernel for float32, for LTX's bias or for AuraFlow's wide heads, and rightly says so.
_LACKS = ("float16 or bfloat16, not torch.float32", "a positive scale, and no mask but", "a head dim of at most 160")
_DUE = [f"ignore:.*The kernel needs {lack}" for lack in _LACKS] if ARCHITECTURE == 75 else []
without_fallbacks = pytest.mark.filterwarnings("error::attnproc.dispatch.FallbackWarning", *_DUE)
