"""Launch the plan's kernels for one layout. Each method is one stage, and its scratch memory ends with it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.problem import LOG2_E, mask_stride
from attnproc_kernels.attention.tolerance import (
    audit,
    cut,
    draws,
    finish,
    low_variance,
    ordering,
    pooled_keys,
    probes,
    quantisation,
    risk,
    sides,
)
from attnproc_kernels.attention.tolerance.rules import Rules
from attnproc_kernels.attention.tolerance.tokens import Layout, MaskStrides
from attnproc_kernels.runtime.launch import Offset, Strides, Variant

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""q, k, v and the mask."""


class Ranking(NamedTuple):
    order: Tensor  # of all heads' queries and then their keys, as `tokens.first_query` and `first_key` count them
    lengths: Tensor | None  # each sample's keys that the mask keeps
    means: Tensor
    traits: Tensor
    rough_totals: Tensor  # the logarithm of each query's total weight, by the stand-ins
    query_spreads: Tensor  # how far each query's scores lie from their stand-in's, in a usual group
    levels: Tensor  # [heads, query tiles, spans]


class Prices(NamedTuple):
    errors: Tensor | None = None  # each probe's, squared
    norms: Tensor | None = None


class Draws(NamedTuple):
    importances: Tensor  # of every query
    mean_importances: Tensor
    drawn: Tensor  # [heads, draws]


class Cuts(NamedTuple):
    routes: Tensor
    cuts: Tensor | None
    outcome: Tensor  # [batch, heads, (share of tiles kept, estimated error)]


class Plan(NamedTuple):
    chosen: Cuts
    ranking: Ranking | None  # None where no tile is skipped
    grid: Tensor | None  # None where nothing is rounded


def new_by_head(like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    """[batch, tokens, heads, dim] with the batch and heads of `like`, and each head in one piece."""
    batch, _, heads, dim = like.shape
    return like.new_empty((batch, heads, tokens, dim), dtype=dtype).transpose(1, 2)


def _mask_strides(mask: Tensor | None) -> MaskStrides:
    return MaskStrides(batch=Offset(mask_stride(mask, 0)), key=Offset(mask_stride(mask, 3)))


class Planner:
    def __init__(
        self,
        variants: Mapping[Any, Variant],
        rules: Rules,
        inputs: Inputs,
        scale: float,
        tolerance: float,
    ) -> None:
        q, k, v, mask = inputs
        batch, queries, heads, _ = q.shape
        keys, span_bits = k.shape[1], rules.span_bits(k.shape[1])
        span = rules.tile << span_bits
        self.variants, self.rules, self.device, self.dtype = variants, rules, q.device, q.dtype
        self.heads, self.query_tiles = batch * heads, cdiv(queries, rules.tile)
        self.layout = Layout(
            q=Strides.of(q),
            k=Strides.of(k),
            v=Strides.of(v),
            mask=_mask_strides(mask),
            heads=heads,
            kv_heads=k.shape[2],
            all_heads=self.heads,
            queries=queries,
            keys=keys,
            spans=cdiv(keys, span),
            span_bits=span_bits,
            groups=cdiv(keys, rules.group * (128 << span_bits)) * (128 << span_bits),
            exponent=scale * LOG2_E,
            tolerance=tolerance,
        )
        self._launches: dict[Any, Callable[..., None]] = {}

    def _launch(self, kernel: Any, per_head: int, /, *tensors: Tensor | None, **changes: Any) -> None:
        """`changes` are to the layout."""
        if (launch := self._launches.get(key := (id(kernel), *changes.values()))) is None:
            layout = self.layout._replace(**changes)
            launch = self._launches[key] = self.variants[kernel].bind(self.device, self.heads * per_head, layout)
        launch(*tensors)

    def _programs(self, kernel: Any, rows: int) -> int:
        return cdiv(rows, self.variants[kernel].config.rows)

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((self.heads, *shape), dtype=dtype, device=self.device)

    def _rank_tokens(self, q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """(ranks, moments, covariances)"""
        rules, layout, dim = self.rules, self.layout, self.rules.dim
        moments, covariances = self._new(2, 2, dim), self._new(2, dim, dim, dtype=self.dtype)
        centres, axes = (self._new(2, rules.centres, dim, dtype=self.dtype) for _ in range(2))
        limits = self._new(2, 2, rules.centres)
        sums, tallies = self._new(2, rules.parts, rules.centres, dim), self._new(2, rules.parts, 2, rules.centres)
        inputs, longest = (q, k, mask, moments), max(layout.queries, layout.keys)
        self._launch(sides.survey_tokens, 2, *inputs, covariances, centres)
        self._launch(ordering.tally_members, 2 * rules.parts, *inputs, covariances, centres, sums, tallies)
        self._launch(ordering.move_centres, 2, covariances, sums, tallies, centres, axes, limits)
        ranks = self._new(layout.queries + layout.keys, dtype=torch.int32).flatten()
        parts = self._programs(ordering.rank_tokens, longest)
        self._launch(ordering.rank_tokens, 2 * parts, *inputs, covariances, centres, axes, limits, ranks)

        sieves = torch.empty_like(covariances), self._new(2)
        self._launch(low_variance.make_sieves, 2, *inputs, covariances, *sieves)
        self._launch(
            low_variance.mark_outliers, 2 * self._programs(low_variance.mark_outliers, longest), *inputs, *sieves, ranks
        )
        return ranks, moments, covariances

    def rank(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Ranking, Tensor, Tensor]:
        """Also gives k and v in the ranking's order."""
        layout, groups = self.layout, self.layout.groups
        ranks, moments, covariances = self._rank_tokens(q, k, mask)
        ranks, order = ranks.sort(stable=True)
        lengths = None if mask is None else mask.expand(len(q), 1, 1, layout.keys).sum((1, 2, 3), dtype=torch.int32)
        sorted_k, sorted_v = (new_by_head(q, layout.keys) for _ in "kv")
        means, traits = (
            self._new(2, groups, self.rules.dim, dtype=self.dtype),
            self._new(pooled_keys.TRAITS.value, groups),
        )
        self._launch(pooled_keys.pool_keys, groups, k, v, order, lengths, moments, sorted_k, sorted_v, means, traits)
        parts = self._programs(pooled_keys.weigh_stakes, groups * self.rules.group)
        self._launch(pooled_keys.weigh_stakes, parts, ranks, lengths, moments, covariances, sorted_k, means, traits)
        levels = self._new(self.query_tiles, layout.spans, dtype=torch.int8)
        results = self._new(layout.queries), self._new(layout.queries), levels
        self._launch(risk.rank_tiles, self.query_tiles, q, order, ranks, lengths, moments, means, traits, *results)
        return Ranking(order, lengths, means, traits, *results), sorted_k, sorted_v

    def price_cuts(self, q: Tensor, ranking: Ranking, sorted_k: Tensor, sorted_v: Tensor) -> Prices:
        rules, tiles = self.rules, cdiv(self.layout.keys, self.rules.tile)
        runs = 1 + cdiv(tiles, self.variants[probes.probe_tiles].config.step)
        entries = self._new(rules.probes, tiles + 1, rules.dim, dtype=self.dtype), self._new(rules.probes, tiles + 1, 2)
        stand_in = (ranking.means, ranking.traits, ranking.rough_totals)
        tensors = (q, ranking.order, ranking.lengths, sorted_k, sorted_v, *stand_in, *entries)
        self._launch(probes.probe_tiles, runs * self._programs(probes.probe_tiles, rules.probes), *tensors)
        prices = Prices(self._new(rules.probes, rules.levels), self._new(rules.probes))
        self._launch(probes.price_cuts, rules.probes, *entries, ranking.levels, *prices)
        return prices

    def _draw(self, importances: Tensor) -> Draws:
        sample = Draws(importances, self._new(), self._new(self.rules.draws, dtype=torch.int32))
        self._launch(draws.draw_queries, 1, *sample)
        return sample

    def _new_entries(self, sets: int) -> tuple[Tensor, Tensor]:
        """(outputs, logarithms of the totals) for each draw and run of keys."""
        shape = (sets, self.rules.draws, draws.RUNS.value)
        return self._new(*shape, self.rules.dim, dtype=self.dtype), self._new(*shape)

    def round(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Prices]:
        """(k8, its grid, prices). k, v and the mask may be the call's, or the sorted ones."""
        count, runs, dim = self.rules.draws, draws.RUNS.value, self.rules.dim
        strides = {"k": Strides.of(k), "v": Strides.of(v), "mask": _mask_strides(mask), "kv_heads": k.shape[2]}
        ranges, k8, grid = self._new(4, runs, dim), new_by_head(q, self.layout.keys, torch.int8), self._new(2, dim)
        importances, entries = self._new(self.layout.queries), self._new_entries(2)
        prices = Prices(self._new(count), self._new(count))
        self._launch(quantisation.find_ranges, runs, k, mask, ranges, **strides)
        reaches = self._new(tiles := cdiv(self.layout.keys, self.rules.tile))
        self._launch(quantisation.quantise_keys, tiles, k, mask, ranges, k8, grid, reaches, **strides)
        parts = self._programs(quantisation.weigh_queries, self.layout.queries)
        self._launch(quantisation.weigh_queries, parts, q, grid, reaches, importances)
        sample = self._draw(importances)
        self._launch(
            quantisation.probe_quantisation, 2 * runs, q, k, v, mask, k8, grid, sample.drawn, *entries, **strides
        )
        self._launch(quantisation.price_quantisation, count, *sample, *entries, *prices)
        return k8, grid, prices

    def cut(self, levels: Tensor | None, of_cuts: Prices, of_rounding: Prices) -> Cuts:
        cuts = None if levels is None else self._new(dtype=torch.int32)
        chosen = Cuts(self._new(dtype=torch.int32), cuts, self._new(2).view(-1, self.layout.heads, 2))
        self._launch(cut.choose_routes, 1, *of_cuts, levels, *of_rounding, *chosen)
        return chosen

    def list_tiles(self, q: Tensor, ranking: Ranking, chosen: Cuts) -> tuple[Tensor, Tensor, Tensor]:
        """(q in the ranking's order, the lists, the skipped spans as bits)"""
        sorted_q = q.new_empty(q.shape)
        lists = self._new(self.query_tiles, block_sparse.LIST_LENGTH.value, dtype=torch.int32)
        skips = self._new(self.query_tiles, self.rules.most_spans // 32, dtype=torch.int32)
        inputs = (q, ranking.order, ranking.lengths, ranking.levels, chosen.routes, chosen.cuts)
        self._launch(cut.list_tiles, self.query_tiles, *inputs, sorted_q, lists, skips)
        return sorted_q, lists, skips

    def finish(self, q: Tensor, plan: Plan, skips: Tensor, walked: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
        """(the output, each query's importance), but for the exact heads."""
        ranking = plan.ranking
        assert ranking is not None
        out, parts = torch.empty_like(walked), self._programs(finish.add_pooled_keys, self.layout.queries)
        importances = self._new(self.layout.queries)
        inputs = (q, ranking.order, ranking.means, ranking.traits, ranking.rough_totals, ranking.query_spreads)
        walk_left = (plan.chosen.routes, plan.grid, skips, walked, stats)
        self._launch(finish.add_pooled_keys, parts, *inputs, *walk_left, out, importances)
        return out, importances

    def audit(
        self, inputs: Inputs, plan: Plan, of_cuts: Prices, of_rounding: Prices, out: Tensor, importances: Tensor
    ) -> None:
        """Changes the plan: each head gets a better estimate, or the exact route."""
        assert plan.ranking is not None
        sample, entries, errors = self._draw(importances), self._new_entries(1), self._new(self.rules.draws)
        shared = (plan.ranking.order, plan.chosen.routes, sample.drawn, *entries)
        self._launch(audit.probe_output, draws.RUNS.value, *inputs, *shared)
        self._launch(audit.price_output, self.rules.draws, *shared, out, errors)
        self._launch(audit.judge_heads, 1, *of_cuts, *of_rounding, *sample, errors, *plan.chosen)
