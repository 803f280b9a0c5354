"""Compile the portable kernels for a problem."""

from collections.abc import Iterator

import torch

from attnproc_kernels.attention.common import launches
from attnproc_kernels.attention.common.binder import Pass
from attnproc_kernels.attention.common.launches import Kernel
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.portable import tuning
from attnproc_kernels.attention.portable.backward import portable_dkv, portable_dq
from attnproc_kernels.attention.portable.config import Config
from attnproc_kernels.attention.portable.forward import portable_forward
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime.launch import Card, Variant, first_that_fits

_KERNELS = {"forward": portable_forward, "dq": portable_dq, "dkv": portable_dkv}


def forward(problem: Problem, card: Card, small: bool = False) -> Pass:
    return launches.forward_pass(first_that_fits(_candidates("forward", problem, card, small), card))


def backward(problem: Problem, card: Card, small: bool = False) -> Pass:
    for_dq = first_that_fits(_candidates("dq", problem, card, small), card)
    for_dkv = first_that_fits(_candidates("dkv", problem, card, small), card)
    return launches.backward_pass(for_dq, for_dkv, problem, card)


def _candidates(kernel: Kernel, problem: Problem, card: Card, small: bool) -> Iterator[Variant]:
    # Triton's default for float32 is TF32, with 10 bits. Three such products restore the rest.
    # Over longer sums the tensor cores' truncation would still show, so wide heads use plain float32.
    on_nvidia = card.target is not None and card.target.backend == "cuda"
    in_tf32 = on_nvidia and problem.dtype == torch.float32 and not problem.wide_float32
    for tiles in tuning.candidates(kernel, problem, card, small):
        config = Config.of(
            problem,
            packs_mask=False,  # These serve small calls, and masks that cost more to pack than to read once.
            tile_m=tiles.streamed if kernel == "dkv" else tiles.held,
            tile_n=tiles.held if kernel == "dkv" else tiles.streamed,
            widths=tuning.widths(problem.dim, tiles),
            v_widths=tuning.widths(problem.v_dim, tiles),
            precision="tf32x3" if in_tf32 else "ieee",
        )
        tensors = launches.tensors(kernel, problem, config.mask)
        yield Variant(_KERNELS[kernel], tensors, Params, config, problem.vector, tiles.warps, tiles.stages)
