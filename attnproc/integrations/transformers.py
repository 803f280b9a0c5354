"""`attn_implementation="attnproc"` for transformers, and the switch that `patch` uses on text encoders."""

import copy
import functools
import inspect
import math
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.configuration_utils import PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface, PreTrainedModel
from transformers.utils import logging

from attnproc.integrations import stock_path
from attnproc.integrations import transformers_private as private
from attnproc.ops.attention.function import attend
from attnproc.runtime.checkpointing import as_in_forward_pass
from attnproc.runtime.foreign_code import is_from, names_in_class
from attnproc.settings import BACKEND_NAMES, Settings

# A config holds one string, so each backend is an implementation of its own. A tolerance is kept on the modules.
NAMES = {Settings(backend): f"attnproc_{backend}" for backend in BACKEND_NAMES} | {Settings(): "attnproc"}

# Keywords that change the mathematics. All others are for flash attention, and repeat what the mask says.
UNSUPPORTED = {
    "softcap": "a softcap on its scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}

# On the modules of a model that `patch` found on "eager", which never calls SDPA and does return its weights.
_WAS_EAGER = "_attnproc_was_eager"
_TOLERANCE = "_attnproc_tolerance"

_stock_sdpa = sdpa_attention_forward if is_from(sdpa_attention_forward, "transformers") else None
_stock_check = PreTrainedModel.get_correct_attn_implementation


class Switched(NamedTuple):
    """What `unpatch_model` puts back. It lives on the model, so unpickling one imports and registers attnproc."""

    config: PreTrainedConfig
    implementation: str | None


def register() -> None:
    """Make our names valid values of `attn_implementation`. In this order, an error leaves no name half valid."""
    PreTrainedModel.get_correct_attn_implementation = _check_implementation
    for settings, name in NAMES.items():
        AttentionMaskInterface.register(name, sdpa_mask)  # transformers builds no mask at all for a name missing here.
        AttentionInterface.register(name, functools.partial(attention_forward, settings=settings))


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    *,
    settings: Settings,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """[batch, heads, tokens, dim] in, and [batch, tokens, heads, dim] out. Weights come only where stock gives them."""
    for option, feature in UNSUPPORTED.items():
        if options.get(option) is not None:
            raise ValueError(f'{type(module).__name__} uses {feature}, which needs attn_implementation="eager"')
    was_eager = _WAS_EAGER in module.__dict__  # `getattr` would have the module raise and catch an error.
    if tolerance := module.__dict__.get(_TOLERANCE):
        settings = Settings(settings.backend, tolerance).in_layer(module)
    wants_weights = options.get("output_attentions")
    if was_eager:
        runs_stock = not wants_weights and stock_path.has_opaque_tensors(module, (query, key, value))
    else:
        runs_stock = bool(_replaced_sdpa_forward()) or stock_path.is_required(module, (query, key, value))
    if as_in_forward_pass(module, runs_stock):
        options |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        options |= {} if position_bias is None else {"position_bias": position_bias}
        stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
        return stock_path.run(settings, stock, module, query, key, value, attention_mask, **options)

    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask already holds the causal pattern, and the single query of a decoding step sees the whole cache.
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)

    if position_bias is None:
        mask = attention_mask
    elif attention_mask is None:
        mask = position_bias
    elif attention_mask.dtype == torch.bool:
        # Autocast gives SDPA's mask the key's dtype, in which a wider dtype's minimum would be -inf.
        lowest = max(torch.finfo(position_bias.dtype).min, -math.inf if was_eager else torch.finfo(key.dtype).min)
        mask = position_bias.where(attention_mask, lowest)
    else:
        mask = position_bias + attention_mask

    if wants_weights:
        if was_eager:
            return _attend_with_weights(query, key, value, mask, causal, scaling, dropout)
        if not torch.compiler.is_compiling():
            logging.get_logger("transformers.attnproc").warning_once(
                'attnproc, like SDPA, keeps no attention weights: output_attentions needs attn_implementation="eager"'
            )
    if query.shape[0] == 1 != key.shape[0]:  # Learned queries serve the whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attend(q, k, v, settings, mask, causal, scaling, dropout)
    return _fill_empty_rows(out, v, attention_mask) if was_eager else out, None


def _fill_empty_rows(out: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Eager code masks with a finite minimum, so a query that may see no key gets the mean of all values, not zeros."""
    if mask is None or mask.dtype != torch.bool:
        return out
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], 2)
    sees_a_key = mask[(None,) * (4 - mask.dim())].any(3, keepdim=True).transpose(1, 2)
    return out.where(sees_a_key, mean.to(out.dtype)).contiguous()


def _attend_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dropout: float
) -> tuple[Tensor, Tensor]:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    lowest = torch.finfo(scores.dtype).min
    if mask is not None:
        scores = scores.where(mask, lowest) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), lowest)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    weights = nn.functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights


def _replaced_sdpa_forward() -> Any:
    """The function that someone has registered as the implementation "sdpa", unless it is ours. Otherwise None."""
    registered = ALL_ATTENTION_FUNCTIONS["sdpa"]
    is_ours = isinstance(registered, functools.partial) and registered.func is attention_forward
    return None if registered is _stock_sdpa or is_ours else registered


def _own_code_reason(layer_class: type) -> str | None:
    if "ALL_ATTENTION_FUNCTIONS" in names_in_class(layer_class):
        return None
    return f"{layer_class.__name__} computes attention without transformers' attention interface"


def stock_reason(layer: nn.Module) -> str | None:
    """Why a layer of a switched model does not reach us; None if it does."""
    if reason := _own_code_reason(type(layer)):
        return reason
    stock_path.foresee_dtensors(layer, layer)
    if (reason := stock_path.opaque_reason(layer)) or _WAS_EAGER in vars(layer):
        return reason
    if replacement := _replaced_sdpa_forward():
        return stock_path.replaced('transformers\' implementation "sdpa"', replacement)
    return stock_path.stock_reason()


def is_switched(model: nn.Module) -> bool:
    return all(private.implementation(config) in NAMES.values() for _, _, config in _configs(model))


def patch_model(model: nn.Module, settings: Settings) -> str | None:
    """Switch the model to our attention. Returns None if it is switched, and otherwise why it stays stock."""
    if reason := next(_refusals(model), None):
        return reason
    for model_class in {type(module) for module in model.modules() if isinstance(module, PreTrainedModel)}:
        _extend_class_tables(model_class)  # More layers may be built from the switched config.
    if "_attnproc_switched" not in vars(model):
        # Models built from one config share it, so this one gets a copy before the change.
        copies: dict[int, Any] = {}
        for module, name, config in _configs(model):
            setattr(module, name, copy.deepcopy(config, copies))
            if private.implementation(config) == "eager":
                vars(module)[_WAS_EAGER] = True
        configs = [config for config in copies.values() if isinstance(config, PreTrainedConfig)]
        vars(model)["_attnproc_switched"] = [Switched(config, private.implementation(config)) for config in configs]
    # `set_attn_implementation` would miss the stacks that hold a copy of the config, as UMT5's encoder does.
    for config, _ in vars(model)["_attnproc_switched"]:
        private.set_implementation(config, NAMES[Settings(settings.backend)])
    for module in model.modules():
        vars(module).pop(_TOLERANCE, None)
        if settings.tolerance:
            vars(module)[_TOLERANCE] = settings.tolerance
    return None


def unpatch_model(model: nn.Module) -> None:
    """Go back to the implementation that the model had, or to SDPA if it was loaded with ours."""
    for module in model.modules():
        vars(module).pop(_WAS_EAGER, None)
        vars(module).pop(_TOLERANCE, None)
    held = [Switched(config, "sdpa") for _, _, config in _configs(model)]
    for config, implementation in [*vars(model).pop("_attnproc_switched", []), *held]:
        if private.implementation(config) in NAMES.values():
            private.set_implementation(config, implementation)


def _configs(model: nn.Module) -> list[tuple[nn.Module, str, PreTrainedConfig]]:
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]


def _refusals(model: nn.Module) -> Iterator[str]:
    for _, _, config in _configs(model):
        if reason := private.implementation_obstacle(config):
            yield reason
        if (chosen := private.implementation(config)) not in (None, "eager", "sdpa", *NAMES.values()):
            yield f'attn_implementation="{chosen}" was chosen for it'
        if getattr(config, "attn_logit_softcapping", None) is not None:
            yield f"it uses {UNSUPPORTED['softcap']}"
        if config.output_attentions:
            yield "its config asks for the attention weights"
    classes = dict.fromkeys(map(type, model.modules()))
    for model_class in (cls for cls in classes if issubclass(cls, PreTrainedModel)):
        yield from _class_refusals(model_class)
        # A layer keeps the class that it was built with, while the masks follow the name.
        for table in _class_tables(model_class):
            for name, cls in table.items():
                if cls in classes and cls is not table.get("sdpa") and _takes_a_mask(cls):
                    yield f'{cls.__name__} takes the masks of "{name}": load it with attn_implementation="sdpa"'


def _class_refusals(model_class: type[PreTrainedModel]) -> Iterator[str]:
    """Why this architecture cannot take SDPA's masks with our attention.

    No flag tells, so this reads the source, as transformers does for the same question.
    """
    name = model_class.__name__
    if reason := private.sdpa_obstacle(model_class):
        yield reason
    for base in _architectures(model_class):
        source = _source(base)
        if re.search(r"^class \w*Attention\w*\(", source, re.M) and "ALL_ATTENTION_FUNCTIONS" not in source:
            yield f"{name} computes attention without transformers' attention interface"
        if private.tests_for_the_name_sdpa(source):
            yield f'{name} has code that runs only for the name "sdpa"'
        for arguments in re.findall(r"attention_interface\((.*?)\n\s*\)\n", source, re.S):
            # A softcap may be None, which only the config can tell.
            for option in set(re.findall(r"(\w+)=", arguments)) & UNSUPPORTED.keys() - {"softcap"}:
                yield f"{name} uses {UNSUPPORTED[option]}"
    if any("sdpa" not in table for table in _class_tables(model_class)):
        yield f'{name} picks an attention class by the implementation\'s name, and has none for "sdpa"'


def _architectures(model_class: type) -> list[type]:
    return [base for base in model_class.__mro__ if issubclass(base, PreTrainedModel) and base is not PreTrainedModel]


def _class_tables(model_class: type) -> list[dict[str, type[nn.Module]]]:
    """The dicts beside a model that give an attention class for an implementation's name, as SAM has one."""
    files = (sys.modules.get(name) for name in dict.fromkeys(base.__module__ for base in _architectures(model_class)))
    return [
        value
        for file in filter(None, files)
        for value in vars(file).values()
        if type(value) is dict and ("eager" in value or "sdpa" in value)
        if all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in value.values())
    ]


def _extend_class_tables(model_class: type) -> list[type]:
    """Have our names pick SDPA's class, whose masks are ours. Returns those classes."""
    tables = _class_tables(model_class)
    for table in tables:
        table.update(dict.fromkeys(NAMES.values(), table["sdpa"]))
    return [table["sdpa"] for table in tables]


def _takes_a_mask(layer_class: type[nn.Module]) -> bool:
    return any("mask" in name for name in inspect.signature(layer_class.forward).parameters)


@functools.cache
def _source(model_class: type) -> str:
    try:
        return inspect.getsource(inspect.getmodule(model_class) or model_class)
    except (OSError, TypeError):  # A class defined in a notebook is judged by its bases.
        return ""


@functools.wraps(_stock_check)
def _check_implementation(self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
    # transformers accepts a registered name for any model. One with its own attention code would then add a bool mask
    # to its scores, or get no causal mask at all, and be silently wrong.
    if requested_attention in NAMES.values():
        if reason := next(_class_refusals(type(self)), None):
            raise ValueError(f'attn_implementation="{requested_attention}" is not available: {reason}')
        for cls in _extend_class_tables(type(self)):
            if reason := _own_code_reason(cls):
                logging.get_logger("transformers.attnproc").warning_once(f"{reason}, so it stays stock")
    return _stock_check(self, requested_attention, *args, **kwargs)
