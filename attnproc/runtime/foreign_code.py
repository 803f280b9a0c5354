"""Reading other libraries' functions: which names they use, and whose they are."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn


def origin(value: Any) -> str:
    """The module that a function was written in, which `functools.wraps` cannot disguise. For the rest, its class's."""
    while isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return value.__name__
    has_its_own = isinstance(value, type) or inspect.isbuiltin(value)
    return str(value.__module__ if has_its_own else type(value).__module__)


def is_from(value: Any, *packages: str) -> bool:
    return origin(value).partition(".")[0] in packages


def names_in_class(cls: type) -> set[str]:
    """The globals and attributes that the methods of `cls` mention, inherited ones included."""
    bases = (base for base in cls.__mro__ if base not in nn.Module.__mro__)  # Those are long, and do not attend.
    return {name for base in bases for method in vars(base).values() for name in names_in(method)}


def names_in(function: object) -> set[str]:
    """The names in a function, in what it wraps, and in the helpers of its file that it calls."""
    if not isinstance(function, FunctionType):
        return set()
    found: set[str] = set()
    pending = [function.__code__]
    while pending:
        new = names(pending.pop()) - found
        found |= new
        helpers = (function.__globals__[name] for name in new if name in function.__globals__)
        pending += [helper.__code__ for helper in helpers if is_defined_in(function.__globals__, helper)]
    return found | names_in(vars(function).get("__wrapped__"))


def is_defined_in(namespace: dict[str, Any], value: object) -> bool:
    return isinstance(value, FunctionType) and value.__globals__ is namespace


@functools.cache
def names(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in _with_nested(code) for name in part.co_names)


@functools.cache
def operands(code: CodeType, operation: str) -> tuple[str, ...]:
    """The names to which the code applies an operation, such as LOAD_GLOBAL."""
    steps = (step for part in _with_nested(code) for step in dis.get_instructions(part))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname == operation))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
