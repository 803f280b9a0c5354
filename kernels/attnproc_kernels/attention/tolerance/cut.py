"""Choose each head's route and cut from the measured errors, and write its block-sparse lists.

A cut is the highest level that is kept, so a lower cut is looser. A head gets the loosest that is within its budget.

In a sharp head the error lies in a few dozen queries that miss their key altogether, and the probes seldom hit one. At
a looser cut there are more of those, and the probes do. So the worst probe of each cut counts several times over, and
goes on counting at every tighter cut, decaying no faster than such errors do.

Every comparison fails on NaN, which leaves the head exact.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.tolerance import routes as route_names
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.risk import levels_of
from attnproc_kernels.runtime.interpreter import loop

EXACT, LISTED, QUANTISED = map(tl.constexpr, (route_names.EXACT, route_names.LISTED, route_names.QUANTISED))


@triton.jit
def typical_norm(norms, head, COUNT: tl.constexpr, C: tl.constexpr):
    """A sample's mean squared norm, with the largest few clipped: one large output would excuse all other errors."""
    norms = tl.load(norms + head * COUNT + tl.arange(0, COUNT))
    others = tl.where(norms == norms, norms, 0.0)
    for _ in range(C.unseen):
        others = tl.where(tl.arange(0, COUNT) == tl.argmax(others, 0), 0.0, others)
    typical = tl.sum(tl.minimum(norms, tl.max(others))) / COUNT
    # Below 1e-30, squared errors would underflow.
    return tl.where((typical > 1e-30) & (tl.sum(norms) < float("inf")), typical, float("nan"))


@triton.jit
def quantisation_error(errors, norms, head, C: tl.constexpr):
    """(the squared relative error as measured, the same with an allowance for what the draws missed)"""
    errors = tl.load(errors + head * C.draws + tl.arange(0, C.draws))
    errors /= typical_norm(norms, head, C.draws, C) * C.draws
    return tl.sum(errors), tl.sum(errors) + C.unseen * tl.max(errors)


@triton.jit
def _loosest_cut(errors, norms, head, budget, C: tl.constexpr):
    """(the first cut from which on the squared error is within the budget, the squared error measured there)"""
    cuts = tl.arange(0, C.levels)
    errors = tl.load(errors + (head * C.probes + tl.arange(0, C.probes))[:, None] * C.levels + cuts[None, :])
    errors *= 1 / typical_norm(norms, head, C.probes, C)
    measured, worst = tl.sum(errors, 0) / C.probes, tl.minimum(tl.max(errors, 0), C.max_unseen_error) / C.probes
    gap = cuts[:, None] - cuts[None, :]
    decayed = tl.max(tl.where(gap >= 0, worst[None, :] * tl.exp2(gap * (-2 / C.levels_per_halving)), 0.0), 1)
    cut = tl.max(tl.where(measured + C.unseen * decayed <= budget, 0, cuts + 1))
    cut = tl.minimum(cut, C.levels - 1)  # The last one skips nothing.
    return cut, tl.sum(tl.where(cuts == cut, measured, 0.0))


@triton.jit
def _share_kept(levels, params, head, cut, C: tl.constexpr):
    count, kept = tl.cdiv(params.queries, C.tile) * params.spans, tl.zeros([C.step], tl.int32)
    for first in loop(0, count, C.step):
        pairs = first + tl.arange(0, C.step)
        kept += (tl.load(levels_of(levels, params, head, 0, C) + pairs, pairs < count, C.levels) <= cut).to(tl.int32)
    return tl.sum(kept) / count


@triton.jit
def choose_routes(errors, norms, levels, quant_errors, quant_norms, routes, cuts, outcome, params, C: tl.constexpr):
    """`outcome` is [heads, (share of tiles kept, estimated error)]. `errors` or `quant_errors` may be None."""
    head, _ = tokens.locate(1)
    budget = C.margin * params.tolerance * C.margin * params.tolerance
    route, kept, spent = tl.full([], EXACT, tl.int32), tl.full([], 1.0, tl.float32), tl.zeros([], tl.float32)
    if quant_errors is not None:
        measured, allowed = quantisation_error(quant_errors, quant_norms, head, C)
        if tl.sqrt(allowed) <= C.quantisation_share * params.tolerance:
            route, budget, spent = route + QUANTISED, budget - allowed, measured
    if errors is not None:
        cut, cut_error = _loosest_cut(errors, norms, head, budget, C)
        share = _share_kept(levels, params, head, cut, C)
        route = tl.where((route == EXACT) & (share <= C.max_kept), LISTED, route)
        route = tl.where(cut_error < float("inf"), route, EXACT)
        kept, spent = tl.where(route == EXACT, 1.0, share), tl.where(route == EXACT, 0.0, spent + cut_error)
        tl.store(cuts + head, cut)
    tl.store(routes + head, route)
    tl.store(outcome + 2 * head, kept)
    tl.store(outcome + 2 * head + 1, tl.sqrt(spent))


@triton.jit
def list_tiles(q, order, lengths, levels, routes, cuts, sorted_q, lists, skip_bits, params, C: tl.constexpr):
    """What the block-sparse pass reads for one query tile: its queries in sorted order, and its block-sparse list.

    `skip_bits` is the complement of that list, with one bit for each span.
    """
    head, m_block = tokens.locate(tl.cdiv(params.queries, C.tile))
    if tl.load(routes + head) != EXACT:
        positions = m_block * C.tile + tl.arange(0, C.tile)
        rows = tokens.rows_at(order, tokens.first_query(params, head), params.queries, positions)
        queries = tokens.load(tokens.queries_of(q, params, head), rows, C)
        tokens.store(tokens.of_output(sorted_q, params, head, C), positions, queries, C)

        spans = tl.arange(0, C.max_spans)
        level = tl.load(levels_of(levels, params, head, m_block, C) + spans, spans < params.spans, C.levels)
        is_kept = level <= tl.load(cuts + head)
        block_sparse.write(
            lists, tl.program_id(0), is_kept, tokens.key_length(lengths, params, head), C.tile << params.span_bits
        )
        words = tl.sum(tl.where(is_kept, 0, 1 << spans % 32).reshape([C.max_spans // 32, 32]), 1)
        tl.store(skip_bits + tl.program_id(0) * (C.max_spans // 32) + tl.arange(0, C.max_spans // 32), words)
