"""The names under which pickles from before `Settings` rebuild a patched layer. Each is given a backend's name."""

from typing import Any

from torch import nn

from attnproc.processors import switching
from attnproc.settings import Settings


def on_backend(processor: Any, backend: str) -> Any:
    return switching.counterpart(processor, Settings(backend))


def _blank_module(stock: type, backend: str) -> nn.Module:
    return switching.blank_module(stock, Settings(backend))
