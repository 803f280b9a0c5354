"""What a user can choose. Each public function makes one `Settings` of its keywords, and only that travels inward."""

from numbers import Real
from typing import Any, NamedTuple

BACKEND_NAMES = ("auto", "fastest", "hopper", "mma", "triton", "torch", "chunked")


class Settings(NamedTuple):
    """A tuple, because every call makes one and hashes it.

    Pickles hold it by position, so a new field goes last and has a default.
    """

    backend: str = "auto"
    tolerance: float = 0.0

    def checked(self) -> "Settings":
        if self.backend not in BACKEND_NAMES:
            raise ValueError(f"backend must be one of {', '.join(map(repr, BACKEND_NAMES))}, not {self.backend!r}")
        if not isinstance(self.tolerance, float | int | Real):
            raise TypeError(f"tolerance must be a number, such as 0.05, not {self.tolerance!r}")
        if not 0 <= self.tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, such as 0.05 for 5%, not {self.tolerance}")
        return Settings(self.backend, float(self.tolerance))

    def in_layer(self, layer: Any) -> "Settings":
        """A layer in training mode is exact, even under no_grad: reentrant checkpointing runs its first pass there."""
        return Settings(self.backend) if self.tolerance and layer.training else self
