"""patch() and unpatch(): find the attention layers of a pipeline or model, and switch each."""

import sys
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from attnproc.integrations import expected_calls, stock_path
from attnproc.ops.attention import foresight
from attnproc.ops.attention.serving import ExpectedCalls, forewarning
from attnproc.processors.stock import DISPATCH, SDPA, is_stock
from attnproc.processors.switching import (
    BY_BACKEND_NAME,
    is_fused,
    obstacle,
    processor_of,
    settings_of,
    stock_class,
    stock_for_now,
    switch_layer,
    switch_module,
    unfused_for_now,
)
from attnproc.report import Component, Report
from attnproc.runtime import after_import
from attnproc.runtime.foreign_code import names_in_class
from attnproc.settings import Settings


def patch(target: Any, backend: str = "auto", tolerance: float = 0.0) -> Report:
    """Move the attention of a diffusers or transformers pipeline, or of any `nn.Module`, to attnproc, in place.

    No weight and no other model changes. Print the report to see which layers were taken, and why any were left.
    `backend` and `tolerance` are `attention`'s. A layer in training mode is exact, whatever the tolerance.
    """
    return patch_with(target, Settings(backend, tolerance).checked())


def patch_with(target: Any, settings: Settings, by_backend_name: bool = False) -> Report:
    """`by_backend_name` leaves what is already patched as it is, and marks the rest for `undo_backend_name`."""
    components = {}
    for name, model in _models(target).items():
        kept = set(_patched(model)) if by_backend_name else set()
        components[name] = _patch_model(model, settings, kept)
        if by_backend_name:
            for module in set(_patched(model)) - kept:
                vars(module)[BY_BACKEND_NAME] = True
        else:
            _take_marks(model)
    report = Report(
        type(target).__name__, {name: found for name, found in components.items() if found != Component()}, settings
    )
    for failure in after_import.failures.values():
        warnings.warn(failure, stacklevel=3)
    if not report.taken:
        is_unloaded = hasattr(type(target), "load_components") and not report.components
        cure = "\nCall load_components on a modular pipeline first, and then patch it." if is_unloaded else ""
        warnings.warn(f"attnproc found nothing to patch:\n{report}{cure}", stacklevel=3)
    elif warning := forewarning(settings):
        warnings.warn(warning, stacklevel=3)
    return report


def unpatch(target: Any) -> None:
    """Make a pipeline or model stock again, by whichever way it was patched."""
    for model in _models(target).values():
        _take_marks(model)
        _make_stock(model, set(model.modules()))


def undo_backend_name(model: nn.Module) -> None:
    """Make stock what `set_attention_backend` patched, and nothing that `patch` did."""
    if marked := _take_marks(model):
        _make_stock(model, marked)


def _take_marks(model: nn.Module) -> set[nn.Module]:
    return {module for module in model.modules() if vars(module).pop(BY_BACKEND_NAME, False)}


def _make_stock(model: nn.Module, chosen: set[nn.Module]) -> None:
    for part in filter(chosen.__contains__, _transformers_models(model)):
        _unpatch_transformers_model(part)
    for module in filter(chosen.__contains__, _modules(model)):
        foresight.forget(module)
        if processor_of(module) is not None:
            switch_layer(module, None)
        if stock_class(module) is not type(module):
            switch_module(module, None)


def _patched(model: nn.Module) -> Iterator[nn.Module]:
    """The layers of diffusers' and the whole models of transformers' that are on attnproc."""
    yield from (x for x in model.modules() if settings_of(x) is not None or stock_class(x) is not type(x))
    if (parts := list(_transformers_models(model))) and not _transformers_failure():
        from attnproc.integrations.transformers import is_switched

        yield from filter(is_switched, parts)


def attention_layers(target: Any) -> Iterator[tuple[str, nn.Module]]:
    """The layers that are patched or could be, each with its path from the pipeline or model."""
    for component, model in _models(target).items():
        in_transformers = {layer for part in _transformers_models(model) for layer in _transformers_layers(part)}
        for name, module in model.named_modules(prefix="" if model is target else component):
            if processor_of(module) is not None or stock_class(module) is not type(module) or module in in_transformers:
                yield name or component, module


def _models(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {type(target).__name__: target}
    transformers = sys.modules.get("transformers.pipelines.base")
    if not hasattr(type(target), "components") and not (transformers and isinstance(target, transformers.Pipeline)):
        what = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise TypeError(f"expected a loaded diffusers or transformers pipeline or a torch.nn.Module, not {what}")
    return {name: value for name, value in vars(target).items() if isinstance(value, nn.Module)}


def _patch_model(model: nn.Module, settings: Settings, kept: set[nn.Module]) -> Component:
    found = Component()
    names = cache(names_in_class)  # For this call alone: a class can change.

    def count(calls: ExpectedCalls | None, reason: str | None, note: str | None = None, fused: bool = False) -> None:
        if reason:
            found.stock[reason] += 1
            return
        found.calls[calls] += 1
        if fused and not note:
            found.fused += 1
        else:
            found.attention_only += 1
            found.notes.update([note] if note else [])

    trains = any(weight.requires_grad for weight in model.parameters())
    for module in model.modules():
        if levels := expected_calls.of_unet(module):
            foresight.expect(module, levels, settings.backend)
    covered: set[nn.Module] = set()
    for part in _transformers_models(model):
        covered.update(part.modules())
        causal = expected_calls.made_causal(part)
        for layer, reason in _patch_transformers_model(part, None if part in kept else settings):
            count(expected_calls.of_transformers(layer, part, trains, layer in causal), reason, stock_path.note(layer))

    for module in _modules(model):
        cls = stock_class(module)
        if processor_of(module) is not None:
            if module not in kept:
                switch_layer(module, settings)
            processor = processor_of(module)
            cls = processor.__class__
            reason = obstacle(cls) or stock_for_now(processor)
            fused = not reason and is_fused(cls)
            note = stock_path.note(processor) or (unfused_for_now(cls) if fused else None)
            count(expected_calls.of_diffusers(module, model, trains), reason, note, fused)
        elif "multi_head_attention_forward" in names(cls):
            count(None, f"{cls.__name__} uses torch's own multi-head attention")
        elif names(cls) & {SDPA, DISPATCH} and module not in covered:
            if not (reason := obstacle(cls)) and module not in kept:
                switch_module(module, settings)
            calls = expected_calls.of_diffusers(module, model, trains)
            count(calls, reason or stock_for_now(module), stock_path.note(module))
    return found


def _modules(model: nn.Module) -> list[nn.Module]:
    """The model's modules, apart from the processors that are modules because they have weights."""
    processors = {id(processor_of(module)) for module in model.modules()}
    return [module for module in model.modules() if id(module) not in processors]


def _patch_transformers_model(model: nn.Module, settings: Settings | None) -> list[tuple[nn.Module, str | None]]:
    """Each attention layer, and why it stays stock if it does. With no settings, the model is already switched."""
    layers = _transformers_layers(model)
    if failure := _transformers_failure():
        return [(layer, failure) for layer in layers]
    from attnproc.integrations import transformers

    reason = transformers.patch_model(model, settings) if layers and settings else None
    return [(layer, reason or transformers.stock_reason(layer)) for layer in layers]


def _unpatch_transformers_model(model: nn.Module) -> None:
    if not _transformers_failure():
        from attnproc.integrations.transformers import unpatch_model

        unpatch_model(model)


def _transformers_failure() -> str | None:
    failures = after_import.failures
    return failures.get("transformers.modeling_utils") or failures.get("attnproc.integrations.transformers")


def _transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of transformers. Those that diffusers defines, like the safety checker, are shells."""
    transformers = sys.modules.get("transformers.modeling_utils")  # Slow to import, and needless if nobody else has.
    if transformers and isinstance(module, transformers.PreTrainedModel) and not is_stock(type(module)):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def _transformers_layers(module: nn.Module) -> list[nn.Module]:
    """The innermost modules that are named for attention: transformers gives them no common class."""
    if isinstance(module, nn.MultiheadAttention):
        return []
    inner = [layer for child in module.children() for layer in _transformers_layers(child)]
    return inner or ([module] if type(module).__name__.endswith(("Attention", "Attn")) else [])
