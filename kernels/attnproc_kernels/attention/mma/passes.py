"""Compile the mma kernels for a problem."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from triton import cdiv

from attnproc_kernels.attention.common import block_sparse, launches
from attnproc_kernels.attention.common.binder import Launch, Pass
from attnproc_kernels.attention.common.launches import Stage
from attnproc_kernels.attention.common.panel_sizes import Grid
from attnproc_kernels.attention.common.panels import GRAIN
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.mma import conversion, offsets, tuning
from attnproc_kernels.attention.mma.backward import mma_backward
from attnproc_kernels.attention.mma.dq import mma_dq
from attnproc_kernels.attention.mma.forward import mma_forward
from attnproc_kernels.attention.mma.tile import Config
from attnproc_kernels.attention.mma.tuning import Accumulation, Kernel
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.runtime.launch import Card, Pointer, Variant, first_that_fits

_KERNELS = {"forward": mma_forward, "backward": mma_backward, "dq": mma_dq}

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in (*_KERNELS.values(), conversion.convert_values, conversion.convert_panel, offsets.fold_statistics):
    getattr(_kernel, "cache_key", None)


def forward(problem: Problem, card: Card, accumulation: Accumulation = "float32") -> Pass:
    return forward_pass(first_that_fits([variant("forward", problem, card, accumulation)], card))


def backward(
    problem: Problem, card: Card, accumulation: Accumulation = "float32", tiles: Mapping[Kernel, tuning.Tiles] = {}
) -> Pass:
    main = first_that_fits([variant("backward", problem, card, accumulation, tiles.get("backward"))], card)
    dq = first_that_fits([variant("dq", problem, card, accumulation, tiles.get("dq"))], card)
    stages = {"backward": Stage(main, launches.by_key_tile), "dq": Stage(dq, launches.by_query_tile)}
    if in_float16 := accumulation == "float16":
        stages = _preparations(main, problem) | stages
    slots = launches.slots(main, card)
    grid = Grid(main.config.tile_m, main.config.tile_n, slots, card.multiprocessors, float16_accumulation=in_float16)
    return launches.backward_pass(stages, main.config.mask, grid, problem)


def routes(problem: Problem, card: Card, skips: bool, accumulation: Accumulation = "float32") -> dict[int, Pass]:
    """The forward pass under a tolerance. Unless it `skips` tiles, a quantised head visits every key, with no list."""
    return {
        route: forward_pass(first_that_fits([_route_variant(route, problem, card, skips, accumulation)], card))
        for route in ((EXACT, LISTED, QUANTISED) if skips else (EXACT, QUANTISED))
    }


def forward_pass(main: Variant) -> Pass:
    """With the conversion of v before it, if it needs one."""
    plain = launches.forward_pass(main)
    if not main.config.converted:
        return plain
    _, _, values, *_, routes, _, copy = main.tensors
    convert = Variant(
        conversion.convert_values, (values, copy, routes), Params, _converting(main), main.vector, conversion.WARPS
    )

    def bind(inputs: Inputs) -> Launch:
        attend, (batch, keys, kv_heads, v_dim) = plain.bind(inputs), inputs.v.shape
        programs = batch * kv_heads * cdiv(v_dim, conversion.CHANNELS.value)
        fill = convert.bind(inputs.v.device, programs, Params.of(inputs, main.config.tile_m, main.config.tile_n))

        def launch(q: Any, k: Any, v: Any, out: Any, stats: Any, seed: Any, mask: Any, *planned: Any) -> None:
            lists, routes, grid = planned or (None, None, None)
            v16 = v.new_empty((batch, kv_heads, 1 + keys, v_dim), dtype=launches.COPY.dtype)
            fill(v, v16, routes)
            attend(q, k, v, out, stats, seed, mask, lists, routes, grid, v16)

        return launch

    return Pass({**plain.variants, "convert values": convert}, plain.mask, bind)


def variant(
    kernel: Kernel, problem: Problem, card: Card, wanted: Accumulation, tiles: tuning.Tiles | None = None
) -> Variant:
    """With the tiles of the card's table, unless others are given."""
    assert card.target is not None, "Gluon does not run in the interpreter"
    accumulation = tuning.accumulation_in(kernel, problem, wanted)
    tiles, turing = tiles or tuning.tiles(kernel, problem, card.target.arch, accumulation), card.target.arch == 75
    config = Config.of(
        problem,
        packs_mask=problem.masks_keys_at_most,  # The backward pass reads any other in place.
        tile_m=tiles.streamed if kernel == "backward" else tiles.held,
        tile_n=tiles.held if kernel == "backward" else tiles.streamed,
        **tiles._replace(stages=1 if turing else tiles.stages)._asdict(),
        turing=turing,
        few_keys=problem.few_keys,
        always_online=problem.few_keys or problem.dropout,
        sums_in_pairs=wanted == "float32" and not problem.causal,
        float16_accumulation=accumulation == "float16",
        converted=accumulation == "float16" and problem.dtype == torch.bfloat16,
    )
    tensors: launches.Tensors
    if kernel == "forward":
        v16 = launches.COPY if config.converted else None
        tensors = (*launches.forward_tensors(problem, config.mask), None, None, None, v16)
    else:
        tensors = launches.backward_tensors(_KERNELS[kernel], problem, config.mask, config.float16_accumulation)
    registers = launches.ALL_REGISTERS if kernel == "backward" else None
    return Variant(_KERNELS[kernel], tensors, Params, config, problem.vector, tiles.warps, registers=registers)


def _preparations(main: Variant, problem: Problem) -> dict[str, Stage]:
    """What float16 accumulation needs of each panel."""

    def stage(kernel: Any, config: Any, warps: int, bind: launches.Bind) -> Stage:
        tensors = launches.backward_tensors(kernel, problem, main.config.mask, True)
        return Stage(Variant(kernel, tensors, Params, config, problem.vector, warps), bind)

    stages = {"offsets": stage(offsets.fold_statistics, GRAIN.value, 4, _by_grain)}
    if main.config.converted:
        stages["convert"] = stage(conversion.convert_panel, _converting(main), conversion.WARPS, _by_panel_channels)
    return stages


def _by_grain(fold: Variant, inputs: Inputs, params: Params) -> Launch:
    return fold.bind(inputs.q.device, launches.query_tiles(params, GRAIN.value), params)


def _converting(main: Variant) -> conversion.Config:
    return conversion.Config(main.config.dim, main.config.v_dim, main.config.route)


def _by_panel_channels(convert: Variant, inputs: Inputs, params: Params) -> Launch:
    programs_a_head = 3 * cdiv(max(convert.config.dim, convert.config.v_dim), conversion.CHANNELS.value)
    return convert.bind(inputs.q.device, params.panel.kv_heads * programs_a_head, params)


def _route_variant(route: int, problem: Problem, card: Card, skips: bool, accumulation: Accumulation) -> Variant:
    listed, quantised = skips and route != EXACT, route == QUANTISED
    problem = replace(problem, mask_dtype=None) if listed else problem
    if route == LISTED:  # It runs while there are two copies of k, which leave no room for one of v.
        accumulation = "float32"
    tiles = tuning.INT8[accumulation][problem.dim] if quantised else None
    exact = variant("forward", problem, card, accumulation, tiles)
    q, k, v, out, _, seed, mask, *_, v16 = exact.tensors
    tensors = (
        q,
        Pointer(torch.int8, 16) if quantised else k,
        v,
        out,
        Pointer(torch.float32) if listed else None,
        seed,
        mask,
        block_sparse.LISTS if listed else None,
        Pointer(torch.int32),
        Pointer(torch.float32, 4) if quantised else None,
        v16,
    )
    return replace(exact, tensors=tensors, config=replace(exact.config, route=route))
