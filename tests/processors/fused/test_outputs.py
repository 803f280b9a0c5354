"""Fused processors give what the stock ones give."""

import copy

import pytest
import torch
from diffusers.models.attention_processor import Attention
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from attnproc.processors.fused.operations import sigmoid_gate
from tests.pipelines import TEXT_TOKENS, TEXT_WIDTH, no_sdpa, predict, sharpen
from tests.processors.fused.models import (
    FAMILIES,
    NAMES,
    assert_same,
    denoiser,
    patched,
    real_head_dim,
    twin_calls,
    without_fallbacks,
)
from tests.processors.layers import layer as captured

pytestmark = without_fallbacks


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def assert_stock_result(stock, call, backend="chunked", prepare=lambda model: None):
    """Returns the layers that went to the twin."""
    ours = patched(stock, backend)
    prepare(stock), prepare(ours)
    expected = call(stock)
    with no_sdpa(), twin_calls(ours) as layers:
        result = call(ours)
    as_dict = (dict(enumerate(x if isinstance(x, tuple) else [x])) for x in (result, expected))
    assert_same(*as_dict, tolerance=2e-5)
    return layers


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_models(device, name, batch):
    model, inputs = denoiser(name, batch=batch, device=device)
    twins = assert_stock_result(model, lambda m: predict(m, inputs))
    assert all(name == "wan" and layer.is_cross_attention for layer in twins)


@pytest.mark.parametrize(
    ("name", "batch"), [*((name, 1) for name in FAMILIES), ("sd35", 2), ("qwen-image", 2), ("ltx", 2)]
)
def test_models_on_the_kernels(device, monkeypatch, name, batch):
    model, inputs = denoiser(name, batch=batch, device=device)
    ours = patched(model, "triton")
    predict(ours, inputs)  # The self-check, on first use, needs the specification.
    monkeypatch.delattr("attnproc.ops.prologue.reference.forward")
    assert_same({"output": predict(ours, inputs)}, {"output": predict(model, inputs)}, tolerance=2e-5)


@pytest.mark.parametrize("name", ["flux", "wan", "flux2", "ltx"])
def test_packed_projections(device, name):
    model, inputs = denoiser(name, device=device)
    model.fuse_qkv_projections()
    for key, parameter in model.named_parameters():
        if "qkv" in key:
            parameter.mul_(1.5)  # The separate projections are still there, and only LTX goes on using them.
    twins = assert_stock_result(model, lambda m: predict(m, inputs))
    assert all(name == "wan" and layer.is_cross_attention for layer in twins)


def test_unet_text_mask(device):
    model, inputs = denoiser("sd", device=device)
    inputs["encoder_attention_mask"] = torch.tensor([[1, 1, 0, 1, 0, 0, 0], [1] * TEXT_TOKENS], device=device)
    assert not assert_stock_result(model, lambda m: predict(m, inputs))


@pytest.mark.parametrize(
    ("shape", "fused"), [((2, 1, 7), True), ((2, 5, 7), True), ((4, 1, 7), False), ((2, 7), False)], ids=str
)
def test_unet_layer_masks(device, shape, fused):
    layer = sharpen(Attention(16, TEXT_WIDTH, heads=2, dim_head=8)).to(device)
    tokens, text, mask = (torch.randn(size, device=device) for size in ((2, 5, 16), (2, 7, TEXT_WIDTH), shape))
    assert bool(assert_stock_result(layer, lambda m: m(tokens, text, mask))) != fused


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_vae_layer(device, memory_format):
    options = {"norm_num_groups": 4, "residual_connection": True, "rescale_output_factor": 2.0, "bias": True}
    layer = sharpen(Attention(16, heads=1, dim_head=16, **options)).to(device)
    picture = torch.randn(2, 16, 3, 5, device=device).contiguous(memory_format=memory_format)
    assert not assert_stock_result(layer, lambda m: m(picture))
    assert patched(layer)(picture).stride() == layer(picture).stride()


@pytest.mark.parametrize("options", [{"qk_norm": "layer_norm"}, {"cross_attention_norm": "layer_norm"}], ids=str)
def test_unet_layers_with_norms_go_to_the_twin(device, options):
    layer = sharpen(Attention(16, 16, heads=2, dim_head=8, **options)).to(device)
    tokens = torch.randn(2, 5, 16, device=device)
    assert assert_stock_result(layer, lambda m: m(tokens, 2 * tokens))


def test_output_dropout_applies_in_training(device):
    layer = patched(Attention(16, heads=2, dim_head=8, dropout=0.5).to(device))
    tokens = torch.randn(2, 50, 16, device=device)
    assert 0.4 < (layer.train()(tokens) == 0).float().mean() < 0.6
    assert layer.eval()(tokens).all()


def test_sd3_last_block_returns_its_text(device):
    layer = denoiser("sd35", device=device)[0].transformer_blocks[-1].attn
    image, text = torch.randn(2, 5, 32, device=device), torch.randn(2, 3, 32, device=device)
    assert not assert_stock_result(layer, lambda m: m(image, text))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 23), (1, 23, 23), (2, 23, 23), (23,)], ids=str)
def test_flux_masks(device, batch, shape):
    model, inputs = denoiser("flux", batch=batch, device=device)
    inputs["joint_attention_kwargs"] = {"attention_mask": torch.rand(batch, *shape, device=device) < 0.7}
    assert bool(assert_stock_result(model, lambda m: predict(m, inputs))) == (len(shape) == 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_chroma_with_a_bool_mask(device, batch):
    """Its padded queries then see no key at all, whereas ones and zeros in a float mask are added to the scores."""
    model, inputs = denoiser("chroma", batch=batch, device=device)
    inputs["attention_mask"] = inputs["attention_mask"].bool()
    assert not assert_stock_result(model, lambda m: predict(m, inputs))


# The shapes of the text, the mask and the rotary tables beside a video of [2, 5, 32], and whether the call is fused.
LTX_CALLS = {
    "bare": (None, None, None, True),
    "masked and rotated": (None, (2, 5, 5), (2, 5, 32), True),
    "a mask by query": ((2, 7, 32), (2, 5, 7), None, True),
    "a mask by head": ((2, 7, 32), (4, 1, 7), None, False),
    "a flat mask": ((2, 7, 32), (2, 7), None, False),
    "one text for all samples": ((1, 7, 32), None, None, False),
    "rotated text": ((2, 5, 32), None, (2, 5, 32), False),
    "one table for all samples": (None, None, (1, 5, 32), False),
    "one angle a token": (None, None, (2, 5, 1), False),
}


@pytest.mark.parametrize("call", LTX_CALLS)
def test_ltx_layer_calls(device, call):
    layer = denoiser("ltx", device=device)[0].transformer_blocks[0].attn1
    *shapes, fused = LTX_CALLS[call]
    video, text, mask, angles = (shape and torch.randn(shape, device=device) for shape in ((2, 5, 32), *shapes))
    tables = None if angles is None else (angles.cos(), angles.sin())
    assert bool(assert_stock_result(layer, lambda m: m(video, text, mask, tables))) != fused


@pytest.mark.parametrize("batch", [1, 2])
def test_auraflow_takes_the_scale_from_the_layer(device, batch):
    model, inputs = denoiser("auraflow", batch=batch, device=device)
    for block in (*model.joint_transformer_blocks, *model.single_transformer_blocks):
        block.attn.scale = 0.6
    assert not assert_stock_result(model, lambda m: predict(m, inputs))


@pytest.mark.parametrize(("image", "text"), [((2, 2, 3, 32), (2, 3, 32)), ((2, 5, 32), (2, 3, 1, 32))], ids=str)
def test_auraflow_tokens_in_a_grid_go_to_the_twin(device, image, text):
    layer = denoiser("auraflow", device=device)[0].joint_transformer_blocks[0].attn
    image, text = torch.randn(image, device=device), torch.randn(text, device=device)
    assert assert_stock_result(layer, lambda m: m(image, text))


def assert_stock_result_of_call(attn, *arguments, **keywords):
    """Whether the call was fused."""
    return not assert_stock_result(attn, lambda m: m(*arguments, **keywords))


def tables_of(shape, device):
    return shape and ((angles := torch.randn(shape, device=device)).cos(), angles.sin())


# The rotation, the shapes of the context and of the tables of the queries and the keys, beside tokens of [2, 5, 32].
LTX2_CALLS = {
    "tables with other heads than the layer's": ("split", (2, 7, 32), (2, 4, 5, 4), (2, 1, 7, 16), True),
    "a context rotated like the queries": ("split", (2, 5, 32), (2, 2, 5, 8), None, True),
    "tables for the keys alone": ("split", (2, 7, 32), None, (2, 2, 7, 8), True),
    "split tables with no heads": ("split", None, (2, 5, 16), None, False),
    "one angle a head": ("split", None, (2, 2, 5, 1), None, False),
    "one key table for all samples": ("interleaved", (2, 7, 32), (2, 5, 32), (1, 7, 32), False),
    "an unknown rotation": ("other", None, (2, 2, 5, 8), None, False),
}


@pytest.mark.parametrize("call", LTX2_CALLS)
def test_ltx2_layer_calls(device, call):
    attn = captured("ltx2", device).attn
    attn.rope_type, context, *tables, fused = LTX2_CALLS[call]
    tokens, context = (shape and torch.randn(shape, device=device) for shape in ((2, 5, 32), context))
    assert assert_stock_result_of_call(attn, tokens, context, None, *(tables_of(x, device) for x in tables)) == fused


@pytest.mark.parametrize(("kept", "all_perturbed"), [([1.0, 0.0], False), ([0.0, 0.0], None), (None, True)], ids=str)
def test_ltx2_perturbed_calls_go_to_the_twin(device, kept, all_perturbed):
    call = captured("ltx2-gated", device)
    mask = kept and torch.tensor(kept, device=device)[:, None, None]
    keywords = call.kwargs | {"perturbation_mask": mask, "all_perturbed": all_perturbed}
    assert not assert_stock_result_of_call(call.attn, call.tokens, **keywords)


# The shapes of the mask and of the complex table, beside tokens of [2, 5, 32].
Z_IMAGE_CALLS = {
    "one mask for all samples": ((1, 5), (2, 5, 8), True),
    "a mask by query": ((2, 1, 5, 5), (2, 5, 8), True),
    "a mask by head": ((2, 5, 5), (2, 5, 8), False),
    "one table for all samples": (None, (1, 5, 8), False),
    "no table": ((2, 5), None, False),
}


@pytest.mark.parametrize("call", Z_IMAGE_CALLS)
def test_z_image_layer_calls(device, call):
    *shapes, fused = Z_IMAGE_CALLS[call]
    tokens, mask = (shape and torch.randn(shape, device=device) for shape in ((2, 5, 32), shapes[0]))
    turns = shapes[1] and torch.complex(*tables_of(shapes[1], device))
    assert assert_stock_result_of_call(captured("z-image", device).attn, tokens, None, mask, freqs_cis=turns) == fused


@pytest.mark.parametrize("change", ["hook", "replaced forward", "no eps"])
def test_a_changed_norm_of_krea2_is_called(device, change):
    call = captured("krea2", device)
    assert assert_stock_result(call, lambda m: m(), prepare=lambda m: NORM_CHANGES[change](m.attn.norm_k))


def test_the_gate_is_rounded_once_and_saturates(device):
    logits = torch.cat([torch.linspace(-30, 30, 601), torch.tensor([-6e4, -100, 100, 6e4, -torch.inf, torch.inf])])
    x, logits = (100 * torch.randn_like(logits)).to(device, torch.float16), logits.to(device, torch.float16)
    exact = x.double() * logits.double().sigmoid()
    torch.testing.assert_close(sigmoid_gate(x, logits).double(), exact, rtol=1.01 * 2**-11, atol=2**-25)


@pytest.mark.parametrize(
    ("kept", "fused"),
    [
        ([[1, 0, 1], [0, 0, 0]], True),
        ([[0.0, 2.0, 1.0]], True),
        ([[1, 0, 1, 1, 0]], False),  # It reaches into the video.
    ],
    ids=["holes and no text", "floats", "longer than the text"],
)
def test_hunyuan_video_15_gives_its_padding_what_stock_does(device, kept, fused):
    attn, mask = captured("hunyuan-video-1.5", device).attn, torch.tensor(kept, device=device)
    video, text = (torch.randn(len(mask), length, 32, device=device) for length in (5, 3))
    assert assert_stock_result_of_call(attn, video, text, mask, image_rotary_emb=tables_of((5, 16), device)) == fused


@pytest.mark.parametrize("blocks", ["transformer_blocks", "single_transformer_blocks"])
@pytest.mark.parametrize("shape", [None, (2, 1, 8, 8), (2, 8)], ids=str)
def test_hunyuan_video_masks(device, blocks, shape):
    attn = getattr(denoiser("hunyuan-video", device=device)[0], blocks)[0].attn
    video, text, mask = (size and torch.randn(size, device=device) for size in ((2, 5, 32), (2, 3, 32), shape))
    fused = assert_stock_result_of_call(attn, video, text, mask, image_rotary_emb=tables_of((5, 16), device))
    assert fused == (shape != (2, 8))


class Doubled(nn.RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


NORM_CHANGES = {
    "subclass": lambda norm: setattr(norm, "__class__", Doubled),
    "hook": lambda norm: norm.register_forward_hook(lambda module, args, out: 2 * out),
    "pre-hook": lambda norm: norm.register_forward_pre_hook(lambda module, args: -args[0]),
    "replaced forward": lambda norm: setattr(norm, "forward", torch.tanh),
    "no eps": lambda norm: setattr(norm, "eps", None),
}


@pytest.mark.parametrize("change", NORM_CHANGES)
def test_a_changed_norm_is_called(device, change):
    model, inputs = denoiser("flux", device=device)

    def prepare(m):
        NORM_CHANGES[change](m.transformer_blocks[0].attn.norm_added_k)

    assert len(assert_stock_result(model, lambda m: predict(m, inputs), prepare=prepare)) == 1


def test_cogvideox_without_norms_still_rotates(device):
    model, inputs = denoiser("cogvideox-5b", device=device)
    model.transformer_blocks[0].attn1.norm_q = None
    assert not assert_stock_result(model, lambda m: predict(m, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_error_is_no_worse_than_stock(device, name, batch, dtype):
    head_dim = real_head_dim(name)
    stock, inputs = denoiser(name, head_dim=head_dim, batch=batch, size=18, device=device, dtype=dtype)
    # A denoiser's own rounding would drown a layer's, so each layer is compared on the inputs that it had.
    calls = []
    for layer in (module for module in stock.modules() if hasattr(module, "processor")):
        layer.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
    predict(stock, inputs)
    assert calls
    for layer, args, kwargs, stock_out in list(calls):
        ours = patched(layer)(*args, **kwargs)
        wide_args, wide_kwargs = tree_map_only(
            torch.Tensor, lambda x: x.float() if x.dtype == dtype else x, (args, kwargs)
        )
        exact = copy.deepcopy(layer).float()(*wide_args, **wide_kwargs)
        for a, b, reference in zip(*map(tree_leaves, (ours, stock_out, exact)), strict=True):
            assert a.dtype == b.dtype
            assert (a - reference).norm() <= 1.25 * (b - reference).norm()
