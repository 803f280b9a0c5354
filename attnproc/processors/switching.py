"""Moving one layer to our attention and back. A layer either holds a processor or calls SDPA itself.

Pickles name `counterpart` and `blank_module`, so both must stay where they are.
"""

from functools import cache
from types import MethodType
from typing import Any

from torch import nn

from attnproc.processors.twin import DISPATCH, calls_sdpa, is_stock, names_used, twin_class
from attnproc.settings import Settings

# A patched layer carries its settings, so that it stays patched when it is given another processor.
_SETTINGS = "_attnproc_settings"
_PICKLED_BACKEND = "_attnproc_backend"  # What a layer that was pickled before `Settings` carries instead.


def processor_of(module: nn.Module) -> Any:
    """The module's own processor, or None. Wrappers like torch.compile's would answer `getattr` for their content."""
    if not any(map(is_stock, type(module).__mro__)):
        return None
    return vars(module).get("processor", dict(module.named_children()).get("processor"))


def obstacle(cls: type) -> str | None:
    """Why a processor or module of this stock class cannot have a twin; None if it can."""
    if not is_stock(cls):
        return f"{cls.__name__} is defined outside diffusers"
    if not calls_sdpa(cls):
        return f"{cls.__name__} computes attention without SDPA"
    if DISPATCH not in names_used(cls):
        return None
    from attnproc.integrations.diffusers_private import dispatch_arguments_obstacle
    from attnproc.processors.stand_ins import dispatch_obstacle

    # A fused processor reads those arguments in the dispatcher's stead.
    return (is_fused(cls) and dispatch_arguments_obstacle(cls)) or dispatch_obstacle()


def dispatched_elsewhere(processor: Any) -> str | None:
    """Why a processor that has a twin runs stock attention for now; None if it does not."""
    if DISPATCH not in names_used(processor.__class__):
        return None
    from attnproc.integrations.diffusers_private import dispatch_arguments
    from attnproc.processors.stand_ins import stock_reason

    arguments = dispatch_arguments(processor)
    return None if arguments is None else stock_reason(*arguments)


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


def counterpart(processor: Any, settings: Settings | None) -> Any:
    """The twin of a processor. With no settings, or where there can be no twin, the stock processor.

    One processor often serves many layers, or many models, so it is left as it is. The twin shares its `__dict__`: its
    weights and its settings, whenever they are changed.
    """
    stock = processor.stock if isinstance(processor, _Processor) else processor
    stock_class: type = type(stock)
    if settings is None or obstacle(stock_class):
        return stock
    twin = object.__new__(_processor_class(stock_class, settings))
    twin.stand_in_for(stock)
    return twin


class _Processor:
    """What a twin needs to pass for its stock processor."""

    stock: Any
    attnproc_settings: Settings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.stand_in_for(self.__class__(*args, **kwargs))

    def stand_in_for(self, stock: object) -> None:
        object.__setattr__(self, "__dict__", vars(stock))
        object.__setattr__(self, "stock", stock)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return counterpart, (self.stock, self.attnproc_settings)


@cache
def _processor_class(stock: type, settings: Settings) -> type[_Processor]:
    from attnproc.processors.fused import FUSED

    twin = twin_class(stock, settings)
    bases = (_Processor, FUSED[stock], twin) if stock in FUSED else (_Processor, twin)
    members = {
        "__module__": twin.__module__,
        "__slots__": ("stock",),  # Outside the shared `__dict__`.
        "__class__": stock,  # Diffusers looks this up in lists and registries of its own classes.
    }
    return type(stock.__name__, bases, members)


def stock_class(module: nn.Module) -> type:
    return vars(type(module)).get("attnproc_stock", type(module))


def switch_module(module: nn.Module, settings: Settings | None) -> None:
    """Patch a module that calls SDPA itself, or with None make it stock."""
    from attnproc.integrations.diffusers_private import hook_references

    old, stock = type(module), stock_class(module)
    new = stock if settings is None or obstacle(stock) else _module_class(stock, settings)
    module.__class__ = new
    # The offloading hooks of accelerate and of diffusers hold on to the bound `forward` that they found.
    for holder in (module, *hook_references(module)):
        for name, value in vars(holder).items():
            if isinstance(value, MethodType) and value.__func__ is old.forward:
                vars(holder)[name] = MethodType(new.forward, value.__self__)  # type: ignore[attr-defined]


@cache
def _module_class(stock: type, settings: Settings) -> type:
    def reduce(module: nn.Module, protocol: object) -> tuple[Any, ...]:
        return blank_module, (stock, settings), module.__getstate__()

    twin = twin_class(stock, settings)
    members = {"__module__": twin.__module__, "__reduce_ex__": reduce, "attnproc_stock": stock}
    return type(stock.__name__, (twin,), members)


def blank_module(stock: type, settings: Settings) -> nn.Module:
    return object.__new__(_module_class(stock, settings))
