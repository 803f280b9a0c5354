"""Choose, compile and launch the Hopper kernels."""

from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention import key_mask, mask_survey
from attnproc_kernels.attention.common import block_sparse as walk
from attnproc_kernels.attention.hopper import tuning
from attnproc_kernels.attention.hopper.backward import hopper_backward
from attnproc_kernels.attention.hopper.forward import hopper_forward
from attnproc_kernels.attention.hopper.pipeline import registers_at_launch
from attnproc_kernels.attention.hopper.row_terms import TERMS_A_BLOCK, TermsLayout, pack_row_terms
from attnproc_kernels.attention.hopper.tile import ROWS, Config, Layout
from attnproc_kernels.attention.hopper.tuning import Tiling
from attnproc_kernels.attention.portable.kernels import PortableKernels
from attnproc_kernels.attention.problem import LOG2_E, Backward, Forward, Problem, score_unit
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, RouteLaunch
from attnproc_kernels.runtime.launch import (
    Card,
    Descriptor,
    Pointer,
    Strides,
    Variant,
    allocator,
    first_that_fits,
    first_unspilled,
)

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in (hopper_forward, hopper_backward, pack_row_terms, mask_survey.survey_tiles, mask_survey.list_seen_tiles):
    getattr(_kernel, "cache_key", None)


def _config(problem: Problem, tiles: tuning.Tiles) -> Config:
    width, v_width = tuning.widths(problem)
    masked = problem.mask_dtype is not None and not problem.mask_by_query_alone
    return Config(
        **tiles._asdict(),
        dim=problem.dim,
        width=width,
        v_dim=problem.v_dim,
        v_width=v_width,
        float16=problem.dtype == torch.float16,
        lift=problem.lift,
        masked=masked,
        mask_by_query=masked and problem.mask_by_query,
        mask_by_query_alone=problem.mask_by_query_alone,
        biased=problem.biased,
        training=problem.training,
    )


def _descriptors(dtype: torch.dtype, config: Config) -> list[Descriptor]:
    """Of q, k, v and the output."""
    held, streamed = ROWS.value, config.columns
    blocks = (held, config.width), (streamed, config.width), (streamed, config.v_width), (held, config.v_width)
    return [Descriptor(dtype, (1, 1, *block), gl.NVMMASharedLayout(128, 16, rank=4)) for block in blocks]


def _forward_variant(problem: Problem, tiling: Tiling, route: int | None = None) -> Variant:
    # Biases are most often -10,000, or another stand-in for -inf that no fixed reference would survive.
    always_careful = problem.biased or tiling == "brief"
    config = replace(
        _config(problem, tuning.forward_tiles(problem, tiling)),
        always_careful=always_careful,
        base_two=problem.base_two and not always_careful,
        # Under a tolerance the statistics serve only to add the stand-ins, for which the rounded sums are right.
        exact_sums=problem.training and route is None,
        route=route or 0,
    )
    tensors = (
        *_descriptors(problem.dtype, config),
        mask_survey.LEVELS if config.masked else None,
        mask_survey.entries_type(problem),
        walk.LISTS if route == LISTED or config.mask_by_query else None,
        Pointer(torch.float32) if config.training else None,
        None if route is None else Pointer(torch.int32),
    )
    return Variant(hopper_forward, tensors, Layout, config, registers=registers_at_launch(config.groups))


def _backward_variant(problem: Problem) -> Variant:
    config = _config(problem, tuning.backward_tiles(problem))
    q, k, v, out = _descriptors(problem.dtype, config)
    terms = Descriptor(torch.float32, (1, TERMS_A_BLOCK.value), gl.NVMMASharedLayout(0, 32, rank=2))
    tensors = (q, k, v, out, terms, q, k, v, key_mask.WORDS if config.masked else None)
    return Variant(hopper_backward, tensors, Layout, config, registers=registers_at_launch(config.groups))


def _forward_that_fits(problem: Problem, card: Card, tiling: Tiling, route: int | None = None) -> Variant:
    """Spills depend on the compiler's release, and can cost more than any tiling gains."""
    variants = (_forward_variant(problem, each, route) for each in tuning.tilings_from(tiling))
    return first_that_fits([first_unspilled(variants, card)], card)


class HopperKernels:
    def __init__(self, problem: Problem, card: Card, tiling: Tiling = "plain", small: bool = False) -> None:
        self.problem, self.card = problem, card
        self.variants = {"forward": _forward_that_fits(problem, card, tiling)}
        self.variants |= mask_survey.variants(problem)
        self.portable = None
        if problem.training and not tuning.has_backward(problem):
            self.portable = PortableKernels(problem, card, small, backward_only=True)
            self.variants |= self.portable.variants
        elif problem.training:
            self.variants["backward"] = backward = first_that_fits([_backward_variant(problem)], card)
            tensors = (*[Pointer(problem.dtype, 8)] * 2, Pointer(torch.float32), Pointer(torch.float32, 4))
            self.variants["terms"] = Variant(pack_row_terms, tensors, TermsLayout, backward.config, vector=8)
            if problem.mask_dtype is not None:
                self.variants["mask"] = key_mask.PACKING

    def bind_forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Forward:
        batch, queries, heads, _ = q.shape
        variant, training = self.variants["forward"], self.problem.training
        out_shape = (batch, queries, heads, v.shape[3])
        layout = _layout(q, k, mask, scale, variant.config)
        programs = layout.tiles if variant.config.mask_by_query else min(layout.tiles, self.card.multiprocessors)
        launch = variant.bind(q.device, programs, layout, _by_head(q, k, v, _contiguous(out_shape, q.dtype)))
        new_out, survey = allocator(q, out_shape), mask_survey.bind(self.problem, mask, k.shape[1])

        def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
            out = new_out(q)
            stats = q.new_empty((2, batch, heads, queries), dtype=torch.float32) if training else None
            launch(q, k, v, out, *survey(mask), stats, None)
            return out, stats

        return forward

    def bind_backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Backward:
        if self.portable is not None:
            return self.portable.bind_backward(d_out, q, k, v, mask, scale)
        batch, queries, heads, _ = q.shape
        variant = self.variants["backward"]
        layout = _layout(q, k, mask, scale, variant.config)
        terms_shape = (batch * heads * cdiv(queries, ROWS.value), TERMS_A_BLOCK.value)
        out, *results = (_contiguous(x.shape, x.dtype) for x in (d_out, q, k, v))
        terms_layout = TermsLayout(Strides.of(d_out), Strides.of(out), batch, heads, queries, layout.exponent)
        launch_terms = self.variants["terms"].bind(q.device, terms_shape[0], terms_layout)
        views = [*_by_head(q, k, v, d_out), _contiguous(terms_shape, torch.float32), *_by_head(*results)]
        # A block that can fetch its next tile ahead stays for several. Otherwise the hardware balances them better.
        programs = layout.key_tiles + layout.tiles
        if variant.config.held_stages > 1:
            programs = min(programs, self.card.multiprocessors)
        launch = variant.bind(q.device, programs, layout, views)
        pack = key_mask.bind(mask, k)

        def backward(
            d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, stats: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
            terms = stats.new_empty(terms_shape)
            launch_terms(d_out, out, stats, terms)
            launch(q, k, v, d_out, terms, dq, dk, dv, pack(mask))
            return dq, dk, dv

        return backward


class HopperRoutes:
    """The forward kernel under a tolerance. 8-bit products do not pay on this card."""

    def __init__(self, problem: Problem, card: Card, tiling: Tiling) -> None:
        self.problem = problem
        listed = replace(problem, mask_dtype=None, training=True)  # It leaves statistics, as for a backward pass.
        self.variants = {
            EXACT: _forward_that_fits(problem, card, tiling, EXACT),
            LISTED: _forward_that_fits(listed, card, "plain", LISTED),
        }

    def bind(self, route: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> RouteLaunch:
        variant = self.variants[route]
        layout = _layout(q, k, mask, scale, variant.config)
        launch = variant.bind(q.device, layout.tiles, layout, _by_head(q, k, v, _contiguous(q.shape, q.dtype)))
        survey = mask_survey.bind(self.problem, mask, k.shape[1])
        return lambda x: launch(x.q, x.k, x.v, x.out, *survey(x.mask)._replace(lists=x.lists), x.stats, x.routes)


def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The layout of a result that does not exist yet."""
    return torch.empty(shape, dtype=dtype, device="meta")


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _layout(q: Tensor, k: Tensor, mask: Tensor | None, scale: float, config: Config) -> Layout:
    batch, queries, heads, _ = q.shape
    rows = config.groups * ROWS.value
    return Layout(
        heads=heads,
        kv_heads=k.shape[2],
        queries=queries,
        keys=k.shape[1],
        tiles=tuning.count_tiles(q.shape, rows),
        key_tiles=tuning.count_tiles(k.shape, rows),
        planes=mask_survey.Planes.of(mask),
        mask_stride=key_mask.words_apart(mask, k.shape[1]),
        all_heads=batch * heads,
        scale=scale,
        exponent=score_unit(scale, mask) * LOG2_E,
    )
