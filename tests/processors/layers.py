"""One attention layer of every fused family, and of each kind of twin, with the call that its model makes."""

import copy
import functools

import pytest
import torch
from diffusers.models.attention_processor import FusedAttnProcessor2_0
from diffusers.models.transformers.transformer_bria import BriaAttention
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import attnproc
from attnproc.processors.switching import stock_class
from tests.common import wan_vae
from tests.pipelines import predict, sharpen
from tests.processors.fused.models import FAMILIES, denoiser

FUSED = (*FAMILIES, "flux2-single")
# These take only steps that the others take too, and a sweep over every layer costs seconds for each.
_ALIKE = ("z-image", "ltx2-gated", "hunyuan-video")
PROCESSORS = (*(name for name in FUSED if name not in _ALIKE), "twin-sdpa", "twin-dispatcher")
LAYERS = (*PROCESSORS, "twin-module")
every_layer = pytest.mark.parametrize("name", LAYERS)
either_order = pytest.mark.parametrize("order", ["before patch", "after patch"])


class Layer(nn.Module):
    """A function of the layer's first argument, `tokens`, to all its outputs in one row."""

    def __init__(self, attn, tokens, args, kwargs):
        super().__init__()
        self.attn, self.tokens, self.args, self.kwargs = attn, tokens, args, kwargs

    def forward(self, tokens=None, **more):
        out = self.attn(self.tokens if tokens is None else tokens, *self.args, **self.kwargs, **more)
        return torch.cat([x.flatten() for x in tree_leaves(out)])

    @property
    def method(self):
        """The stock class, and the name of its method that attends."""
        if hasattr(self.attn, "processor"):
            return self.attn.processor.__class__, "__call__"
        return stock_class(self.attn), "forward"


def layer(name, device="cpu"):
    return copy.deepcopy(_captured(name, str(device)))


def pair(name, device="cpu", backend="auto"):
    stock, ours = layer(name, device), layer(name, device)
    attnproc.patch(ours, backend)
    return stock, ours


def changed(name, order, change, device="cpu"):
    """(the stock result before, the stock layer, ours), where `change(stock)` came before or after ours first ran."""
    stock, ours = layer(name, device), layer(name, device)
    before = stock()
    if order == "after patch":
        attnproc.patch(ours)
        ours()
    change(stock)
    if order == "before patch":
        attnproc.patch(ours)
    return before, stock, ours


@functools.cache
@torch.no_grad()
def _captured(name, device):
    if name == "twin-module":
        block = wan_vae(device)[0].encoder.mid_block.attentions[0]
        block.proj.weight.normal_()
        return Layer(block, torch.randn(2, 8, 1, 3, 3, device=device), (), {})
    if name == "twin-dispatcher":
        attn = sharpen(BriaAttention(32, heads=2, dim_head=16, bias=True, pre_only=True)).to(device)
        angles = 7 * torch.rand(8, 16, device=device)
        return Layer(attn, torch.randn(2, 8, 32, device=device), (), {"image_rotary_emb": (angles.cos(), angles.sin())})
    model, inputs = denoiser({"twin-sdpa": "sd", "flux2-single": "flux2"}.get(name, name), device=device)
    calls = []
    layers = [module for module in model.modules() if hasattr(module, "processor")]
    hooks = [module.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True) for module in layers]
    predict(model, inputs)
    for hook in hooks:
        hook.remove()
    attn, args, kwargs = calls[-1 if name in ("flux2-single", "krea2") else 0]
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    if name == "twin-sdpa":
        attn.fuse_projections()
        attn.set_processor(FusedAttnProcessor2_0())
    return Layer(attn, args[0] if args else kwargs.pop("hidden_states"), args[1:], kwargs)
