"""Compile the mma kernels for a problem."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from attnproc_kernels.attention.common import block_sparse, launches
from attnproc_kernels.attention.common.binder import Pass
from attnproc_kernels.attention.common.launches import Stage
from attnproc_kernels.attention.common.panel_sizes import Grid
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.mma import tuning
from attnproc_kernels.attention.mma.backward import mma_backward
from attnproc_kernels.attention.mma.dq import mma_dq
from attnproc_kernels.attention.mma.forward import mma_forward
from attnproc_kernels.attention.mma.tile import Config
from attnproc_kernels.attention.mma.tuning import Kernel
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.runtime.launch import Card, Pointer, Variant, first_that_fits

_KERNELS = {"forward": mma_forward, "backward": mma_backward, "dq": mma_dq}

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in _KERNELS.values():
    getattr(_kernel, "cache_key", None)


def forward(problem: Problem, card: Card) -> Pass:
    return launches.forward_pass(first_that_fits([variant("forward", problem, card)], card))


def backward(problem: Problem, card: Card, tiles: Mapping[Kernel, tuning.Tiles] = {}) -> Pass:
    main = first_that_fits([variant("backward", problem, card, tiles.get("backward"))], card)
    dq = first_that_fits([variant("dq", problem, card, tiles.get("dq"))], card)
    stages = {"backward": Stage(main, launches.by_key_tile), "dq": Stage(dq, launches.by_query_tile)}
    grid = Grid(main.config.tile_m, main.config.tile_n, launches.slots(main, card), card.multiprocessors)
    return launches.backward_pass(stages, grid, problem)


def routes(problem: Problem, card: Card, skips: bool) -> dict[int, Pass]:
    """The forward pass under a tolerance. Unless it `skips` tiles, a quantised head visits every key, with no list."""
    return {
        route: launches.forward_pass(first_that_fits([_route_variant(route, problem, card, skips)], card))
        for route in ((EXACT, LISTED, QUANTISED) if skips else (EXACT, QUANTISED))
    }


def variant(kernel: Kernel, problem: Problem, card: Card, tiles: tuning.Tiles | None = None) -> Variant:
    """With the tiles of the card's table, unless others are given."""
    assert card.target is not None, "Gluon does not run in the interpreter"
    tiles, turing = tiles or tuning.tiles(kernel, problem, card.target.arch), card.target.arch == 75
    config = Config.of(
        problem,
        packs_mask=problem.masks_keys_at_most,  # The backward pass reads any other in place.
        tile_m=tiles.streamed if kernel == "backward" else tiles.held,
        tile_n=tiles.held if kernel == "backward" else tiles.streamed,
        **tiles._replace(stages=1 if turing else tiles.stages)._asdict(),
        turing=turing,
        few_keys=problem.few_keys,
    )
    tensors: launches.Tensors
    if kernel == "forward":
        tensors = (*launches.forward_tensors(problem, config.mask), None, None, None)
    else:
        tensors = launches.backward_tensors(_KERNELS[kernel], problem, config.mask)
    registers = launches.ALL_REGISTERS if kernel == "backward" else None
    return Variant(_KERNELS[kernel], tensors, Params, config, problem.vector, tiles.warps, registers=registers)


def _route_variant(route: int, problem: Problem, card: Card, skips: bool) -> Variant:
    listed, quantised = skips and route != EXACT, route == QUANTISED
    problem = replace(problem, mask_dtype=None) if listed else problem
    exact = variant("forward", problem, card, tuning.INT8[problem.dim] if quantised else None)
    q, k, v, out, _, mask, *_ = exact.tensors
    tensors = (
        q,
        Pointer(torch.int8, 16) if quantised else k,
        v,
        out,
        Pointer(torch.float32) if listed else None,
        mask,
        block_sparse.LISTS if listed else None,
        Pointer(torch.int32),
        Pointer(torch.float32, 4) if quantised else None,
    )
    return replace(exact, tensors=tensors, config=replace(exact.config, route=route))
