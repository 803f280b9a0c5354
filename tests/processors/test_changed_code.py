"""A patched layer computes what the stock code says at the time of the call, whoever has changed that code."""

import ast
import functools
import inspect
import sys
import textwrap
import warnings

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch, embeddings
from diffusers.models.normalization import FP32LayerNorm, RMSNorm
from diffusers.models.transformers import (
    transformer_bria,
    transformer_flux,
    transformer_flux2,
    transformer_krea2,
    transformer_ltx,
    transformer_ltx2,
    transformer_qwenimage,
)
from diffusers.models.transformers import transformer_wan as wan
from torch import nn
from torch.utils._pytree import tree_map_only

import attnproc
from attnproc import dispatch
from attnproc.processors import dispatcher
from attnproc.processors.fused import FUSED as FUSED_CLASSES
from attnproc.processors.fused import eligibility
from tests.common import assert_differs, assert_matches
from tests.pipelines import no_sdpa
from tests.processors.fused.models import twin_calls
from tests.processors.layers import FUSED, PROCESSORS, changed, either_order, every_layer, layer, pair

pytestmark = pytest.mark.usefixtures("without_gradients")


def scaled(function):
    @functools.wraps(function)
    def replacement(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: 1.5 * x, function(*args, **kwargs))

    return replacement


def rewritten(function, edit):
    """The function as a later diffusers might have it: in the same file, with `edit` applied to its source."""
    scope = {}
    source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    assert edit(source) != source
    exec("from __future__ import annotations\n" + edit(source), function.__globals__, scope)
    return scope[function.__name__]


def sharper(source):
    for call in ("scaled_dot_product_attention(", "dispatch_attention_fn("):
        source = source.replace(call, f"{call}3 * ")
    return source


@either_order
@every_layer
def test_a_replaced_method_runs_until_it_is_restored(name, order, device):
    with pytest.MonkeyPatch.context() as patch:
        before, stock, ours = changed(
            name, order, lambda stock: patch.setattr(*stock.method, scaled(getattr(*stock.method))), device
        )
        expected = stock()
        assert_differs(expected, before)
        with no_sdpa():
            assert_matches(ours(), expected)
        with pytest.warns(UserWarning, match=f"(?s)nothing to patch.*replaced by code from {__name__}"):
            assert attnproc.patch(ours).stock.total() == 1
    with no_sdpa():
        assert_matches(ours(), before)
    assert not attnproc.patch(ours).stock


@either_order
@pytest.mark.parametrize("name", ["sd", "flux", "twin-sdpa"])
@pytest.mark.filterwarnings("ignore:attnproc found nothing")
def test_a_replacement_gets_its_own_keywords_from_the_first_call(name, order, monkeypatch):
    """As attention-map tools do it. Their function does not even mention SDPA."""

    def change(stock):
        original = getattr(*stock.method)

        def call(self, attn, tokens, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None, gain=1):
            return gain * original(self, attn, tokens, encoder_hidden_states, attention_mask)[0]

        monkeypatch.setattr(*stock.method, call)

    _, stock, ours = changed(name, order, change)
    assert_matches(ours(gain=3), 3 * stock())


QWEN_ROPE = getattr(transformer_qwenimage, "ROPE_PER_DEVICE", None)
HELPERS = [
    ("sd", nn.Dropout, "forward"),
    ("sd35", RMSNorm, "forward"),
    ("flux", transformer_flux, "apply_rotary_emb"),
    ("flux", transformer_flux, "_get_projections"),
    ("flux", transformer_flux, "dispatch_attention_fn"),
    ("flux", F, "rms_norm"),
    ("cogvideox-5b", embeddings, "apply_rotary_emb"),
    ("cogvideox-5b", nn.LayerNorm, "forward"),
    ("wan", wan, "_get_qkv_projections"),
    ("qwen-image", *((QWEN_ROPE, "cuda") if QWEN_ROPE else (transformer_qwenimage, "apply_rotary_emb_qwen"))),
    ("flux2", transformer_flux2, "apply_rotary_emb"),
    ("flux2-single", transformer_flux2.Flux2SwiGLU, "forward"),
    ("flux2-single", F, "silu"),
    ("ltx", transformer_ltx, "apply_rotary_emb"),
    ("ltx2", transformer_ltx2, "apply_split_rotary_emb"),
    ("ltx2-gated", transformer_ltx2, "apply_interleaved_rotary_emb"),
    ("z-image", RMSNorm, "forward"),
    ("krea2", transformer_krea2.Krea2RMSNorm, "forward"),
    ("hunyuan-video", embeddings, "apply_rotary_emb"),
    ("hunyuan-video-1.5", embeddings, "apply_rotary_emb"),
    ("auraflow", FP32LayerNorm, "forward"),
    ("twin-dispatcher", transformer_bria, "apply_rotary_emb"),
    ("twin-dispatcher", transformer_bria, "dispatch_attention_fn"),
]


@either_order
@pytest.mark.parametrize(("name", "owner", "helper"), HELPERS, ids=lambda x: x if isinstance(x, str) else "")
@pytest.mark.filterwarnings("ignore:attnproc found nothing")
def test_a_replaced_helper_runs(name, owner, helper, order, device):
    with pytest.MonkeyPatch.context() as patch:

        def change(stock):
            if isinstance(owner, dict):
                patch.setitem(owner, helper, scaled(owner[helper]))
            else:
                patch.setattr(owner, helper, scaled(getattr(owner, helper)))

        before, stock, ours = changed(name, order, change, device)
        expected = stock()
        assert_differs(expected, before)
        with no_sdpa():
            assert_matches(ours(), expected)
        report = str(attnproc.patch(ours))
        assert (f"replaced by code from {__name__}" in report) == (name in FUSED or "dispatch" in helper)
    assert_matches(ours(), before)
    assert attnproc.patch(ours).components["Layer"].fused == (name in FUSED)


def test_a_helper_that_only_takes_notes_is_called(monkeypatch):
    (_, ours), calls = pair("flux"), []
    rotate = transformer_flux.apply_rotary_emb
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda *a, **k: calls.append(1) or rotate(*a, **k))
    ours()
    assert len(calls) == 2


def test_a_replaced_norm_class_that_only_another_family_stands_in_for_keeps_a_layer_fused(monkeypatch):
    monkeypatch.setattr(FP32LayerNorm, "forward", scaled(FP32LayerNorm.forward))
    assert attnproc.patch(layer("wan")).components["Layer"].fused == 1


@pytest.mark.parametrize("where", ["class", "layer"])
@pytest.mark.parametrize("name", ["sd", "ltx", "ltx2"])
def test_a_replaced_way_of_preparing_masks_runs(name, where, monkeypatch):
    stock, ours = pair(name)
    mask = torch.randn(2, 1, stock.tokens.shape[1])
    stock.kwargs["attention_mask"] = ours.kwargs["attention_mask"] = mask
    before = ours()
    for owner in [type(stock.attn)] if where == "class" else [stock.attn, ours.attn]:
        monkeypatch.setattr(owner, "prepare_attention_mask", scaled(owner.prepare_attention_mask))
    assert_differs(stock(), before)
    assert_matches(ours(), stock())


@pytest.mark.parametrize("order", ["before patch", "after patch", "in place"])
@pytest.mark.parametrize("name", PROCESSORS)
def test_a_changed_body_runs_on_the_twin_with_one_warning(name, order, fresh_dispatch, monkeypatch):
    def change(stock):
        later = rewritten(function := getattr(*stock.method), sharper)
        monkeypatch.setattr(
            *((function, "__code__", later.__code__) if order == "in place" else (*stock.method, later))
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", dispatch.FallbackWarning)
        before, stock, ours = changed(name, order.replace("in place", "after patch"), change)
        expected = stock()
        assert_differs(expected, before)
        with no_sdpa():
            assert_matches([ours(), ours()], [expected, expected])
        found = attnproc.patch(ours).components["Layer"]
    assert (found.fused, found.attention_only) == (0, 1)
    assert sum("differs from the installed processor" in str(w.message) for w in caught) == (name in FUSED)
    assert any("differs from the installed processor" in note for note in found.notes) == (name in FUSED)


@pytest.mark.parametrize(
    ("owner", "name", "old", "new"),
    [
        (transformer_flux, "apply_rotary_emb", "-x_imag", "x_imag"),
        (transformer_flux, "_get_fused_projections", "query, key, value = ", "key, query, value = "),
        (transformer_flux.FluxAttnProcessor, "__call__", "attn_mask=attention_mask", "attn_mask=None"),
        (transformer_flux.FluxAttnProcessor, "__call__", "attn.norm_k(key)", "attn.norm_k(key).detach()"),
        (transformer_flux.FluxAttnProcessor, "__call__", "self, attn", "self, layer=None, /, attn=None, *, _"),
    ],
    ids=["helper", "packed projections", "mask", "gradient", "arguments"],
)
def test_the_comparison_sees_every_part_of_a_layer(owner, name, old, new, fresh_dispatch, monkeypatch):
    ours = layer("flux")  # Making the first one runs the stock code.
    monkeypatch.setattr(owner, name, rewritten(getattr(owner, name), lambda source: source.replace(old, new)))
    with pytest.warns(dispatch.FallbackWarning, match="fused FluxAttnProcessor failed its self-check"):
        assert attnproc.patch(ours).components["Layer"].fused == 0


def test_a_change_that_keeps_the_result_keeps_the_fused_processor(monkeypatch):
    stock, ours = pair("flux")
    later = rewritten(getattr(*stock.method), lambda source: source.replace("flatten(2, 3)", "flatten(2)"))
    monkeypatch.setattr(*stock.method, later)
    with twin_calls(ours) as layers:
        assert_matches(ours(), stock())
    assert not layers


def test_a_dispatcher_that_means_something_else_is_not_replaced(fresh_dispatch, monkeypatch):
    stock = layer("twin-dispatcher")
    later = rewritten(dispatcher.dispatch_attention_fn, lambda source: source.replace("'scale': scale", "'scale': 1.0"))
    monkeypatch.setattr(dispatcher.dispatch_attention_fn, "__code__", later.__code__)
    expected = stock()
    with pytest.warns(UserWarning, match="differs from the installed dispatcher"):
        assert not attnproc.patch(stock).taken
    assert torch.equal(stock(), expected)


@either_order
@pytest.mark.parametrize("name", ["flux", "wan", "qwen-image", "flux2", "flux2-single", "ltx", "twin-dispatcher"])
@pytest.mark.filterwarnings("ignore:attnproc found nothing")
def test_a_function_registered_as_the_native_backend_runs(name, order, monkeypatch):
    backends = attention_dispatch._AttentionBackendRegistry._backends
    native = attention_dispatch.AttentionBackendName.NATIVE
    before, stock, ours = changed(
        name, order, lambda _: monkeypatch.setitem(backends, native, scaled(backends[native]))
    )
    assert_differs(stock(), before)
    assert_matches(ours(), stock())
    assert "native attention backend was replaced" in str(attnproc.patch(ours))


@pytest.fixture
def uncompared(fresh_dispatch):
    for fused in FUSED_CLASSES.values():
        eligibility.ineligibility(fused).state = None


def test_the_comparison_runs_once_and_leaves_no_trace(uncompared, monkeypatch):
    comparisons, compare = [], eligibility._compare_with_stock
    monkeypatch.setattr(eligibility, "_compare_with_stock", lambda fused: comparisons.append(compare(fused)))
    layers = nn.ModuleList(map(layer, FUSED * 2))
    state = torch.get_rng_state()
    with no_sdpa(), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert attnproc.patch(layers).components["ModuleList"].fused == len(layers)
    assert torch.equal(torch.get_rng_state(), state) and not dispatch.backends_used()
    for each in layers:
        each()
    assert len(comparisons) == len(FUSED_CLASSES) == len(FUSED)


def test_global_hooks_put_the_comparison_off_and_never_see_it(uncompared):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        stock, ours = pair("flux")
        seen.clear()
        assert "for now" in str(attnproc.patch(ours))
        assert_matches(ours(), stock())
    assert set(seen) <= {*ours.modules(), *stock.modules()}
    assert attnproc.patch(ours).components["Layer"].fused == 1


@pytest.mark.parametrize(
    ("name", "change"), [("flux", "helper"), ("twin-dispatcher", "helper"), ("sd", "method"), ("sd35", "body")]
)
@pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")
def test_a_compiled_layer_follows_a_change(name, change):
    torch.compiler.reset()
    stock, ours = pair(name)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    before, method = compiled(), getattr(*stock.method)
    with pytest.MonkeyPatch.context() as patch:
        if change == "helper":
            file = sys.modules[method.__module__]
            patch.setattr(file, "apply_rotary_emb", lambda x, *_, **__: x)
        elif change == "method":
            patch.setattr(*stock.method, lambda self, attn, tokens, **_: 2 * method(self, attn, tokens))
        else:
            patch.setattr(*stock.method, rewritten(method, sharper))
        assert_differs(stock(), before)
        assert_matches(compiled(), stock())
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_matches(compiled(), ours())
    assert_matches(compiled(), before)
