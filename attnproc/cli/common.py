"""What the subcommands share: argument types, error reporting and a description of the machine."""

import argparse
import contextlib
import importlib
import math
import platform
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnproc.ops.attention.torch_kernels import stock_kernels
from attnproc.settings import Settings
from attnproc_kernels.runtime import cards

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class UsageError(Exception):
    """Something that the user can put right. It is shown as one message, with no traceback."""


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An argparse type."""

    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return kind(text)

    return number


def tolerance(text: str) -> float:
    """An argparse type. It takes 5% as well as 0.05."""
    try:
        number = float(text.strip()[:-1]) / 100 if text.strip().endswith("%") else float(text)
        return Settings(tolerance=number).checked().tolerance
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, such as 0.05 or 5%, not {text}") from None


def one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def half_dtype(device: torch.device, wanted: torch.dtype) -> torch.dtype:
    """What a model meant for `wanted` runs in here: float16 on a GPU that has no bfloat16, float32 elsewhere."""
    if device.type != "cuda":
        return torch.float32
    return wanted if (cards.architecture(device) or 80) >= 80 else torch.float16


def as_stock_would(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Where the card emulates an older one, SDPA has only that one's kernels."""
    if not cards.emulated(device):
        return contextlib.nullcontext()
    return sdpa_kernel([*(SDPA_BACKENDS[name] for name in stock_kernels(device)), SDPBackend.MATH])


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def hardware(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device.type.upper()} ({platform.machine()})"
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
    # Stored results hold these words, and resume only on the same `hardware`.
    role = f" as a stand-in for {generation}" if (generation := cards.emulated(device)) else ""
    return f"{card.name} ({architecture}, {card.total_memory / 2**30:.0f} GiB){role}"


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
            found |= {"cuda": str(torch.version.cuda), "cudnn": _cudnn_version()}
    return found


def _cudnn_version() -> str:
    try:
        return str(torch.backends.cudnn.version())
    except RuntimeError:  # As on a card that is older than this cuDNN admits.
        return "unusable"
