"""Lists of the keys that each tile of queries visits, for a forward kernel that skips the others.

A list names spans of keys, from the last to the first. It always starts with the span in which the keys end, so only a
kernel's first turn can be ragged. A span is a power of two, and a whole number of any kernel's turns.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnproc_kernels.attention.problem import MOST_SPANS
from attnproc_kernels.runtime.launch import Pointer

LISTS = Pointer(torch.int32)
_COUNT, _KEYS, _SPAN, _HEADER = map(tl.constexpr, range(4))
LIST_LENGTH = tl.constexpr(_HEADER + MOST_SPANS)


class Walk(NamedTuple):
    spans: Any
    keys: Any  # where they end
    turns: Any
    unused: Any  # turns of the first span that lie past the end
    bits: Any  # a span is 2^bits turns


@triton.jit
def write(lists, tile, is_visited, keys, span):
    lists += tile.to(tl.int64) * LIST_LENGTH
    flags = is_visited.to(tl.int32)
    count = tl.sum(flags)
    tl.store(lists + _HEADER + count - tl.cumsum(flags, 0), tl.arange(0, flags.shape[0]), is_visited)
    tl.store(lists + _COUNT, count)
    tl.store(lists + _KEYS, keys)
    tl.store(lists + _SPAN, span)


@triton.jit
def read(lists, tile, COLUMNS: tl.constexpr):
    """For a kernel that takes COLUMNS keys a turn."""
    lists += tile.to(tl.int64) * LIST_LENGTH
    keys, turns_a_span = tl.load(lists + _KEYS), tl.load(lists + _SPAN) // COLUMNS
    unused = -tl.cdiv(keys, COLUMNS) & (turns_a_span - 1)
    bits = (turns_a_span.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return Walk(lists + _HEADER, keys, tl.load(lists + _COUNT) * turns_a_span - unused, unused, bits)


@triton.jit
def first_key(walk, turn, COLUMNS: tl.constexpr):
    """Past its last turn a walk stays there, so a kernel may fetch ahead."""
    turn = tl.minimum(turn, walk.turns - 1) + walk.unused
    span = tl.load(walk.spans + (turn >> walk.bits))
    return ((span << walk.bits) + (~turn & ((1 << walk.bits) - 1))) * COLUMNS
