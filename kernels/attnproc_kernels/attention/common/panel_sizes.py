"""Choose the `panels` of a call: within the workspace, in whole waves of the card, and no larger than helps."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from attnproc_kernels.attention.common import panels, split_q
from attnproc_kernels.attention.common.params import Panel, Params
from attnproc_kernels.attention.problem import Problem

_GRAIN = panels.GRAIN.value
_MOST_SCORES = 2**30  # The kernels index dS in 32 bits.
_WAVES = (1 / 16, 1 / 4, 1 / 2, 1, 2, 3, 4, 6, 8)
# What it costs to start and end a program, and a launch, in the tokens that take as long to stream.
_START_COST = 192
# The main loop makes four products, and dQ's one is bound by memory.
_DQ_COST = 0.3


class Grid(NamedTuple):
    """What the choice depends on, of the kernel that makes dK and dV."""

    tile_m: int
    tile_n: int
    slots: int  # the programs that the card runs at once
    stores_p: bool = False  # and leaves dK and dV to plain products, which have no splits


class Workspace(NamedTuple):
    """In elements, and 0 for a buffer that is not needed."""

    scores: int  # of dS, and as many of P if that is stored
    dq_sums: int
    dk_sums: int
    dv_sums: int

    @classmethod
    def of(cls, params: Params, problem: Problem) -> "Workspace":
        (kv_heads, keys, queries), group = params.panel, params.heads // params.kv_heads
        carried_queries = kv_heads * group * params.queries if keys < params.keys else 0
        carried_keys = params.splits * kv_heads * keys if queries < params.queries or params.splits > 1 else 0
        scores = kv_heads * group * _rounded_up(keys) * _rounded_up(queries)
        return cls(scores, carried_queries * problem.dim, carried_keys * problem.dim, carried_keys * problem.v_dim)

    def bytes(self, problem: Problem, grid: Grid) -> int:
        return self.scores * problem.dtype.itemsize * (1 + grid.stores_p) + 4 * sum(self[1:])


def choose(params: Params, problem: Problem, grid: Grid, multiprocessors: int, workspace: int) -> Params:
    """`params`, with its panel and splits. A `workspace` of 0 gives the smallest panels."""
    smallest = params._replace(panel=Panel(1, min(params.keys, _GRAIN), min(params.queries, _GRAIN)))
    if not workspace:
        return smallest

    def size(candidate: Params) -> int:
        return Workspace.of(candidate, problem).bytes(problem, grid)

    if size(whole := _with_splits(params, grid)) <= workspace // 4:
        return whole
    # A float32 dQ is allowed beside the workspace, and the deltas are taken from it.
    room = workspace + 4 * params.batch * params.heads * params.queries * (problem.dim - 1)
    costs = {each: _cost(each, grid, multiprocessors) for each in _candidates(params, problem, grid, room)}
    least = min(costs.values(), default=0)
    return min((each for each, cost in costs.items() if cost <= 1.02 * least), key=size, default=smallest)


def origins(params: Params) -> Iterator[panels.Origin]:
    kv_heads, keys, queries = params.panel
    for kv_head, key, query in itertools.product(
        range(0, params.batch * params.kv_heads, kv_heads), range(0, params.keys, keys), range(0, params.queries, queries)
    ):
        yield panels.Origin(kv_head, key // _GRAIN, query // _GRAIN)


def _rounded_up(tokens: int) -> int:
    return -(-tokens // _GRAIN) * _GRAIN


def _with_splits(params: Params, grid: Grid) -> Params:
    if grid.stores_p or params.panel[:2] != (params.batch * params.kv_heads, params.keys):
        return params
    return params._replace(splits=split_q.count(params.n_tiles, params.panel.queries, grid.tile_m, grid.slots))


def _candidates(params: Params, problem: Problem, grid: Grid, room: int) -> Iterator[Params]:
    """Heads and keys that make some number of waves, each with as many queries as then fit."""
    all_heads, tiles_a_head = params.batch * params.kv_heads, math.ceil(params.keys / grid.tile_n)
    programs = [int(waves * grid.slots) for waves in _WAVES]
    whole_heads = [count // tiles_a_head for count in programs] + [all_heads >> halvings for halvings in range(8)]
    sides = {(min(max(heads, 1), all_heads), params.keys) for heads in whole_heads}
    for heads, count in itertools.product((1, 2, 3, 4, 6, 8, 12), programs):
        sides.add((min(heads, all_heads), min(max(count // heads * grid.tile_n // _GRAIN, 1) * _GRAIN, params.keys)))
    for heads, keys in sorted(sides):
        scores = Workspace.of(params._replace(panel=Panel(heads, keys, 1)), problem).scores // _GRAIN * params.queries
        fewest = math.ceil(scores / min(room // (problem.dtype.itemsize * (1 + grid.stores_p)), _MOST_SCORES))
        for cuts in (fewest, fewest + 1, fewest + fewest // 4, 2 * fewest):
            queries = min(_rounded_up(math.ceil(params.queries / cuts)), params.queries)
            candidate = _with_splits(params._replace(panel=Panel(heads, keys, queries)), grid)
            if (needed := Workspace.of(candidate, problem)).bytes(problem, grid) <= room and needed.scores <= _MOST_SCORES:
                yield candidate
                break


def _cost(params: Params, grid: Grid, multiprocessors: int) -> float:
    """Of all panels, in the scores that the main loop could have made meanwhile."""
    group, total = params.heads // params.kv_heads, 0.0
    lengths = params.batch * params.kv_heads, params.keys, params.queries
    # Along each axis: (size, count) of the whole panels, and of the rest.
    cuts = [((side, length // side), (length % side, 1)) for side, length in zip(params.panel, lengths, strict=True)]
    for (heads, a), (keys, b), (queries, c) in itertools.product(*cuts):
        if heads and keys and queries:
            waves = math.ceil(heads * math.ceil(keys / grid.tile_n) * params.splits / grid.slots)
            main = waves * grid.slots * grid.tile_n * (group * queries / params.splits + _START_COST)
            waves = math.ceil(heads * group * math.ceil(queries / _GRAIN) / multiprocessors)
            total += a * b * c * (main + _DQ_COST * waves * multiprocessors * _GRAIN * (keys + 2 * _START_COST))
    return total
