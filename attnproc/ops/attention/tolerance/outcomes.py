"""The hook through which `measure` learns what each plan did."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

listener: ContextVar[Callable[[Tensor], None] | None] = ContextVar("attnproc_listener", default=None)
"""After each planned call it gets [batch, heads, (share of tiles kept, estimated error)], still on the GPU."""
