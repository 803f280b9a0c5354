"""Forward-mode differentiation. Left to themselves, our kernels and operators would drop a tangent without a word."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnproc.runtime import torch_private

_library = torch.library.Library("attnproc", "FRAGMENT")


def may_carry_tangents(*tensors: Tensor | None) -> bool:
    # One transform hides the tangents of those around it.
    return torch_private.may_have_tangents() and (bool(torch_private.may_be_transforming()) or _has_tangent(tensors))


def register_decomposition(name: str, operator: Any, decomposition: Callable[..., Any]) -> None:
    """Have the operator run as plain PyTorch when it is given a tangent, as it may be in an exported program."""
    if (usual := torch_private.autograd_kernel(getattr(torch.ops.attnproc, name).default, operator)) is None:
        return

    def kernel(keyset: Any, *arguments: Any) -> Any:
        if torch_private.may_have_tangents() and _has_tangent(arguments):
            return decomposition(*arguments)
        return usual(keyset, *arguments)

    for device in ("CPU", "CUDA", "MPS", "XPU"):
        _library.impl(name, kernel, f"Autograd{device}", with_keyset=True)


def _has_tangent(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_has_tangent(each) for each in value)
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
