"""Fused processors train as the stock ones do."""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from attnproc.ops.attention import binding
from attnproc_kernels.attention.problem import BASE_TWO_SCALE
from tests.pipelines import FAMILIES as MAIN_FAMILIES
from tests.pipelines import no_sdpa, predict
from tests.processors.fused.models import (
    FAMILIES,
    NEWEST,
    assert_same,
    denoiser,
    gradients,
    patched,
    real_head_dim,
    with_lora,
    without_fallbacks,
)
from tests.processors.layers import pair

pytestmark = without_fallbacks


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("name", "backend", "batch"),
    [(name, "chunked", batch) for name in FAMILIES for batch in (1, 2)]
    + [(name, "triton", 1) for name in MAIN_FAMILIES],
)
def test_every_gradient_matches_stock(device, name, backend, batch, lora):
    stock, inputs = denoiser(name, batch=batch, device=device)
    if lora:
        with_lora(stock)
    with no_sdpa():
        results = gradients(patched(stock, backend), inputs)
    assert_same(results, gradients(stock, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", MAIN_FAMILIES)
def test_checkpointing_changes_nothing(device, name, reentrant):
    stock, inputs = denoiser(name, device=device)
    ours = patched(stock, "chunked" if device.type == "cpu" else "auto")
    expected = gradients(ours, inputs)
    ours.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=reentrant))
    assert_same(gradients(ours, inputs), expected, tolerance=1e-5)


@pytest.mark.parametrize("name", ["sd35", "wan"])
def test_compiled_blocks_keep_every_gradient(device, name):
    stock, inputs = denoiser(name, device=device)
    ours = patched(stock)
    torch.compiler.reset()
    (ours.blocks if name == "wan" else ours.transformer_blocks)[0].compile(fullgraph=True, backend="aot_eager")
    assert_same(gradients(ours, inputs), gradients(stock, inputs))


@pytest.mark.parametrize("name", NEWEST)
def test_compiled_layers_keep_every_gradient(device, name):
    stock, ours = pair(name, device)
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")

    def results(layer):
        (out := layer()).sin().sum().backward()
        return {"output": out} | {key: parameter.grad for key, parameter in layer.named_parameters()}

    with no_sdpa():
        found = results(ours)
    assert_same(found, results(stock))


def stock_gradients(model, inputs, **options):
    """Without cuDNN, the default on an H100, where stock Flux gave NaN under autocast."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return gradients(model, inputs, **options)


def assert_error_like_stock(ours, stock, exact):
    """Over all gradients together, each scaled by its own size: a single small tensor's error is too noisy to bound."""
    floor = 0.05 * torch.stack([x.norm() for x in exact.values()]).median()

    def error(results):
        return torch.stack([(results[key] - x).norm() / (x.norm() + floor) for key, x in exact.items()]).mean()

    assert {key: x.dtype for key, x in ours.items()} == {key: x.dtype for key, x in stock.items()}
    assert error(stock) < 0.25, "the stock gradients are too wrong to be a yardstick"
    assert error(ours) <= 1.5 * error(stock)


@pytest.mark.not_on_turing
@pytest.mark.parametrize("name", MAIN_FAMILIES)
def test_autocast(device, name):
    """The weights are float32, so the stock norms return float32 beside a bfloat16 v."""
    stock, inputs = denoiser(name, head_dim=real_head_dim(name) if device.type == "cuda" else 16, device=device)
    exact = gradients(stock, inputs)
    results = gradients(patched(stock), inputs, autocast=torch.bfloat16)
    assert_error_like_stock(results, stock_gradients(stock, inputs, autocast=torch.bfloat16), exact)


@pytest.mark.not_on_turing
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["cogvideox-5b", "flux2", "ltx"])
def test_bfloat16_queries_reach_attention_already_scaled(device, monkeypatch, name, compiled):
    stock, inputs = denoiser(name, dtype=torch.bfloat16, device=device)
    wide, wide_inputs = denoiser(name, device=device)
    wide.load_state_dict(stock.state_dict())
    ours, scales, forward = patched(stock), set(), binding.forward
    monkeypatch.setattr(binding, "forward", lambda *call: scales.add(call[-1].scale) or forward(*call))
    if compiled:
        torch.compiler.reset()
        ours.transformer_blocks[0].compile(fullgraph=True, dynamic=True, backend="aot_eager")
    results = gradients(ours, inputs)
    assert scales == {BASE_TWO_SCALE}
    assert_error_like_stock(results, stock_gradients(stock, inputs), gradients(wide, wide_inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.not_on_turing
def test_bfloat16_gradients_are_as_good_as_stock_and_repeat(device, name, batch):
    options = {"head_dim": real_head_dim(name), "batch": batch, "size": 18, "device": device}
    stock, inputs = denoiser(name, dtype=torch.bfloat16, **options)
    wide, wide_inputs = denoiser(name, **options)
    wide.load_state_dict(stock.state_dict())
    ours = patched(stock)
    first = gradients(ours, inputs)
    assert_error_like_stock(first, stock_gradients(stock, inputs), gradients(wide, wide_inputs))
    for _ in range(5):
        again = gradients(ours, inputs)
        assert all(torch.equal(again[key], first[key]) for key in first)


def test_training_follows_the_stock_loss_curve(device):
    stock, inputs = denoiser("flux", device=device)
    curves = []
    for model in (patched(stock), stock):
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
        torch.manual_seed(0)
        losses = []
        for _ in range(300):
            # Noise is to be told from a picture that all tokens share, which takes attention.
            noise, picture = torch.randn_like(inputs["hidden_states"]), torch.randn(2, 1, 16, device=device)
            loss = (predict(model, inputs | {"hidden_states": picture + noise}) - noise).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    assert curves[1][-30:].mean() < 0.5 * curves[1][:30].mean()
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
