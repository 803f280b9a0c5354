"""Keeping a check and the program that it runs in out of each other's way. No global setting is changed for it."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from attnproc.runtime import torch_private
from attnproc_kernels.runtime import cuda_driver

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_thread = threading.local()


def is_checking() -> bool:
    """Whether this thread is inside `isolated`."""
    return getattr(_thread, "checking", False)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Free of the caller's autograd, autocast and modes, and harmless to a graph that another thread is capturing."""
    was_checking, _thread.checking = is_checking(), True
    try:
        with (
            torch_private.without_modes(),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autocast("cpu", enabled=False),
            _beside_captures() if device.type == "cuda" and not torch.version.hip else contextlib.nullcontext(),
        ):
            yield
    finally:
        _thread.checking = was_checking


def on_a_new_thread(work: Callable[[], object]) -> None:
    """For work that no tracer, transform or profiler of the caller's may see either. torch keeps those by thread."""

    def check() -> None:
        _thread.checking = True
        work()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(check).result()


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """By default CUDA ends every thread's capture when one thread allocates or waits, unless that thread opts out."""
    exchange = cuda_driver.library().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
