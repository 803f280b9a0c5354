"""When another library intercepts SDPA, a layer runs the stock code, so that it gets the call that it expects."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn

from attnproc.ops.attention.sdpa import run_on_ours, scaled_dot_product_attention
from attnproc.runtime import torch_private
from attnproc.runtime.checkpointing import as_in_forward_pass
from attnproc.runtime.foreign_code import origin
from attnproc.runtime.interception import (
    intercepting_modes,
    intercepting_subclasses,
    is_exporting_to_onnx,
    is_ordinary,
    opaque_kind,
)
from attnproc.settings import Settings

# Most intercept only during a step, so `patch` can know of them only from a layer's last call.
_last_interceptors: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()
_last_opaque: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def is_required(layer: object, arguments: tuple[Any, ...]) -> bool:
    """Whether this call of a processor or module must run the stock code."""
    if is_ordinary(arguments) and not (_last_interceptors or _last_opaque):
        return _sdpa_is_replaced()
    interceptors = intercepting_modes() + intercepting_subclasses(arguments)
    if not torch.compiler.is_dynamo_compiling():
        _remember(_last_interceptors, layer, interceptors)
    return has_opaque_tensors(layer, arguments) or bool(interceptors) or _sdpa_is_replaced() or is_exporting_to_onnx()


def has_opaque_tensors(layer: object, arguments: tuple[Any, ...]) -> bool:
    """Whether this call must run the stock code even if nothing intercepts SDPA, since we cannot read its tensors."""
    kind = opaque_kind(arguments)
    if not torch.compiler.is_dynamo_compiling():
        _remember(_last_opaque, layer, kind)
    return kind is not None


def foresee_dtensors(layer: object, module: nn.Module) -> None:
    """Let the report know of the DTensors that the module's query projection will give to this layer."""
    if any(torch_private.keeps_dtensors(child) for name, child in module.named_children() if "q" in name):
        _last_opaque[layer] = "DTensor"


def _remember(last: WeakKeyDictionary[object, Any], layer: object, found: object) -> None:
    if found:
        last[layer] = found
    elif last:
        last.pop(layer, None)


def run(settings: Settings, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run stock code as it is. Calls that are left for torch's own SDPA, we compute."""
    if as_in_forward_pass(run, _sdpa_is_replaced()) or is_exporting_to_onnx():
        return stock(*args, **kwargs)
    return run_on_ours(settings, stock, *args, **kwargs)


def stock_reason() -> str | None:
    """Why no layer that calls SDPA reaches us for now; None if they do."""
    return replaced("F.scaled_dot_product_attention", F.scaled_dot_product_attention) if _sdpa_is_replaced() else None


def opaque_reason(layer: object) -> str | None:
    """Why torch computes this layer's attention, if that is for the kind of its tensors."""
    kind = _last_opaque.get(layer)
    return kind and f"its tensors ({kind}) are left to torch's SDPA"


def note(layer: object) -> str | None:
    """What intercepts this layer's SDPA calls, if anything."""
    interceptors = intercepting_modes() or _last_interceptors.get(layer)
    return f"SDPA is intercepted by {', '.join(interceptors)}, so the stock code runs" if interceptors else None


def drop_in_is_assigned() -> bool:
    return F.scaled_dot_product_attention is scaled_dot_product_attention


def replaced(name: str, replacement: object) -> str:
    return f"{name} was replaced by code from {origin(replacement)}, which attnproc runs as it is"


def _sdpa_is_replaced() -> bool:
    named = F.scaled_dot_product_attention
    return named is not torch_private.sdpa and named is not scaled_dot_product_attention
