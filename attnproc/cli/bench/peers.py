"""Other projects' attention kernels, which are measured where the user has installed them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

from attnproc.cli.common import one_line
from attnproc.cli.shapes import Inputs
from attnproc_kernels.runtime import cards


class Absent(Exception):
    """The peer is not installed, or not in working order."""


@dataclass(frozen=True)
class Peer:
    title: str
    distribution: str
    module: str
    function: str  # takes q, k and v, and returns the output
    options: dict[str, Any] = field(default_factory=dict)
    heads_first: bool = False  # whether it prefers [batch, heads, tokens, dim] to our [batch, tokens, heads, dim]
    has_backward: bool = True
    capturable: bool = True

    def load(self) -> Callable[..., Any]:
        try:
            return partial(getattr(importlib.import_module(self.module), self.function), **self.options)
        except Exception as error:  # An extension that was built for another torch fails in many ways.
            if isinstance(error, ModuleNotFoundError) and error.name == self.module:
                raise Absent(f"{self.title} is not installed (no module named {self.module})") from error
            raise Absent(f"{self.title} does not load ({one_line(error)})") from error

    def version(self) -> str:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:  # as when it is imported from a checkout
            return "unknown version"

    def refusal(self, inputs: Inputs, backward: bool) -> str | None:
        """What the peer would not say itself. Its head dims and dtypes depend on its build, so they are left to it."""
        if backward and not self.has_backward:
            return f"{self.title} has no backward pass"
        if inputs.mask is not None:
            return f"{self.title} takes no mask"
        if card := cards.emulated(inputs.q.device):
            return f"{self.title} would run this card's kernels, and not those of {card}"
        return None


_FA3 = Peer("FlashAttention-3", "flash_attn_3", "flash_attn_interface", "flash_attn_func")

PEERS = {
    "fa3": _FA3,
    "fa3-deterministic": replace(_FA3, options={"deterministic": True}),
    "sage": Peer(
        "SageAttention",
        "sageattention",
        "sageattention",
        "sageattn",  # which quantises q, k and v in every call
        {"tensor_layout": "HND"},
        heads_first=True,
        has_backward=False,
        # It launches on the default stream, so a CUDA graph would hold some of its quantisation and no attention.
        capturable=False,
    ),
}
