"""Every private name of diffusers' that attnproc uses.

Where a release lacks one, a public way serves, or an `obstacle` names it and the layer stays stock.
"""

import inspect
from collections.abc import Callable
from typing import Any

from diffusers.models import attention_dispatch
from torch import Tensor, nn

from attnproc.runtime.foreign_code import is_from

_ENGINE = "_templated_context_parallel_attention"
_EXAMPLE_STEP = "_native_attention_forward_op"


def active_backend() -> Any:
    """The attention backend that the dispatcher uses where a processor names none."""
    return attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]


def registry_obstacle() -> str | None:
    for name in ("get_active_backend", "_backends"):
        if not hasattr(getattr(attention_dispatch, "_AttentionBackendRegistry", None), name):
            return f"this diffusers has no _AttentionBackendRegistry.{name}"
    return None if hasattr(attention_dispatch, "_native_attention") else "this diffusers has no _native_attention"


def _native_backend() -> Any:
    return attention_dispatch._AttentionBackendRegistry._backends[attention_dispatch.AttentionBackendName.NATIVE]


# Found out here, since Dynamo cannot look into a function.
_STOCK_NATIVE_BACKEND = getattr(attention_dispatch, "_native_attention", None)
if not is_from(_STOCK_NATIVE_BACKEND, "diffusers"):
    _STOCK_NATIVE_BACKEND = None


def replaced_native_backend() -> Any:
    """The function that someone has registered as the backend "native", as cache-dit does, or None."""
    registered = _native_backend()
    return None if registered is _STOCK_NATIVE_BACKEND else registered


def dispatch_arguments(processor: Any) -> tuple[Any, Any] | None:
    """The `backend` and `parallel_config` that a processor gives the dispatcher. None if it has no such choice."""
    if not hasattr(processor, "_attention_backend"):
        return None
    return processor._attention_backend, getattr(processor, "_parallel_config", None)


def choose_native_backend(processor: Any) -> None:
    """Over any earlier or global choice. A class that names a backend itself needs that one, for its kind of mask."""
    if not hasattr(processor, "_attention_backend"):
        return
    needed = getattr(type(processor), "_attention_backend", None)
    processor._attention_backend = needed or attention_dispatch.AttentionBackendName.NATIVE


def dispatch_arguments_obstacle(processor_class: type) -> str | None:
    """For a class that is known to use the dispatcher."""
    for name in ("_attention_backend", "_parallel_config"):
        if not hasattr(processor_class, name):
            return f"{processor_class.__name__} has no {name} in this diffusers"
    return None


def _takes(function_name: str, *keywords: str) -> bool:
    function = getattr(attention_dispatch, function_name, None)
    return function is not None and inspect.signature(function).parameters.keys() >= set(keywords)


# Found out here, since Dynamo cannot trace `inspect`. The engine calls our step as it calls diffusers' own.
_ENGINE_IS_KNOWN = _takes(_ENGINE, "forward_op", "backward_op", "_parallel_config") and _takes(
    _EXAMPLE_STEP, "_save_ctx", "_parallel_config"
)


def context_parallel_obstacle() -> str | None:
    if not hasattr(attention_dispatch, _ENGINE):
        return f"this version of diffusers has no {_ENGINE}"
    return None if _ENGINE_IS_KNOWN else f"{_ENGINE} or {_EXAMPLE_STEP} has changed in this version of diffusers"


def run_context_parallel(
    *tensors: Tensor | None, forward: Callable[..., Any], backward: Callable[..., Any], config: Any, **options: Any
) -> Tensor:
    """Have diffusers move q, k, v and the mask between ranks. `forward` is told whether to `save` for `backward`."""

    def forward_op(*arguments: Any, _save_ctx: bool, _parallel_config: Any) -> Any:
        return forward(*arguments, save=_save_ctx)

    engine = getattr(attention_dispatch, _ENGINE)
    return engine(*tensors, **options, forward_op=forward_op, backward_op=backward, _parallel_config=config)


def default_processor(layer: nn.Module) -> Any:
    """What a layer with diffusers' `AttentionModuleMixin` would get if it were given no processor."""
    default = getattr(layer, "_default_processor_cls", None)
    if default is None:
        raise TypeError(
            f"{type(layer).__name__} has no _default_processor_cls to say what it computes: "
            "build it with a processor of diffusers', and then call attnproc.patch"
        )
    return default()


def hook_references(module: nn.Module) -> list[Any]:
    """The objects in which diffusers' hooks on this module keep the `forward` that they wrap."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", None)
    if references is not None:
        return references
    from diffusers.hooks import HookRegistry

    registries = (value for value in vars(module).values() if isinstance(value, HookRegistry))
    return [hook.fn_ref for registry in registries for hook in registry.hooks.values()]


def kept_in_float32(model: nn.Module) -> set[str]:
    """The names of the modules that `from_pretrained` does not cast. Only the benchmark's models need them."""
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())
