"""transformers models that pick an attention class from a dict, by the implementation's name."""

import importlib

import pytest
import torch
import transformers

import attnproc
from tests.integrations.test_transformers import assert_close, implementations

pytestmark = pytest.mark.filterwarnings("ignore:attnproc found nothing")
TABLES = {"Sam": ("sam", "SAM_VISION_ATTENTION_CLASSES"), "SamHQ": ("sam_hq", "SAM_HQ_VISION_ATTENTION_CLASSES")}


def table(name):
    folder, variable = TABLES[name]
    return getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), variable)


@pytest.fixture(autouse=True)
def stock_tables():
    yield
    for name in TABLES:
        for key in table(name).keys() - {"eager", "sdpa"}:
            del table(name)[key]


def sam(implementation, name="Sam"):
    grid, heads = {"image_size": 8, "patch_size": 4}, {"num_attention_heads": 2, "mlp_dim": 8, "num_hidden_layers": 2}
    vision = {"output_channels": 32, "num_pos_feats": 16, "window_size": 2, "global_attn_indexes": [1]}
    config = getattr(transformers, f"{name}Config")(
        vision_config=grid | heads | vision | {"hidden_size": 16, "initializer_range": 0.2},
        prompt_encoder_config=grid | {"hidden_size": 32},
        mask_decoder_config=heads | {"hidden_size": 32, "vit_dim": 16},
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


@torch.no_grad()
def masks(model):
    return model(torch.arange(192.0).sin().view(1, 3, 8, 8), input_points=torch.ones(1, 1, 1, 2)).pred_masks


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("way", ["loaded", "sdpa", "eager"])
def test_sam_matches_stock_with_its_mask_decoder_on_our_attention(name, way, fresh_dispatch):
    model = sam("attnproc" if way == "loaded" else way, name)
    if way != "loaded":
        attnproc.patch(model)
    assert_close(masks(model), masks(sam("sdpa", name)))
    assert attnproc.dispatch.backends_used()
    assert attnproc.patch(model).stock.total() == 2  # The vision encoder's.


def test_a_patched_models_config_builds_more():
    model = sam("sdpa")
    attnproc.patch(model, backend="chunked")
    layer = model.vision_encoder.layers[0]
    assert type(type(layer)(model.config.vision_config, window_size=2).attn) is type(layer.attn)
    assert set(implementations(type(model)(model.config))) == {"attnproc_chunked"}


def test_a_model_with_no_class_for_sdpa_is_refused_with_the_reason(monkeypatch):
    monkeypatch.delitem(table("Sam"), "sdpa")
    with pytest.raises(ValueError, match='not available: SamModel picks an attention class .* none for "sdpa"'):
        sam("attnproc")


def test_a_layer_that_was_built_for_eager_masks_gets_no_others(monkeypatch):
    class AddingAttention(table("Sam")["eager"]):
        def forward(self, hidden_states, attention_mask=None, **options):
            return super().forward(hidden_states, **options)

    monkeypatch.setitem(table("Sam"), "eager", AddingAttention)
    model = sam("eager")
    assert 'AddingAttention takes the masks of "eager"' in str(attnproc.patch(model))
    assert set(implementations(model)) == {"eager"}
