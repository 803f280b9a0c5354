"""Every private name of torch's that attnproc uses.

They are shortcuts: most ask whether anything unusual is going on, so that a call can skip some work. Where a release
lacks one, the answer is "perhaps", and the caller goes the slower, public way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.nn.modules import module as all_modules


def _perhaps() -> bool:
    return True


# Bound once and not wrapped: a warm call asks each of them, and Dynamo knows them as they are.
may_have_dispatch_mode: Callable[[], object] = getattr(torch._C, "_len_torch_dispatch_stack", _perhaps)
may_be_transforming: Callable[[], object] = getattr(torch._C, "_are_functorch_transforms_active", _perhaps)
may_be_tracing: Callable[[], object] = getattr(torch._C, "_is_tracing", _perhaps)
may_be_autocasting: Callable[[], object] = getattr(torch._C, "_is_any_autocast_enabled", _perhaps)
raw_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_count_function_modes = getattr(torch._C, "_len_torch_function_stack", None)
_function_modes = getattr(torch.overrides, "_get_current_function_mode_stack", None)
_sdpa_choice = getattr(torch, "_fused_sdp_choice", None)


def may_have_tangents() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def may_have_function_mode_from(package: str) -> bool:
    if _count_function_modes is None or _function_modes is None:
        return torch.overrides.has_torch_function((None,))  # True under any mode at all.
    return _count_function_modes() > 0 and any(
        type(mode).__module__.startswith(f"{package}.") for mode in _function_modes()
    )


def may_have_hooks(module: nn.Module) -> bool:
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or all_modules._global_forward_hooks
            or all_modules._global_forward_pre_hooks
            or all_modules._global_backward_hooks
            or all_modules._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def default_sdpa_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """Which of its kernels SDPA runs for these arguments. Only a benchmark's label depends on it."""
    if _sdpa_choice is None:
        return "unknown"
    return SDPBackend(_sdpa_choice(query, key, value, mask)).name.removesuffix("_ATTENTION").lower()
