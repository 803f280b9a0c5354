"""Choose the `panels` of a call: within the workspace, in whole waves of the card, and no larger than helps."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnproc_kernels.attention.common import panels, schedule
from attnproc_kernels.attention.common.params import Panel, Params
from attnproc_kernels.attention.problem import Problem

_GRAIN = panels.GRAIN.value
_MOST_SCORES = 2**30  # The kernels index dS in 32 bits.
_WAVES = (1 / 16, 1 / 4, 1 / 2, 1, 2, 3, 4, 6, 8)
# Costs are in multiply-adds. To read a score or to write one takes as long as so many.
_MEMORY_COST = 80
# To start and end a program takes as long as to stream so many tokens. So does a launch, for a whole wave.
_START_COST = 128


class Grid(NamedTuple):
    """What the choice depends on, of the card and of the kernel that makes dK and dV."""

    tile_m: int
    tile_n: int
    slots: int  # the tiles of keys that the card works on at once
    multiprocessors: int
    stores_p: bool = False  # and leaves dK and dV to plain products, which have no splits
    float16_accumulation: bool = False


class Workspace(NamedTuple):
    """In elements, and 0 for a buffer that is not needed."""

    scores: int  # of dS, and as many of P if that is stored
    dq_sums: int
    dk_sums: int
    dv_sums: int
    d_mask_sums: int
    offsets: int  # Only float16 accumulation needs these, and only in bfloat16 the copies.
    copies: tuple[int, int, int]  # of q, dO and k, each head's with a row of scales

    @classmethod
    def of(cls, params: Params, problem: Problem, grid: Grid) -> "Workspace":
        (kv_heads, keys, queries), group, bias = params.panel, params.heads // params.kv_heads, params.mask_shape
        uncarried = min(keys, params.queries) * problem.causal
        carried_queries = kv_heads * group * (params.queries - uncarried) if keys < params.keys else 0
        carried_keys = params.splits * kv_heads * keys if queries < params.queries or params.splits > 1 else 0
        scores = kv_heads * group * (keys + -keys % 4 if keys < _GRAIN else _rounded_up(keys)) * _rounded_up(queries)
        divides_a_sum = kv_heads % _heads_sharing_a_bias(params) or (bias.queries == 1 and queries < params.queries)
        carried_biases = math.prod(bias) * params.keys if problem.mask_grad and divides_a_sum else 0
        sums = carried_queries * problem.dim, carried_keys * problem.dim, carried_keys * problem.v_dim, carried_biases
        offsets = kv_heads * group * _rounded_up(queries) * grid.float16_accumulation
        copied = kv_heads * (grid.float16_accumulation and problem.dtype == torch.bfloat16)
        query_rows, key_rows = copied * group * (1 + queries), copied * (1 + keys)
        copies = query_rows * problem.dim, query_rows * problem.v_dim, key_rows * problem.dim
        return cls(scores, *sums, offsets, copies)

    def bytes(self, problem: Problem, grid: Grid) -> int:
        scores, *sums, copies = self
        return scores * problem.dtype.itemsize * (1 + grid.stores_p) + 4 * sum(sums) + 2 * sum(copies)


def choose(params: Params, problem: Problem, grid: Grid, workspace: int) -> Params:
    """`params`, with its panel and splits. A `workspace` of 0 gives the smallest panels."""
    smallest = params._replace(panel=Panel(1, min(params.keys, _GRAIN), min(params.queries, _GRAIN)))
    if not workspace:
        return smallest

    def size(candidate: Params) -> int:
        return Workspace.of(candidate, problem, grid).bytes(problem, grid)

    if size(whole := _with_splits(params, grid)) <= workspace // 4:
        return whole
    # A float32 dQ is allowed beside the workspace, and the deltas are taken from it.
    room = workspace + 4 * params.batch * params.heads * params.queries * (problem.dim - 1)
    if not (costs := {each: _cost(each, problem, grid) for each in _candidates(params, problem, grid, room)}):
        sharing = smallest.panel._replace(kv_heads=_heads_sharing_a_bias(params))
        return min(smallest, smallest._replace(panel=sharing), key=size)
    least = min(costs.values())
    return min((each for each, cost in costs.items() if cost <= 1.02 * least), key=size)


def origins(params: Params) -> Iterator[panels.Origin]:
    starts = (range(0, length, side) for length, side in zip(_whole(params), params.panel, strict=True))
    for kv_head, key, query in itertools.product(*starts):
        yield panels.Origin(kv_head, key // _GRAIN, query // _GRAIN)


def _whole(params: Params) -> Panel:
    return Panel(params.batch * params.kv_heads, params.keys, params.queries)


def _heads_sharing_a_bias(params: Params) -> int:
    """A panel of so many key heads, or a multiple, sums a broadcast bias's gradient with no float32 copy of it."""
    if params.mask_shape.batch < params.batch:
        return _whole(params).kv_heads
    return params.kv_heads if params.mask_shape.heads < params.heads else 1


def _rounded_up(tokens: int) -> int:
    return -(-tokens // _GRAIN) * _GRAIN


def _with_splits(params: Params, grid: Grid) -> Params:
    if grid.stores_p or params.panel[:2] != _whole(params)[:2]:
        return params
    return params._replace(splits=schedule.count_splits(params.n_tiles, params.panel.queries, grid.tile_m, grid.slots))


def _candidates(params: Params, problem: Problem, grid: Grid, room: int) -> Iterator[Params]:
    """Heads and keys that make some number of waves, each with as many queries as then fit."""
    all_heads, tiles_a_head = _whole(params).kv_heads, math.ceil(params.keys / grid.tile_n)
    tiles = [int(waves * grid.slots) for waves in _WAVES]
    whole_heads = [count // tiles_a_head for count in tiles] + [-(-all_heads >> halvings) for halvings in range(8)]
    sides = {(min(max(heads, 1), all_heads), params.keys) for heads in whole_heads}
    sharing = _heads_sharing_a_bias(params) if problem.mask_grad else 1
    # Under a causal mask many heads with few keys each make tiles of more even lengths.
    for heads, count in itertools.product((1, 2, 3, 4, 6, 8, 12, sharing, *(16, 24, 32) * problem.causal), tiles):
        sides.add((min(heads, all_heads), min(max(count // heads * grid.tile_n // _GRAIN, 1) * _GRAIN, params.keys)))

    def fits(candidate: Params) -> bool:
        needed = Workspace.of(candidate, problem, grid)
        return needed.bytes(problem, grid) <= room and needed.scores <= _MOST_SCORES

    for heads, keys in sorted(sides):
        cuts, queries = 1, params.queries
        while not fits(candidate := _with_splits(params._replace(panel=Panel(heads, keys, queries)), grid)):
            if queries <= _GRAIN:
                break
            cuts += cuts // 8 + 1
            queries = _rounded_up(math.ceil(params.queries / cuts))
        else:
            yield candidate


def _cost(params: Params, problem: Problem, grid: Grid) -> float:
    group, needed, total = params.heads // params.kv_heads, Workspace.of(params, problem, grid), 0.0
    # The shares of the panels that the diagonal of a causal mask halves, and that are whole. The rest are empty.
    across, down = params.keys / params.panel.keys, params.queries / params.panel.queries
    corners = min(params.keys, params.queries) / math.lcm(params.panel.keys, params.panel.queries)
    halved = min((across + down - max(corners, 1)) / (across * down), 1) * problem.causal
    whole = (1 - halved) / 2 if problem.causal else 1

    def waves(programs: int, slots: int, held: int, streamed: int) -> float:
        """In a halved panel the card runs empty for about half as long as the longest program takes."""
        longest = (1 + min(held / streamed, 1)) / 2
        return whole * math.ceil(programs / slots) + halved * max(longest, (programs / slots + longest) / 2)

    # Along each axis: (size, count) of the whole panels, and of the rest.
    cuts = [((side, end // side), (end % side, 1)) for side, end in zip(params.panel, _whole(params), strict=True)]
    for (heads, a), (keys, b), (queries, c) in itertools.product(*cuts):
        if not (heads and keys and queries):
            continue
        count = waves(heads * math.ceil(keys / grid.tile_n) * params.splits, grid.slots, keys, queries)
        streamed = count * (group * queries / params.splits + _START_COST) + _START_COST
        main = streamed * grid.slots * grid.tile_n * 2 * (problem.dim + problem.v_dim)
        slots = 2 * grid.multiprocessors  # It takes two programs on each to keep the memory busy.
        count = waves(heads * group * math.ceil(queries / _GRAIN), slots, queries, keys)
        dq = (count * (keys + _START_COST) + _START_COST) * slots * _GRAIN * max(problem.dim, _MEMORY_COST)
        carried = needed.dk_sums + needed.dv_sums + needed.dq_sums * queries / params.queries
        if needed.d_mask_sums:
            carried += needed.scores
        total += a * b * c * (main + dq + 4 * (whole + halved) * carried * _MEMORY_COST)
    return total
