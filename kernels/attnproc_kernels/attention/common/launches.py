"""The passes of any family that gives each tile a program of its own. Its three kernels take

    forward   q, k, v, out, stats, mask
    dq        q, k, v, mask, d_out, stats, deltas, out, dq
    dkv       q, k, v, mask, d_out, stats, deltas, dk, dv

The dQ launch goes first, and leaves each query's delta for the other.
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.common import block_mask, split_q
from attnproc_kernels.attention.common.binder import Launch, Pass
from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime.launch import Card, Pointer, Variant

Kernel = Literal["forward", "dq", "dkv"]


def tensors(kernel: Kernel, problem: Problem, kind: MaskKind) -> tuple[Pointer | None, ...]:
    tokens, rows, mask = Pointer(problem.dtype, problem.vector), Pointer(torch.float32), block_mask.pointer(kind)
    if kernel == "forward":
        return tokens, tokens, tokens, tokens, rows if problem.training else None, mask
    last_two = split_q.PARTIALS if kernel == "dkv" and problem.few_keys else tokens
    return tokens, tokens, tokens, mask, tokens, rows, rows, last_two, last_two


def bind_by_query_tile(variant: Variant, inputs: Inputs) -> Launch:
    params = Params.of(inputs, variant.config.tile_m, variant.config.tile_n)
    return variant.bind(inputs.q.device, params.m_tiles, params)


def bind_by_key_tile(variant: Variant, inputs: Inputs, problem: Problem, card: Card) -> Launch:
    params = Params.of(inputs, variant.config.tile_m, variant.config.tile_n)
    if not problem.few_keys:
        return variant.bind(inputs.q.device, params.n_tiles, params)
    splits = split_q.count(card, params.n_tiles, cdiv(params.queries, variant.config.tile_m))
    launch = variant.bind(inputs.q.device, splits * params.n_tiles, params._replace(splits=splits))
    return split_q.bind(launch, splits, inputs)


def forward_pass(variant: Variant) -> Pass:
    return Pass({"forward": variant}, variant.config.mask, partial(bind_by_query_tile, variant))


def backward_pass(for_dq: Variant, for_dkv: Variant, problem: Problem, card: Card) -> Pass:
    def bind(inputs: Inputs) -> Launch:
        launch_dq, launch_dkv = bind_by_query_tile(for_dq, inputs), bind_by_key_tile(for_dkv, inputs, problem, card)

        def launch(*tensors: Tensor) -> None:
            q, k, v, d_out, out, stats, dq, dk, dv, mask = tensors
            shared = q, k, v, mask, d_out, stats, stats.new_empty(stats.shape[1:])
            launch_dq(*shared, out, dq)
            launch_dkv(*shared, dk, dv)

        return launch

    combining = {"combine": split_q.variant(problem.dtype)} if problem.few_keys else {}
    return Pass({"dq": for_dq, "dkv": for_dkv} | combining, for_dq.config.mask, bind)
