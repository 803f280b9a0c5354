"""Moving one layer to our attention and back. A layer either holds a processor or calls SDPA itself."""

from functools import cache
from types import MethodType
from typing import Any

from torch import nn

from attnproc.processors.twin import DISPATCH, calls_sdpa, is_stock, names_used, twin_class

# A patched layer carries its backend under this name, so that it stays patched when it is given another processor.
BACKEND = "_attnproc_backend"


def processor_of(module: nn.Module) -> Any:
    """The module's own processor, or None. Wrappers like torch.compile's would answer `getattr` for their content."""
    if any(map(is_stock, type(module).__mro__)):
        return vars(module).get("processor", module._modules.get("processor"))
    return None


def obstacle(cls: type) -> str | None:
    """Why a processor or module of this stock class cannot have a twin; None if it can."""
    if not is_stock(cls):
        return f"{cls.__name__} is defined outside diffusers"
    if not calls_sdpa(cls):
        return f"{cls.__name__} computes attention without SDPA"
    if DISPATCH not in names_used(cls):
        return None
    for name in ("_attention_backend", "_parallel_config"):  # A fused processor reads these in the dispatcher's stead.
        if is_fused(cls) and not hasattr(cls, name):
            return f"{cls.__name__} has no {name} in this diffusers"
    from attnproc.processors.calls import dispatch_obstacle

    return dispatch_obstacle()


def is_fused(stock: type) -> bool:
    from attnproc.processors.fused import FUSED

    return stock in FUSED


def set_layer_backend(layer: nn.Module, backend: str | None) -> None:
    """Patch a layer that holds a processor, or with None make it stock."""
    processor = on_backend(processor_of(layer), backend)
    if backend is None:
        vars(layer).pop(BACKEND, None)
    else:
        vars(layer)[BACKEND] = backend
    layer.processor = processor


def on_backend(processor: Any, backend: str | None) -> Any:
    """The twin of a processor. With no backend, or where there can be no twin, the stock processor.

    One processor often serves many layers, or many models, so it is left as it is. The twin shares its `__dict__`: its
    weights and its settings, whenever they are changed.
    """
    stock = processor.stock if isinstance(processor, _Processor) else processor
    stock_class: type = type(stock)
    if backend is None or obstacle(stock_class):
        return stock
    twin = object.__new__(_processor_class(stock_class, backend))
    twin.stand_in_for(stock)
    return twin


class _Processor:
    """What a twin needs to pass for its stock processor."""

    stock: Any
    attnproc_backend: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.stand_in_for(self.__class__(*args, **kwargs))

    def stand_in_for(self, stock: object) -> None:
        object.__setattr__(self, "__dict__", vars(stock))
        object.__setattr__(self, "stock", stock)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return on_backend, (self.stock, self.attnproc_backend)


@cache
def _processor_class(stock: type, backend: str) -> type[_Processor]:
    from attnproc.processors.fused import FUSED

    twin = twin_class(stock, backend)
    bases = (_Processor, FUSED[stock], twin) if stock in FUSED else (_Processor, twin)
    members = {
        "__module__": twin.__module__,
        "__slots__": ("stock",),  # Outside the shared `__dict__`.
        "__class__": stock,  # Diffusers looks this up in lists and registries of its own classes.
    }
    return type(stock.__name__, bases, members)


def stock_class(module: nn.Module) -> type:
    return vars(type(module)).get("attnproc_stock", type(module))


def set_module_backend(module: nn.Module, backend: str | None) -> None:
    """Patch a module that calls SDPA itself, or with None make it stock."""
    old, stock = type(module), stock_class(module)
    new = stock if backend is None or obstacle(stock) else _module_class(stock, backend)
    module.__class__ = new
    # The offloading hooks of accelerate and of diffusers hold on to the bound `forward` that they found.
    for holder in (module, *getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())):
        for name, value in vars(holder).items():
            if isinstance(value, MethodType) and value.__func__ is old.forward:
                vars(holder)[name] = MethodType(new.forward, value.__self__)  # type: ignore[attr-defined]


@cache
def _module_class(stock: type, backend: str) -> type:
    def reduce(module: nn.Module, protocol: object) -> tuple[Any, ...]:
        return _blank_module, (stock, backend), module.__getstate__()

    twin = twin_class(stock, backend)
    members = {"__module__": twin.__module__, "__reduce_ex__": reduce, "attnproc_stock": stock}
    return type(stock.__name__, (twin,), members)


def _blank_module(stock: type, backend: str) -> nn.Module:
    return object.__new__(_module_class(stock, backend))
