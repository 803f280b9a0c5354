"""Hand-written processors for the families where they beat the twin. Each hands unusual calls to the twin."""

import inspect
from collections.abc import Iterator
from importlib import import_module

_FAMILIES = ("unet", "sd3", "flux", "cogvideox", "wan", "qwen_image", "flux2")


def _fused_classes() -> Iterator[type]:
    for family in _FAMILIES:
        try:
            module = import_module(f"{__name__}.{family}")
        except ImportError as error:
            if not str(error.name).startswith("diffusers"):
                raise
            continue
        for fused in module.PROCESSORS:
            signature = inspect.signature(fused.__call__)
            # A stock processor that takes other arguments has changed since its fused one was written.
            if list(signature.parameters) == list(inspect.signature(fused.__base__.__call__).parameters):
                # Attention modules inspect their processor on every call. A stored signature makes that cheap.
                fused.__call__.__signature__ = signature
                yield fused


FUSED: dict[type, type] = {fused.__bases__[0]: fused for fused in _fused_classes()}
