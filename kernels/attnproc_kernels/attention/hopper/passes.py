"""Compile the Hopper kernels for a problem, and bind their launches."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import block_mask, block_sparse, launches, packing, schedule, split_q
from attnproc_kernels.attention.common.binder import Launch, Pass
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.hopper import dq_sums, tuning
from attnproc_kernels.attention.hopper.backward import hopper_backward
from attnproc_kernels.attention.hopper.bwd_preprocess import TERMS, preprocess_rows
from attnproc_kernels.attention.hopper.forward import hopper_forward
from attnproc_kernels.attention.hopper.pipeline import registers_at_launch
from attnproc_kernels.attention.hopper.tile import WGMMA_M, Config
from attnproc_kernels.attention.hopper.tuning import Tiling
from attnproc_kernels.attention.problem import SM90_MULTIPROCESSORS, Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED
from attnproc_kernels.runtime.launch import Card, Descriptor, Pointer, Variant, first_that_fits, first_unspilled

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in (hopper_forward, hopper_backward, preprocess_rows, dq_sums.finish_dq):
    getattr(_kernel, "cache_key", None)


def forward(problem: Problem, card: Card, tiling: Tiling = "m128", route: int | None = None) -> Pass:
    # Spills depend on the compiler's release, and can cost more than any tiling gains.
    variants = (_forward_variant(problem, each, route) for each in tuning.tilings_from(tiling))
    variant = first_that_fits([first_unspilled(variants, card)], card)
    # Lists differ in length, and routes skip whole heads. The hardware then balances the tiles better than we would.
    is_persistent = route is None and not variant.config.mask.listed
    return Pass({"forward": variant}, variant.config.mask, partial(_bind_forward, variant, card, is_persistent))


def backward(problem: Problem, card: Card) -> Pass:
    width = max(tuning.widths(problem))
    tile_m = tuning.backward_tile_m(width)
    config = _config(problem, tuning.BACKWARD_TILES, (width, width), tile_m=tile_m, key_lists=True)
    held, streamed = (_descriptor(problem.dtype, tokens, width) for tokens in (WGMMA_M.value, tile_m))
    terms = _float_descriptor(TERMS.value * tile_m // dq_sums.ROW.value, dq_sums.ROW.value)
    tokens, floats, counters = Pointer(problem.dtype, 8), split_q.SUMS, Pointer(torch.int32)
    tensors = (
        *(streamed, held, held, streamed, terms),
        *(_float_descriptor(*dq_sums.PART), tokens, tokens, floats, floats, counters),
        *(
            launches.seed_pointer(problem),
            packing.pointer(config.mask),
            block_sparse.LISTS if config.mask.key_lists else None,
        ),
    )
    main = Variant(hopper_backward, tensors, Params, config, registers=registers_at_launch(config.consumers))
    rows = tokens, tokens, Pointer(torch.float32), floats, counters
    variants = {
        "preprocess": Variant(preprocess_rows, rows, Params, config, vector=8),
        "backward": first_that_fits([main], card),
        "finish": Variant(dq_sums.finish_dq, (floats, counters, tokens), Params, config),
        "combine": split_q.variant(problem),
    }
    return Pass(variants, config.mask, partial(_bind_backward, variants, problem, card))


def routes(problem: Problem, card: Card, tiling: Tiling) -> dict[int, Pass]:
    """The forward pass under a tolerance. 8-bit products do not pay on this card."""
    listed = replace(problem, mask_dtype=None, training=True)  # It leaves statistics, as for a backward pass.
    return {EXACT: forward(problem, card, tiling, EXACT), LISTED: forward(listed, card, "m128", LISTED)}


def _config(problem: Problem, tiles: tuning.Tiles, widths: tuple[int, int], **fields: Any) -> Config:
    width, v_width = widths
    float16 = problem.dtype == torch.float16
    return Config.of(
        problem, packs_mask=True, **tiles._asdict(), width=width, v_width=v_width, float16=float16, **fields
    )


def _descriptors(dtype: torch.dtype, config: Config) -> list[Descriptor]:
    """Of q, k, v and the output."""
    held, streamed = WGMMA_M.value, config.tile_n
    blocks = (held, config.width), (streamed, config.width), (streamed, config.v_width), (held, config.v_width)
    return [_descriptor(dtype, *block) for block in blocks]


def _descriptor(dtype: torch.dtype, tokens: int, width: int) -> Descriptor:
    return Descriptor(dtype, (1, 1, tokens, width), gl.NVMMASharedLayout(128, 16, rank=4))


def _float_descriptor(*block: int) -> Descriptor:
    return Descriptor(torch.float32, block, gl.NVMMASharedLayout(0, 32, rank=len(block)))


def _forward_variant(problem: Problem, tiling: Tiling, route: int | None) -> Variant:
    tiles = tuning.forward_tiles(problem, tiling)
    always_online = tuning.is_always_online(problem, tiling)
    config = _config(
        problem,
        tiles,
        tuning.widths(problem),
        tile_m=tiles.consumers * WGMMA_M.value,
        always_online=always_online,
        base_two=problem.base_two and not always_online,
        # Under a tolerance the statistics serve only to add the pooled keys, for which the rounded sums are right.
        exact_sums=problem.training and route is None,
        route=route or 0,
    )
    tensors = (
        *_descriptors(problem.dtype, config),
        Pointer(torch.float32) if problem.training else None,
        launches.seed_pointer(problem),
        packing.pointer(config.mask),
        block_sparse.LISTS if route == LISTED or config.mask.listed else None,
        None if route is None else Pointer(torch.int32),
    )
    return Variant(hopper_forward, tensors, Params, config, registers=registers_at_launch(config.consumers))


def _bind_forward(variant: Variant, card: Card, is_persistent: bool, inputs: Inputs) -> Launch:
    q, k, v, *_ = inputs
    params = Params.of(inputs, variant.config.tile_m, variant.config.tile_n)
    programs = min(params.m_tiles, card.multiprocessors) if is_persistent else params.m_tiles
    return variant.bind(q.device, programs, params, _by_head(q, k, v, _result(q, (*q.shape[:3], v.shape[3]))))


def _bind_backward(variants: dict[str, Variant], problem: Problem, card: Card, inputs: Inputs) -> Launch:
    q, k, v, *_, d_out, workspace = inputs
    assert d_out is not None
    config, strip, row = variants["backward"].config, block_mask.TILE.value, dq_sums.ROW.value
    params = Params.of(inputs, config.tile_m, config.tile_n)
    heads = params.batch * params.heads
    queries = heads * cdiv(params.queries, strip) * strip
    kv_heads, splits, chains = params.panel.kv_heads, 1, 1
    interleaved = tuning.interleaved_heads(problem, kv_heads, queries // kv_heads, params.keys)
    if workspace:
        splits = schedule.count_splits(params.n_tiles, params.queries, strip, SM90_MULTIPROCESSORS)
    if workspace and not config.mask.key_lists:
        chains = tuning.count_chains(params.keys, interleaved * splits, 4 * queries * config.dim)
    params = params._replace(splits=splits, chains=chains, panel=params.panel._replace(kv_heads=interleaved))
    blocks, parts = queries // config.tile_m, chains * queries // WGMMA_M.value
    shapes = (queries * TERMS.value // row, row), (parts, WGMMA_M.value * config.dim // row, row)
    views = [*_by_head(q, k, v, d_out), *(torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes)]

    preprocess = variants["preprocess"].bind(q.device, blocks, params)
    main = variants["backward"].bind(q.device, min(params.n_tiles * splits, card.multiprocessors), params, views)
    finish = variants["finish"].bind(q.device, heads * cdiv(params.queries, WGMMA_M.value), params)
    combine = split_q.bind(variants["combine"], splits, k) if splits > 1 else None

    def launch(*tensors: Tensor) -> None:
        q, k, v, d_out, out, stats, dq, dk, dv, _, seed, *mask = tensors
        terms, sums = map(stats.new_empty, shapes)
        counters = stats.new_empty(1 + chains * blocks, dtype=torch.int32)
        dk_sums, dv_sums = (stats.new_empty(splits * x.numel()) if combine else sums for x in (k, v))
        preprocess(d_out, out, stats, terms, counters)
        main(q, k, v, d_out, terms, sums, dk, dv, dk_sums, dv_sums, counters, seed, *mask)
        finish(sums, counters, dq)
        if combine:
            combine(dk_sums, dv_sums, dk, dv)

    return launch


def _result(like: Tensor, shape: Iterable[int]) -> Tensor:
    """The shape and strides of a result that does not exist yet."""
    return torch.empty(*shape, dtype=like.dtype, device="meta")


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]
