"""Trained models, loaded with attn_implementation="attnproc", against their eager results."""

import pytest
import torch
import transformers
from skimage.data import astronaut

from tests.pipelines import no_sdpa

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")]

SENTENCES = [
    "translate English to German: The red fox sleeps under the old oak tree.",
    "translate English to French: Hi",
]


def assert_matches_eager(auto, name, device, compute):
    results = []
    for implementation in "attnproc", "eager":
        model = auto.from_pretrained(name, attn_implementation=implementation).to(device)
        assert model.config._attn_implementation == implementation
        with torch.no_grad(), no_sdpa():
            results.append(compute(model))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def padded(name, side, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    assert not batch.attention_mask.all()
    return batch


@pytest.mark.parametrize(
    ("auto", "name", "side"),
    [
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small", "right"),
        ("AutoModelForCausalLM", "openai-community/gpt2", "left"),
    ],
)
def test_t5_and_gpt2_generate_from_a_padded_batch(auto, name, side, device):
    batch = padded(name, side, device)

    def generate(model):
        result = model.generate(**batch, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        return result.sequences, result.logits

    assert_matches_eager(getattr(transformers, auto), name, device, generate)


def test_bert_encodes_a_padded_batch(device):
    name = "google-bert/bert-base-uncased"
    batch = padded(name, "right", device)
    assert_matches_eager(transformers.AutoModel, name, device, lambda model: model(**batch).last_hidden_state)


def test_vit_classifies_a_photo(device):
    photo = torch.from_numpy(astronaut()).permute(2, 0, 1)[None] / 127.5 - 1
    photo = torch.nn.functional.interpolate(photo, 224, mode="bilinear", antialias=True).to(device)
    auto = transformers.AutoModelForImageClassification
    assert_matches_eager(auto, "google/vit-base-patch16-224", device, lambda model: model(photo).logits)
