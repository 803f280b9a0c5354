"""Choose, compile and launch the portable kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.common import split_q as parts
from attnproc_kernels.attention.portable import tuning
from attnproc_kernels.attention.portable.backward import portable_dkv, portable_dq
from attnproc_kernels.attention.portable.forward import portable_forward
from attnproc_kernels.attention.portable.tile import Config, Layout, MaskStrides
from attnproc_kernels.attention.problem import LOG2_E, Backward, Forward, Problem, mask_stride, score_unit
from attnproc_kernels.runtime.launch import Card, Offset, Pointer, Strides, Variant, allocator, first_that_fits


class PortableKernels:
    def __init__(self, problem: Problem, card: Card, small: bool = False, backward_only: bool = False) -> None:
        self.problem, self.card, self.small = problem, card, small
        self.variants = {} if backward_only else {"forward": first_that_fits(self._candidates("forward"), card)}
        if problem.training:
            self.variants["dq"] = first_that_fits(self._candidates("dq"), card)
            self.variants["dkv"] = first_that_fits(self._candidates("dkv"), card)
            if problem.few_keys:
                self.variants["parts"] = parts.variant(problem.dtype)

    def _candidates(self, step: tuning.Pass) -> Iterator[Variant]:
        problem, target = self.problem, self.card.target
        tokens, rows = Pointer(problem.dtype, problem.vector), Pointer(torch.float32)
        mask = None if problem.mask_dtype is None else Pointer(problem.mask_dtype, problem.mask_vector)
        inputs = (tokens, tokens, tokens, mask)
        dkv = parts.SHARES if problem.few_keys else tokens
        kernel, tensors = {
            "forward": (portable_forward, (*inputs, tokens, rows if problem.training else None)),
            "dq": (portable_dq, (*inputs, tokens, rows, rows, tokens, tokens)),
            "dkv": (portable_dkv, (*inputs, tokens, rows, rows, dkv, dkv)),
        }[step]
        # Triton's default for float32 is TF32, with 10 bits. Three such products restore the rest.
        # Over longer sums the tensor cores' truncation would still show, so wide heads use plain float32.
        on_nvidia = target is not None and target.backend == "cuda"
        emulated = on_nvidia and problem.dtype == torch.float32 and not problem.wide_float32
        for tiles in tuning.candidates(step, problem, self.card, self.small):
            config = Config(
                rows=tiles.streamed if step == "dkv" else tiles.held,
                columns=tiles.held if step == "dkv" else tiles.streamed,
                dim=problem.dim,
                widths=tuning.widths(problem.dim, tiles),
                v_dim=problem.v_dim,
                v_widths=tuning.widths(problem.v_dim, tiles),
                causal=problem.causal,
                prescaled=problem.prescaled,
                mask_by_query=problem.mask_by_query,
                mask_vector=problem.mask_vector,
                precision="tf32x3" if emulated else "ieee",
                lift=problem.lift,
            )
            yield Variant(kernel, tensors, Layout, config, problem.vector, tiles.warps, tiles.stages)

    def bind_forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Forward:
        batch, queries, heads, _ = q.shape
        variant, training = self.variants["forward"], self.problem.training
        programs = batch * heads * cdiv(queries, variant.config.rows)
        launch = variant.bind(q.device, programs, _layout(q, q, k, v, mask, scale))
        new_out = allocator(q, (batch, queries, heads, v.shape[3]))

        def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
            out = new_out(q)
            stats = q.new_empty((2, batch, heads, queries), dtype=torch.float32) if training else None
            launch(q, k, v, mask, out, stats)
            return out, stats

        return forward

    def bind_backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Backward:
        batch, queries, heads, _ = q.shape
        for_dq, for_dkv = self.variants["dq"], self.variants["dkv"]
        key_tiles = batch * k.shape[2] * cdiv(k.shape[1], for_dkv.config.columns)
        split = self.problem.few_keys
        sharers = parts.count(self.card, key_tiles, cdiv(queries, for_dkv.config.rows)) if split else 1
        layout = _layout(d_out, q, k, v, mask, scale, sharers)
        launch_dq = for_dq.bind(q.device, batch * heads * cdiv(queries, for_dq.config.rows), layout)
        launch_dkv = for_dkv.bind(q.device, sharers * key_tiles, layout)
        if split:
            launch_dkv = parts.bind(launch_dkv, sharers, k, v)

        def backward(
            d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, stats: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
            shared = (q, k, v, mask, d_out, stats, stats.new_empty((batch, heads, queries)))
            launch_dq(*shared, out, dq)
            launch_dkv(*shared, dk, dv)
            return dq, dk, dv

        return backward


def _layout(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, sharers: int = 1
) -> Layout:
    return Layout(
        q=Strides.of(q),
        k=Strides.of(k),
        v=Strides.of(v),
        d_out=Strides.of(d_out),
        mask=MaskStrides(*(Offset(mask_stride(mask, axis)) for axis in range(4))),
        batch=q.shape[0],
        heads=q.shape[2],
        kv_heads=k.shape[2],
        queries=q.shape[1],
        keys=k.shape[1],
        parts=sharers,
        scale=scale,
        exponent=score_unit(scale, mask) * LOG2_E,
    )
