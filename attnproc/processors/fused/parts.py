"""Reading a layer's parts. A reader returns None for anything that only the stock code is sure to get right."""

from typing import Any

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from attnproc.runtime import torch_private
from attnproc.runtime.checkpointing import as_in_forward_pass
from attnproc.runtime.interception import PLAIN_TYPES
from attnproc_kernels.prologue import Norm, Rope

QK_NORMS = ("norm_q", "norm_k")
JOINT_NORMS = (*QK_NORMS, "norm_added_q", "norm_added_k")
_NORM_KINDS: dict[type, str] = {nn.RMSNorm: "rms", RMSNorm: "rms", nn.LayerNorm: "layer"}
NORM_CODE = tuple((cls, "forward") for cls in _NORM_KINDS)


def is_hooked_now(module: nn.Module) -> bool:
    """Whether calling the module would run more than its class's forward: hooks, offloading, casting."""
    return "forward" in module.__dict__ or torch_private.may_have_hooks(module)


def is_hooked(module: nn.Module) -> bool:
    """For a module that saves tensors, which a recomputation must then save too."""
    return as_in_forward_pass(module, is_hooked_now(module))


def read_norms(
    attn: Any,
    names: tuple[str, ...],
    device: torch.device,
    across_heads: bool = False,
    kinds: dict[type, str] = _NORM_KINDS,
) -> list[Norm] | None:
    """The caller inlines the `forward` of each class in `kinds`."""
    norms = []
    for name in names:
        module = getattr(attn, name)
        if module is None:
            norms.append(Norm("none"))
            continue
        kind = kinds.get(type(module))
        if kind is None or module.eps is None or is_hooked(module):
            return None
        shape = module.dim if type(module) is RMSNorm else module.normalized_shape
        weight, bias = module.weight, None if type(module) is nn.RMSNorm else module.bias
        if len(shape) != 1 or not (is_readable(weight, device) and is_readable(bias, device)):
            return None
        norms.append(Norm(kind, module.eps, across_heads, computable(weight), computable(bias)))
    return norms


def is_readable(parameter: Tensor | None, device: torch.device) -> bool:
    """Offloaded parameters are elsewhere, and sharded or quantised ones are subclasses."""
    if parameter is None:
        return True
    return (type(parameter) in PLAIN_TYPES or torch_private.is_fake(parameter)) and parameter.device == device


def computable(parameter: Tensor | None) -> Tensor | None:
    """float8 only stores. Under autocast the stock norm widens it too."""
    return parameter.float() if parameter is not None and parameter.itemsize == 1 else parameter


def is_sdpa_mask(mask: Tensor | None) -> bool:
    """Whether diffusers' dispatcher would pass it on as it is, with the meaning that our attention gives it."""
    return mask is None or mask.dim() == 4


def is_ready_mask(attn: Any, layer_class: type, mask: Tensor, keys: Tensor) -> bool:
    """Whether `prepare_attention_mask` would only repeat the mask for each head: it is [batch, 1 or queries, keys].

    That method pads other lengths, and takes a mask a head. The caller inlines the one of `layer_class`.
    """
    if type(attn) is not layer_class or "prepare_attention_mask" in vars(attn):
        return False
    return mask.dim() == keys.dim() == 3 and mask.shape[0] == keys.shape[0] and mask.shape[2] == keys.shape[1]


def read_rope(tables: Any, rows: int, device: torch.device, pairwise: bool = False, split: bool = False) -> Rope | None:
    """A constant (cos, sin) pair with one row a token."""
    cos, sin = tables
    if cos.dim() != (3 if split else 2) or cos.shape[0] != rows or cos.shape != sin.shape:
        return None
    if cos.requires_grad or sin.requires_grad:
        return None
    return Rope(cos.to(device), sin.to(device), pairwise, split)


def read_complex_rope(turns: Tensor, rows: int, device: torch.device) -> Rope | None:
    """A constant table of complex numbers with one row a token."""
    if not turns.is_complex():
        return None
    table = torch.view_as_real(turns.resolve_conj()).flatten(-2)
    return read_rope((table, table), rows, device, pairwise=True)
