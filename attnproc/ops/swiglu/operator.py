"""Autograd and torch.compile see the reference's own operators, so none is registered.

The kernel has no backward pass, and the compiler fuses the reference into one pass by itself.
"""

from torch import Tensor

from attnproc.runtime import torch_private
from attnproc.runtime.interception import is_plain


def must_be_seen(attended: Tensor, mlp: Tensor) -> bool:
    differentiating = attended.requires_grad or mlp.requires_grad or torch_private.may_have_tangents()
    return differentiating or not is_plain(attended, mlp)
