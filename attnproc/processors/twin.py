"""Twins: subclasses of diffusers' classes that run the stock code on our attention.

A twin's method runs the stock code object over a private copy of the globals that it uses, in which `F`, `nn`, `torch`
and `dispatch_attention_fn` lead to us. Nothing else in the process is affected, and calls pay for no interception.
The copy is made anew when the method or one of those globals has changed.
"""

import builtins
import itertools
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from attnproc.integrations import stock_path
from attnproc.ops.attention import sdpa
from attnproc.processors.dispatcher import dispatch_with
from attnproc.processors.guarded import Guarded, GuardedSignature, Guards
from attnproc.processors.stock import DISPATCH, attends, calls_sdpa
from attnproc.runtime.checkpointing import as_in_forward_pass
from attnproc.runtime.foreign_code import is_defined_in, is_from, operands
from attnproc.settings import Settings

_serial_numbers = itertools.count()


class _RunsAsItIs(Exception):
    """Why a method can have no copy."""


@cache
def twin_class(stock: type, settings: Settings) -> type:
    # Each stock base is preceded by its own twin, so that inherited methods and `super()` lead to us too.
    bases = (stock, *(twin_class(base, settings) for base in stock.__bases__ if calls_sdpa(base)))
    twin = type(
        stock.__name__, bases, {"__module__": f"attnproc.twins.{stock.__module__}", "attnproc_settings": settings}
    )
    for name in _attending_methods(stock):
        setattr(twin, name, _method(twin, stock, name, settings))
    return twin


def replaced_code(stock: type, settings: Settings) -> str | None:
    """Why the twin runs someone's code as it is, and no copy that leads to us; None if it does not."""
    copies = (_guarded_copy(base, name, settings).get() for base in stock.__mro__ for name in _attending_methods(base))
    return next((copy for copy in copies if isinstance(copy, str)), None)


def _attending_methods(stock: type) -> list[str]:
    """Whatever has taken the place of a processor's `__call__` may be gone again by the time of a call."""
    is_processor = "__call__" in vars(stock) and is_from(stock, "diffusers")
    return [
        name
        for name, method in vars(stock).items()
        if attends(method) or (name == "__call__" and is_processor and not is_from(method, "diffusers"))
    ]


def _method(twin: type, stock: type, name: str, settings: Settings) -> Callable[..., Any]:
    def on(settings: Settings) -> Callable[..., Any]:
        guarded = _guarded_copy(stock, name, settings)

        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            copy = as_in_forward_pass(self, None if stock_path.is_required(self, args) else guarded.get())
            if copy is None or isinstance(copy, str):
                return stock_path.run(settings, getattr(super(twin, self), name), *args, **kwargs)
            return copy(self, *args, **kwargs)

        return passing_for(stock, name, method)

    if not settings.tolerance:
        return on(settings)
    tolerant, exact = on(settings), on(Settings(settings.backend))
    for each in settings, Settings(settings.backend):
        _guarded_copy(stock, name, each).get()  # Now, since the first call may come in the middle of an export.

    def by_mode(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A processor is given its layer. One that has weights is a module too, and its own mode says nothing.
        layers = [x for x in (*args, *kwargs.values(), self) if isinstance(x, torch.nn.Module)]
        return (tolerant if layers and not layers[0].training else exact)(self, *args, **kwargs)

    return passing_for(stock, name, by_mode)


def passing_for(stock: type, name: str, method: Any) -> Callable[..., Any]:
    """Give a method that takes any arguments the name and the signature of the stock one."""
    method.__code__ = method.__code__.replace()  # Dynamo limits the compilations of each code object.
    method.__name__, method.__qualname__ = name, f"{stock.__name__}.{name}"
    if name == "__call__":
        method.__signature__ = GuardedSignature(stock)
    else:
        method.__wrapped__ = getattr(stock, name)
    return method


@cache
def _guarded_copy(stock: type, name: str, settings: Settings) -> Guarded[FunctionType | str]:
    def make(guards: Guards) -> FunctionType | str:
        function = guards.read(stock, name)
        try:
            _require_stock(f"{stock.__name__}.{name}", function)
            private = ModuleType(f"attnproc.twins.copy_{next(_serial_numbers)}")
            vars(private).update(__builtins__=vars(builtins), __package__=function.__globals__.get("__package__"))
            copy = _copy(function, vars(private), guards, settings)
        except _RunsAsItIs as reason:
            return str(reason)
        sys.modules[private.__name__] = private  # Dynamo finds a function's globals by importing their `__name__`.
        return copy

    return Guarded(make)


def _copy(function: FunctionType, scope: dict[str, Any], guards: Guards, settings: Settings) -> FunctionType:
    """The function over `scope`, which gains the globals that it uses."""
    if operands(function.__code__, "STORE_GLOBAL"):
        raise _RunsAsItIs(f"{function.__qualname__} assigns to a global, so attnproc runs it as it is")
    for name, value in guards.read_globals(function):
        if name in scope:
            continue
        scope[name] = value
        if name == DISPATCH:
            _require_stock(name, value)
            scope[name] = dispatch_with(settings, value)
        elif isinstance(value, ModuleType):
            scope[name] = _overlays(settings).get(value, value)
        elif is_defined_in(function.__globals__, value) and attends(value):
            scope[name] = _copy(value, scope, guards, settings)
    # Dynamo keeps its cache on the code object and takes the globals as given, so each copy needs its own.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _require_stock(name: str, function: object) -> None:
    if not (isinstance(function, FunctionType) and is_from(function, "diffusers")):
        raise _RunsAsItIs(stock_path.replaced(name, function))


@cache
def _overlays(settings: Settings) -> dict[ModuleType, ModuleType]:
    functional = _overlay(torch.nn.functional, scaled_dot_product_attention=partial(sdpa.compute, settings))
    nn = _overlay(torch.nn, functional=functional)
    return {torch.nn.functional: functional, torch.nn: nn, torch: _overlay(torch, nn=nn)}


def _overlay(module: ModuleType, **replacements: object) -> ModuleType:
    overlay = ModuleType(f"attnproc.twins.{module.__name__}")
    vars(overlay).update(replacements, __getattr__=partial(getattr, module))
    return overlay
