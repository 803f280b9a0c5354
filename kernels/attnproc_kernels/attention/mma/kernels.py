"""Compile and launch the mma kernels."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention import key_mask
from attnproc_kernels.attention.common import block_sparse as walk
from attnproc_kernels.attention.common import split_q as parts
from attnproc_kernels.attention.mma import tuning
from attnproc_kernels.attention.mma.backward import mma_dkv, mma_dq
from attnproc_kernels.attention.mma.forward import mma_forward
from attnproc_kernels.attention.mma.tile import Config, Layout
from attnproc_kernels.attention.problem import LOG2_E, Backward, Forward, Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, ROUNDED, RouteLaunch
from attnproc_kernels.runtime.launch import Card, Pointer, Strides, Variant, allocator, first_that_fits

# Triton's hash of a kernel depends on which helpers were hashed before. Without a fixed order its disk cache misses.
for _kernel in (mma_forward, mma_dq, mma_dkv):
    getattr(_kernel, "cache_key", None)


def variant(launch: tuning.Launch, problem: Problem, architecture: int, tiles: tuning.Tiles) -> Variant:
    masked, turing = problem.mask_dtype is not None, architecture == 75
    config = Config(
        **tiles._asdict(),
        stages=1 if turing else 2,  # A third gains nothing.
        dim=problem.dim,
        v_dim=problem.v_dim,
        masked=masked,
        turing=turing,
        few_keys=problem.few_keys,
        lift=problem.lift,
    )
    tokens, rows = Pointer(problem.dtype, 8), Pointer(torch.float32)
    inputs = (tokens, tokens, tokens, key_mask.WORDS if masked else None)
    dkv = parts.SHARES if problem.few_keys else tokens
    kernel, tensors = {
        "forward": (mma_forward, (*inputs, tokens, rows if problem.training else None, None, None, None)),
        "dq": (mma_dq, (*inputs, tokens, rows, rows, tokens, tokens)),
        "dkv": (mma_dkv, (*inputs, tokens, rows, rows, dkv, dkv)),
    }[launch]
    return Variant(kernel, tensors, Layout, config, vector=8, warps=tiles.warps)


class MmaKernels:
    def __init__(self, problem: Problem, card: Card, tiles: Mapping[tuning.Launch, tuning.Tiles] | None = None) -> None:
        """`tiles` stands in for the card's table, in a search for a better one."""
        assert card.target is not None, "Gluon does not run in the interpreter"
        self.problem, self.card = problem, card
        self.variants: dict[str, Variant] = {
            launch: first_that_fits([variant(launch, problem, card.target.arch, chosen)], card)
            for launch, chosen in (tiles or tuning.tiles(problem, card.target.arch)).items()
        }
        if problem.training and problem.few_keys:
            self.variants["parts"] = parts.variant(problem.dtype)
        if problem.mask_dtype is not None:
            self.variants["mask"] = key_mask.PACKING

    def bind_forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Forward:
        batch, queries, heads, _ = q.shape
        launch, training = self.bind("forward", q, q, k, v, mask, scale), self.problem.training
        new_out, pack = allocator(q, (batch, queries, heads, v.shape[3])), key_mask.bind(mask, k)

        def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
            out = new_out(q)
            stats = q.new_empty((2, batch, heads, queries), dtype=torch.float32) if training else None
            launch(q, k, v, pack(mask), out, stats, None, None, None)
            return out, stats

        return forward

    def bind_backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Backward:
        launch_dq, launch_dkv = (self.bind(launch, d_out, q, k, v, mask, scale) for launch in ("dq", "dkv"))
        pack = key_mask.bind(mask, k)

        def backward(
            d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, stats: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
            shared = (q, k, v, pack(mask), d_out, stats, stats.new_empty(stats.shape[1:]))
            launch_dq(*shared, out, dq)
            launch_dkv(*shared, dk, dv)
            return dq, dk, dv

        return backward

    def bind(
        self, launch: str, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Callable[..., None]:
        """One launch, as a function of its kernel's tensors."""
        chosen = self.variants[launch]
        batch, held, heads, _ = (k if launch == "dkv" else q).shape
        tiles = batch * heads * cdiv(held, chosen.config.rows)
        split = launch == "dkv" and self.problem.few_keys
        sharers = parts.count(self.card, tiles, cdiv(q.shape[1], chosen.config.columns)) if split else 1
        run = chosen.bind(q.device, sharers * tiles, _layout(d_out, q, k, v, mask, scale, sharers))
        return parts.bind(run, sharers, k, v) if split else run


class MmaRoutes:
    """The forward kernel under a tolerance. Unless tiles are skipped, a rounded head visits every key, with no list."""

    def __init__(self, problem: Problem, card: Card, skipping: bool) -> None:
        assert card.target is not None, "Gluon does not run in the interpreter"
        self.variants = {
            route: first_that_fits([_route_variant(route, problem, card.target.arch, skipping)], card)
            for route in ((EXACT, LISTED, ROUNDED) if skipping else (EXACT, ROUNDED))
        }

    def bind(self, route: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> RouteLaunch:
        chosen, (batch, queries, heads, _) = self.variants[route], q.shape
        programs = batch * heads * cdiv(queries, chosen.config.rows)
        launch = chosen.bind(q.device, programs, _layout(q, q, k, v, mask, scale))
        pack = key_mask.bind(mask, k)
        return lambda x: launch(x.q, x.k, x.v, pack(x.mask), x.out, x.stats, x.routes, x.lists, x.grid)


def _route_variant(route: int, problem: Problem, architecture: int, skipping: bool) -> Variant:
    listed, rounded = skipping and route != EXACT, route == ROUNDED
    problem = replace(problem, mask_dtype=None) if listed else problem
    tiles = tuning.ROUNDED[problem.dim] if rounded else tuning.tiles(problem, architecture)["forward"]
    plain = variant("forward", problem, architecture, tiles)
    q, k, *others = plain.tensors[:5]
    tensors = (
        q,
        Pointer(torch.int8, 16) if rounded else k,
        *others,
        Pointer(torch.float32) if listed else None,
        Pointer(torch.int32),
        walk.LISTS if listed else None,
        Pointer(torch.float32, 4) if rounded else None,
    )
    return replace(plain, tensors=tensors, config=replace(plain.config, route=route))


def _layout(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, sharers: int = 1
) -> Layout:
    return Layout(
        q=Strides.of(q),
        k=Strides.of(k),
        v=Strides.of(v),
        d_out=Strides.of(d_out),
        batch=q.shape[0],
        heads=q.shape[2],
        kv_heads=k.shape[2],
        queries=q.shape[1],
        keys=k.shape[1],
        parts=sharers,
        mask_stride=key_mask.words_apart(mask, k.shape[1]),
        scale=scale,
        exponent=scale * LOG2_E,
    )
