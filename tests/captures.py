"""q, k and v of every layer of DINOv2-small (Meta, Apache 2.0) as it looks at NASA's portrait of Eileen Collins.

For a machine with no network, save them with `python -m tests.captures FILE` and name the file in ATTNPROC_CAPTURES.
"""

import functools
import os
import sys
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

LAYERS = 12
SIDE = 280  # 401 tokens: several tiles of keys and of queries.


@functools.cache
def captures():
    """Layer number, as text, to [3, batch, tokens, heads, dim]."""
    if path := os.environ.get("ATTNPROC_CAPTURES"):
        return load_file(path)
    from skimage.data import astronaut
    from transformers import AutoModel

    photo = torch.from_numpy(astronaut()).permute(2, 0, 1)[None] / 255
    photo = torch.nn.functional.interpolate(photo, SIDE, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with torch.no_grad(), mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", wraps=sdpa) as spy:
        model((photo - mean) / deviation)
    layers = [torch.stack(call.args[:3]).transpose(2, 3).half().contiguous() for call in spy.call_args_list]
    return {str(number): layer for number, layer in enumerate(layers)}


if __name__ == "__main__":
    save_file(captures(), sys.argv[1])
