"""Attention within a tolerance: make a plan, and have a family's forward kernel follow it."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.planner import Measured, Plan, Planner, new_by_head
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED, Operands, Routes
from attnproc_kernels.attention.tolerance.rules import Rules
from attnproc_kernels.attention.tolerance.variants import compile_plan
from attnproc_kernels.runtime.launch import Card

Run = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Plan]]


class TolerantKernels:
    def __init__(self, problem: Problem, card: Card, routes: Routes, skips: bool, rules: Rules | None = None) -> None:
        self.problem, self.routes, self.rules = problem, routes, rules or Rules(problem.dim)
        self.skips, self.quantises = skips, QUANTISED in routes.variants
        self.plan_variants = compile_plan(problem, card, self.rules, skips, self.quantises)
        self.variants = {**routes.variants, **self.plan_variants}

    def bind(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, tolerance: float) -> Run:
        planner = Planner(self.plan_variants, self.rules, (q, k, v, mask), scale, tolerance)
        exact = self.routes.bind(EXACT, q, k, v, mask, scale)
        approximate = (self._bind_skipping if self.skips else self._bind_quantising)(planner, q, k, v, mask, scale)

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Plan]:
            out, plan = approximate(q, k, v, mask)
            exact(Operands(q, k, v, out, plan.chosen.routes, mask))
            return out, plan

        return run

    def _bind_quantising(
        self, planner: Planner, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Callable[..., tuple[Tensor, Plan]]:
        quantised = self.routes.bind(QUANTISED, q, k, v, mask, scale)

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Plan]:
            k8, grid, measured = planner.quantise(q, k, v, mask)
            chosen, out = planner.cut(None, Measured(), measured), q.new_empty(q.shape)
            quantised(Operands(q, k8, v, out, chosen.routes, mask, grid=grid))
            return out, Plan(chosen, None, grid)

        return run

    def _bind_skipping(
        self, planner: Planner, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Callable[..., tuple[Tensor, Plan]]:
        (batch, queries, heads, _), keys = q.shape, k.shape[1]
        like_q, like_k = q.new_empty(q.shape), new_by_head(q, keys)  # Binding needs only shapes and strides.
        listed = (route for route in self.routes.variants if route != EXACT)
        sparse = {route: self.routes.bind(route, like_q, like_k, like_k, None, scale) for route in listed}

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Plan]:
            # The order of these lines bounds the memory: no more than four tensors of k's size exist at once.
            inputs = q, k, v, mask
            ranking, k, v = planner.rank(*inputs)
            of_cuts = planner.measure_cuts(q, ranking, k, v)
            k8, grid, of_quantisation = k, None, Measured()
            if self.quantises:
                k8, grid, of_quantisation = planner.quantise(q, k, v, _sorted_mask(ranking.lengths, keys))
            plan = Plan(planner.cut(ranking.levels, of_cuts, of_quantisation), ranking, grid)
            # The block-sparse pass overwrites sorted q with its output: it is done with a query by then.
            sorted_q, lists, skip_bits = planner.list_tiles(q, ranking, plan.chosen)
            stats = q.new_empty((2, batch, heads, queries), dtype=torch.float32)
            operands = Operands(sorted_q, k, v, sorted_q, plan.chosen.routes, None, stats, lists, grid)
            sparse[LISTED](operands)
            operands = operands._replace(k=k8)
            del k, k8, v  # The quantised route may need k's room for a copy of v.
            if self.quantises:
                sparse[QUANTISED](operands)
            del operands
            out, importances = planner.finish(q, plan, skip_bits, sorted_q, stats)
            planner.audit(inputs, plan, of_cuts, of_quantisation, out, importances)
            return out, plan

        return run


def _sorted_mask(lengths: Tensor | None, keys: int) -> Tensor | None:
    """The key mask in sorted order, where the masked keys come last."""
    return None if lengths is None else torch.arange(keys, device=lengths.device) < lengths.view(-1, 1, 1, 1)
