"""What people use beside attention gives the stock result and leaves the model patched, before or after `patch`.

A feature changes a pipeline step by step, and after each step yields the pipeline to call and extra arguments.
"""

import copy
import functools
import pickle

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, LayerSkipConfig, apply_group_offloading, apply_layer_skip

import attnproc
from tests.common import assert_differs, assert_matches, denoiser_of, run_python, wan_vae
from tests.pipelines import FAMILIES, TEXT_WIDTH, cast, denoiser, generate, no_sdpa, pipeline, predict, sharpen

pytestmark = pytest.mark.usefixtures("without_gradients")
ORDERS = ("before", "after")
ONLY_SCORES = {"skip_attention": False, "skip_ff": False, "skip_attention_scores": True}


def models_of(pipe):
    return [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]


def lora(pipe, device):
    prefix, weights = "unet" if hasattr(pipe, "unet") else "transformer", {}
    for name, layer in denoiser_of(pipe).named_modules():
        if name.endswith(("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "to_add_out")):
            weights[f"{prefix}.{name}.lora_A.weight"] = 0.2 * torch.randn(4, layer.in_features)
            weights[f"{prefix}.{name}.lora_B.weight"] = 0.2 * torch.randn(layer.out_features, 4)
    pipe.load_lora_weights(weights, adapter_name="style")
    yield pipe, {}
    pipe.set_adapters("style", 0.5)
    yield pipe, {}
    pipe.fuse_lora()
    yield pipe, {}
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    yield pipe, {}


def ip_adapter(pipe, device):
    is_unet, width = hasattr(pipe, "unet"), 32
    projection = {"proj.weight": torch.randn(4 * TEXT_WIDTH, 8), "proj.bias": torch.randn(4 * TEXT_WIDTH)}
    projection |= {"norm.weight": torch.ones(TEXT_WIDTH), "norm.bias": torch.zeros(TEXT_WIDTH)}
    shapes = {"weight": (width, TEXT_WIDTH)} | ({} if is_unet else {"bias": (width,)})
    layers = {
        f"{index}.to_{part}_ip.{name}": 0.3 * torch.randn(shape)
        for index in range(len(denoiser_of(pipe).attn_processors))
        for part in "kv"
        for name, shape in shapes.items()
    }
    weights = {"image_proj": projection, "ip_adapter": layers}
    no_encoder = {"image_encoder_folder" if is_unet else "image_encoder_pretrained_model_name_or_path": None}
    pipe.load_ip_adapter(weights, subfolder="", weight_name="", **no_encoder)
    image = {"ip_adapter_image_embeds": [torch.randn(2 if is_unet else 1, 1, 8).to(device)]}
    if not is_unet:
        image["negative_ip_adapter_image_embeds"] = image["ip_adapter_image_embeds"]
    yield pipe, image
    pipe.set_ip_adapter_scale(0.3)
    yield pipe, image
    pipe.unload_ip_adapter()
    yield pipe, {}


def pag(pipe, device):
    if hasattr(pipe, "unet"):
        yield diffusers.StableDiffusionPAGPipeline.from_pipe(pipe, pag_applied_layers="up"), {"pag_scale": 3.0}
    else:
        yield diffusers.StableDiffusion3PAGPipeline.from_pipe(pipe, pag_applied_layers="blocks.0"), {"pag_scale": 3.0}
    yield pipe, {}


def fused_projections(pipe, device):
    denoiser_of(pipe).fuse_qkv_projections()
    yield pipe, {}
    denoiser_of(pipe).unfuse_qkv_projections()
    yield pipe, {}


def model_offload(pipe, device):
    pipe.enable_model_cpu_offload(device=device)
    yield pipe, {}


def sequential_offload(pipe, device):
    if device.type == "cpu":  # The pipeline's method needs an accelerator. This is what it does.
        for model in models_of(pipe):
            accelerate.cpu_offload(model, device)
    else:
        pipe.enable_sequential_cpu_offload(device=device)
    yield pipe, {}


def block_offload(pipe, device):
    apply_group_offloading(denoiser_of(pipe), device, offload_type="block_level", num_blocks_per_group=1)
    yield pipe, {}


def leaf_offload(pipe, device):
    for model in models_of(pipe):
        prefetch = device.type == "cuda" and model is denoiser_of(pipe)
        apply_group_offloading(model, device, offload_type="leaf_level", use_stream=prefetch)
    yield pipe, {}


def layerwise_casting(pipe, device):
    denoiser_of(pipe).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    yield pipe, {}


def quantised_linear(pipe, device):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = denoiser_of(pipe)
    for name, layer in list(model.named_modules()):
        if name.endswith(("to_q", "to_k", "to_v", "to_out.0")):
            quantised = bitsandbytes.nn.LinearNF4(layer.in_features, layer.out_features, compute_dtype=torch.float32)
            quantised.load_state_dict(layer.state_dict(), strict=False)
            model.set_submodule(name, quantised.to(device))
    yield pipe, {}


def first_block_cache(pipe, device):
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=1e6))
    yield pipe, {"num_inference_steps": 2}


def skip(pipe, **what):
    blocks = "up_blocks.1.attentions.0.transformer_blocks" if hasattr(pipe, "unet") else "transformer_blocks"
    if isinstance(pipe, diffusers.FluxPipeline):
        pipe.transformer.transformer_blocks[0].attn.is_cross_attention = False  # Stock LayerSkip fails without this.
    apply_layer_skip(denoiser_of(pipe), LayerSkipConfig([0], blocks, **what))


def layer_skip(pipe, device):
    skip(pipe, skip_attention=True, skip_ff=not hasattr(pipe, "unet"))  # CogVideoX can skip only whole blocks.
    yield pipe, {}


def from_pipe(pipe, device):
    other = getattr(diffusers, type(pipe).__name__.replace("Pipeline", "Img2ImgPipeline")).from_pipe(pipe)
    yield other, {"image": torch.rand(1, 3, 16, 16), "strength": 1.0}


def deepcopy(pipe, device):
    yield copy.deepcopy(pipe), {}


FEATURES = {
    lora: FAMILIES,
    ip_adapter: ("sd", "flux"),
    pag: ("sd", "sd3"),
    fused_projections: ("sd", "sd3", "flux", "cogvideox-5b"),  # Stock SD3.5 cannot run with them.
    model_offload: FAMILIES,
    sequential_offload: FAMILIES,
    block_offload: FAMILIES,
    leaf_offload: FAMILIES,
    layerwise_casting: FAMILIES,
    quantised_linear: ("sd", "flux"),
    first_block_cache: ("flux", "cogvideox-5b"),
    layer_skip: ("sd", "cogvideox-5b"),
    from_pipe: ("sd", "flux"),
    deepcopy: FAMILIES,
}


def outputs(feature, name, device, order=None, backend=None):
    pipe, arguments = pipeline(name, device=device)
    arguments["num_inference_steps"] = 1
    if order is None:
        return [generate(changed, arguments | more) for changed, more in feature(pipe, device)]

    def patch(pipe):
        attnproc.patch(pipe)
        attnproc.patch(denoiser_of(pipe), backend)

    results = []
    if order == "after":
        patch(pipe)
    for changed, more in feature(pipe, device):
        if order == "before":
            patch(changed)
        with no_sdpa():
            results.append(generate(changed, arguments | more))
        if order == "before":
            attnproc.unpatch(changed)
    return results


stock_outputs = functools.cache(outputs)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("feature", "name"),
    [pytest.param(f, name, id=f"{f.__name__}-{name}") for f, names in FEATURES.items() for name in names],
)
def test_feature(feature, name, order, backend, device):
    assert_matches(outputs(feature, name, device, order, backend), stock_outputs(feature, name, device))


@pytest.mark.parametrize("feature", [lora, ip_adapter, pag, layerwise_casting, first_block_cache, layer_skip])
def test_the_features_above_have_an_effect(feature, device):
    name = FEATURES[feature][0]
    pipe, arguments = pipeline(name, device=device)
    plain = generate(pipe, arguments, num_inference_steps=2 if feature is first_block_cache else 1)
    assert_differs(stock_outputs(feature, name, device)[0], plain)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["sd", "flux"])
def test_layer_skip_can_skip_the_scores(name, order, backend, device):
    (stock, _), (ours, _) = pipeline(name, device=device), pipeline(name, device=device)
    inputs = denoiser(name, device=device)[1]
    plain = predict(denoiser_of(stock), inputs)
    skip(stock, **ONLY_SCORES)
    expected = predict(denoiser_of(stock), inputs)
    assert_differs(expected, plain)

    steps = [
        lambda: skip(ours, **ONLY_SCORES),
        lambda: attnproc.patch(ours, backend),
    ]
    for step in steps if order == "before" else reversed(steps):
        step()
    assert_matches(predict(denoiser_of(ours), inputs), expected)


@pytest.mark.parametrize("order", ORDERS)
def test_controlnet(order, backend, device):
    def with_controlnet(pipe):
        controlnet = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(4, 4))
        for name, parameter in controlnet.named_parameters():
            if name.startswith("controlnet_"):  # These start as zeros, which would hide the whole ControlNet.
                parameter.normal_(std=0.1)
        controlnet = cast(sharpen(controlnet), device, torch.float32)
        return diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=controlnet)

    pipe, arguments = pipeline("sd", device=device)
    stock = with_controlnet(pipe)
    arguments |= {"image": torch.rand(1, 3, 8, 8), "num_inference_steps": 1}
    expected = generate(stock, arguments)

    pipe, _ = pipeline("sd", device=device)
    if order == "after":
        attnproc.patch(pipe, backend)
    ours = with_controlnet(pipe)
    attnproc.patch(ours if order == "before" else ours.controlnet, backend)
    with no_sdpa():
        assert_matches(generate(ours, arguments), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_spread_by_device_map(name, order, backend, device, tmp_path):
    model, inputs = denoiser(name, device=device)
    expected = predict(model, inputs)
    home = 0 if device.type == "cuda" else "cpu"
    device_map = {child: "disk" if child.endswith("blocks") else home for child, _ in model.named_children()}
    steps = [
        lambda: accelerate.dispatch_model(model, device_map, offload_dir=tmp_path),
        lambda: attnproc.patch(model, backend),
    ]
    for step in steps if order == "before" else reversed(steps):
        step()
    with no_sdpa():
        assert_matches(predict(model, inputs), expected)


@pytest.mark.gpu
def test_a_pipeline_spread_by_device_map(tmp_path):
    pipe, arguments = pipeline("flux")
    pipe.save_pretrained(tmp_path)
    pipe = diffusers.FluxPipeline.from_pretrained(tmp_path, device_map="balanced")
    expected = generate(pipe, arguments)
    attnproc.patch(pipe)
    with no_sdpa():
        assert_matches(generate(pipe, arguments), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "offload",
    [accelerate.cpu_offload, lambda model, device: apply_group_offloading(model, device, offload_type="leaf_level")],
    ids=["sequential", "group"],
)
def test_offloading_a_module_that_has_no_processor(offload, order, device):
    vae, video = wan_vae(device)
    block, features = vae.encoder.mid_block.attentions[0], torch.randn(1, 8, 1, 4, 4, device=device)
    expected = block(features)
    steps = [lambda: offload(block, device), lambda: attnproc.patch(vae)]
    for step in steps if order == "before" else reversed(steps):
        step()
    with no_sdpa():
        assert_matches(block(features), expected)
    attnproc.unpatch(vae)
    with pytest.raises(AssertionError, match="was called"), no_sdpa():
        block(features)


@pytest.mark.not_on_turing
@pytest.mark.slow
def test_pickling_into_another_process(device, tmp_path):
    pytest.importorskip("triton")
    cases = []
    for name, backend in [("sd", "chunked"), ("flux", "triton")]:
        pipe, arguments = pipeline(name, device=device)
        _, more = next(ip_adapter(pipe, device))
        arguments |= more | {"num_inference_steps": 1}
        cases.append((pipe, arguments, generate(pipe, arguments)))
        attnproc.patch(pipe, backend)
    vae, video = wan_vae(device)
    decoded = vae(video).sample
    attnproc.patch(vae)
    (tmp_path / "cases").write_bytes(pickle.dumps((cases, vae, video, decoded)))

    code = """
import pathlib, pickle, sys, torch
from tests.common import assert_matches
from tests.pipelines import generate, no_sdpa

torch.backends.cudnn.allow_tf32 = False
cases, vae, video, decoded = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
with no_sdpa():
    for pipe, arguments, expected in cases:
        assert_matches(generate(pipe, arguments), expected)
    assert_matches(vae(video).sample, decoded)
print(*sorted(sys.modules["attnproc.dispatch"].backends_used()))
"""
    assert run_python(code, tmp_path / "cases").splitlines()[-1] == "chunked triton"
