"""What replaces the functions of `torch_private` when its check fails. Only torch's public names are used here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode


def _perhaps() -> bool:
    return True


may_have_dispatch_mode = may_have_function_mode = may_have_global_hooks = _perhaps
may_be_transforming = may_be_tracing = may_be_autocasting = _perhaps
raw_current_stream = None
sdpa = nn.functional.scaled_dot_product_attention


def may_have_tangents() -> bool:
    """A "perhaps" would keep every call from the kernels. With no level open, `unpack_dual` returns its argument."""
    x = torch.empty(0, device="cpu")
    return forward_ad.unpack_dual(x).primal is not x


def may_be_in_func_grad() -> bool:
    return torch.is_grad_enabled()


def may_be_batched_gradient(x: Tensor) -> bool:
    return True


def may_have_hooks(module: nn.Module) -> bool:
    return True


def autograd_kernel(overload: Any, operator: Any) -> Callable[..., Any] | None:
    """With none, an exported program drops tangents."""
    return None


def function_mode_names() -> list[str]:
    """With no name, even the mode of `torch.export` counts as intercepting SDPA, and gets torch's own."""
    return ["a torch function mode"] if torch.overrides.has_torch_function((None,)) else []


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    yield


@contextlib.contextmanager
def beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Active modes cannot be moved, and `mode` must never come before them, so it is then left out."""
    with contextlib.nullcontext() if function_mode_names() else mode:
        yield


def default_sdpa_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    return "unknown"


def is_compiler_tracing() -> bool:
    return False


def current_checkpoint() -> tuple[object, object]:
    """A recomputation then chooses its way anew. torch raises if a mode in one pass alone makes the two differ."""
    return None, None


def keeps_dtensors(linear: nn.Module) -> bool:
    return False
