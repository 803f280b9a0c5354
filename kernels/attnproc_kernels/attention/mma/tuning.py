"""The mma kernels' tiles, which `python -m benchmarks.search_tiles` searches. Nothing here needs Gluon."""

from typing import Literal, NamedTuple

import torch

from attnproc_kernels.attention.problem import Problem

Kernel = Literal["forward", "backward", "dq"]
Accumulation = Literal["float32", "float16"]


class Tiles(NamedTuple):
    held: int  # the tokens that a block holds: queries, or keys in "backward"
    streamed: int  # the other side's tokens in one step, between two barriers
    subtile: int  # of those, the ones in one product. Fewer need fewer registers.
    warps: int
    resident: int  # how many of the held pieces stay in registers
    stages: int = 2  # of copies in flight. Turing has no such copies.


Table = dict[str, dict[int, Tiles]]
"""By `purpose`, then by the widest head that an entry serves."""

# Timed on Hopper cards that emulated sm86 and sm75: the forward tiles by a whole search, and the others among a few.
# Where the fastest tiles would fail the compile matrix by spilling, the next ones stand here.
AMPERE: Table = {
    "forward, float16": {
        48: Tiles(128, 32, 16, 4, 2),
        64: Tiles(128, 64, 32, 4, 1),
        80: Tiles(128, 64, 32, 4, 2),
        128: Tiles(128, 32, 16, 4, 2),
        160: Tiles(64, 16, 16, 4, 3),
        256: Tiles(64, 16, 16, 4, 4),
    },
    "forward, bfloat16": {
        48: Tiles(128, 64, 16, 4, 1),
        64: Tiles(128, 64, 64, 4, 1),
        80: Tiles(128, 32, 32, 4, 2),
        128: Tiles(128, 32, 32, 4, 1),
        160: Tiles(128, 16, 16, 4, 1),
        256: Tiles(64, 16, 16, 4, 4),
    },
    "dq": {
        48: Tiles(128, 32, 16, 4, 0, 4),
        64: Tiles(128, 32, 16, 4, 0, 4),
        80: Tiles(128, 32, 16, 4, 0, 4),
        128: Tiles(128, 32, 16, 4, 0, 3),
        160: Tiles(128, 32, 16, 8, 0, 3),
    },
    "backward": {
        48: Tiles(128, 64, 16, 4, 4),
        64: Tiles(128, 32, 32, 4, 0),
        80: Tiles(64, 64, 16, 4, 3),
        128: Tiles(64, 32, 16, 4, 3),
        160: Tiles(128, 16, 16, 8, 2),
    },
    "forward, few keys": {
        48: Tiles(64, 16, 16, 4, 2),
        64: Tiles(64, 16, 16, 4, 1),
        80: Tiles(64, 32, 32, 4, 2),
        128: Tiles(64, 16, 16, 4, 2),
        160: Tiles(64, 16, 16, 4, 3),
        256: Tiles(64, 16, 16, 4, 4),
    },
    "dq, few keys": {
        48: Tiles(64, 16, 16, 4, 0, 4),
        64: Tiles(64, 16, 16, 4, 0, 4),
        80: Tiles(64, 16, 16, 4, 0, 4),
        128: Tiles(64, 16, 16, 4, 0, 4),
        160: Tiles(64, 16, 16, 4, 0, 4),
    },
    "backward, few keys": {
        48: Tiles(32, 32, 16, 2, 4),
        64: Tiles(32, 32, 32, 2, 2),
        80: Tiles(32, 32, 16, 2, 4),
        128: Tiles(32, 16, 16, 2, 3),
        160: Tiles(32, 16, 16, 2, 1),
    },
}
TURING: Table = {
    "forward, float16": {
        48: Tiles(128, 32, 16, 4, 2),
        64: Tiles(128, 32, 16, 4, 1),
        80: Tiles(128, 32, 16, 4, 1),
        128: Tiles(128, 16, 16, 4, 1),
        160: Tiles(64, 32, 16, 4, 3),
    },
    "dq": {
        48: Tiles(128, 64, 16, 4, 0),
        64: Tiles(128, 64, 16, 4, 0),
        80: Tiles(128, 64, 16, 4, 0),
        128: Tiles(128, 32, 16, 4, 0),
        160: Tiles(128, 32, 16, 8, 0),
    },
    "backward": {
        48: Tiles(128, 32, 16, 4, 4),
        64: Tiles(128, 64, 16, 8, 2),
        80: Tiles(128, 32, 16, 8, 4),
        128: Tiles(128, 16, 16, 8, 3),
        160: Tiles(128, 16, 16, 8, 2),
    },
    "forward, few keys": {
        48: Tiles(128, 16, 16, 4, 2),
        64: Tiles(64, 16, 16, 4, 1),
        80: Tiles(64, 32, 16, 4, 2),
        128: Tiles(64, 16, 16, 4, 2),
        160: Tiles(64, 16, 16, 4, 3),
    },
    "dq, few keys": {
        48: Tiles(64, 16, 16, 4, 0),
        64: Tiles(64, 16, 16, 4, 0),
        80: Tiles(64, 16, 16, 4, 0),
        128: Tiles(64, 16, 16, 4, 0),
        160: Tiles(64, 16, 16, 4, 0),
    },
    "backward, few keys": {
        48: Tiles(32, 32, 16, 2, 4),
        64: Tiles(32, 32, 16, 2, 2),
        80: Tiles(32, 32, 16, 2, 4),
        128: Tiles(32, 16, 16, 2, 2),
        160: Tiles(64, 16, 16, 4, 0),
    },
}

# For float16 accumulation, searched at an emulated RTX 3090's tensor rate. A subtile is what shares a weight.
GEFORCE: Table = {
    "forward, float16": {
        48: Tiles(128, 32, 32, 4, 2),
        64: Tiles(64, 64, 64, 4, 1),  # Tiles of 128 can be a little faster, but lose an eighth in SDXL's last wave.
        80: Tiles(64, 64, 64, 4, 2),
        128: Tiles(64, 64, 64, 4, 2, 1),
    },
    "forward, bfloat16": {
        48: Tiles(128, 64, 64, 4, 0),
        64: Tiles(128, 64, 64, 4, 0),
        80: Tiles(128, 64, 64, 4, 2),
        128: Tiles(64, 64, 64, 4, 2, 1),
    },
    "backward, float16": {
        48: Tiles(64, 32, 32, 4, 0),
        64: Tiles(64, 32, 32, 4, 1),
        80: Tiles(64, 32, 32, 4, 2),
        128: Tiles(64, 16, 16, 4, 2),
    },
    "backward, bfloat16": {
        48: Tiles(64, 64, 64, 4, 0, 1),
        64: Tiles(64, 64, 64, 4, 0, 1),
        80: Tiles(128, 64, 64, 8, 0, 1),
        128: Tiles(128, 32, 32, 8, 0, 1),
    },
    "dq, bfloat16": {
        48: Tiles(128, 64, 64, 4, 0),
        64: Tiles(64, 64, 64, 4, 0, 3),
        80: Tiles(128, 64, 64, 4, 0, 1),
        128: Tiles(128, 64, 64, 4, 0, 1),
    },
}

# The forward pass on 8-bit q and k, by head dim. All of q then fits the registers.
INT8 = {
    "float32": {64: Tiles(128, 64, 32, 4, 1), 128: Tiles(128, 32, 32, 4, 2)},
    "float16": {64: Tiles(128, 64, 64, 4, 1), 128: Tiles(64, 64, 64, 4, 2)},
}

TABLES = {75: TURING, 80: AMPERE, 86: AMPERE, 89: AMPERE, 120: AMPERE}

# Of queries and of keys. At an RTX 3090's rates, converting a tensor takes what the products with 500 tokens save.
TOKENS_FOR_FLOAT16 = 1024


def widest(kernel: Kernel, architecture: int | None, accumulation: Accumulation = "float32") -> int:
    """The largest head dim. Turing has no other kernels to take the backward pass of a wide one."""
    if accumulation == "float16":  # A wider head leaves the chains no registers, and spills take the gain.
        return 128
    return 256 if kernel == "forward" and architecture != 75 else 160


def gains_in_float16(problem: Problem, queries: int, keys: int) -> bool:
    if problem.causal and problem.dtype == torch.float16:  # Its error would pass 1.25 times SDPA's.
        return False
    is_long = not problem.few_keys and min(queries, keys) >= TOKENS_FOR_FLOAT16
    return is_long and not problem.dropout and max(problem.dim, problem.v_dim) <= widest("backward", None, "float16")


def accumulation_in(kernel: Kernel, problem: Problem, wanted: Accumulation) -> Accumulation:
    """Float16 results have too few bits to hide the rounding of two of the products.

    P V, when training  Beside a sink, a chain drops the same small terms for every query. That is within the output's
                        bound, but through delta the losses add up in the sink's dK, to several times SDPA's error.
    dQ                  A row of dS sums to zero, so what the keys have in common must cancel between the chains.
    """
    is_too_coarse = problem.dtype == torch.float16 and problem.training and kernel != "backward"
    return "float32" if is_too_coarse else wanted


def purpose(kernel: str, problem: Problem, accumulation: Accumulation) -> str:
    """Problems with one purpose run the same loop."""
    if problem.few_keys:
        return f"{kernel}, few keys"
    if kernel == "forward" or accumulation == "float16":
        return f"{kernel}, {'float16' if problem.dtype == torch.float16 else 'bfloat16'}"
    return kernel


def table(architecture: int, accumulation: Accumulation) -> Table:
    return GEFORCE if accumulation == "float16" else TABLES[architecture]


def tiles(kernel: str, problem: Problem, architecture: int, accumulation: Accumulation) -> Tiles:
    by_width = table(architecture, accumulation)[purpose(kernel, problem, accumulation)]
    width = min(width for width in by_width if width >= max(problem.dim, problem.v_dim))
    found = by_width[width]
    if (
        kernel == "forward"
        and accumulation == "float32"
        and problem.training
        and problem.dtype == torch.bfloat16
        and found.streamed > 16
        and found.streamed * width >= 4096
    ):
        # The row sums for the statistics take the registers that so large a step would need.
        return found._replace(streamed=found.streamed // 2, subtile=min(found.subtile, found.streamed // 2))
    return found
