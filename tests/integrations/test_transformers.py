"""transformers models on our attention, against their eager implementation."""

import contextlib
import copy
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnproc
from attnproc.integrations.transformers import attention_forward, patch_model
from attnproc.settings import Settings
from tests.common import assert_differs
from tests.pipelines import no_sdpa, sharpen
from tests.processors.test_checkpointing import only_in
from tests.processors.test_interception import Gathering, Observing, with_other_keys

pytestmark = pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning", "ignore:attnproc found nothing")

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "initializer_range": 0.2}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 3},
    "gemma2": DECODER | {"attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "bloom": {"vocab_size": 50, "hidden_size": 32, "n_layer": 1, "n_head": 4},
    "bert": SIZES | {"initializer_range": 0.2},
    "clip_text_model": SIZES | {"bos_token_id": 1, "eos_token_id": 2},
    "t5": T5,
    "umt5": T5,
}


def tiny(kind, implementation, device="cpu", auto=AutoModel):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **CONFIGS[kind])
    auto = transformers.AutoModelForTextEncoding if "t5" in kind else auto
    return sharpen(auto.from_config(config, attn_implementation=implementation)).to(device)


def tokens(padding, device="cpu"):
    mask = torch.ones(2, 9, dtype=torch.long, device=device)
    mask[1, {"none": slice(0), "left": slice(3), "right": slice(6, None), "all": slice(None)}[padding]] = 0
    return {"input_ids": torch.arange(3, 21, device=device).view(2, 9), "attention_mask": mask}


def states(model, inputs):
    """The last hidden states of the tokens that are not padding."""
    return model(**inputs).last_hidden_state[inputs["attention_mask"].bool()]


def implementations(model):
    return [module.config._attn_implementation for module in model.modules() if hasattr(module, "config")]


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert", "clip_text_model", "t5", "umt5"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("way", ["loaded", "patched"])
def test_outputs_and_gradients_match_eager(kind, padding, way, device):
    eager, ours = tiny(kind, "eager", device), tiny(kind, "attnproc" if way == "loaded" else "sdpa", device)
    if way == "patched":
        attnproc.patch(ours)
    with no_sdpa():
        results = [states(model, tokens(padding, device)) for model in (ours, eager)]
    assert_close(*results)
    assert all(name == "attnproc" for name in implementations(ours))
    weights = torch.randn_like(results[0]) / 10
    for result in results:
        result.backward(weights)
    assert_close(*({name: weight.grad for name, weight in model.named_parameters()} for model in (ours, eager)))


@pytest.mark.parametrize("kind", ["llama", "clip_text_model", "t5"])
@torch.no_grad()
def test_patch_passes_its_backend_on(kind, device):
    model, inputs = tiny(kind, "eager", device), tokens("right", device)
    expected = states(model, inputs)
    attnproc.patch(model, backend="triton")
    assert_close(states(model, inputs), expected)
    attnproc.patch(model, backend="hopper")
    with pytest.raises(attnproc.dispatch.BackendRefused):  # It takes no float32.
        states(model, inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_cache(kind, padding, cache, device):
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True} | tokens(padding, device)
    with no_sdpa():
        models = [tiny(kind, name, device, AutoModelForCausalLM) for name in ("attnproc", "eager")]
        assert_close(*(model.generate(**options).logits for model in models))


def test_a_prepared_float_mask_is_added_to_the_position_bias():
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    mask, bias = torch.randn(2, 1, 5, 5), torch.randn(1, 4, 5, 5)
    options = {"scaling": 1.0, "position_bias": bias, "settings": Settings()}
    out, _ = attention_forward(SimpleNamespace(), q[:1], k, v, mask, **options)
    assert_close(out, ((q[:1] @ k.mT + mask + bias).softmax(-1) @ v).transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("implementation", ["sdpa", "eager", "eager with weights"])
@pytest.mark.parametrize("kind", ["t5", "llama"])
@torch.no_grad()
def test_a_sample_that_is_all_padding_gives_what_stock_gives_under_autocast(kind, implementation, dtype, device):
    model = tiny(kind, implementation.split()[0], device)
    inputs = tokens("all", device) | {"output_attentions": "weights" in implementation}
    # The fused kernels of a GPU differ among themselves on such a row.
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), sdpa_kernel(SDPBackend.MATH):
        expected = model(**inputs).last_hidden_state
        attnproc.patch(model)
        with no_sdpa():
            out = model(**inputs).last_hidden_state
    errors = (out - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    assert errors.max() < max(8 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("observed", ["forward", "recomputation"])
def test_checkpointing_with_a_mode_in_one_pass_alone(kind, observed, device):
    def gradients(implementation):
        model = tiny(kind, implementation, device).train()
        model.gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": partial(only_in, observed, Observing)}
        )
        states(model, tokens("right", device)).sin().mean().backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    with no_sdpa():
        assert_close(gradients("attnproc"), gradients("eager"))


def test_attention_dropout_applies_in_training():
    model = tiny("llama", "attnproc")
    for layer in model.layers:
        layer.self_attn.attention_dropout = 0.5
    assert not torch.equal(states(model.train(), tokens("none")), states(model.eval(), tokens("none")))


def test_a_text_encoder_compiles_as_one_graph():
    model, inputs = tiny("clip_text_model", "attnproc"), tokens("right")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(states(compiled, inputs), states(model, inputs))


@pytest.mark.parametrize(
    ("kind", "reason"), [("gemma2", "softcap"), ("gpt_oss", "no fused attention"), ("bloom", "no fused attention")]
)
def test_what_we_cannot_compute_stays_stock_or_raises(kind, reason):
    model = tiny(kind, "eager")
    assert reason in str(attnproc.patch(model))
    assert set(implementations(model)) == {"eager"}
    with pytest.raises(ValueError, match=f"{reason}|no fused attention"):
        states(tiny(kind, "attnproc"), tokens("none"))


@pytest.mark.parametrize("option", ["softcap", "s_aux", "sinks", "indices", "block_indices"])
def test_no_option_that_changes_the_result_is_dropped(option):
    q = torch.randn(1, 2, 3, 8)
    with pytest.raises(ValueError, match="eager"):
        attention_forward(SimpleNamespace(), q, q, q, None, settings=Settings(), **{option: torch.ones(1)})


def test_a_model_with_attention_code_of_its_own_is_refused():
    class OwnAttention(transformers.BloomModel):
        _supports_sdpa = True

    model = OwnAttention(AutoConfig.for_model("bloom", **CONFIGS["bloom"]))
    assert "attention interface" in patch_model(model, Settings())


def test_an_implementation_that_the_user_chose_stays():
    assert "flex_attention" in str(attnproc.patch(tiny("llama", "flex_attention")))


@pytest.mark.parametrize("stock", ["eager", "sdpa"])
def test_unpatch_restores_the_implementation_of_copies_too(stock):
    model = tiny("umt5", stock)
    expected = states(model, tokens("right"))
    attnproc.patch(model)
    attnproc.patch(model)
    for patched in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        assert set(implementations(patched)) == {"attnproc"}
        attnproc.unpatch(patched)
        assert set(implementations(patched)) == {stock}
        assert torch.equal(states(patched, tokens("right")), expected)


def test_unpatch_gives_sdpa_to_a_model_that_was_loaded_with_ours():
    model = tiny("bert", "attnproc")
    attnproc.patch(model, backend="chunked")
    attnproc.unpatch(model)
    assert set(implementations(model)) == {"sdpa"}


def test_patch_leaves_alone_another_model_with_the_same_config():
    model = tiny("bert", "sdpa")
    other = type(model)(model.config)
    attnproc.patch(model)
    assert set(implementations(other)) == {"sdpa"}


def test_a_composite_model_is_switched_in_every_tower_and_saves_what_stock_saves(tmp_path):
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=CONFIGS["clip_text_model"], vision_config=vision)
    model = sharpen(transformers.CLIPModel(config))
    inputs = tokens("right") | {"pixel_values": torch.randn(2, 3, 8, 8)}
    expected = model(**inputs).logits_per_text
    model.save_pretrained(tmp_path / "stock")
    attnproc.patch(model)
    with no_sdpa():
        assert_close(model(**inputs).logits_per_text, expected)
    assert model.config.text_config is model.text_model.config
    model.save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()


@pytest.mark.parametrize("kind", ["llama", "clip_text_model", "t5"])
@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_asking_for_the_weights_gives_what_stock_gives(kind, padding, implementation):
    model, inputs = tiny(kind, implementation), tokens(padding) | {"output_attentions": True}
    expected = model(**inputs)
    attnproc.patch(model)
    with no_sdpa():
        out = model(**inputs)
    assert_close(out.last_hidden_state, expected.last_hidden_state)
    assert_close(out.attentions, expected.attentions)
    assert any(x is not None for x in out.attentions or ()) == (implementation == "eager")


@pytest.mark.parametrize("way", ["loaded", "patched"])
def test_continuous_batching(way, device, fresh_dispatch):
    def continuations(model):
        generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
        sizes = {"num_blocks": 16, "max_batch_tokens": 32, "use_cuda_graph": False}
        results = model.generate_batch(
            [[3, 4, 5, 6, 7], [8, 9], [10, 11, 12]],
            generation,
            transformers.ContinuousBatchingConfig(**sizes),
            progress_bar=False,
        )
        return [result.generated_tokens for _, result in sorted(results.items())]

    expected = continuations(tiny("llama", "sdpa", device, AutoModelForCausalLM))
    model = tiny("llama", "attnproc" if way == "loaded" else "sdpa", device, AutoModelForCausalLM)
    if way == "patched":
        attnproc.patch(model)
    assert continuations(model) == expected and list(map(len, expected)) == [5, 5, 5]
    assert set(implementations(model)) == {"attnproc"}
    assert attnproc.dispatch.backends_used()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("way", ["mode", "assignment", "registration"])
@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_library_that_intercepts_sdpa_gets_what_stock_gives_it(kind, way, implementation, monkeypatch):
    stock, ours, inputs = tiny(kind, implementation), tiny(kind, implementation), tokens("right")
    before, sdpa = states(stock, inputs), ALL_ATTENTION_FUNCTIONS["sdpa"]
    attnproc.patch(ours)
    if way == "assignment":
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", with_other_keys)
    elif way == "registration":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda *a, **k: (-sdpa(*a, **k)[0], None))
    with Gathering() if way == "mode" else contextlib.nullcontext():
        expected, out = states(stock, inputs), states(ours, inputs)
    assert_close(out, expected)
    (assert_differs if implementation == "sdpa" else assert_close)(expected, before)
    reason = "SDPA is intercepted" if way == "mode" else "which attnproc runs as it is"
    assert (reason in str(attnproc.patch(ours))) == (implementation == "sdpa")


def test_the_report_counts_no_layer_that_never_reaches_us(fresh_dispatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 8, "output_channels": 8}
    config = transformers.SamVisionConfig(**sizes, image_size=8, patch_size=4, window_size=2, global_attn_indexes=[1])
    model, picture = transformers.SamVisionModel(config).eval(), torch.randn(1, 3, 8, 8)
    expected = model(picture).last_hidden_state
    report = attnproc.patch(model)
    assert torch.equal(model(picture).last_hidden_state, expected) and not attnproc.dispatch.backends_used()
    assert not report.taken
    assert report.stock == {"SamVisionSdpaAttention computes attention without transformers' attention interface": 2}
