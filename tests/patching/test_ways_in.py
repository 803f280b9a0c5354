"""diffusers' `set_attention_backend`, pipelines of transformers, and the report's advice for other classes."""

import copy
import pickle

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import attnproc
from attnproc.ops.attention import serving
from attnproc.settings import Settings
from tests.common import assert_matches, is_ours, wan_vae
from tests.integrations.test_transformers import implementations, tiny
from tests.pipelines import FAMILIES, denoiser, no_sdpa, predict

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def global_backend(monkeypatch):
    """Some releases of diffusers make a model's backend the default of all."""
    registry = attention_dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)


def ours(model):
    return {is_ours(processor) for processor in model.attn_processors.values()}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_backends_name_patches_and_a_reset_undoes_it(name, device):
    model, inputs = denoiser(name, device=device)
    processors, expected = model.attn_processors, predict(model, inputs)
    model.set_attention_backend("attnproc")
    model.set_attention_backend(backend="AttnProc")
    with no_sdpa():
        assert_matches(predict(model, inputs), expected)
    model.reset_attention_backend()
    assert model.attn_processors == processors and torch.equal(predict(model, inputs), expected)


def test_the_name_reaches_layers_without_a_processor():
    vae, video = wan_vae()
    classes, expected = list(map(type, vae.modules())), vae(video).sample
    vae.set_attention_backend("attnproc")
    with no_sdpa():
        assert_matches(vae(video).sample, expected)
    vae.reset_attention_backend()
    assert list(map(type, vae.modules())) == classes


@pytest.mark.parametrize(("loaded", "after_reset"), [("eager", "eager"), ("attnproc_chunked", "attnproc_chunked")])
def test_the_name_reaches_a_transformers_model_inside(loaded, after_reset):
    model = diffusers.ModelMixin()
    model.encoder = tiny("bert", loaded)
    model.set_attention_backend("attnproc")
    assert all(name.startswith("attnproc") for name in implementations(model.encoder))
    model.reset_attention_backend()
    assert set(implementations(model.encoder)) == {after_reset}


def test_names_replace_each_other():
    model, inputs = denoiser("flux")
    model.set_attention_backend("_native_math")
    expected = predict(model, inputs)
    model.set_attention_backend("attnproc")
    with pytest.raises(ValueError, match="misspelt"):
        model.set_attention_backend("misspelt")
    with attention_dispatch.attention_backend("_native_math"), no_sdpa():
        assert_matches(predict(model, inputs), expected)
    model.set_attention_backend("native")
    assert ours(model) == {False}


@pytest.mark.parametrize("patched", ["before", "after", "by a dict"])
@pytest.mark.parametrize("undo", ["reset", "another name"])
def test_what_patch_did_stays(patched, undo):
    model, inputs = denoiser("sd35")
    if patched == "before":
        attnproc.patch(model, backend="chunked")
    model.set_attention_backend("attnproc")
    if patched == "after":
        attnproc.patch(model, backend="chunked")
    elif patched == "by a dict":
        model.set_attn_processor(dict.fromkeys(model.attn_processors, attnproc.EffAttnProcessor("chunked")))
    model.reset_attention_backend() if undo == "reset" else model.set_attention_backend("native")
    assert {processor.attnproc_settings for processor in model.attn_processors.values()} == {Settings("chunked")}
    with no_sdpa():
        predict(model, inputs)


def test_a_reset_goes_by_layer_and_works_on_copies():
    model, _ = denoiser("flux")
    attnproc.patch(model.transformer_blocks)
    model.single_transformer_blocks[0].attn.set_attention_backend("attnproc")
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        assert ours(each) == {True}
        each.reset_attention_backend()
        assert [is_ours(processor) for processor in each.attn_processors.values()] == [True, False]


def test_unpatch_undoes_the_name_too():
    model, _ = denoiser("sd35")
    model.set_attention_backend("attnproc")
    attnproc.unpatch(model)
    assert ours(model) == {False}


def test_a_processor_that_needs_another_backend_keeps_it_and_is_warned_of(monkeypatch):
    class NeedsFlex(FluxAttnProcessor):
        _attention_backend = "flex"

    monkeypatch.setattr(serving, "best_device", lambda: pytest.fail("CUDA would have been started"))
    model, _ = denoiser("flux")
    model.transformer_blocks[0].attn.set_processor(processor := NeedsFlex())
    with pytest.warns(UserWarning, match="(?s)left some layers stock.*NeedsFlex"):
        model.set_attention_backend("attnproc")
    assert processor._attention_backend == "flex"


def test_a_transformers_pipeline_is_patched_through_its_model():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "fox"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    pipe = transformers.pipeline("feature-extraction", model=tiny("bert", "sdpa"), tokenizer=tokenizer, device="cpu")
    expected = pipe("a red fox", return_tensors=True)
    report = attnproc.patch(pipe)
    assert (report.taken, [*report.components]) == (2, ["model"])
    with no_sdpa():
        assert_matches(pipe("a red fox", return_tensors=True), expected)
    attnproc.unpatch(pipe)
    assert set(implementations(pipe.model)) == {"sdpa"}


@pytest.mark.filterwarnings("ignore:attnproc found nothing")
def test_following_the_reports_advice_serves_a_class_from_outside_diffusers(monkeypatch):
    class Mine(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    model, x = Mine(), torch.randn(1, 2, 5, 8)
    expected = model(x)
    advice = "attnproc.scaled_dot_product_attention, or assign that to torch.nn.functional.scaled_dot_product_attention"
    assert advice in str(attnproc.patch(model))
    assert "outside" not in str(attnproc.patch(denoiser("flux")[0]))

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attnproc.scaled_dot_product_attention)
    with no_sdpa():
        assert_matches(model(x), expected)
    assert "scaled_dot_product_attention is attnproc's" in str(attnproc.patch(model))
