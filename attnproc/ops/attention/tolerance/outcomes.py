"""Where a plan says what it did, if anyone asks."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

listener: ContextVar[Callable[[Tensor], None] | None] = ContextVar("attnproc_listener", default=None)
"""Is given [batch, heads, (share of tiles kept, estimated error)], still on the GPU, after each planned call."""
