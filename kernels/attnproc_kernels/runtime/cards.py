"""Which NVIDIA card a process is on, or emulates. This file needs no Triton.

With ATTNPROC_AS_CARD=sm86, it chooses, compiles and fits shared memory as that card would, and the driver assembles
that PTX for the newer card that it has. This runs the older card's instructions, but not at the older card's rates.
ATTNPROC_AS_CARD=rtx3090 is sm86 as a GeForce card, which `slowing` also gives that card's tensor rate and occupancy.
"""

import functools
import os
import re
from typing import Any, NamedTuple

import torch

VARIABLE = "ATTNPROC_AS_CARD"


class Generation(NamedTuple):
    architecture: int
    shared_memory: int  # of one block
    geforce: str = ""  # the model, if it is one

    def __str__(self) -> str:
        return self.geforce or f"sm{self.architecture}"


GENERATIONS = {
    str(generation): generation
    for generation in (
        Generation(75, 64 * 1024),
        Generation(80, 163 * 1024),
        Generation(86, 99 * 1024),
        Generation(89, 99 * 1024),
        Generation(86, 99 * 1024, "rtx3090"),
    )
}


class CannotEmulate(ValueError):
    """The card at hand cannot emulate the one that was asked for."""


@functools.cache
def emulated(device: torch.device) -> Generation | None:
    """The older card that this one emulates, if any."""
    if not (typed := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (wanted := GENERATIONS.get(re.sub("[_ ]", "", typed.lower()))):
        raise CannotEmulate(f"{VARIABLE} must be one of {', '.join(GENERATIONS)}, not {typed!r}")
    if device.type != "cuda" or torch.version.hip:
        raise CannotEmulate(f"{VARIABLE}={wanted} needs an NVIDIA GPU")
    gpu: Any = torch.cuda.get_device_properties(device)
    own = Generation(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
    if wanted.geforce and own.architecture != 90:
        raise CannotEmulate(f"{VARIABLE}={wanted} needs an H100 or an H200 to slow down, and {gpu.name} is {own}")
    if own.architecture < wanted.architecture or own.shared_memory < wanted.shared_memory:
        raise CannotEmulate(
            f"{VARIABLE}={wanted} needs that card or a newer one, with {wanted.shared_memory // 1024} KB of shared "
            f"memory or more, and {gpu.name} is {own} with {own.shared_memory // 1024} KB"
        )
    return None if own == wanted else wanted


def architecture(device: torch.device) -> int | None:
    """86 for compute capability 8.6. None for anything but an NVIDIA GPU."""
    if device.type != "cuda":
        return None
    if generation := emulated(device):
        return generation.architecture
    if torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_slowed(device: torch.device) -> bool:
    """Whether our kernels run at an emulated card's tensor rate. Nobody else's do, so they cannot be compared."""
    return bool((generation := emulated(device)) and generation.geforce)


def is_geforce(device: torch.device) -> bool:
    """From the RTX 30 on. Their tensor cores accumulate in float32 at half the rate of the same chip in an A10."""
    if (architecture(device) or 0) < 86:
        return False
    return is_slowed(device) if emulated(device) else "GeForce" in torch.cuda.get_device_properties(device).name
