"""Compile the portable kernels for a problem."""

from collections.abc import Iterator
from functools import partial

import torch
from triton import cdiv

from attnproc_kernels.attention.common import launches, packing, split_q
from attnproc_kernels.attention.common.binder import Launch, Pass
from attnproc_kernels.attention.common.launches import Bind, Stage, key_tiles, query_tiles
from attnproc_kernels.attention.common.panel_sizes import Grid
from attnproc_kernels.attention.common.params import Inputs, MaskStrides, Params
from attnproc_kernels.attention.portable import bias_gradient, split_kv, tuning
from attnproc_kernels.attention.portable.backward import portable_backward, portable_wide_scores
from attnproc_kernels.attention.portable.config import Config
from attnproc_kernels.attention.portable.forward import portable_forward
from attnproc_kernels.attention.portable.products import portable_dq, portable_wide_products
from attnproc_kernels.attention.portable.tuning import Kernel
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime.launch import Card, Integers, Strides, Variant, first_that_fits

_KERNELS = {
    "forward": portable_forward,
    "split kv": split_kv.portable_split_kv,
    "backward": portable_backward,
    "dq": portable_dq,
    "wide scores": portable_wide_scores,
    "wide products": portable_wide_products,
    "bias": bias_gradient.bias_gradient,
}


def forward(problem: Problem, card: Card, small: bool = False, rows: int = 16) -> Pass:
    """With few queries, a tile has so many `rows`."""
    if problem.few_queries:
        return _split_kv(problem, card, small, rows)
    variant = first_that_fits(_candidates("forward", problem, card, small), card)
    return launches.forward_pass(variant, cdiv(problem.v_dim, variant.config.channels))


def backward(problem: Problem, card: Card, small: bool = False) -> Pass:
    binds: dict[Kernel, Bind] = {"backward": launches.by_key_tile, "dq": _bind_dq}
    if problem.wide:
        binds = {"wide scores": _bind_wide_scores, "wide products": _bind_wide_products}
    if problem.mask_grad:
        binds["bias"] = bias_gradient.bind
    stages: dict[str, Stage] = {
        kernel: Stage(first_that_fits(_candidates(kernel, problem, card, small), card), bind)
        for kernel, bind in binds.items()
    }
    main = stages["wide products" if problem.wide else "backward"].variant
    slots = cdiv(launches.slots(main, card), _key_blocks(main.config) if problem.wide else 1)
    grid = Grid(main.config.streamed, main.config.held, slots, card.multiprocessors, stores_p=problem.wide)
    return launches.backward_pass(stages, main.config.mask, grid, problem)


def _split_kv(problem: Problem, card: Card, small: bool, rows: int) -> Pass:
    main = first_that_fits(_candidates("split kv", problem, card, small, rows), card)
    _, _, _, out, sums, *_ = main.tensors
    merge = Variant(split_kv.merge_splits, (sums, out), Params, problem.v_dim)
    bind = partial(split_kv.bind, main, merge, tuning.split_kv_slots(main.shared_memory(card), card))
    return Pass({"split kv": main, "merge": merge}, main.config.mask, bind)


def _bind_dq(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    config = variant.config
    return variant.bind(inputs.q.device, query_tiles(params, config.held) * cdiv(config.dim, config.channels), params)


def _bind_wide_scores(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    programs = query_tiles(params, variant.config.tile_m) * cdiv(params.panel.keys, variant.config.tile_n)
    return variant.bind(inputs.q.device, programs, params)


def _bind_wide_products(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    config = variant.config
    for_dq = query_tiles(params, config.held) * cdiv(config.dim, config.channels)
    return variant.bind(inputs.q.device, key_tiles(params, config.held) * _key_blocks(config) + for_dq, params)


def _key_blocks(config: Config) -> int:
    """Of channels, in dK and dV together."""
    return cdiv(config.dim, config.channels) + cdiv(config.v_dim, config.channels)


def _candidates(kernel: Kernel, problem: Problem, card: Card, small: bool, rows: int = 0) -> Iterator[Variant]:
    # TF32 has 10 bits, and three such products restore the rest.
    # Over longer sums the tensor cores' truncation would still show, so wide heads use plain float32.
    on_nvidia = card.target is not None and card.target.backend == "cuda"
    in_tf32 = on_nvidia and problem.dtype == torch.float32 and not problem.wide_float32
    registers = launches.ALL_REGISTERS if kernel in ("backward", "wide scores", "wide products") else None
    holds_keys = kernel in ("backward", "wide scores")
    for tiles in tuning.candidates(kernel, problem, card, small, rows):
        v_held = min(problem.v_dim, tiles.channels or problem.v_dim) if kernel == "forward" else problem.v_dim
        config = Config.of(
            problem,
            packs_mask=False,  # These serve small calls, and masks that cost more to pack than to read once.
            tile_m=tiles.streamed if holds_keys else tiles.held,
            tile_n=tiles.held if holds_keys else tiles.streamed,
            held=tiles.held,
            streamed=tiles.streamed,
            channels=v_held if kernel in ("forward", "split kv") else tiles.channels,
            widths=tuning.widths(problem.dim, tiles, problem.dtype),
            v_widths=tuning.widths(v_held, tiles, problem.dtype),
            ptx=on_nvidia,
            in_tf32=in_tf32,
            mma_sync=tuning.uses_mma_sync(tiles, card),
        )
        if kernel == "forward":
            tensors = launches.forward_tensors(problem, config.mask)
        elif kernel == "split kv":
            tokens = launches.forward_tensors(problem, config.mask)[:4]
            grown = map(Integers, (split_kv.Length, Strides, Strides, MaskStrides))
            tensors = (*tokens, split_q.SUMS, packing.pointer(config.mask), *grown)
        else:
            tensors = launches.backward_tensors(_KERNELS[kernel], problem, config.mask)
        yield Variant(_KERNELS[kernel], tensors, Params, config, problem.vector, tiles.warps, tiles.stages, registers)
