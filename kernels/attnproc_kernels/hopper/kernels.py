"""Choose, compile and launch the Hopper kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl

from attnproc_kernels.hopper.backward import hopper_dkv, hopper_dq
from attnproc_kernels.hopper.forward import hopper_forward
from attnproc_kernels.hopper.key_mask import KEYS_A_PROGRAM, MaskLayout, pack_key_mask
from attnproc_kernels.hopper.pipeline import registers_at_launch
from attnproc_kernels.hopper.tile import ROWS, Config, Layout
from attnproc_kernels.launch import Card, Descriptor, Offset, Pointer, Variant, first_that_fits
from attnproc_kernels.problem import LOG2_E, Backward, Forward, Problem, varies_along

# (groups, columns, stages) by padded head dim.
TILES: dict[str, dict[int, Any]] = {
    "forward": {64: dict(groups=3, columns=128, stages=4), 128: dict(groups=2, columns=128, stages=2)},
    "dq": {64: dict(groups=3, columns=64, stages=4), 128: dict(groups=3, columns=64, stages=3)},
    "dkv": {64: dict(groups=2, columns=128, stages=3), 128: dict(groups=2, columns=64, stages=3)},
}


def _padded(dim: int) -> int:
    """The copy engine fills with zeros what lies past the head dim."""
    return 64 if dim <= 64 else 128


class HopperKernels:
    def __init__(self, problem: Problem, card: Card) -> None:
        self.problem, self.card = problem, card
        steps = ("forward", "dq", "dkv") if problem.training else ("forward",)
        self.variants = {step: first_that_fits([self._variant(step)], card) for step in steps}
        if problem.mask_dtype is not None:
            tensors = (Pointer(torch.bool), Pointer(torch.int32))
            self.variants["mask"] = Variant(pack_key_mask, tensors, MaskLayout, KEYS_A_PROGRAM)

    def _variant(self, step: str, **tiles: Any) -> Variant:
        problem, masked = self.problem, self.problem.mask_dtype is not None
        width, v_width = _padded(problem.dim), _padded(problem.v_dim)
        tiles = TILES[step][max(width, v_width)] | tiles
        config = Config(
            **tiles, width=width, v_width=v_width, v_dim=problem.v_dim, masked=masked, training=problem.training
        )

        def blocks(tokens: int) -> list[Descriptor]:
            swizzled = gl.NVMMASharedLayout(128, 16, rank=4)
            return [Descriptor(problem.dtype, (1, 1, tokens, channels), swizzled) for channels in (width, v_width)]

        held, streamed = blocks(ROWS.value), blocks(config.columns)
        words, floats = Pointer(torch.int32, 4) if masked else None, Pointer(torch.float32)
        terms = Descriptor(torch.float32, (1, config.columns), gl.NVMMASharedLayout(0, 32, rank=2))
        kernel, tensors = {
            "forward": (hopper_forward, (held[0], *streamed, held[1], words, floats if problem.training else None)),
            "dq": (hopper_dq, (*held, *streamed, held[0], Pointer(problem.dtype, 8), floats, floats, words)),
            "dkv": (hopper_dkv, (*held, *streamed, *held, terms, words)),
        }[step]
        return Variant(kernel, tensors, Layout, config, registers=registers_at_launch(config.groups))

    def bind_forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Forward:
        batch, queries, heads, _ = q.shape
        variant, training = self.variants["forward"], self.problem.training
        out_shape = (batch, queries, heads, v.shape[3])
        layout = _layout(q, k, mask, scale, _tiles(q, variant))
        programs = min(layout.tiles, self.card.multiprocessors)
        launch = variant.bind(q.device, programs, layout, _by_head(q, k, v, _contiguous(out_shape, q.dtype)))
        pack = self._bind_mask(mask, k)

        def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
            out = q.new_empty(out_shape)
            stats = q.new_empty((2, batch, heads, queries), dtype=torch.float32) if training else None
            launch(q, k, v, out, pack(mask), stats)
            return out, stats

        return forward

    def bind_backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Backward:
        batch, queries, heads, _ = q.shape
        for_dq, for_dkv = self.variants["dq"], self.variants["dkv"]
        dq, dk, dv = (_contiguous(x.shape, x.dtype) for x in (q, k, v))
        layout = _layout(q, k, mask, scale, _tiles(q, for_dq))
        terms_shape = (3 * batch * heads, layout.pitch)
        terms = _contiguous(terms_shape, torch.float32)[:, :queries]
        launch_dq = for_dq.bind(q.device, layout.tiles, layout, _by_head(q, d_out, k, v, dq))
        launch_dkv = for_dkv.bind(q.device, _tiles(k, for_dkv), layout, [*_by_head(k, v, q, d_out, dk, dv), terms])
        pack = self._bind_mask(mask, k)

        def backward(
            d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, stats: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
            terms, words = stats.new_empty(terms_shape), pack(mask)
            launch_dq(q, d_out, k, v, dq, out, stats, terms, words)
            launch_dkv(k, v, q, d_out, dk, dv, terms, words)
            return dq, dk, dv

        return backward

    def _bind_mask(self, mask: Tensor | None, k: Tensor) -> Callable[[Any], Tensor | None]:
        """A function from the mask to its bits."""
        if mask is None:
            return lambda _: None
        batch_stride, key_stride = (Offset(mask.stride(axis) if varies_along(mask, axis) else 0) for axis in (0, 3))
        programs = (k.shape[0] if batch_stride else 1) * cdiv(k.shape[1], KEYS_A_PROGRAM)
        launch = self.variants["mask"].bind(k.device, programs, MaskLayout(batch_stride, key_stride, k.shape[1]))

        def pack(mask: Tensor) -> Tensor:
            words = mask.new_empty(programs * KEYS_A_PROGRAM // 32, dtype=torch.int32)
            launch(mask, words)
            return words

        return pack


def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The layout of a result that does not exist yet."""
    return torch.empty(shape, dtype=dtype, device="meta")


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _tiles(held: Tensor, variant: Variant) -> int:
    batch, tokens, heads, _ = held.shape
    return batch * heads * cdiv(tokens, variant.config.groups * ROWS.value)


def _layout(q: Tensor, k: Tensor, mask: Tensor | None, scale: float, tiles: int) -> Layout:
    batch, queries, heads, _ = q.shape
    by_sample = mask is not None and varies_along(mask, 0)
    return Layout(
        heads=heads,
        kv_heads=k.shape[2],
        queries=queries,
        keys=k.shape[1],
        tiles=tiles,
        mask_stride=cdiv(k.shape[1], KEYS_A_PROGRAM) * KEYS_A_PROGRAM // 32 if by_sample else 0,
        all_heads=batch * heads,
        pitch=Offset(cdiv(queries, 4) * 4),  # the copy engine wants rows that start on 16 bytes
        scale=scale,
        exponent=scale * LOG2_E,
    )
