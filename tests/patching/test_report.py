"""The backends that the report names, against the calls that the model then makes."""

import functools
import gc
import weakref

import pytest
import torch
from diffusers.models.attention_processor import Attention
from transformers import AutoModelForCausalLM

import attnproc
from attnproc.ops.attention import backends, binding, serving
from attnproc.runtime import choosing, selfcheck
from attnproc_kernels.attention.problem import Problem
from tests.common import wan_vae
from tests.integrations.test_transformers import tiny, tokens
from tests.ops.attention.conftest import pretend  # noqa: F401
from tests.pipelines import FAMILIES, denoiser, predict

GPU = torch.device("cuda", 0)


def traits(call):
    return call.dtype, call.dim, call.v_dim, call.heads, call.kv_heads, call.causal, call.dropout, call.training


def foreseen(report, occasion=None):
    every = [calls for component in report.components.values() for calls in component.calls]
    return [dict(calls.others)[occasion] if occasion else calls.usual for calls in every]


@pytest.fixture
def made(monkeypatch):
    """Each call's traits, and its mask."""
    calls = []

    def spy(q, k, v, mask, seed, options, forward=binding.forward):
        sizes = q.shape[3], v.shape[3], q.shape[2], k.shape[2]
        calls.append(((q.dtype, *sizes, options.causal, options.dropout_p > 0, options.training), mask))
        return forward(q, k, v, mask, seed, options)

    monkeypatch.setattr(binding, "forward", spy)
    return calls


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_denoisers_calls_are_foreseen(name, made):
    model, inputs = denoiser(name, dtype=torch.bfloat16)
    report = attnproc.patch(model)
    made.clear()  # A first patch checks the fused processors.
    predict(model, inputs)
    assert set(map(traits, foreseen(report))) == {call for call, _ in made}


@pytest.mark.parametrize("kind", ["llama", "bert", "clip_text_model", "t5"])
@pytest.mark.parametrize("training", [False, True])
def test_a_transformers_models_calls_are_foreseen(kind, training, made):
    model = tiny(kind, "sdpa").train(training)
    (expected,) = foreseen(attnproc.patch(model))
    with torch.set_grad_enabled(training):
        model(tokens("none")["input_ids"])
    assert {call for call, _ in made} == {traits(expected)}
    assert all((mask is not None) == (expected.mask == "learned bias") == (kind == "t5") for _, mask in made)


@torch.no_grad()
def test_padded_batches_and_decoding_are_foreseen(made):
    model = tiny("llama", "sdpa", auto=AutoModelForCausalLM)
    report = attnproc.patch(model)
    model.generate(**tokens("left"), max_new_tokens=2)
    (padded,), (decoding,) = (foreseen(report, each) for each in ("on a padded batch", "in decoding"))
    (first, mask), (last, _) = made[0], made[-1]
    assert (first, last) == (traits(padded), traits(decoding))
    assert padded.on(GPU).problem.mask_dtype == mask.dtype and decoding.queries == 1


@pytest.fixture
def printed(pretend, monkeypatch, fresh_dispatch):  # noqa: F811
    """The lines on backends, on a pretended card. Compiling fails the test."""
    pytest.importorskip("triton")
    pretend_once = functools.cache(pretend)

    def printed(report, architecture=90):
        with monkeypatch.context() as patch:
            pretend_once(architecture)
            patch.setattr(serving, "best_device", lambda: GPU)
            patch.setattr(serving, "to_install", lambda device: None)
            patch.setattr(selfcheck, "vet", lambda *_: pytest.fail("a kernel was compiled"))
            return str(report).partition("backend on cuda: ")[2].splitlines()

    return printed


def layer(dim, dtype=torch.float16, **options):
    return Attention(8, heads=8, dim_head=dim, **options).to(dtype).eval()


@pytest.mark.parametrize("architecture", [75, 86, 90])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dim", [36, 64, 512, 640])
def test_the_report_names_what_the_dispatch_chooses(printed, monkeypatch, architecture, dtype, dim):
    headline, *_ = printed(attnproc.patch(layer(dim, dtype)), architecture)
    monkeypatch.setattr(choosing, "_vetted", lambda *_: (object(), None))
    q = torch.empty(2, 4096, 8, dim, dtype=dtype, device="meta")
    call = serving.ExpectedCall().on(GPU)._replace(problem=Problem.of(q, q, None, False, 1.0, False))
    assert headline == backends._exact(call._replace(q_shape=q.shape, v_shape=q.shape), "auto").explanation.backend


def test_each_kind_of_layer_has_a_line_only_where_backends_differ(printed):
    alike = attnproc.patch(torch.nn.Sequential(layer(64), layer(128)))
    mixed = attnproc.patch(torch.nn.Sequential(layer(64, torch.float32), layer(64), layer(64), layer(64), layer(512)))
    assert printed(alike) == ["hopper"]
    assert printed(mixed) == [
        "hopper, triton",
        "  Sequential: 1 on triton (float32, head dim 64); hopper under autocast",
        "  Sequential: 3 on hopper (float16, head dim 64)",
        "  Sequential: 1 on triton (float16, head dim 512)",
    ]


@pytest.mark.filterwarnings("ignore:attnproc cannot run")
def test_a_named_backend_comes_with_the_layers_that_it_refuses(printed):
    report = attnproc.patch(torch.nn.Sequential(layer(64), layer(512)), "hopper")
    assert printed(report) == ["hopper", "  Sequential: 1 refused: it needs a head dim of at most 256, not 512"]


def test_a_tolerance_is_judged_by_the_models_layers(printed):
    narrow, usual = (attnproc.patch(layer(dim), tolerance=0.05) for dim in (40, 64))
    assert "has no effect: it needs a head dim" in printed(narrow)[-1]
    assert "in long calls" in printed(usual)[-1]


def test_no_backend_is_guessed_for_a_layer_that_cannot_be_read(printed):
    unreadable = layer(64)
    del unreadable.to_q, unreadable.inner_dim
    vars(unreadable).pop("head_dim", None)
    assert printed(attnproc.patch(unreadable)) == [
        "unknown",
        "  Attention: 1 on unknown (the head dim could not be read)",
    ]


def test_a_layer_without_a_processor_is_read(made):
    vae, video = wan_vae()
    report = attnproc.patch(vae)
    with torch.no_grad():
        vae(video)
    assert made and {call for call, _ in made} <= set(map(traits, foreseen(report)))


def test_weights_that_are_stored_in_float8_do_not_count():
    model, _ = denoiser("flux")
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    assert {call.dtype for call in foreseen(attnproc.patch(model))} == {torch.bfloat16}


def test_a_report_keeps_no_model_alive():
    model = layer(64)
    report, reference = attnproc.patch(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and report.taken == 1
