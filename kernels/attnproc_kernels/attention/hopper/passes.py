"""Compile the Hopper kernels for a problem, and bind their launches."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import block_mask, block_sparse
from attnproc_kernels.attention.common.binder import Launch, Pass
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.hopper import tuning
from attnproc_kernels.attention.hopper.backward import hopper_backward
from attnproc_kernels.attention.hopper.bwd_preprocess import TERMS_A_BLOCK, preprocess_rows
from attnproc_kernels.attention.hopper.forward import hopper_forward
from attnproc_kernels.attention.hopper.pipeline import registers_at_launch
from attnproc_kernels.attention.hopper.tile import WGMMA_M, Config
from attnproc_kernels.attention.hopper.tuning import Tiling
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED
from attnproc_kernels.runtime.launch import Card, Descriptor, Pointer, Variant, first_that_fits, first_unspilled

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in (hopper_forward, hopper_backward, preprocess_rows):
    getattr(_kernel, "cache_key", None)


def forward(problem: Problem, card: Card, tiling: Tiling = "m128", route: int | None = None) -> Pass:
    # Spills depend on the compiler's release, and can cost more than any tiling gains.
    variants = (_forward_variant(problem, each, route) for each in tuning.tilings_from(tiling))
    variant = first_that_fits([first_unspilled(variants, card)], card)
    # Lists differ in length, and routes skip whole heads. The hardware then balances the tiles better than we would.
    is_persistent = route is None and not variant.config.mask.listed
    return Pass({"forward": variant}, variant.config.mask, partial(_bind_forward, variant, card, is_persistent))


def backward(problem: Problem, card: Card) -> Pass:
    config = _config(problem, tuning.backward_tiles(problem), tile_m=WGMMA_M.value)
    q, k, v, out = _descriptors(problem.dtype, config)
    terms = Descriptor(torch.float32, (1, TERMS_A_BLOCK.value), gl.NVMMASharedLayout(0, 32, rank=2))
    tensors = q, k, v, out, terms, q, k, v, block_mask.pointer(config.mask)
    main = Variant(hopper_backward, tensors, Params, config, registers=registers_at_launch(config.consumers))
    pointers = (*[Pointer(problem.dtype, 8)] * 2, Pointer(torch.float32), Pointer(torch.float32, 4))
    preprocess = Variant(preprocess_rows, pointers, Params, config, vector=8)
    variants = {"preprocess": preprocess, "backward": first_that_fits([main], card)}
    return Pass(variants, config.mask, partial(_bind_backward, preprocess, main, card))


def routes(problem: Problem, card: Card, tiling: Tiling) -> dict[int, Pass]:
    """The forward pass under a tolerance. 8-bit products do not pay on this card."""
    listed = replace(problem, mask_dtype=None, training=True)  # It leaves statistics, as for a backward pass.
    return {EXACT: forward(problem, card, tiling, EXACT), LISTED: forward(listed, card, "m128", LISTED)}


def _config(problem: Problem, tiles: tuning.Tiles, **fields: int) -> Config:
    width, v_width = tuning.widths(problem)
    float16 = problem.dtype == torch.float16
    return Config.of(
        problem, packs_mask=True, **tiles._asdict(), width=width, v_width=v_width, float16=float16, **fields
    )


def _descriptors(dtype: torch.dtype, config: Config) -> list[Descriptor]:
    """Of q, k, v and the output."""
    held, streamed = WGMMA_M.value, config.tile_n
    blocks = (held, config.width), (streamed, config.width), (streamed, config.v_width), (held, config.v_width)
    return [Descriptor(dtype, (1, 1, *block), gl.NVMMASharedLayout(128, 16, rank=4)) for block in blocks]


def _forward_variant(problem: Problem, tiling: Tiling, route: int | None) -> Variant:
    tiles = tuning.forward_tiles(problem, tiling)
    # Biases are most often -10,000, or another number for -inf that no fixed maximum would survive.
    always_online = problem.biased or tiling == "short_kv"
    config = _config(
        problem,
        tiles,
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
        block_mask.pointer(config.mask),
        block_sparse.LISTS if route == LISTED or config.mask.listed else None,
        None if route is None else Pointer(torch.int32),
    )
    return Variant(hopper_forward, tensors, Params, config, registers=registers_at_launch(config.consumers))


def _bind_forward(variant: Variant, card: Card, is_persistent: bool, inputs: Inputs) -> Launch:
    q, k, v, *_ = inputs
    params = Params.of(inputs, variant.config.tile_m, variant.config.tile_n)
    programs = min(params.m_tiles, card.multiprocessors) if is_persistent else params.m_tiles
    return variant.bind(q.device, programs, params, _by_head(q, k, v, _result(q, (*q.shape[:3], v.shape[3]))))


def _bind_backward(preprocess: Variant, main: Variant, card: Card, inputs: Inputs) -> Launch:
    q, k, v, _, _, d_out = inputs
    assert d_out is not None
    held = main.config.consumers * WGMMA_M.value
    params = Params.of(inputs, held, held)
    terms_shape = (params.batch * params.heads * cdiv(params.queries, WGMMA_M.value), TERMS_A_BLOCK.value)
    launch_preprocess = preprocess.bind(q.device, terms_shape[0], params)
    terms_view = torch.empty(terms_shape, dtype=torch.float32, device="meta")
    views = [*_by_head(q, k, v, d_out), terms_view, *_by_head(*(_result(x, x.shape) for x in (q, k, v)))]
    # A block that can fetch its next tile ahead stays for several. Otherwise the hardware balances them better.
    programs = params.n_tiles + params.m_tiles
    if main.config.held_stages > 1:
        programs = min(programs, card.multiprocessors)
    launch_main = main.bind(q.device, programs, params, views)

    def launch(*tensors: Tensor) -> None:
        q, k, v, d_out, out, stats, dq, dk, dv, mask = tensors
        terms = stats.new_empty(terms_shape)
        launch_preprocess(d_out, out, stats, terms)
        launch_main(q, k, v, d_out, terms, dq, dk, dv, mask)

    return launch


def _result(like: Tensor, shape: Iterable[int]) -> Tensor:
    """The shape and strides of a result that does not exist yet."""
    return torch.empty(*shape, dtype=like.dtype, device="meta")


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]
