"""A diffusers or transformers that lacks one of its private names: a public way, or stock with the name as reason."""

import importlib

import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor

import attnproc
from attnproc.integrations import diffusers_private
from attnproc.processors.dispatcher import stock_reason
from tests.common import assert_matches, is_ours, wan_vae
from tests.integrations.test_transformers import implementations, tiny
from tests.pipelines import denoiser, no_sdpa, predict

pytestmark = pytest.mark.usefixtures("without_gradients")


def patch_without(name, owners, model):
    """Both of the model's layers must stay stock. The name is put back, because this release needs it for itself."""
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match=f"(?s)nothing to patch.*{name}"):
        for owner in owners:
            patch.delattr(owner, name)
        report = attnproc.patch(model)
    assert not report.taken and report.stock.total() == 2


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (attention_dispatch, "_AttentionBackendRegistry"),
        (attention_dispatch._AttentionBackendRegistry, "get_active_backend"),
        (FluxAttnProcessor, "_attention_backend"),
        (FluxAttnProcessor, "_parallel_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layer_that_uses_the_dispatcher_stays_stock(owner, name):
    model, inputs = denoiser("flux")
    expected = predict(model, inputs)
    patch_without(name, [owner], model)
    assert not any(map(is_ours, model.attn_processors.values()))
    assert torch.equal(predict(model, inputs), expected)


@pytest.mark.parametrize("name", ["_templated_context_parallel_attention", "_native_attention_forward_op"])
@pytest.mark.parametrize("change", ["gone", "other arguments"])
def test_context_parallel_calls_are_left_to_diffusers(name, change):
    config = object()
    assert stock_reason(None, config) is None
    try:
        with pytest.MonkeyPatch.context() as patch:
            if change == "gone":
                patch.delattr(attention_dispatch, name)
            else:
                patch.setattr(attention_dispatch, name, lambda query, key, value: None)
            importlib.reload(diffusers_private)
            assert name in stock_reason(None, config)
            assert stock_reason(None, None) is None
    finally:
        importlib.reload(diffusers_private)


def test_a_layer_with_no_default_processor_says_how_to_build_it(monkeypatch):
    attnproc.patch(FluxAttention(query_dim=16))  # This release needs the name to build the self-check's layers.
    monkeypatch.delattr(FluxAttention, "_default_processor_cls")
    with pytest.raises(TypeError, match="no _default_processor_cls.*attnproc.patch"):
        FluxAttention(query_dim=16, processor=attnproc.EffAttnProcessor())
    layer = FluxAttention(query_dim=16, processor=FluxAttnProcessor())
    assert attnproc.patch(layer).taken == 1


@pytest.mark.parametrize("name", ["_diffusers_hook", "_fn_refs"])
def test_a_hooked_module_is_still_reached(name, device):
    vae, _ = wan_vae(device)
    block, features = vae.encoder.mid_block.attentions[0], torch.randn(1, 8, 1, 4, 4, device=device)
    expected = block(features)
    HookRegistry.check_if_exists_or_initialize(block).register_hook(ModelHook(), "idle")
    state = vars(block if name == "_diffusers_hook" else block._diffusers_hook)
    state["renamed"] = state.pop(name)
    attnproc.patch(vae)
    state[name] = state.pop("renamed")
    with no_sdpa():
        assert_matches(block(features), expected)


def test_the_benchmarks_models_keep_nothing_in_float32():
    model = torch.nn.Module()
    assert diffusers_private.kept_in_float32(model) == set()
    model._keep_in_fp32_modules = ["norm"]
    assert diffusers_private.kept_in_float32(model) == {"norm"}


@pytest.mark.parametrize("name", ["_attn_implementation", "_supports_sdpa"])
def test_a_transformers_model_stays_stock(name):
    model = tiny("bert", "sdpa")
    classes = *type(model).__mro__, *type(model.config).__mro__
    patch_without(name, [cls for cls in classes if name in vars(cls)], model)
    assert set(implementations(model)) == {"sdpa"}
