"""Block-sparse lists: the keys that each tile of queries visits, for a forward kernel that skips the others.

A list names spans of keys, from the last to the first. It always starts with the span in which the keys end, so only a
main loop's first step can be ragged. A span is a power of two, and a whole number of any kernel's key tiles.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnproc_kernels.attention.problem import MOST_SPANS
from attnproc_kernels.runtime.launch import Pointer

LISTS = Pointer(torch.int32)
_COUNT, _KEYS, _SPAN, _HEADER = map(tl.constexpr, range(4))
LIST_LENGTH = tl.constexpr(_HEADER + MOST_SPANS)


class BlockList(NamedTuple):
    spans: tl.tensor  # a pointer
    keys: tl.tensor  # where they end
    steps: tl.tensor
    unused: tl.tensor  # tiles of the first span that lie past the end
    bits: tl.tensor  # a span is 2^bits tiles


@triton.jit
def write(lists, index, is_visited, keys, span):
    lists += index.to(tl.int64) * LIST_LENGTH
    flags = is_visited.to(tl.int32)
    count = tl.sum(flags)
    tl.store(lists + _HEADER + count - tl.cumsum(flags, 0), tl.arange(0, flags.shape[0]), is_visited)
    tl.store(lists + _COUNT, count)
    tl.store(lists + _KEYS, keys)
    tl.store(lists + _SPAN, span)


@triton.jit
def read(lists, index, TILE_N: tl.constexpr):
    lists += index.to(tl.int64) * LIST_LENGTH
    keys, tiles_a_span = tl.load(lists + _KEYS), tl.load(lists + _SPAN) // TILE_N
    unused = -tl.cdiv(keys, TILE_N) & (tiles_a_span - 1)
    bits = (tiles_a_span.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return BlockList(lists + _HEADER, keys, tl.load(lists + _COUNT) * tiles_a_span - unused, unused, bits)


@triton.jit
def first_key(listed, step, TILE_N: tl.constexpr):
    """Past its last step a list stays there, so a kernel may fetch ahead."""
    step = tl.minimum(step, listed.steps - 1) + listed.unused
    span = tl.load(listed.spans + (step >> listed.bits))
    return ((span << listed.bits) + (~step & ((1 << listed.bits) - 1))) * TILE_N
