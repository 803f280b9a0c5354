"""Tile sizes by architecture, dtype and head dim. Nothing is tuned on a user's machine, so the bits never vary."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from attnproc_kernels.attention.problem import SM90_MULTIPROCESSORS, Problem
from attnproc_kernels.runtime.launch import Card

_SMALLEST = 16  # The tensor cores take nothing smaller.

Kernel = Literal["forward", "split kv", "backward", "dq", "wide scores", "wide products", "bias"]


class Tiles(NamedTuple):
    """A program holds `held` tokens of one side, and takes those of the other `streamed` at a time."""

    held: int
    streamed: int
    warps: int
    stages: int
    channels: int = 0  # that a kernel takes at a time, if it does not hold whole heads


Table = dict[Kernel, dict[int, Tiles]]
"""By padded head dim."""

# For 16-bit types on an H100, where these serve what the Hopper kernels do not.
_SM90: Table = {
    "forward": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 64, 4, 2),
        512: Tiles(128, 32, 8, 2, 256),
    },
    "backward": {64: Tiles(64, 32, 4, 3), 128: Tiles(128, 32, 8, 3)},
    "dq": {64: Tiles(128, 64, 4, 4, 64), 128: Tiles(128, 64, 4, 3, 128)},
    "wide scores": dict.fromkeys((256, 512), Tiles(128, 64, 4, 4, 32)),
    "wide products": dict.fromkeys((256, 512), Tiles(128, 64, 4, 3, 128)),
}
# For a call that `is_small`.
_SM90_SMALL: Table = {
    "forward": {128: Tiles(64, 64, 4, 2), 512: Tiles(64, 32, 4, 3, 256)},
    "backward": {128: Tiles(64, 32, 4, 2)},
}
_SMALL_WIDE: dict[Kernel, Tiles] = {"wide scores": Tiles(64, 64, 4, 3, 64), "wide products": Tiles(64, 64, 4, 3, 64)}
_OTHERS: Table = {
    "forward": {
        64: Tiles(128, 64, 4, 2),
        128: Tiles(128, 32, 4, 2),
        256: Tiles(64, 32, 4, 2),
        512: Tiles(32, 16, 4, 2),
    },
    "backward": {64: Tiles(64, 32, 4, 2), 128: Tiles(64, 32, 4, 2)},
    "dq": {64: Tiles(128, 32, 4, 4, 64), 128: Tiles(128, 32, 4, 3, 128)},
    "wide scores": dict.fromkeys((256, 512), Tiles(128, 64, 4, 3, 32)),
    "wide products": dict.fromkeys((256, 512), Tiles(128, 32, 4, 3, 128)),
}
# float32 takes three products for each, and twice the room.
_FLOAT32: Table = {
    "forward": {64: Tiles(64, 32, 4, 2), 128: Tiles(32, 32, 4, 1), 256: Tiles(16, 16, 4, 1), 512: Tiles(16, 16, 8, 1)},
    "backward": {64: Tiles(64, 32, 4, 1), 128: Tiles(32, 32, 4, 1)},
    "dq": dict.fromkeys((64, 128), Tiles(128, 16, 4, 3, 64)),
    "wide scores": dict.fromkeys((256, 512), Tiles(64, 64, 8, 2, 16)),
    "wide products": dict.fromkeys((256, 512), Tiles(64, 16, 4, 2, 64)),
}
# Over a prompt's keys a program is bound by latency, so it is small, and many share a multiprocessor.
_FEW_KEYS = Tiles(64, 32, 4, 2)
# With few queries a step takes about a microsecond, whatever it holds. These are the bytes of K in one, which depend on
# whether the program has a multiprocessor to itself.
_STEP_BYTES, _STEP_BYTES_ALONE = 16 << 10, 32 << 10
_BIAS = Tiles(64, 64, 4, 1)
# The interpreter's time goes by the number of tiles. Unequal sides expose mixed-up indices.
_INTERPRETED = Tiles(128, 64, 4, 1, 128)


def padded(dim: int) -> int:
    return max(_SMALLEST, 1 << (dim - 1).bit_length())


def widths(dim: int, tiles: Tiles, dtype: torch.dtype) -> tuple[int, int]:
    """Of a head's two pieces. The second is 0 unless it saves 64 bytes a token or more."""
    half = padded(dim) // 2
    rest = padded(dim - half)
    # With 32 tokens held, two pieces take twice as long as one padded piece.
    return (half, rest) if (half - rest) * dtype.itemsize >= 64 and tiles.held >= 64 else (2 * half, 0)


def uses_mma_sync(tiles: Tiles, card: Card) -> bool:
    """The products that came with the H100 and the B200 read shared memory instead, but need 64 rows."""
    if card.target is None or card.target.backend != "cuda":
        return False
    return tiles.held < 64 or not 90 <= card.target.arch < 120


def packed_rows(q_shape: torch.Size, v_shape: torch.Size) -> int:
    """Of a tile for few queries, which holds those of a whole group of heads."""
    rows = q_shape[1] * q_shape[2] // v_shape[2]
    return 4 if rows <= 4 else 16 if rows <= 16 or max(q_shape[3], v_shape[3]) > 128 else 64


def split_kv_slots(shared_memory: int, card: Card) -> int:
    """The programs that it takes to keep the memory busy."""
    multiprocessors = SM90_MULTIPROCESSORS if card.target and card.target.arch == 90 else card.multiprocessors
    return multiprocessors * (2 if 2 * (shared_memory + 1024) <= card.shared_memory else 1)


def is_small(problem: Problem, q_shape: torch.Size, v_shape: torch.Size) -> bool:
    """Whether `_SM90` would make too few tiles for the card: of the queries, or in a wide head of the keys."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q_shape, v_shape
    if problem.few_queries:
        return batch * kv_heads <= SM90_MULTIPROCESSORS
    if (dim := max(problem.dim, problem.v_dim)) > 128:
        has_smaller_tiles = problem.training or dim > 256
        return has_smaller_tiles and 2 * batch * kv_heads * math.ceil(keys / 64) <= SM90_MULTIPROCESSORS
    return dim > 64 and not problem.few_keys and batch * heads * math.ceil(queries / 128) <= 2 * SM90_MULTIPROCESSORS


def candidates(kernel: Kernel, problem: Problem, card: Card, small: bool, rows: int = 0) -> Iterator[Tiles]:
    """The preferred tiles, then ever smaller ones for a card on which those do not fit."""
    tiles = _for_few_queries(problem, card, small, rows) if rows else _preferred(kernel, problem, card, small)
    on_amd = card.target is not None and card.target.backend == "hip"
    if on_amd and kernel == "backward" and problem.mask_by_query and problem.mask_dtype == torch.bool:
        # In the last step of a pipelined loop, Triton 3.9 asks shared memory for a tile of single bits, and fails.
        tiles = tiles._replace(stages=1)
    while True:
        yield tiles
        if tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.streamed > _SMALLEST and tiles.streamed >= tiles.held // 2:
            tiles = tiles._replace(streamed=tiles.streamed // 2)
        elif tiles.held > _SMALLEST:
            tiles = tiles._replace(held=tiles.held // 2)
        elif tiles.stages > 1:
            tiles = tiles._replace(stages=1)
        else:
            return


def _for_few_queries(problem: Problem, card: Card, small: bool, rows: int) -> Tiles:
    if card.target is None:
        return Tiles(max(rows, _SMALLEST), 64, 4, 1)
    token = max(64, padded(problem.dim), padded(problem.v_dim)) * problem.dtype.itemsize
    if card.target.arch == 75:  # With no tensor cores, each row of padding costs as much as a query.
        return Tiles(rows, 64 if rows == 4 and token <= 256 else 32, 4, 1)
    if problem.dtype == torch.float32:
        return Tiles(max(rows, _SMALLEST), 32, 4, 2)
    step = _STEP_BYTES_ALONE if small and card.target.arch == 90 and rows <= 16 else _STEP_BYTES
    # Outside Hopper, wide tiles leave room for a second program, whose softmax overlaps the first one's products.
    return Tiles(max(rows, _SMALLEST), min(step // token, 128 if rows <= 16 or card.target.arch == 90 else 64), 4, 3)


def _preferred(kernel: Kernel, problem: Problem, card: Card, small: bool) -> Tiles:
    width = max(64, padded(problem.dim), padded(problem.v_dim))
    if card.target is None:
        return _INTERPRETED
    if kernel == "bias":
        return _BIAS
    if problem.dtype == torch.float32:
        return _FLOAT32[kernel][width]
    if kernel in _SMALL_WIDE and (small or problem.few_keys):
        return _SMALL_WIDE[kernel]
    if problem.few_keys and width <= 256:
        return _FEW_KEYS._replace(channels=width)
    if card.target.arch != 90:
        return _OTHERS[kernel][width]
    needs_room_for_a_mask = width == 512 and problem.mask_by_query
    if (small or needs_room_for_a_mask) and width in _SM90_SMALL.get(kernel, {}):
        return _SM90_SMALL[kernel][width]
    return _SM90[kernel][width]
