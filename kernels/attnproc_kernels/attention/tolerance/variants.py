"""The tiles of the plan's kernels, and their compilation."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.problem import Problem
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
from attnproc_kernels.attention.tolerance.tokens import Config, PlanParams
from attnproc_kernels.runtime.launch import Card, Pointer, Variant, first_that_fits


class Tiles(NamedTuple):
    block: int  # 0 where the rules fix it
    step: int
    warps: int
    stages: int  # or fewer, if so many do not fit


# For head dims 64 and 128. More work in each program is no faster, even at the shortest lengths.
# Triton's disk cache needs the kernels to be hashed in a fixed order, which is that of these tables.
_SKIPPING = {
    sides.token_moments: (Tiles(0, 128, 8, 1), Tiles(0, 128, 8, 1)),
    ordering.tally_members: (Tiles(0, 64, 4, 1), Tiles(0, 128, 8, 1)),
    ordering.update_centroids: (Tiles(0, 0, 8, 1), Tiles(0, 0, 8, 1)),
    ordering.rank_tokens: (Tiles(1024, 128, 4, 1), Tiles(1024, 128, 4, 1)),
    low_variance.make_filters: (Tiles(0, 128, 8, 1), Tiles(0, 128, 8, 1)),
    low_variance.mark_outliers: (Tiles(512, 128, 4, 1), Tiles(512, 64, 4, 1)),
    pooled_keys.pool_keys: (Tiles(0, 0, 2, 1), Tiles(0, 0, 2, 1)),
    pooled_keys.group_risks: (Tiles(512, 128, 4, 1), Tiles(512, 64, 4, 1)),
    risk.rank_tiles: (Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2)),
    probes.probe_tiles: (Tiles(128, 8, 8, 3), Tiles(128, 8, 8, 2)),
    probes.measure_cuts: (Tiles(0, 128, 4, 1), Tiles(0, 128, 4, 1)),
    cut.list_tiles: (Tiles(0, 0, 4, 1), Tiles(0, 0, 4, 1)),
    finish.add_pooled_keys: (Tiles(128, 64, 4, 3), Tiles(128, 32, 4, 3)),
    audit.probe_output: (Tiles(0, 64, 4, 3), Tiles(0, 64, 4, 3)),
    audit.measure_output: (Tiles(0, 0, 1, 1), Tiles(0, 0, 1, 1)),
    audit.judge_heads: (Tiles(0, 0, 4, 1), Tiles(0, 0, 4, 1)),
}
_QUANTISING = {
    quantisation.find_ranges: (Tiles(0, 64, 4, 1), Tiles(0, 32, 4, 1)),
    quantisation.quantise_keys: (Tiles(0, 64, 4, 1), Tiles(0, 32, 4, 1)),
    quantisation.weigh_queries: (Tiles(128, 0, 4, 1), Tiles(64, 0, 4, 1)),
    quantisation.probe_quantisation: (Tiles(0, 32, 4, 3), Tiles(0, 32, 4, 3)),
    quantisation.measure_quantisation: (Tiles(0, 0, 1, 1), Tiles(0, 0, 1, 1)),
}
_EITHER = {
    draws.draw_queries: (Tiles(128, 64, 8, 1), Tiles(128, 64, 8, 1)),
    cut.choose_routes: (Tiles(0, 8192, 8, 1), Tiles(0, 8192, 8, 1)),
}
# The tiles that differ on cards without wgmma. They were timed on an H100 that emulated sm86.
_ON_MMA = {
    ordering.tally_members: (Tiles(0, 64, 4, 1), Tiles(0, 64, 4, 1)),
    risk.rank_tiles: (Tiles(32, 32, 4, 3), Tiles(64, 32, 4, 3)),
    probes.probe_tiles: (Tiles(64, 8, 4, 2), Tiles(128, 8, 8, 1)),
    probes.measure_cuts: (Tiles(0, 128, 4, 1), Tiles(0, 32, 2, 1)),
}


def compile_plan(problem: Problem, card: Card, rules: Rules, skips: bool, quantises: bool) -> dict[Any, Variant]:
    """The variant of each kernel that the plan needs."""
    types, compiled = _argument_types(problem, skips, quantises), {}
    for kernel, by_dim in ((_SKIPPING if skips else {}) | (_QUANTISING if quantises else {}) | _EITHER).items():
        on_mma = card.target is not None and card.target.arch != 90
        block, step, warps, max_stages = (_ON_MMA.get(kernel, by_dim) if on_mma else by_dim)[problem.dim > 64]
        tensors = tuple(types[name] for name in kernel.arg_names[:-2])
        config = Config(**asdict(rules), block=block, step=step)
        stages = range(max_stages, 0, -1)
        variants = (Variant(kernel, tensors, PlanParams, config, 8, warps, count) for count in stages)
        compiled[kernel] = first_that_fits(variants, card)
    return compiled


def _argument_types(problem: Problem, skips: bool, quantises: bool) -> dict[str, Pointer | None]:
    """An argument's name means the same tensor in every kernel."""
    masked, floats = problem.mask_dtype is not None, Pointer(torch.float32, 4)
    kinds = {
        "q k v out sorted_q sorted_k sorted_v sparse_out": Pointer(problem.dtype, 8),
        "covariances centroids axes filters pooled tile_outputs split_o": Pointer(problem.dtype, 8),
        "moments sums tallies limits filter_limits group_stats pooled_lse tile_stats split_lse stats outcome": floats,
        "ranges radii query_spreads importances mean_importances drawn_errors": floats,
        "errors norms": floats if skips else None,
        "quant_errors quant_norms grid": floats if quantises else None,
        "ranks routes skip_bits drawn": Pointer(torch.int32),
        "cuts": Pointer(torch.int32) if skips else None,
        "levels": Pointer(torch.int8) if skips else None,
        "order": Pointer(torch.int64, 2),
        "k8": Pointer(torch.int8, 16),
        "lists": block_sparse.LISTS,
        "mask": Pointer(torch.bool) if masked else None,
        "lengths": Pointer(torch.int32) if masked else None,
    }
    return {name: kind for names, kind in kinds.items() for name in names.split()}
