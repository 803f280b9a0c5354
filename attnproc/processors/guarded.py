"""Values that are made from diffusers' code, and rebuilt when someone changes that code."""

import builtins
import inspect
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

import torch

from attnproc.runtime.foreign_code import operands

T = TypeVar("T")
Binding = tuple[Any, str, Any]  # (owner, name, value)


class Guards:
    """What some names were bound to when they were read. The guards hold while each is bound as it was."""

    def __init__(self) -> None:
        self.names: list[Binding] = []
        self.codes: list[tuple[FunctionType, CodeType]] = []  # Reloading tools swap a function's code in place.
        self.tables: list[tuple[dict, dict]] = []
        self.is_final = True

    def read(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, None)
        if not any(owner is known and name == its_name for known, its_name, _ in self.names):
            self.names.append((owner, name, value))
            if isinstance(value, FunctionType):
                self.codes.append((value, value.__code__))
            elif type(value) is dict and all(map(callable, value.values())):
                self.tables.append((value, value.copy()))
        return value

    def read_globals(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        scope = function.__globals__
        owner = next((known for known, _, _ in self.names if vars(known) is scope), None) or _Globals(scope)
        for name in operands(function.__code__, "LOAD_GLOBAL"):
            if name in scope or not hasattr(builtins, name):
                value = self.read(owner, name)
                if name in scope:
                    yield name, value

    def key(self) -> Hashable:
        """Equal for guards on the same state."""
        return *(value if callable(value) else repr(value) for _, _, value in self.names), *self.codes

    def hold(self) -> bool:
        """Every call asks, so these are plain loops."""
        for owner, name, value in self.names:
            if getattr(owner, name, None) is not value:
                return False
        for function, code in self.codes:
            if function.__code__ is not code:
                return False
        for table, copy in self.tables:
            if table != copy:
                return False
        return self.is_final


class _Globals:
    """A function's globals as attributes."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


class Guarded(Generic[T]):
    """`make(guards)`, cached for as long as the guards on all that it read hold."""

    def __init__(self, make: Callable[[Guards], T]) -> None:
        self.make, self.index = make, len(_all)
        self.state: Any = None  # (guards, value), as one, for other threads' sake.
        _all.append(self)

    def get(self) -> T:
        if not torch.compiler.is_dynamo_compiling():
            state = self.state
            return state[1] if state and state[0].hold() else self.rebuild()
        _rebuild_while_tracing(self.index)
        guards, value = self.state
        # Each comparison that Dynamo traces becomes a guard, so a later change compiles anew, as it does on stock.
        for owner, name, known in guards.names:
            _ = getattr(owner, name, None) is known
        return value

    def rebuild(self) -> T:
        guards = Guards()
        value = self.make(guards)
        self.state = guards, value
        return value


_all: list[Guarded] = []


@torch.compiler.assume_constant_result
def _rebuild_while_tracing(index: int) -> bool:
    """Dynamo runs this, and does not trace it."""
    guarded = _all[index]
    if not (guarded.state and guarded.state[0].hold()):
        guarded.rebuild()
    return True


class GuardedSignature(inspect.Signature):
    """The signature that a class's `__call__` has now.

    Attention modules inspect their processor in every call, and drop the keywords that it does not name. This answers
    in a fraction of `inspect`'s time, and holds no mapping proxy for Dynamo to trip on.
    """

    def __init__(self, cls: type) -> None:
        super().__init__()
        self.cls = cls
        self.guarded = Guarded(self._inspect)

    def _inspect(self, guards: Guards) -> tuple[dict[str, inspect.Parameter], tuple, inspect.Signature]:
        signature = inspect.signature(guards.read(self.cls, "__call__"))
        after_self = tuple(signature.parameters.values())[1:]
        return dict(signature.parameters), after_self, inspect.Signature(after_self)

    @property
    def parameters(self) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return inspect.signature(self.cls.__call__).parameters
        return self.guarded.get()[0]

    def replace(self, *, parameters: Any = None, return_annotation: Any = inspect.Signature.empty) -> Any:
        """`inspect` calls this to take `self` off."""
        if not torch.compiler.is_dynamo_compiling() and self.guarded.state:
            _, after_self, bound = self.guarded.state[1]
            if parameters == after_self and return_annotation is self.empty:
                return bound
        parameters = self.parameters.values() if parameters is None else parameters
        return inspect.Signature(parameters, return_annotation=return_annotation)
