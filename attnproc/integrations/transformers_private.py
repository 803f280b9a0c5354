"""Every private name of transformers' that attnproc uses. Where a release lacks one, the model stays stock."""

import re
from typing import Any


def implementation_obstacle(config: Any) -> str | None:
    return None if hasattr(config, "_attn_implementation") else "this transformers has no _attn_implementation"


def implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str | None) -> None:
    """For this config alone. A bare name would also be handed down to the configs inside it."""
    config._attn_implementation = {"": name}


def restore_on_stop(batching_manager: Any, name: str) -> None:
    """Have a manager of continuous batching give its model this implementation when it stops."""
    batching_manager._original_attn_impl = name


def sdpa_obstacle(model_class: Any) -> str | None:
    """Why an architecture cannot take the masks that transformers makes for SDPA."""
    if not hasattr(model_class, "_supports_sdpa"):
        return "this transformers has no _supports_sdpa"
    return None if model_class._supports_sdpa else f"transformers offers no fused attention for {model_class.__name__}"


def tests_for_the_name_sdpa(source: str) -> bool:
    return re.search(r'_attn_implementation (==|!=|in|not in) .*"sdpa"', source) is not None
