"""How users hear that a slower path took over: once a cause."""

import threading
import warnings

_lock = threading.Lock()
_causes: set[str] = set()


class FallbackWarning(UserWarning):
    """A kernel cannot serve a call, and something slower does. The result is still right."""


def warn_once(cause: str, message: str) -> None:
    with _lock:
        if cause in _causes:
            return
        _causes.add(cause)
    warnings.warn(f"attnproc: {message}", FallbackWarning, stacklevel=2)


def forget() -> None:
    _causes.clear()
