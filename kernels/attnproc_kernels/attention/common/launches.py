"""The passes of any family that gives each tile a program of its own.

Its backward pass stores dS. After the deltas, each of its `panels` runs the family's stages in order. A stage's kernel
names the tensors that it takes, out of those in `backward_tensors`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from attnproc_kernels.attention.common import packing, panel_sizes, split_q
from attnproc_kernels.attention.common.binder import Launch, Pass
from attnproc_kernels.attention.common.deltas import negated_deltas
from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.common.panel_sizes import Grid, Workspace
from attnproc_kernels.attention.common.panels import Origin
from attnproc_kernels.attention.common.params import Inputs, MaskShape, Params
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime.launch import Card, Integers, Pointer, Variant

_GIVEN = ("q", "k", "v", "d_out", "out", "stats", "dq", "dk", "dv", "d_mask", "seed", "mask")
_COPIES = ("q16", "d_out16", "k16")


Bind = Callable[[Variant, Inputs, Params], Launch]
Tensors = tuple[Pointer | Integers | None, ...]

COPY = Pointer(torch.float16, 8)
ALL_REGISTERS = 255
"""A main loop asks for them. Left to choose, ptxas 13 may give one that spills only 32, and it then crawls."""


class Stage(NamedTuple):
    variant: Variant
    bind: Bind


def seed_pointer(problem: Problem) -> Pointer | None:
    return Pointer(torch.int64) if problem.dropout else None


def forward_tensors(problem: Problem, kind: MaskKind) -> Tensors:
    """q, k, v, out, stats, seed, mask"""
    tokens, stats = Pointer(problem.dtype, problem.vector), Pointer(torch.float32) if problem.training else None
    return tokens, tokens, tokens, tokens, stats, seed_pointer(problem), packing.pointer(kind)


def backward_tensors(kernel: Any, problem: Problem, kind: MaskKind, float16_accumulation: bool = False) -> Tensors:
    types = {
        **dict.fromkeys(("q", "k", "v", "d_out", "out", "dq", "dk", "dv"), Pointer(problem.dtype, problem.vector)),
        **dict.fromkeys(("stats", "less_deltas", "d_mask_sums"), Pointer(torch.float32)),
        **dict.fromkeys(("dq_sums", "dk_sums", "dv_sums"), split_q.SUMS),
        **dict.fromkeys(("ds", "p"), Pointer(problem.dtype, 16 // problem.dtype.itemsize)),
        **dict.fromkeys(_COPIES, COPY if float16_accumulation and problem.dtype == torch.bfloat16 else None),
        "offsets": Pointer(torch.float32) if float16_accumulation else None,
        "seed": seed_pointer(problem),
        "mask": packing.pointer(kind),
        "d_mask": kind.dtype and Pointer(kind.dtype),
        "origin": Integers(Origin),
    }
    return itemgetter(*_tensor_names(kernel))(types)


def forward_pass(variant: Variant, programs_a_tile: int = 1) -> Pass:
    def bind(inputs: Inputs) -> Launch:
        params = Params.of(inputs, variant.config.tile_m, variant.config.tile_n)
        return variant.bind(inputs.q.device, params.m_tiles * programs_a_tile, params)

    return Pass({"forward": variant}, variant.config.mask, bind)


def backward_pass(stages: Mapping[str, Stage], kind: MaskKind, grid: Grid, problem: Problem) -> Pass:
    rows = max(4096 // next_power_of_2(problem.v_dim), 16)
    tensors = backward_tensors(negated_deltas, problem, kind)
    variants = {"deltas": Variant(negated_deltas, tensors, Params, (rows, problem.v_dim), problem.vector)}
    variants |= {name: stage.variant for name, stage in stages.items()}
    if not grid.stores_p:
        variants["combine"] = split_q.variant(problem)
    return Pass(variants, kind, partial(_bind_backward, variants, stages, grid, problem))


def slots(variant: Variant, card: Card) -> int:
    """The programs that run at once. With ALL_REGISTERS a multiprocessor holds eight warps."""
    return card.multiprocessors * (8 // variant.warps)


def key_tiles(params: Params, tile: int) -> int:
    """In a panel, as `panels.locate_keys` counts them."""
    return params.splits * params.panel.kv_heads * cdiv(params.panel.keys, tile)


def query_tiles(params: Params, tile: int) -> int:
    return params.panel.kv_heads * (params.heads // params.kv_heads) * cdiv(params.panel.queries, tile)


def by_key_tile(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    return variant.bind(inputs.q.device, key_tiles(params, variant.config.tile_n), params)


def by_query_tile(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    return variant.bind(inputs.q.device, query_tiles(params, variant.config.tile_m), params)


def _tensor_names(kernel: Any) -> list[str]:
    return kernel.arg_names[:-2]


def _bind_backward(
    variants: Mapping[str, Variant], stages: Mapping[str, Stage], grid: Grid, problem: Problem, inputs: Inputs
) -> Launch:
    params = Params.of(inputs, grid.tile_m, grid.tile_n)
    delta_tiles = query_tiles(params, variants["deltas"].config[0])
    if problem.mask_grad and inputs.mask is not None:  # Each entry of an expanded bias has a gradient of its own.
        params = params._replace(mask_shape=MaskShape(*inputs.mask.shape[:3]))
    params = panel_sizes.choose(params, problem, grid, inputs.workspace)
    origins, sizes = list(panel_sizes.origins(params)), Workspace.of(params, problem, grid)._asdict()
    scores, copies = sizes.pop("scores"), dict(zip(_COPIES, sizes.pop("copies"), strict=True))

    deltas = variants["deltas"].bind(inputs.q.device, delta_tiles, params)
    launches = [(bind(each, inputs, params), itemgetter(*_tensor_names(each.kernel))) for each, bind in stages.values()]
    combine = split_q.bind(variants["combine"], params.splits, inputs.k) if params.splits > 1 else None

    def launch(*given: Tensor) -> None:
        tensors: dict[str, Any] = dict(zip(_GIVEN, given, strict=True))
        q, _, _, d_out, out, stats, _, dk, dv, *_ = given
        less_deltas = tensors["less_deltas"] = stats.new_empty(stats.shape[1:])
        deltas(d_out, out, less_deltas)
        for name, size in sizes.items():
            tensors[name] = stats.new_empty(size) if size else less_deltas  # Any address serves where none is used.
        for name, size in copies.items():
            tensors[name] = q.new_empty(size, dtype=COPY.dtype) if size else None
        tensors["ds"] = q.new_empty(scores)
        tensors["p"] = q.new_empty(scores) if grid.stores_p else tensors["ds"]
        for tensors["origin"] in origins:
            for stage, its_tensors in launches:
                stage(*its_tensors(tensors))
        if combine:
            combine(tensors["dk_sums"], tensors["dv_sums"], dk, dv)

    return launch
