"""Whether a fused processor may serve: it inlines no third party's code, and agrees with what is installed.

A fused class says what it needs for this:

    inlines   the (owner, name) of code that the stock `__call__` reaches through the layer or a local import
    examples()      small layers, each with the arguments of a call that the fused processor would serve
"""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.integrations import stock_path
from attnproc.processors.dispatcher import stock_reason
from attnproc.processors.examples import disagreement, filled, with_values
from attnproc.processors.guarded import Guarded, Guards
from attnproc.processors.stock import DISPATCH, SDPA, uses_dispatcher
from attnproc.runtime import selfcheck, torch_private
from attnproc.runtime.foreign_code import is_from, names, origin
from attnproc.settings import Settings


@cache
def ineligibility(fused: Any) -> Guarded[str | None]:
    """Why the twin must serve instead of this class, or None."""
    return Guarded(partial(_ineligibility, fused))


def _ineligibility(fused: Any, guards: Guards) -> str | None:
    if torch_private.obstacle:  # A fused processor must see every hook on the modules that it inlines.
        return torch_private.obstacle
    stock = fused.__base__
    for owner, name in (stock, "__call__"), (nn.Dropout, "forward"), *fused.inlines:
        value = guards.read(owner, name)
        if reason := next(_replacements(f"{owner.__name__}.{name}", value, guards, set()), None):
            return reason
    key, what = (fused, guards.key()), f"the fused {stock.__name__}"
    if selfcheck.is_settled(key) or _can_compare_now(stock):
        reason = disagreement(key, what, partial(_compare_with_stock, fused))
    else:
        reason = selfcheck.Provisional(f"{what} cannot be compared with the installed one for now")
    guards.is_final = not isinstance(reason, selfcheck.Provisional)
    return reason


def _can_compare_now(stock: type) -> bool:
    """Global hooks and an export would see the small layer, and others' attention would be given it."""
    others_attention = stock_path.stock_reason() or (uses_dispatcher(stock) and stock_reason(None, None))
    return not (others_attention or torch_private.may_have_global_hooks() or torch.compiler.is_exporting())


def _replacements(name: str, value: Any, guards: Guards, seen: set[FunctionType]) -> Iterator[str]:
    """The code of others that `value` is or leads to. It must run even if it changes no result."""
    if type(value) is dict:
        parts = list(value.values())
    elif isinstance(value, partial):
        parts = [value.func]
    else:
        parts = [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []
        if callable(value) and not is_from(value, "diffusers", "torch", "functools", "typing"):
            yield stock_path.replaced(name, value)
    for part in parts:
        yield from _replacements(name, part, guards, seen)
    if isinstance(value, FunctionType) and value not in seen and name != DISPATCH and _is_model_code(value):
        seen.add(value)
        for global_name, found in guards.read_globals(value):
            if global_name in ("F", "torch") and not (isinstance(found, ModuleType) and is_from(found, "torch")):
                yield stock_path.replaced(global_name, found)
            elif found is nn.functional or (isinstance(found, ModuleType) and is_from(found, "diffusers")):
                for attribute in sorted(names(value.__code__) - {SDPA}):
                    if inspect.isroutine(vars(found).get(attribute)):
                        its_name = f"{found.__name__}.{attribute}"
                        yield from _replacements(its_name, guards.read(found, attribute), guards, seen)
            else:
                yield from _replacements(global_name, found, guards, seen)


def _is_model_code(function: FunctionType) -> bool:
    """Utilities and torch's functions are guarded, but not what they call in turn."""
    return origin(function).startswith(("diffusers.models.", "torch.nn.modules."))


def _compare_with_stock(fused: Any) -> None:
    stock = fused.__base__
    if list(inspect.signature(fused.__call__).parameters) != list(inspect.signature(stock.__call__).parameters):
        raise selfcheck.Disagreement("the installed processor takes other arguments")

    def declined(*_: Any, **__: Any) -> None:
        raise selfcheck.Disagreement("it does not recognise the installed layer")

    no_twin = type("NoTwin", (stock,), {"__call__": declined})
    ours = type("OnTrial", (fused, no_twin), {"attnproc_settings": Settings("chunked")})()
    with torch.device("meta"):  # Building a real layer would draw on the user's random numbers.
        examples = list(fused.examples())
    for layer, *arguments in examples:
        call = filled(layer), *with_values(arguments)
        results, expected = (tree if isinstance(tree, tuple) else (tree,) for tree in (ours(*call), stock()(*call)))
        if [x.shape for x in results] != [x.shape for x in expected] or _trained(results) != _trained(expected):
            raise selfcheck.Disagreement("its results have other shapes or gradients than the installed processor's")
        for result, wanted in zip(results, expected, strict=True):
            selfcheck.compare("result", result, wanted, torch.float32, "the installed processor")


def _trained(results: tuple[Tensor, ...]) -> set[int]:
    """The weights that a backward pass would reach. Running one would start threads that a forked process lacks."""
    seen, pending = set(), [x.grad_fn for x in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
