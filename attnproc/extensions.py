"""Every change that importing attnproc makes to other libraries. The docs list them; none affects a stock model."""

import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from attnproc.ops.attention import flops
from attnproc.ops.attention.serving import forewarning
from attnproc.patching import patch_with, undo_backend_name
from attnproc.processors import EffAttnProcessor
from attnproc.processors.switching import BY_BACKEND_NAME, counterpart, mark_layer, obstacle, processor_of, settings_of
from attnproc.report import layer_table
from attnproc.runtime.after_import import after_import
from attnproc.settings import Settings


def install() -> None:
    after_import("torch.utils.flop_counter", flops.register)
    after_import("diffusers.models.attention_processor", _extend_attention)
    after_import("diffusers.models.attention", _extend_attention_mixin)
    after_import("diffusers.models.modeling_utils", _extend_model_mixin)
    after_import("diffusers.pipelines.pipeline_utils", lambda module: _add(module.DiffusionPipeline, _set_on_pipeline))
    after_import(
        "diffusers.modular_pipelines.modular_pipeline", lambda module: _add(module.ModularPipeline, _set_on_pipeline)
    )
    # In two steps, because it may be the integration itself that imports transformers.
    after_import("attnproc.integrations.transformers", _extend_transformers)
    after_import("transformers.modeling_utils", lambda _: import_module("attnproc.integrations.transformers"))


def _extend_transformers(integration: ModuleType) -> None:
    integration.register()
    after_import(
        "transformers.generation.continuous_batching.continuous_api",
        lambda module: import_module("attnproc.integrations.batching").register(module),
    )


def _extend_model_mixin(module: ModuleType) -> None:
    _add(module.ModelMixin, _set_on_model)
    _wrap_set_attention_backend(module.ModelMixin)
    stock = module.ModelMixin.reset_attention_backend

    @wraps(stock)
    def reset_attention_backend(self: nn.Module) -> None:
        stock(self)
        undo_backend_name(self)

    module.ModelMixin.reset_attention_backend = reset_attention_backend


def _wrap_set_attention_backend(cls: Any) -> None:
    """diffusers' backends are a closed enum, and many of its processors never ask for one. So our name patches."""
    stock = cls.set_attention_backend

    @wraps(stock)
    def set_attention_backend(self: nn.Module, backend: str) -> None:
        if not (isinstance(backend, str) and backend.lower() == "attnproc"):
            stock(self, backend)  # First, so that a name which it refuses changes nothing.
            undo_backend_name(self)
            return
        from attnproc.integrations.diffusers_private import choose_native_backend

        for module in self.modules():
            choose_native_backend(processor_of(module))  # A twin leaves every other backend to diffusers.
        _patch_and_warn(self, Settings(), by_backend_name=True)

    cls.set_attention_backend = set_attention_backend


def _add(cls: Any, set_attn_processor: Callable[[Any, Any], None]) -> None:
    cls.set_attn_processor = set_attn_processor


def _set_on_pipeline(pipeline: Any, processor: Any) -> None:
    """EffAttnProcessor patches every component. Any other processor, or a dict of them, goes to the denoiser."""
    if isinstance(processor, EffAttnProcessor):
        _patch_and_warn(pipeline, processor.settings)
        return
    denoiser = getattr(pipeline, "unet", getattr(pipeline, "transformer", None))
    if denoiser is None:
        raise TypeError(f"{type(pipeline).__name__} has no unet or transformer: call set_attn_processor on a component")
    denoiser.set_attn_processor(processor)


def _set_on_model(model: nn.Module, processor: Any) -> None:
    """EffAttnProcessor patches the whole model. Any other processor, or a dict of them, is set as diffusers sets it."""
    if isinstance(processor, EffAttnProcessor):
        _patch_and_warn(model, processor.settings)
        return
    from diffusers import ModelMixin

    stock = getattr(super(ModelMixin, model), "set_attn_processor", None)
    if stock is None:
        raise TypeError(f"{type(model).__name__}.set_attn_processor takes only an attnproc.EffAttnProcessor()")
    stock(processor)


def _patch_and_warn(target: Any, settings: Settings, by_backend_name: bool = False) -> None:
    """This way in returns no report, so it says what it left."""
    report = patch_with(target, settings, by_backend_name)
    if report.taken and report.stock:
        warnings.warn(f"attnproc left some layers stock:\n{layer_table(report)}", stacklevel=3)


def _extend_attention(module: ModuleType) -> None:
    _wrap_set_processor(
        module.Attention, lambda layer: module.AttnProcessor2_0() if layer.scale_qk else module.AttnProcessor()
    )

    def __setattr__(layer: nn.Module, name: str, value: Any) -> None:
        # PAG pipelines assign their processors without `set_processor`.
        super(module.Attention, layer).__setattr__(name, _resolve(layer, value) if name == "processor" else value)

    module.Attention.__setattr__ = __setattr__


def _extend_attention_mixin(module: ModuleType) -> None:
    def default_processor(layer: nn.Module) -> object:
        from attnproc.integrations import diffusers_private  # Not sooner: diffusers is still being imported.

        return diffusers_private.default_processor(layer)

    _wrap_set_processor(module.AttentionModuleMixin, default_processor)
    _wrap_set_attention_backend(module.AttentionModuleMixin)


def _wrap_set_processor(layer_class: Any, default_processor: Callable[[Any], object]) -> None:
    stock = layer_class.set_processor

    @wraps(stock)
    def set_processor(self: nn.Module, processor: Any) -> None:
        if isinstance(processor, EffAttnProcessor) and processor_of(self) is None:  # The layer is being built.
            stock(self, default_processor(self))
        stock(self, _resolve(self, processor))

    layer_class.set_processor = set_processor


def _resolve(layer: nn.Module, processor: Any) -> Any:
    """What a layer gets when it is given `processor`: a twin if the layer is patched, and the stock one if not."""
    if processor is EffAttnProcessor:
        raise TypeError("set_attn_processor takes an instance, not the class: EffAttnProcessor()")
    if isinstance(processor, EffAttnProcessor):
        settings, processor = processor.settings, processor_of(layer)
        mark_layer(layer, settings)
        vars(layer).pop(BY_BACKEND_NAME, None)
        if reason := obstacle(processor.__class__):
            warnings.warn(f"attnproc left a layer stock: {reason}", stacklevel=1)
        elif warning := forewarning(settings):
            warnings.warn(warning, stacklevel=1)
    return counterpart(processor, settings_of(layer))
