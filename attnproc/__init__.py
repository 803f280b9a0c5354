"""Fast, exact attention for diffusers and transformers: `attnproc.patch(pipe)`."""

from attnproc import dispatch, extensions
from attnproc.measuring import measure
from attnproc.ops.attention.function import attention, explain
from attnproc.ops.attention.sdpa import scaled_dot_product_attention
from attnproc.ops.prologue import operator as _  # noqa: F401  An exported program needs it registered before it loads.
from attnproc.patching import patch, unpatch
from attnproc.processors import EffAttnProcessor

__version__ = "0.1.0"
__all__ = [
    "EffAttnProcessor",
    "attention",
    "dispatch",
    "explain",
    "measure",
    "patch",
    "scaled_dot_product_attention",
    "unpatch",
]

extensions.install()
