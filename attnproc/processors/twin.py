"""Twins: subclasses of diffusers' classes that run the stock code on our attention.

A twin's methods are the stock code objects over a private copy of their file's globals, in which `F`, `nn`, `torch` and
`dispatch_attention_fn` lead to us. Nothing else in the process is affected, and calls pay for no interception.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from attnproc.ops.attention.sdpa import scaled_dot_product_attention
from attnproc.settings import Settings

SDPA = "scaled_dot_product_attention"
DISPATCH = "dispatch_attention_fn"


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith("diffusers.")


@cache
def names_used(cls: type) -> frozenset[str]:
    """The globals and attributes that the methods of `cls` mention, inherited ones included."""
    methods = (method for base in cls.__mro__ for method in vars(base).values())
    return frozenset(name for method in methods for name in _names(method))


def calls_sdpa(cls: type) -> bool:
    """Whether `cls` calls SDPA, directly or through diffusers' dispatcher."""
    return not names_used(cls).isdisjoint((SDPA, DISPATCH))


@cache
def twin_class(stock: type, settings: Settings) -> type:
    namespace = _namespace(stock.__module__, settings)
    methods = {name: _rebind(method, settings) for name, method in vars(stock).items() if _attends(method)}
    # Each stock base is preceded by its own twin, so that inherited methods and `super()` lead to us too.
    bases = (stock, *(twin_class(base, settings) for base in stock.__bases__ if calls_sdpa(base)))
    return type(stock.__name__, bases, {"__module__": namespace["__name__"], "attnproc_settings": settings, **methods})


def _attends(function: object) -> bool:
    return not {SDPA, DISPATCH}.isdisjoint(_names(function))


def _names(function: object) -> set[str]:
    """The names in a function, in the code nested in it, and in the helpers of its file that it calls."""
    found: set[str] = set()
    if isinstance(function, FunctionType):
        pending = [function.__code__]
        while pending:
            new = set(_code_names(pending.pop())) - found
            found |= new
            helpers = (function.__globals__[name] for name in new if name in function.__globals__)
            pending += [helper.__code__ for helper in helpers if _is_defined_in(function.__globals__, helper)]
    return found


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)


def _is_defined_in(namespace: dict[str, Any], value: object) -> bool:
    return isinstance(value, FunctionType) and value.__globals__ is namespace


def _rebind(function: FunctionType, settings: Settings) -> FunctionType:
    return _with_globals(function, _namespace(function.__globals__["__name__"], settings))


def _with_globals(function: FunctionType, namespace: dict[str, Any]) -> FunctionType:
    # Dynamo keeps its cache on the code object and takes the globals as given, so each copy needs its own.
    copy = FunctionType(function.__code__.replace(), namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    # Attention modules inspect their processor on every call. A stored signature makes that cheap.
    vars(copy)["__signature__"] = inspect.signature(function)
    return copy


@cache
def _namespace(module_name: str, settings: Settings) -> dict[str, Any]:
    from attnproc.processors.stand_ins import dispatch_with

    sdpa = partial(scaled_dot_product_attention, **settings._asdict())
    functional = _overlay(torch.nn.functional, scaled_dot_product_attention=sdpa)
    nn = _overlay(torch.nn, functional=functional)
    overlays = {torch.nn.functional: functional, torch.nn: nn, torch: _overlay(torch, nn=nn)}

    private = ModuleType(f"attnproc.twins.{'_'.join(map(str, settings))}.{module_name}")
    stock, namespace = vars(sys.modules[module_name]), vars(private)
    for name, value in stock.items():
        if name == DISPATCH:
            value = dispatch_with(settings)
        elif isinstance(value, ModuleType):
            value = overlays.get(value, value)
        elif _is_defined_in(stock, value) and _attends(value):
            value = _with_globals(value, namespace)
        if name not in ("__name__", "__file__"):
            namespace[name] = value
    sys.modules[private.__name__] = private  # Dynamo finds a function's globals by importing their `__name__`.
    return namespace


def _overlay(module: ModuleType, **replacements: object) -> ModuleType:
    overlay = ModuleType(f"attnproc.twins.{module.__name__}")
    vars(overlay).update(replacements, __getattr__=partial(getattr, module))
    return overlay
