"""q, k and v of trained models' layers.

    dinov2    every layer of DINOv2-small (Meta, Apache 2.0), as it looks at NASA's portrait of Eileen Collins
    smollm2   every third of SmolLM2-135M (Hugging Face, Apache 2.0), as it reads Python's manual, with attention sinks

For a machine with no network, save them with `python -m tests.captures FILE` and name the file in ATTNPROC_CAPTURES.
"""

import functools
import os
import sys
from pydoc_data.topics import topics
from unittest import mock

import torch

SIDE = 280  # 401 tokens: several tiles of keys and of queries.


def _calls_of(model, inputs):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with torch.no_grad(), mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", wraps=sdpa) as spy:
        model(inputs)
    return [[x.transpose(1, 2).half().contiguous() for x in call.args[:3]] for call in spy.call_args_list]


def _dinov2():
    from skimage.data import astronaut
    from transformers import AutoModel

    photo = torch.from_numpy(astronaut()).permute(2, 0, 1)[None] / 255
    photo = torch.nn.functional.interpolate(photo, SIDE, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    return _calls_of(model, (photo - mean) / deviation)


def _smollm2():
    from transformers import AutoModel, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = AutoTokenizer.from_pretrained(name)(topics["objects"], return_tensors="pt").input_ids[:, :600]
    return _calls_of(AutoModel.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32), tokens)[1::3]


_MODELS = {"dinov2": _dinov2, "smollm2": _smollm2}


@functools.cache
def captures(model):
    """For each layer [q, k, v], as [batch, tokens, heads, dim]."""
    path = os.environ.get("ATTNPROC_CAPTURES")
    return torch.load(path)[model] if path else _MODELS[model]()


if __name__ == "__main__":
    torch.save({model: captures(model) for model in _MODELS}, sys.argv[1])
