"""A tolerance's way from `patch` to each kind of layer, and what `measure` shows of it."""

import copy
import pickle

import diffusers
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import attnproc
from attnproc.ops.attention import binding
from attnproc.ops.attention.tolerance import outcomes
from tests.ops.attention.tolerance import scenes
from tests.pipelines import pipeline, predict
from tests.processors.fused.models import denoiser
from tests.processors.layers import every_layer, layer


def tolerant(name):
    model = layer(name).eval()
    attnproc.patch(model, tolerance=0.05)
    return model


@every_layer
def test_a_layer_has_it_in_eval_mode_only(name, tolerances, without_gradients):
    model = tolerant(name)
    for mode, expected in (model.eval, 0.05), (model.train, 0), (model.eval, 0.05):
        tolerances.clear()
        mode()()
        assert set(tolerances) == {expected}


@every_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_training_is_exact_in_both_passes(name, reentrant, tolerances):
    model = tolerant(name).train()
    checkpoint(model, model.tokens.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert len(tolerances) >= 2 and set(tolerances) == {0}


@every_layer
def test_a_pickle_keeps_it_and_another_patch_replaces_it(name, tolerances, without_gradients):
    model = pickle.loads(pickle.dumps(tolerant(name)))
    model()
    assert set(tolerances) == {0.05}
    attnproc.patch(model)
    tolerances.clear()
    model()
    assert set(tolerances) == {0}


@pytest.mark.parametrize("name", ["wan", "twin-dispatcher", "twin-module"])
def test_a_compiled_layer_follows_its_mode(name, tolerances, without_gradients):
    torch.compiler.reset()
    model = torch.compile(tolerant(name), fullgraph=True, backend="eager")
    model()
    model.train()()
    assert tolerances == [0.05, 0]


@pytest.mark.parametrize("name", ["wan", "twin-dispatcher"])
def test_a_compiled_layer_follows_a_new_patch(name, tolerances, without_gradients):
    torch.compiler.reset()
    model = tolerant(name)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for tolerance in 0, 0.1, 0:
        attnproc.patch(model, tolerance=tolerance)
        compiled()
    assert tolerances == [0, 0.1, 0]


def test_a_processor_carries_it(tolerances, without_gradients):
    model, inputs = denoiser("flux")
    processor = attnproc.EffAttnProcessor(tolerance=0.1)
    assert repr(processor) == "EffAttnProcessor(backend='auto', tolerance=0.1)"
    model.eval().set_attn_processor(processor)
    predict(model, inputs)
    assert set(tolerances) == {0.1}


def test_a_transformers_model_has_it_too(tolerances, without_gradients):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    model, pixels = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval(), torch.randn(1, 3, 28, 28)
    attnproc.patch(model, tolerance=0.05)
    pickle.loads(pickle.dumps(model))(pixels)
    model.train()(pixels)
    attnproc.patch(model.eval())
    model(pixels)
    assert tolerances == [0.05, 0, 0]


def test_a_pipeline_keeps_its_first_steps_exact_from_a_callback(tolerances):
    pipe, arguments = pipeline("flux")
    pipe.transformer.eval()
    seen = []

    def loosen(pipe, step, timestep, tensors):
        seen.append(set(tolerances))
        tolerances.clear()
        if step == 1:
            attnproc.patch(pipe.transformer, tolerance=0.05)
        return tensors

    attnproc.patch(pipe)
    pipe(**arguments | {"num_inference_steps": 4}, callback_on_step_end=loosen)
    assert seen == [{0}, {0}, {0.05}, {0.05}]


def test_the_report_says_whether_it_can_take_effect():
    assert "tolerance 0.05 has no effect: it needs" in repr(attnproc.patch(layer("wan"), "chunked", 0.05))
    assert "tolerance" not in repr(attnproc.patch(layer("wan")))


def test_measurements_go_by_layer(monkeypatch, without_gradients):
    forward = binding.forward

    def as_if_self_attention_were_planned(q, k, *arguments):
        if q.shape[1] == k.shape[1] and (listener := outcomes.listener.get()):
            listener(torch.tensor([[[0.25, 0.02], [0.75, 0.04]]]))
        return forward(q, k, *arguments)

    model, inputs = denoiser("wan")
    attnproc.patch(model, tolerance=0.05)
    with attnproc.measure(model) as nothing:
        predict(model, inputs)
    assert nothing.layers == {} and "Every call ran exactly" in repr(nothing)

    monkeypatch.setattr(binding, "forward", as_if_self_attention_were_planned)
    with attnproc.measure(model) as measured:
        predict(model, inputs)
        predict(model, inputs)
        attnproc.attention(*torch.zeros(3, 1, 2, 2, 8))
    predict(model, inputs)
    assert [*measured.layers] == ["blocks.0.attn1", "blocks.1.attn1", "(no layer)"]
    assert measured.layers["blocks.1.attn1"] == pytest.approx((2, 0.5, 0.03, 0.04))
    assert "50.0%" in repr(measured)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.tolerant
@pytest.mark.parametrize("kind", ["fused", "twin with a mask"])
def test_a_video_layer_skips_tiles(kind, without_gradients):
    tokens, mask = scenes.scene(2**14 + 100, heads=2)[0].flatten(2).to("cuda", torch.bfloat16), None
    if kind == "fused":
        from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor

        stock = WanAttention(128, 2, 64, processor=WanAttnProcessor())
        turn = torch.ones(1, tokens.shape[1], 1, 64, device="cuda")
        arguments = (tokens, None, None, (turn, 0 * turn))
    else:
        from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0

        stock = diffusers.models.attention_processor.Attention(
            128, heads=2, dim_head=64, processor=HunyuanVideoAttnProcessor2_0()
        )
        mask = (torch.arange(tokens.shape[1], device="cuda") < 2**14 + 30).view(1, 1, 1, -1)
        arguments = (tokens[:, : 2**14], tokens[:, 2**14 :], mask)
    for projection in stock.to_q, stock.to_k:
        torch.nn.init.eye_(projection.weight)
    ours = copy.deepcopy(stock.to("cuda", torch.bfloat16).eval())
    attnproc.patch(ours, tolerance=0.05)

    def attended(layer):
        out = layer(*arguments)
        return out if mask is None else out[0]

    with attnproc.measure(ours) as measured:
        out, expected = attended(ours), attended(stock)
    (outcome,) = measured.layers.values()
    assert outcome.kept < 0.5 and 0.005 < (out - expected).float().norm() / expected.float().norm() <= 0.05
    with attnproc.measure(ours) as measured:
        attended(ours.train())
    assert not measured.layers
