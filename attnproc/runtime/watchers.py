"""Who else has a say in a call: compilers, tracers, modes and tensor subclasses."""

import torch
from torch import Tensor

from attnproc.runtime import torch_private

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing is watching, so that a call may skip its operator and the 25 microseconds that costs."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if type(x) not in _PLAIN_TYPES:
            return False
    return not (
        torch_private.may_have_dispatch_mode() or torch_private.may_be_transforming() or torch_private.may_be_tracing()
    )


def sdpa_is_awaited() -> bool:
    """Whether diffusers is waiting to answer SDPA calls itself, as LayerSkip does with `skip_attention_scores`."""
    return torch_private.may_have_function_mode_from("diffusers")
