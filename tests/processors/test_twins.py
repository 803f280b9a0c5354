"""Twins reach every SDPA call in the installed diffusers, and models of every kind give the stock output on them."""

import ast
import functools
import importlib
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch import randn, tensor

import attnproc
from attnproc.ops.attention import sdpa
from attnproc.processors import dispatcher
from attnproc.processors.stock import DISPATCH, SDPA
from attnproc.processors.switching import obstacle
from attnproc.processors.twin import _guarded_copy, twin_class
from attnproc.settings import Settings
from tests.common import assert_matches, is_ours
from tests.pipelines import cast, denoiser, no_sdpa, predict, sharpen

IN_STOCK_LAYERS = {"_joint_attend_group"}  # Only LTX-2's neighbourhood attention calls it.


def attention_calls(node):
    callees = (ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call))
    return [callee for callee in callees if callee.endswith((SDPA, DISPATCH))]


def files_with_attention():
    root = Path(diffusers.__file__).parent
    for path in root.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if path.name != "attention_dispatch.py" and (f"{SDPA}(" in source or f"{DISPATCH}(" in source):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            yield importlib.import_module(name), ast.parse(source)


def leads_to_us(callee):
    if isinstance(callee, functools.partial):
        return callee.func is sdpa.compute
    return callee.__module__ == dispatcher.__name__


def test_every_attention_call_in_diffusers_leads_to_us(monkeypatch):
    """Finds the calls in the source, which twins never read, and evaluates each callee where its twin would."""
    # Kolors' text encoder needs this decorator to be imported, and torch 2.16 has dropped it.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    swept = set()
    for module, tree in files_with_attention():
        helpers = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and attention_calls(node)}
        reached = 0
        for node in tree.body:
            for method in node.body if isinstance(node, ast.ClassDef) else ():
                used = {name.id for name in ast.walk(method) if isinstance(name, ast.Name)} & helpers.keys()
                if not (used or attention_calls(method)):
                    continue
                stock = getattr(module, node.name)
                assert obstacle(stock) is None
                assert method.name in vars(twin_class(stock, Settings()))
                scope = _guarded_copy(stock, method.name, Settings()).get().__globals__
                callees = [eval(callee, scope) for callee in attention_calls(method)]
                reached += len(callees)
                callees += [eval(c, scope[name].__globals__) for name in used for c in attention_calls(helpers[name])]
                assert callees and all(map(leads_to_us, callees)), node.name
                swept |= {stock, *used}
        reached += sum(len(attention_calls(helpers[name])) for name in helpers.keys() & (swept | IN_STOCK_LAYERS))
        assert reached == len(attention_calls(tree)), f"{module.__name__} has attention calls that no twin reaches"
    assert len(swept) > 60


def test_ltx_2s_neighbourhood_attention_is_reported_as_stock():
    """It asks for flex attention. From diffusers 0.44 on, it calls SDPA for keyframes, and bypasses its processor."""
    decoder = pytest.importorskip("diffusers.models.autoencoders.ltx2_diffusion_decoder")
    with pytest.warns(UserWarning, match="nothing to patch"):
        report = attnproc.patch(decoder.LTX2VideoVaeNeighborhoodAttention(64, (3, 3, 3)))
    assert report.taken == 0 and report.stock.total() == 1


HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
STEP = {"timestep": tensor([300.0, 700.0])}
PADDED = tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TEXT = {"encoder_hidden_states": (2, 5, 16)}

# The class, its configuration and its inputs. A tuple of sizes among the inputs stands for a random tensor.
MODELS = {
    "UNet2DModel": (
        {"block_out_channels": (32, 32), "down_block_types": ("AttnDownBlock2D",) * 2, "layers_per_block": 1}
        | {"up_block_types": ("AttnUpBlock2D",) * 2},
        STEP | {"sample": (2, 3, 4, 4)},
    ),
    "PixArtTransformer2DModel": (
        HEADS | {"num_layers": 1, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16},
        STEP | TEXT | {"hidden_states": (2, 4, 8, 8), "encoder_attention_mask": PADDED},
    ),
    "AuraFlowTransformer2DModel": (
        HEADS
        | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 16, "caption_projection_dim": 32},
        STEP | TEXT | {"hidden_states": (2, 4, 8, 8)},
    ),
    "WanTransformer3DModel": (
        HEADS | {"num_layers": 1, "text_dim": 16, "ffn_dim": 16, "rope_max_seq_len": 8},
        STEP | TEXT | {"hidden_states": (2, 16, 2, 4, 4)},
    ),
    "QwenImageTransformer2DModel": (
        HEADS | {"num_layers": 1, "joint_attention_dim": 16, "axes_dims_rope": (8, 4, 4)},
        STEP
        | TEXT
        | {"hidden_states": (2, 9, 64), "encoder_hidden_states_mask": PADDED, "img_shapes": [(1, 3, 3)] * 2},
    ),
    "HunyuanVideoTransformer3DModel": (
        HEADS
        | {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (8, 4, 4)}
        | {"text_embed_dim": 16, "pooled_projection_dim": 8, "guidance_embeds": False},
        STEP
        | TEXT
        | {"hidden_states": (2, 16, 2, 4, 4), "encoder_attention_mask": PADDED, "pooled_projections": (2, 8)},
    ),
    "LTXVideoTransformer3DModel": (
        HEADS | {"num_layers": 1, "cross_attention_dim": 32, "caption_channels": 16},
        STEP
        | TEXT
        | {"hidden_states": (2, 8, 128), "encoder_attention_mask": PADDED, "num_frames": 2, "height": 2, "width": 2},
    ),
    "MochiTransformer3DModel": (
        HEADS | {"num_layers": 2, "pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 4},
        STEP | TEXT | {"hidden_states": (2, 12, 2, 4, 4), "encoder_attention_mask": PADDED},
    ),
    "Lumina2Transformer2DModel": (
        {"hidden_size": 64, "num_attention_heads": 4, "num_kv_heads": 2, "num_layers": 1, "num_refiner_layers": 1}
        | {"axes_dim_rope": (8, 4, 4), "cap_feat_dim": 16},
        STEP | TEXT | {"hidden_states": (2, 16, 4, 4), "encoder_attention_mask": PADDED.bool()},
    ),
    "CogView4Transformer2DModel": (
        HEADS | {"num_layers": 1, "text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 4},
        STEP
        | TEXT
        | {"hidden_states": (2, 16, 4, 4), "original_size": (2, 2), "target_size": (2, 2), "crop_coords": (2, 2)}
        | {"attention_mask": PADDED},
    ),
    "AutoencoderKLWan": (
        {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]},
        {"sample": (1, 3, 1, 8, 8)},
    ),
    "AutoencoderKLQwenImage": (
        {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]},
        {"sample": (1, 3, 1, 8, 8)},
    ),
    "AutoencoderKLCosmos": (
        {"encoder_block_out_channels": (8,) * 4, "decode_block_out_channels": (8,) * 4, "num_layers": 1},
        {"sample": (1, 3, 9, 16, 16)},
    ),
    "autoencoders.autoencoder_kl_hunyuanimage.HunyuanImageAttentionBlock": ({"in_channels": 32}, {"x": (2, 32, 3, 3)}),
    "autoencoders.autoencoder_kl_hunyuanvideo15.HunyuanVideo15AttnBlock": (
        {"in_channels": 16},
        {"x": (1, 16, 2, 2, 3)},
    ),
}


def build(name, device):
    module, _, cls = name.rpartition(".")
    config, inputs = MODELS[name]
    model = getattr(importlib.import_module(f"diffusers.models.{module}" if module else "diffusers"), cls)(**config)
    inputs = {key: randn(value) if isinstance(value, tuple) else value for key, value in inputs.items()}
    inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    return cast(sharpen(model), device, torch.float32), inputs


@pytest.mark.usefixtures("without_gradients")
@pytest.mark.parametrize("name", MODELS, ids=lambda name: name.rpartition(".")[2])
def test_other_models_give_the_stock_output(name, backend, device):
    def run():
        out = model(**inputs)
        return getattr(out, "sample", out)

    model, inputs = build(name, device)
    expected = run()
    report = attnproc.patch(model, backend)
    assert not report.stock
    with no_sdpa():
        assert_matches(run(), expected)
    attnproc.unpatch(model)
    assert not any(is_ours(module) or is_ours(getattr(module, "processor", None)) for module in model.modules())
    assert torch.equal(run(), expected)


def test_a_subclass_of_a_stock_class_reaches_us_through_super():
    class Doubled(WanAttentionBlock):
        __module__ = WanAttentionBlock.__module__

        def forward(self, x):
            return 2 * super().forward(x)

    block, video = Doubled(8), randn(1, 8, 1, 3, 3)
    expected = block(video)
    attnproc.patch(block)
    with no_sdpa():
        assert_matches(block(video), expected)


@pytest.mark.parametrize("batches", [(2, 2), (2, 1), (1, 2)])
@pytest.mark.parametrize(("heads", "mask"), [((3,), None), ((3,), (5, 6)), ((3,), (3, 5, 6)), ((), (2, 5, 6))])
def test_our_function_means_what_sdpa_means(batches, heads, mask):
    q, k, v = randn(batches[0], *heads, 5, 8), randn(batches[1], *heads, 6, 8), randn(batches[1], *heads, 6, 8)
    mask = mask and randn(mask)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.7)
    assert_matches(attnproc.scaled_dot_product_attention(q, k, v, mask, scale=0.7), expected)


def test_a_two_dimensional_mask_is_a_key_mask_in_the_dispatcher():
    q, k, v = randn(3, 2, 2, 3, 8)
    keep = tensor([[True, False], [True, True]])
    ours = dispatcher.dispatch_with(Settings(), attention_dispatch.dispatch_attention_fn)
    assert_matches(ours(q, k, v, keep), attention_dispatch.dispatch_attention_fn(q, k, v, keep))


def test_a_twin_adds_no_copy(monkeypatch):
    """The kernels read the projection's output where it lies, and `to_out` reads theirs."""
    layer, seen = Attention(16, processor=FusedAttnProcessor2_0()), {}
    layer.fuse_projections()
    layer.to_qkv.register_forward_hook(lambda _, inputs, output: seen.update(projected=output))
    layer.to_out[0].register_forward_pre_hook(lambda _, inputs: seen.update(given=inputs[0]))

    def attend(q, k, v, *options, stock=sdpa.attend):
        seen.update(q=q, k=k, v=v, out=stock(q, k, v, *options))
        return seen["out"]

    monkeypatch.setattr(sdpa, "attend", attend)
    attnproc.patch(layer)
    layer(randn(2, 5, 16))
    memory = {name: x.untyped_storage().data_ptr() for name, x in seen.items()}
    assert memory["q"] == memory["k"] == memory["v"] == memory["projected"]
    assert memory["given"] == memory["out"] and seen["given"].is_contiguous()


def without_registry(monkeypatch):
    monkeypatch.delattr(attention_dispatch, "_AttentionBackendRegistry")


def with_another_signature(monkeypatch):
    monkeypatch.setattr(dispatcher, DISPATCH, lambda query, key, value, window=None: None)


def without_parallel_config(monkeypatch):
    monkeypatch.delattr(FluxAttnProcessor, "_parallel_config")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (without_registry, "_AttentionBackendRegistry"),
        (with_another_signature, "other arguments"),
        (without_parallel_config, "_parallel_config"),
    ],
)
def test_layers_stay_stock_where_diffusers_has_changed(change, reason):
    (flux, inputs), (unet, _) = denoiser("flux"), denoiser("sd")
    expected = predict(flux, inputs)
    with pytest.MonkeyPatch.context() as monkeypatch:
        change(monkeypatch)
        report = attnproc.patch(torch.nn.ModuleList([flux, unet]))
    assert reason in str(report)
    assert (report.taken, report.stock.total()) == (len(unet.attn_processors), len(flux.attn_processors))
    assert torch.equal(predict(flux, inputs), expected)
