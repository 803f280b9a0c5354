"""Compile the mma kernels for a problem."""

from dataclasses import replace

import torch

from attnproc_kernels.attention.common import block_sparse, launches
from attnproc_kernels.attention.common.binder import Pass
from attnproc_kernels.attention.common.launches import Kernel
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.mma import tuning
from attnproc_kernels.attention.mma.backward import mma_dkv, mma_dq
from attnproc_kernels.attention.mma.forward import mma_forward
from attnproc_kernels.attention.mma.tile import Config
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.runtime.launch import Card, Pointer, Variant, first_that_fits

_KERNELS = {"forward": mma_forward, "dq": mma_dq, "dkv": mma_dkv}

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in _KERNELS.values():
    getattr(_kernel, "cache_key", None)


def forward(problem: Problem, card: Card) -> Pass:
    return launches.forward_pass(first_that_fits([variant("forward", problem, card)], card))


def backward(problem: Problem, card: Card) -> Pass:
    for_dq = first_that_fits([variant("dq", problem, card)], card)
    for_dkv = first_that_fits([variant("dkv", problem, card)], card)
    return launches.backward_pass(for_dq, for_dkv, problem, card)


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
        packs_mask=True,
        tile_m=tiles.streamed if kernel == "dkv" else tiles.held,
        tile_n=tiles.held if kernel == "dkv" else tiles.streamed,
        **tiles._asdict(),
        stages=1 if turing else 2,  # A third gains nothing.
        turing=turing,
        few_keys=problem.few_keys,
    )
    tensors = launches.tensors(kernel, problem, config.mask) + (None, None, None) * (kernel == "forward")
    return Variant(_KERNELS[kernel], tensors, Params, config, problem.vector, tiles.warps)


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
