"""What can intercept a call: compilers, tracers, modes and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

from attnproc.runtime import torch_private

PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing intercepts a call, so that it may skip its operator and the 25 microseconds that costs."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if type(x) not in PLAIN_TYPES:
            return False
    return not (
        torch_private.may_have_dispatch_mode() or torch_private.may_be_transforming() or torch_private.may_be_tracing()
    )


def is_ordinary(arguments: tuple[Any, ...]) -> bool:
    """Whether a layer's call is so usual that none of the questions below need be asked."""
    for x in arguments:
        if x is not None and (type(x) is not Tensor or x.is_nested):
            return False
    return not (
        torch.compiler.is_compiling() or torch_private.may_have_function_mode() or torch_private.may_be_tracing()
    )


def is_exporting_to_onnx() -> bool:
    """Neither exporter can translate our operators, and both know SDPA."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def intercepting_modes() -> list[str]:
    """The full names of the active torch function modes that may intercept SDPA."""
    if not torch_private.may_have_function_mode():
        return []
    # torch's own set a default device or record a graph, except those that spread a call over ranks.
    return [
        name
        for name in torch_private.function_mode_names()
        if name.startswith("torch.distributed.") or not name.startswith(("torch.", __name__))
    ]


def intercepting_subclasses(arguments: tuple[Any, ...]) -> list[str]:
    """The full names of the tensor subclasses among these that have a `__torch_function__` of their own."""
    if not has_torch_function(arguments):
        return []
    kinds = [type(x) for x in arguments if isinstance(x, Tensor) and type(x) not in PLAIN_TYPES]
    own = [base for kind in kinds for base in kind.__mro__ if "__torch_function__" in base.__dict__]
    return [f"{base.__module__}.{base.__name__}" for base in own if base.__module__.partition(".")[0] != "torch"]


def opaque_kind(arguments: tuple[Any, ...]) -> str | None:
    """The first kind of tensor among these that torch's operators know and ours do not, such as DTensor."""
    for x in arguments:
        if isinstance(x, Tensor):
            if x.is_nested:
                return "nested"
            if type(x) not in PLAIN_TYPES and _dispatches_itself(type(x)):
                return type(x).__name__
    return None


def _dispatches_itself(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not torch_private.wraps_plain_tensor(kind)


def must_reach_torch(*tensors: Tensor | None) -> bool:
    """Whether a call with these tensors is left to torch's own SDPA, which hands it to their class."""
    for x in tensors:
        if x is not None and (type(x) is not Tensor or x.is_nested):
            return bool(opaque_kind(tensors) or intercepting_subclasses(tensors))
    return False


def intercept_sdpa(handler: Callable[..., Tensor], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `function`. Each call of torch's SDPA in it goes to the active modes, and to `handler` if they pass it on.

    So nobody has to guess what a mode wants. It costs every torch function in there a detour through Python.
    """
    if torch.compiler.is_compiling():  # A compiler follows the modes that it finds, and no others.
        return function(*args, **kwargs)
    with torch_private.beneath_other_modes(_BottomMode(handler)):
        return function(*args, **kwargs)


class _BottomMode(TorchFunctionMode):
    def __init__(self, handler: Callable[..., Tensor]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.handler if func is torch_private.sdpa else func)(*args, **kwargs or {})
