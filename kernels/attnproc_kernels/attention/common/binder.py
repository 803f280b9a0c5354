"""A forward and a backward pass, of any families, as `problem.Kernels`.

The binder allocates the results and packs the mask. A family supplies only its launches, which take

    forward    q, k, v, out, stats, seed, mask, [lists, routes, grid]
    backward   q, k, v, d_out, out, stats, dq, dk, dv, d_mask, seed, mask, [lists]
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc_kernels.attention.common import packing
from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.common.params import Inputs
from attnproc_kernels.attention.problem import WORKSPACE, Backward, Forward, Gradients, Problem
from attnproc_kernels.runtime.launch import Variant, allocator

Launch = Callable[..., None]


class Pass(NamedTuple):
    """One family's compiled kernels for one pass of one problem."""

    variants: Mapping[str, Variant]
    mask: MaskKind
    bind: Callable[[Inputs], Launch]


class Binder:
    def __init__(self, problem: Problem, forward: Pass, backward: Pass | None = None) -> None:
        self.problem, self.forward, self.backward = problem, forward, backward
        self.takes_merged_heads = not problem.few_queries  # A step of decoding reads its length from k.

    @property
    def variants(self) -> dict[str, Variant]:
        """All that a call can launch."""
        found: dict[str, Variant] = {}
        for each in filter(None, (self.forward, self.backward)):
            found |= {**each.variants, **packing.variants(each.mask)}
        return found

    def bind_forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout_p: float = 0.0
    ) -> Forward:
        (batch, queries, heads, _), training = q.shape, self.problem.training
        inputs = Inputs(q, k, v, mask, scale, dropout_p)
        launch, pack = self.forward.bind(inputs), packing.bind(self.forward.mask, inputs)
        new_out = allocator(q, (batch, queries, heads, v.shape[3]))

        def forward(
            q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None = None
        ) -> tuple[Tensor, Tensor | None]:
            out = new_out(q)
            stats = q.new_empty((2, batch, heads, queries), dtype=torch.float32) if training else None
            launch(q, k, v, out, stats, seed, *pack(mask))
            return out, stats

        return forward

    def bind_backward(
        self,
        d_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float,
        dropout_p: float = 0.0,
        workspace: int = WORKSPACE,
    ) -> Backward:
        assert self.backward is not None, "a problem that trains gets both passes"
        inputs, mask_grad = Inputs(q, k, v, mask, scale, dropout_p, d_out, workspace), self.problem.mask_grad
        launch, pack = self.backward.bind(inputs), packing.bind(self.backward.mask, inputs)
        new_dq, new_dk, new_dv = (allocator(x, x.shape) for x in (q, k, v))

        def backward(
            d_out: Tensor,
            q: Tensor,
            k: Tensor,
            v: Tensor,
            mask: Tensor | None,
            out: Tensor,
            stats: Tensor,
            seed: Tensor | None = None,
        ) -> Gradients:
            dq, dk, dv = new_dq(q), new_dk(k), new_dv(v)
            d_mask = mask.new_empty(mask.shape) if mask is not None and mask_grad else None
            launch(q, k, v, d_out, out, stats, dq, dk, dv, d_mask, seed, *pack(mask))
            return dq, dk, dv, d_mask

        return backward
