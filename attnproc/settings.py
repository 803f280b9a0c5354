"""What a user can choose. Each public function makes one `Settings` of its keywords, and only that travels inward."""

from typing import NamedTuple

BACKEND_NAMES = ("auto", "fastest", "hopper", "mma", "triton", "torch", "chunked")


class Settings(NamedTuple):
    """A tuple, because every call makes one and hashes it.

    Pickles hold it by position, so a new field goes last and has a default.
    """

    backend: str = "auto"

    def checked(self) -> "Settings":
        if self.backend not in BACKEND_NAMES:
            raise ValueError(f"backend must be one of {', '.join(map(repr, BACKEND_NAMES))}, not {self.backend!r}")
        return self
