"""The NVIDIA cards of this machine, and what must be installed before they can serve."""

import ctypes
import functools
import os
import re
import sys
from ctypes import byref, c_int, c_void_p

import torch

from attnproc_kernels.runtime import cards

_WHERE_TO_LOOK = "attnproc's docs/hardware.md says which build of torch to install."


def architectures() -> tuple[int, ...]:
    """Of each card, as in `cards.architecture`. Asking does not start CUDA, after which a process cannot fork."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ()
    if not torch.cuda.is_initialized():
        return _ask_nvml()
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return tuple(10 * major + minor for major, minor in capabilities)


@functools.cache
def _ask_nvml() -> tuple[int, ...]:
    """The driver's management library also lists cards that are hidden from CUDA. Its functions return a status."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return ()
    if nvml.nvmlInit_v2():
        return ()
    found = []
    count, card, major, minor = c_int(), c_void_p(), c_int(), c_int()
    nvml.nvmlDeviceGetCount_v2(byref(count))
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(card)):
            continue  # A container may list a card that it may not open.
        if not nvml.nvmlDeviceGetCudaComputeCapability(card, byref(major), byref(minor)):
            found.append(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return tuple(found)


def wrong_torch(device: torch.device) -> str | None:
    """Why this build of torch can run nothing on the machine's card. `device` is the best one that torch offers."""
    if device.type == "cpu" and not torch.backends.cuda.is_built() and architectures():
        return f"torch {torch.__version__} has no CUDA, so it cannot use this machine's NVIDIA card: {_WHERE_TO_LOOK}"
    if not (architecture := cards.architecture(device)) or cards.emulated(device):
        return None
    oldest = min(map(int, re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))), default=0)
    if architecture < oldest:
        return f"torch {torch.__version__} has no kernels for this card, which is sm{architecture}: {_WHERE_TO_LOOK}"
    return None
