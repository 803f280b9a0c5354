"""Which NVIDIA card a process is on, or emulates. This file needs no Triton.

With ATTNPROC_AS_CARD=sm86, it chooses, compiles and fits shared memory as that card would, and the driver assembles
that PTX for the newer card that it has. This runs the older card's instructions, but not at the older card's rates.
"""

import functools
import os
from typing import Any, NamedTuple

import torch

VARIABLE = "ATTNPROC_AS_CARD"


class Generation(NamedTuple):
    architecture: int
    shared_memory: int  # of one block

    def __str__(self) -> str:
        return f"sm{self.architecture}"


GENERATIONS = {
    str(generation): generation
    for generation in (
        Generation(75, 64 * 1024),
        Generation(80, 163 * 1024),
        Generation(86, 99 * 1024),
        Generation(89, 99 * 1024),
    )
}


class CannotEmulate(ValueError):
    """The card at hand cannot emulate the one that was asked for."""


@functools.cache
def emulated(device: torch.device) -> Generation | None:
    """The older card that this one emulates, if any."""
    if not (typed := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (wanted := GENERATIONS.get(typed.lower().replace("_", ""))):
        raise CannotEmulate(f"{VARIABLE} must be one of {', '.join(GENERATIONS)}, not {typed!r}")
    if device.type != "cuda" or torch.version.hip:
        raise CannotEmulate(f"{VARIABLE}={wanted} needs an NVIDIA GPU")
    gpu: Any = torch.cuda.get_device_properties(device)
    own = Generation(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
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
