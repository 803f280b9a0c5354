"""Launch the plan's kernels for one set of shapes and strides.

Each method is one stage, and its scratch memory is freed when it returns. At the shortest lengths, planning takes
longer than the kept tiles, and no one stage dominates it. Sharing the heads among several streams gains too little
there to be worth a fork and a join in every call.
"""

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
from attnproc_kernels.attention.tolerance.tokens import MaskStrides, PlanParams
from attnproc_kernels.runtime.launch import Offset, Strides, Variant

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""q, k, v and the mask."""


class Ranking(NamedTuple):
    order: Tensor  # of all heads' queries and then their keys, as `tokens.first_query` and `first_key` count them
    lengths: Tensor | None  # how many of each sample's keys are not masked
    pooled: Tensor  # [heads, (keys, values), groups, dim]
    group_stats: Tensor
    pooled_lse: Tensor  # each query's LSE over the pooled keys alone
    query_spreads: Tensor  # how far each query's scores lie from the pooled key's, in a typical group
    levels: Tensor  # [heads, query tiles, spans]


class Measured(NamedTuple):
    """Each sampled query's squared error, and the squared norm of its exact output. None if the stage did not run."""

    errors: Tensor | None = None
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
    grid: Tensor | None  # None where nothing is quantised


def new_by_head(like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    """[batch, tokens, heads, dim] with the batch and heads of `like`, and each head contiguous."""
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
        self.params = PlanParams(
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
            scale_log2=scale * LOG2_E,
            tolerance=tolerance,
        )
        self._launches: dict[Any, Callable[..., None]] = {}

    def _launch(self, kernel: Any, per_head: int, /, *tensors: Tensor | None, **changes: Any) -> None:
        """`per_head` counts the programs, and `changes` replace fields of the params."""
        if (launch := self._launches.get(key := (id(kernel), *changes.values()))) is None:
            params = self.params._replace(**changes)
            launch = self._launches[key] = self.variants[kernel].bind(self.device, self.heads * per_head, params)
        launch(*tensors)

    def _programs(self, kernel: Any, rows: int) -> int:
        return cdiv(rows, self.variants[kernel].config.block)

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((self.heads, *shape), dtype=dtype, device=self.device)

    def _rank_tokens(self, q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """(ranks, moments, covariances)"""
        rules, params, dim = self.rules, self.params, self.rules.dim
        moments, covariances = self._new(2, 2, dim), self._new(2, dim, dim, dtype=self.dtype)
        centroids, axes = (self._new(2, rules.centroids, dim, dtype=self.dtype) for _ in range(2))
        limits, splits = self._new(2, 2, rules.centroids), rules.kmeans_splits
        sums, tallies = self._new(2, splits, rules.centroids, dim), self._new(2, splits, 2, rules.centroids)
        inputs, longest = (q, k, mask, moments), max(params.queries, params.keys)
        self._launch(sides.token_moments, 2, *inputs, covariances, centroids)
        self._launch(ordering.tally_members, 2 * splits, *inputs, covariances, centroids, sums, tallies)
        self._launch(ordering.update_centroids, 2, covariances, sums, tallies, centroids, axes, limits)
        ranks = self._new(params.queries + params.keys, dtype=torch.int32).flatten()
        blocks = self._programs(ordering.rank_tokens, longest)
        self._launch(ordering.rank_tokens, 2 * blocks, *inputs, covariances, centroids, axes, limits, ranks)

        filters = torch.empty_like(covariances), self._new(2)
        self._launch(low_variance.make_filters, 2, *inputs, covariances, *filters)
        blocks = self._programs(low_variance.mark_outliers, longest)
        self._launch(low_variance.mark_outliers, 2 * blocks, *inputs, *filters, ranks)
        return ranks, moments, covariances

    def rank(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Ranking, Tensor, Tensor]:
        """(the ranking, sorted k, sorted v)"""
        params, groups = self.params, self.params.groups
        ranks, moments, covariances = self._rank_tokens(q, k, mask)
        ranks, order = ranks.sort(stable=True)
        lengths = None if mask is None else mask.expand(len(q), 1, 1, params.keys).sum((1, 2, 3), dtype=torch.int32)
        sorted_k, sorted_v = (new_by_head(q, params.keys) for _ in "kv")
        pools = self._new(2, groups, self.rules.dim, dtype=self.dtype), self._new(pooled_keys.GROUP_STATS.value, groups)
        self._launch(pooled_keys.pool_keys, groups, k, v, order, lengths, moments, sorted_k, sorted_v, *pools)
        blocks = self._programs(pooled_keys.group_risks, groups * self.rules.group)
        self._launch(pooled_keys.group_risks, blocks, ranks, lengths, moments, covariances, sorted_k, *pools)
        levels = self._new(self.query_tiles, params.spans, dtype=torch.int8)
        results = self._new(params.queries), self._new(params.queries), levels
        self._launch(risk.rank_tiles, self.query_tiles, q, order, ranks, lengths, moments, *pools, *results)
        return Ranking(order, lengths, *pools, *results), sorted_k, sorted_v

    def measure_cuts(self, q: Tensor, ranking: Ranking, sorted_k: Tensor, sorted_v: Tensor) -> Measured:
        rules, tiles = self.rules, cdiv(self.params.keys, self.rules.tile)
        splits = 1 + cdiv(tiles, self.variants[probes.probe_tiles].config.step)
        entries = self._new(rules.probes, tiles + 1, rules.dim, dtype=self.dtype), self._new(rules.probes, tiles + 1, 2)
        pools = (ranking.pooled, ranking.group_stats, ranking.pooled_lse)
        tensors = (q, ranking.order, ranking.lengths, sorted_k, sorted_v, *pools, *entries)
        self._launch(probes.probe_tiles, splits * self._programs(probes.probe_tiles, rules.probes), *tensors)
        measured = Measured(self._new(rules.probes, rules.levels), self._new(rules.probes))
        self._launch(probes.measure_cuts, rules.probes, *entries, ranking.levels, *measured)
        return measured

    def _draw(self, importances: Tensor) -> Draws:
        sample = Draws(importances, self._new(), self._new(self.rules.draws, dtype=torch.int32))
        self._launch(draws.draw_queries, 1, *sample)
        return sample

    def _new_partials(self, sets: int) -> tuple[Tensor, Tensor]:
        """(outputs, LSEs) for each draw and split of the keys."""
        shape = (sets, self.rules.draws, draws.SPLITS.value)
        return self._new(*shape, self.rules.dim, dtype=self.dtype), self._new(*shape)

    def quantise(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Measured]:
        """(k8, its quantisation grid, the errors). k, v and the mask may be the call's, or the sorted ones."""
        count, splits, dim = self.rules.draws, draws.SPLITS.value, self.rules.dim
        strides = {"k": Strides.of(k), "v": Strides.of(v), "mask": _mask_strides(mask), "kv_heads": k.shape[2]}
        ranges, k8, grid = self._new(4, splits, dim), new_by_head(q, self.params.keys, torch.int8), self._new(2, dim)
        importances, partials = self._new(self.params.queries), self._new_partials(2)
        measured = Measured(self._new(count), self._new(count))
        self._launch(quantisation.find_ranges, splits, k, mask, ranges, **strides)
        radii = self._new(tiles := cdiv(self.params.keys, self.rules.tile))
        self._launch(quantisation.quantise_keys, tiles, k, mask, ranges, k8, grid, radii, **strides)
        blocks = self._programs(quantisation.weigh_queries, self.params.queries)
        self._launch(quantisation.weigh_queries, blocks, q, grid, radii, importances)
        sample = self._draw(importances)
        operands = (q, k, v, mask, k8, grid)
        self._launch(quantisation.probe_quantisation, 2 * splits, *operands, sample.drawn, *partials, **strides)
        self._launch(quantisation.measure_quantisation, count, *sample, *partials, *measured)
        return k8, grid, measured

    def cut(self, levels: Tensor | None, of_cuts: Measured, of_quantisation: Measured) -> Cuts:
        cuts = None if levels is None else self._new(dtype=torch.int32)
        chosen = Cuts(self._new(dtype=torch.int32), cuts, self._new(2).view(-1, self.params.heads, 2))
        self._launch(cut.choose_routes, 1, *of_cuts, levels, *of_quantisation, *chosen)
        return chosen

    def list_tiles(self, q: Tensor, ranking: Ranking, chosen: Cuts) -> tuple[Tensor, Tensor, Tensor]:
        """(sorted q, the block-sparse lists, the skipped spans as bits)"""
        sorted_q = q.new_empty(q.shape)
        lists = self._new(self.query_tiles, block_sparse.LIST_LENGTH.value, dtype=torch.int32)
        skip_bits = self._new(self.query_tiles, self.rules.max_spans // 32, dtype=torch.int32)
        inputs = (q, ranking.order, ranking.lengths, ranking.levels, chosen.routes, chosen.cuts)
        self._launch(cut.list_tiles, self.query_tiles, *inputs, sorted_q, lists, skip_bits)
        return sorted_q, lists, skip_bits

    def finish(
        self, q: Tensor, plan: Plan, skip_bits: Tensor, sparse_out: Tensor, stats: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(the output, each query's importance). Neither is written for a head on the exact route."""
        ranking = plan.ranking
        assert ranking is not None
        out, blocks = torch.empty_like(sparse_out), self._programs(finish.add_pooled_keys, self.params.queries)
        importances = self._new(self.params.queries)
        inputs = (q, ranking.order, ranking.pooled, ranking.group_stats, ranking.pooled_lse, ranking.query_spreads)
        sparse_pass = (plan.chosen.routes, plan.grid, skip_bits, sparse_out, stats)
        self._launch(finish.add_pooled_keys, blocks, *inputs, *sparse_pass, out, importances)
        return out, importances

    def audit(
        self, inputs: Inputs, plan: Plan, of_cuts: Measured, of_quantisation: Measured, out: Tensor, importances: Tensor
    ) -> None:
        """This changes the plan: each head gets a better estimate, or the exact route."""
        assert plan.ranking is not None
        sample, partials, errors = self._draw(importances), self._new_partials(1), self._new(self.rules.draws)
        shared = (plan.ranking.order, plan.chosen.routes, sample.drawn, *partials)
        self._launch(audit.probe_output, draws.SPLITS.value, *inputs, *shared)
        self._launch(audit.measure_output, self.rules.draws, *shared, out, errors)
        self._launch(audit.judge_heads, 1, *of_cuts, *of_quantisation, *sample, errors, *plan.chosen)
