"""Hand-written processors for the families where they beat the twin. Each hands unusual calls to the twin."""

from collections.abc import Iterator
from importlib import import_module

_FAMILIES = (
    "unet",
    "sd3",
    "flux",
    "cogvideox",
    "wan",
    "qwen_image",
    "flux2",
    "ltx",
    "ltx2",
    "auraflow",
    "z_image",
    "krea2",
    "hunyuan_video",
    "hunyuan_video15",
)


def _fused_classes() -> Iterator[type]:
    for family in _FAMILIES:
        try:
            module = import_module(f"{__name__}.{family}")
        except ImportError as error:
            if not str(error.name).startswith("diffusers"):
                raise
            continue
        yield from module.PROCESSORS


FUSED: dict[type, type] = {fused.__bases__[0]: fused for fused in _fused_classes()}
