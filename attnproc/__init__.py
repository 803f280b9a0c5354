"""Fast, exact attention for diffusers and transformers: `attnproc.patch(pipe)`."""

from attnproc import extensions
from attnproc.functional import attention, explain
from attnproc.patching import patch, unpatch
from attnproc.processors import EffAttnProcessor

__all__ = ["EffAttnProcessor", "attention", "explain", "patch", "unpatch"]

extensions.install()
