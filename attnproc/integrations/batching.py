"""transformers' `generate_batch` on our attention. It knows implementations by name, and takes ours for SDPA's."""

import functools
from types import ModuleType
from typing import Any

from transformers.generation.continuous_batching import input_outputs
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from attnproc.integrations import stock_path
from attnproc.integrations import transformers_private as private
from attnproc.integrations.transformers import NAMES

_PAGED = "paged|"  # Older releases update the cache in an attention function of this name, and newer ones in the model.


def register(continuous_api: ModuleType) -> None:
    """In this order, an error leaves no model batched without its mask."""
    stock_needs_mask = input_outputs.attn_mask_is_needed
    manager_class = continuous_api.ContinuousBatchingManager
    stock_switch = manager_class.switch_to_cb_friendly_attn

    @functools.wraps(stock_needs_mask)
    def needs_mask(config: Any) -> bool:
        return str(private.implementation(config)).removeprefix(_PAGED) in NAMES.values() or stock_needs_mask(config)

    @functools.wraps(stock_switch)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if (ours := str(private.implementation(model.config))) not in NAMES.values():
            return stock_switch(manager, model, *args, **kwargs)
        model.set_attn_implementation("sdpa")
        try:
            stock_switch(manager, model, *args, **kwargs)
        finally:
            # Where it has chosen flash attention, which needs no mask, that stays until the manager stops.
            model.set_attn_implementation(str(private.implementation(model.config)).replace("sdpa", ours))
            private.restore_on_stop(manager, ours)

    if f"{_PAGED}sdpa" in ALL_ATTENTION_FUNCTIONS:
        for settings, name in NAMES.items():
            paged = functools.partial(stock_path.run, settings, ALL_ATTENTION_FUNCTIONS[f"{_PAGED}sdpa"])
            AttentionInterface.register(_PAGED + name, paged)
    input_outputs.attn_mask_is_needed = needs_mask
    manager_class.switch_to_cb_friendly_attn = switch
