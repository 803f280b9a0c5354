"""What the subcommands share: argument types, error reporting and a description of the machine."""

import argparse
import importlib
import math
import platform
from collections.abc import Callable

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class UsageError(Exception):
    """Something that the user can put right. It is shown as one message, with no traceback."""


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An argparse type."""

    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return kind(text)

    return number


def one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def half_dtype(device: torch.device, wanted: torch.dtype) -> torch.dtype:
    """What a model meant for `wanted` runs in here: float16 on a GPU that has no bfloat16, float32 elsewhere."""
    if device.type != "cuda":
        return torch.float32
    return wanted if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def hardware(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device.type.upper()} ({platform.machine()})"
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
    return f"{card.name} ({architecture}, {card.total_memory / 2**30:.0f} GiB)"


def versions() -> dict[str, str]:
    """Whatever decides which kernels run and how fast."""
    found = {"python": platform.python_version()}
    for name in ("torch", "triton", "diffusers", "transformers"):
        # Asked of the module, because Triton's distribution has another name on ROCm and on Windows.
        try:
            found[name] = str(importlib.import_module(name).__version__)
        except ImportError:
            found[name] = "absent"
    if torch.cuda.is_available():
        if torch.version.hip:
            found["rocm"] = torch.version.hip
        else:
            found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found
