"""Moving one layer to our attention and back. A layer either holds a processor or calls SDPA itself.

Pickles name `counterpart` and `blank_module`, so both must stay where they are.
"""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

from torch import nn

from attnproc.integrations import stock_path
from attnproc.processors.stock import calls_sdpa, is_stock, uses_dispatcher
from attnproc.runtime import torch_private
from attnproc.runtime.checkpointing import as_in_forward_pass
from attnproc.runtime.foreign_code import is_from
from attnproc.settings import Settings

# A patched layer carries its settings, so that it stays patched when it is given another processor.
_SETTINGS = "_attnproc_settings"
_PICKLED_BACKEND = "_attnproc_backend"  # What a layer that was pickled before `Settings` carries instead.
BY_BACKEND_NAME = "_attnproc_by_backend_name"  # On what `set_attention_backend` patched, and so may make stock again.
DEFINED_OUTSIDE = "is defined outside diffusers"


def processor_of(module: nn.Module) -> Any:
    """The module's own processor, or None. Wrappers like torch.compile's would answer `getattr` for their content."""
    if not any(map(is_stock, type(module).__mro__)):
        return None
    return vars(module).get("processor", dict(module.named_children()).get("processor"))


def obstacle(cls: type) -> str | None:
    """Why a processor or module of this stock class cannot have a twin; None if it can."""
    if not is_stock(cls):
        return f"{cls.__name__} {DEFINED_OUTSIDE}"
    # Whatever has replaced a processor's `__call__` may be gone again by the time of a call.
    if not calls_sdpa(cls) and is_from(cls.__call__, "diffusers", "torch"):
        return f"{cls.__name__} computes attention without SDPA"
    if not uses_dispatcher(cls):
        return None
    from attnproc.integrations.diffusers_private import dispatch_arguments_obstacle
    from attnproc.processors.dispatcher import dispatch_obstacle

    # A fused processor reads those arguments in the dispatcher's stead.
    return (is_fused(cls) and dispatch_arguments_obstacle(cls)) or dispatch_obstacle()


def stock_for_now(twin: Any) -> str | None:
    """Why the twin of a processor or module runs stock attention, or someone else's, for now; None if it does not."""
    from attnproc.integrations.diffusers_private import dispatch_arguments
    from attnproc.processors.dispatcher import stock_reason
    from attnproc.processors.twin import replaced_code

    stock = twin.__class__ if isinstance(twin, _Processor) else stock_class(twin)
    if reason := replaced_code(stock, twin.attnproc_settings):
        return reason
    dispatched_elsewhere = uses_dispatcher(stock) and stock_reason(*dispatch_arguments(twin) or (None, None))
    return dispatched_elsewhere or stock_path.stock_reason() or stock_path.opaque_reason(twin)


def unfused_for_now(stock: type) -> str | None:
    """Why the twin serves in the stead of this class's fused processor; None if it does not."""
    from attnproc.processors.fused import FUSED
    from attnproc.processors.fused.eligibility import ineligibility

    return ineligibility(FUSED[stock]).get()


def is_fused(stock: type) -> bool:
    from attnproc.processors.fused import FUSED

    return stock in FUSED


def settings_of(layer: nn.Module) -> Settings | None:
    state = vars(layer)
    return Settings(state[_PICKLED_BACKEND]) if _PICKLED_BACKEND in state else state.get(_SETTINGS)


def mark_layer(layer: nn.Module, settings: Settings | None) -> None:
    """Say what the layer's processors run on from now on. With None they are stock."""
    for name in (_SETTINGS, _PICKLED_BACKEND):
        vars(layer).pop(name, None)
    if settings is not None:
        vars(layer)[_SETTINGS] = settings


def switch_layer(layer: nn.Module, settings: Settings | None) -> None:
    """Patch a layer that holds a processor, or with None make it stock."""
    processor = counterpart(processor_of(layer), settings)
    mark_layer(layer, settings)
    layer.processor = processor
    stock_path.foresee_dtensors(processor, layer)


def counterpart(processor: Any, settings: Settings | None) -> Any:
    """The twin of a processor. With no settings, or where there can be no twin, the stock processor.

    One processor often serves many layers, or many models, so it is left as it is. The twin shares its `__dict__`: its
    weights and its settings, whenever they are changed.
    """
    stock = processor.stock if isinstance(processor, _Processor) else processor
    stock_class: type = type(stock)
    if settings is None or obstacle(stock_class):
        return stock
    cls = _processor_class(stock_class, settings)
    if type(processor) is cls:
        return processor
    twin = object.__new__(cls)
    twin.share_state_with(stock)
    return twin


class _Processor:
    """What a twin needs to pass for its stock processor."""

    stock: Any
    attnproc_settings: Settings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.share_state_with(self.__class__(*args, **kwargs))

    def share_state_with(self, stock: object) -> None:
        object.__setattr__(self, "__dict__", vars(stock))
        object.__setattr__(self, "stock", stock)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return counterpart, (self.stock, self.attnproc_settings)


@cache
def _processor_class(stock: type, settings: Settings) -> type[_Processor]:
    from attnproc.processors.fused import FUSED
    from attnproc.processors.twin import twin_class

    twin = twin_class(stock, settings)
    members = {
        "__module__": twin.__module__,
        "__slots__": ("stock",),  # Outside the shared `__dict__`.
        # Diffusers looks this up in lists and registries of its own classes. The Dynamo of torch 2.12 and 2.13 takes
        # methods from it, and would trace the stock ones while it guards ours.
        "__class__": property(lambda self: type(self) if torch_private.is_compiler_tracing() else stock),
    }
    if stock not in FUSED:
        return type(stock.__name__, (_Processor, twin), members)
    members["__call__"] = _fused_or_twin(FUSED[stock], twin)
    return type(stock.__name__, (_Processor, FUSED[stock], twin), members)


def _fused_or_twin(fused: Any, twin: type) -> Callable[..., Any]:
    from attnproc.processors.dispatcher import needs_twin
    from attnproc.processors.fused.eligibility import ineligibility
    from attnproc.processors.twin import passing_for

    ineligible = ineligibility(fused)
    ineligible.get()  # Now, since the first call may come in the middle of an export.

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Without the layer: a module takes longer to deny having `__torch_function__` than all else here.
        way = as_in_forward_pass(self, twin if needs_twin(self, args[1:]) or ineligible.get() else fused)
        return way.__call__(self, *args, **kwargs)

    return passing_for(fused.__base__, "__call__", call)


def stock_class(module: nn.Module) -> type:
    return vars(type(module)).get("attnproc_stock", type(module))


def switch_module(module: nn.Module, settings: Settings | None) -> None:
    """Patch a module that calls SDPA itself, or with None make it stock."""
    from attnproc.integrations.diffusers_private import hook_references

    old, stock = type(module), stock_class(module)
    new = stock if settings is None or obstacle(stock) else _module_class(stock, settings)
    module.__class__ = new
    stock_path.foresee_dtensors(module, module)
    # The offloading hooks of accelerate and of diffusers hold on to the bound `forward` that they found.
    for holder in (module, *hook_references(module)):
        for name, value in vars(holder).items():
            if isinstance(value, MethodType) and value.__func__ is old.forward:
                vars(holder)[name] = MethodType(new.forward, value.__self__)  # type: ignore[attr-defined]


@cache
def _module_class(stock: type, settings: Settings) -> type:
    from attnproc.processors.twin import twin_class

    def reduce(module: nn.Module, protocol: object) -> tuple[Any, ...]:
        return blank_module, (stock, settings), module.__getstate__()

    twin = twin_class(stock, settings)
    members = {"__module__": twin.__module__, "__reduce_ex__": reduce, "attnproc_stock": stock}
    return type(stock.__name__, (twin,), members)


def blank_module(stock: type, settings: Settings) -> nn.Module:
    return object.__new__(_module_class(stock, settings))
