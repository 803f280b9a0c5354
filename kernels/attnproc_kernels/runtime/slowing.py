"""Slow a Hopper card to a GeForce card's tensor rate, and limit it to that card's occupancy. Memory stays Hopper's.

A GeForce multiprocessor does 512 FLOP a clock with float32 accumulation, twice that with float16 accumulation, and four
times that in 8 bits. So each `mma.sync` is followed by products with zeros, which change no sum, until it takes that
long.
"""

import itertools
import re

FLOAT32_RATE = 512
"""In FLOP a clock and multiprocessor. `attnproc bench` checks that slowed code comes near it."""

# How many products each one becomes, in rotation, by the type of its accumulator.
_REPEATS = {"f32": (5,), "f16": (2, 3), "s32": (2, 3)}
_MMA = re.compile(
    r"(mma\.sync\.aligned\.m16n8k\d+\.row\.col\.(?:satfinite\.)?(\w+)\.\S+)\s*(\{.*?\}),\s*(\{.*?\})[^;]*;"
)
_BODY = re.compile(r"\.entry[^{]*\{")
# These are zero because grids have one axis. Zeros that the assembler can see through are made anew for most products,
# and those instructions would slow a kernel by another tenth.
_ZEROS = """
.reg .b32 zero0, zero1, lane;
mov.u32 zero0, %ctaid.y; mov.u32 zero1, %ctaid.z; mov.u32 lane, %laneid;
shfl.sync.idx.b32 zero0, zero0, lane, 31, -1; shfl.sync.idx.b32 zero1, zero1, lane, 31, -1;
"""
# The shared memory of a multiprocessor, and what the driver takes of it for each block.
_ON_GEFORCE, _ON_HOPPER, _RESERVED = 100 * 1024, 228 * 1024, 1024


def slowed(ptx: str) -> str:
    repeats = {kind: itertools.cycle(counts) for kind, counts in _REPEATS.items()}

    def pad(product: re.Match[str]) -> str:
        instruction, kind, acc, left = product.groups()
        idle = f"\n{instruction} {acc}, {left}, {{zero0, zero1}}, {acc};"
        return product[0] + idle * (next(repeats[kind]) - 1)

    return _BODY.sub(lambda body: body[0] + _ZEROS, _MMA.sub(pad, ptx), 1)


def crowded(shared_memory: int) -> int:
    """What a block must ask for, so that a multiprocessor holds as many of them as a GeForce card's would."""
    blocks = _ON_GEFORCE // (shared_memory + _RESERVED)
    return max(shared_memory, _ON_HOPPER // blocks - 2 * _RESERVED)
