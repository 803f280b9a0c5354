"""patch() and unpatch(): find the attention layers of a pipeline or model, and switch each."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from attnproc.processors.switching import (
    dispatched_elsewhere,
    is_fused,
    obstacle,
    processor_of,
    stock_class,
    switch_layer,
    switch_module,
)
from attnproc.processors.twin import calls_sdpa, is_stock, names_used
from attnproc.report import Component, Report
from attnproc.runtime import after_import
from attnproc.settings import Settings


def patch(target: Any, backend: str = "auto") -> Report:
    """Move the attention of a pipeline, a modular pipeline or any `nn.Module` to attnproc, in place.

    No weight and no other model changes. Print the report to see which layers were taken, and why any were left.
    """
    return patch_with(target, Settings(backend).checked())


def patch_with(target: Any, settings: Settings) -> Report:
    components = {name: _patch_model(model, settings) for name, model in _models(target).items()}
    report = Report(type(target).__name__, {name: found for name, found in components.items() if found != Component()})
    for failure in after_import.failures.values():
        warnings.warn(failure, stacklevel=3)
    if not report.taken:
        warnings.warn(f"attnproc found nothing to patch:\n{report}", stacklevel=3)
    return report


def unpatch(target: Any) -> None:
    """Make a pipeline or model stock again, by whichever way it was patched."""
    for model in _models(target).values():
        for part in _transformers_models(model):
            _unpatch_transformers_model(part)
        for module in _modules(model):
            if processor_of(module) is not None:
                switch_layer(module, None)
            if stock_class(module) is not type(module):
                switch_module(module, None)


def _models(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {type(target).__name__: target}
    if not hasattr(type(target), "components"):
        what = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise TypeError(f"expected a loaded diffusers pipeline or a torch.nn.Module, not {what}")
    return {name: value for name, value in vars(target).items() if isinstance(value, nn.Module)}


def _patch_model(model: nn.Module, settings: Settings) -> Component:
    found = Component()

    def count(reason: str | None, layers: int = 1) -> None:
        if reason:
            found.stock[reason] += layers
        else:
            found.attention_only += layers

    covered: set[nn.Module] = set()
    for part in _transformers_models(model):
        covered.update(part.modules())
        if layers := _count_transformers_layers(part):
            count(_patch_transformers_model(part, settings), layers)

    for module in _modules(model):
        cls = stock_class(module)
        if (processor := processor_of(module)) is not None:
            switch_layer(module, settings)
            reason = obstacle(processor.__class__) or dispatched_elsewhere(processor)
            if not reason and is_fused(processor.__class__):
                found.fused += 1
            else:
                count(reason)
        elif "multi_head_attention_forward" in names_used(cls):
            count(f"{cls.__name__} uses torch's own multi-head attention")
        elif calls_sdpa(cls) and module not in covered:
            if not (reason := obstacle(cls)):
                switch_module(module, settings)
            count(reason)
    return found


def _modules(model: nn.Module) -> list[nn.Module]:
    """The model's modules, apart from the processors that are modules because they have weights."""
    processors = {id(processor_of(module)) for module in model.modules()}
    return [module for module in model.modules() if id(module) not in processors]


def _patch_transformers_model(model: nn.Module, settings: Settings) -> str | None:
    """Why the model stays stock, if it does."""
    if failure := _transformers_failure():
        return failure
    from attnproc.integrations.transformers import patch_model

    return patch_model(model, settings)


def _unpatch_transformers_model(model: nn.Module) -> None:
    if not _transformers_failure():
        from attnproc.integrations.transformers import unpatch_model

        unpatch_model(model)


def _transformers_failure() -> str | None:
    return next((cause for name, cause in after_import.failures.items() if "transformers" in name.split(".")), None)


def _transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of transformers. Those that diffusers defines, like the safety checker, are shells."""
    transformers = sys.modules.get("transformers.modeling_utils")  # Slow to import, and needless if nobody else has.
    if transformers and isinstance(module, transformers.PreTrainedModel) and not is_stock(type(module)):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def _count_transformers_layers(module: nn.Module) -> int:
    """The innermost modules that are named for attention: transformers gives them no common class."""
    if isinstance(module, nn.MultiheadAttention):
        return 0
    inner = sum(map(_count_transformers_layers, module.children()))
    return inner or int(type(module).__name__.endswith(("Attention", "Attn")))
