"""Choose each head's route and cut from what its probes measured, and list the tiles that it keeps.

In a sharp head the error lies in a few dozen queries that miss their key altogether, and the probes seldom hit one. At
a looser cut there are more of those, and the probes do. So the worst probe of each cut counts several times over, and
goes on counting at every tighter cut, fading no faster than such errors do.

Every comparison fails on NaN, which leaves the head exact.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.tolerance import routes as route_names
from attnproc_kernels.attention.tolerance import tokens
from attnproc_kernels.attention.tolerance.risk import levels_of
from attnproc_kernels.runtime.interpreter import loop

EXACT, LISTED, ROUNDED = map(tl.constexpr, (route_names.EXACT, route_names.LISTED, route_names.ROUNDED))


@triton.jit
def usual_norm(norms, head, COUNT: tl.constexpr, C: tl.constexpr):
    """The probes' mean squared norm, with the largest few clipped: one large output would excuse all other errors."""
    norms = tl.load(norms + head * COUNT + tl.arange(0, COUNT))
    others = tl.where(norms == norms, norms, 0.0)
    for _ in range(C.unseen):
        others = tl.where(tl.arange(0, COUNT) == tl.argmax(others, 0), 0.0, others)
    usual = tl.sum(tl.minimum(norms, tl.max(others))) / COUNT
    # Below that, squared errors would underflow.
    return tl.where((usual > 1e-30) & (tl.sum(norms) < float("inf")), usual, float("nan"))


@triton.jit
def price_of_rounding(errors, norms, head, C: tl.constexpr):
    """(the squared error that was measured, that which is allowed for)"""
    errors = tl.load(errors + head * C.draws + tl.arange(0, C.draws))
    errors /= usual_norm(norms, head, C.draws, C) * C.draws
    return tl.sum(errors), tl.sum(errors) + C.unseen * tl.max(errors)


@triton.jit
def _loosest_cut(errors, norms, head, budget, C: tl.constexpr):
    """(the first cut from which on the squared error is within the budget, the squared error measured there)"""
    cuts = tl.arange(0, C.levels)
    errors = tl.load(errors + (head * C.probes + tl.arange(0, C.probes))[:, None] * C.levels + cuts[None, :])
    errors *= 1 / usual_norm(norms, head, C.probes, C)
    measured, worst = tl.sum(errors, 0) / C.probes, tl.minimum(tl.max(errors, 0), C.wholly_wrong) / C.probes
    since = cuts[:, None] - cuts[None, :]
    fading = tl.max(tl.where(since >= 0, worst[None, :] * tl.exp2(since * (-2 / C.levels_a_halving)), 0.0), 1)
    cut = tl.max(tl.where(measured + C.unseen * fading <= budget, 0, cuts + 1))
    cut = tl.minimum(cut, C.levels - 1)  # The last one skips nothing.
    return cut, tl.sum(tl.where(cuts == cut, measured, 0.0))


@triton.jit
def _share_kept(levels, layout, head, cut, C: tl.constexpr):
    count, kept = tl.cdiv(layout.queries, C.tile) * layout.spans, tl.zeros([C.step], tl.int32)
    for first in loop(0, count, C.step):
        some = first + tl.arange(0, C.step)
        kept += (tl.load(levels_of(levels, layout, head, 0, C) + some, some < count, C.levels) <= cut).to(tl.int32)
    return tl.sum(kept) / count


@triton.jit
def choose_routes(
    errors, norms, levels, rounding_errors, rounding_norms, routes, cuts, outcome, layout, C: tl.constexpr
):
    """`outcome` is [heads, (share of tiles kept, estimated error)]. Either kind of errors may be None."""
    head, _ = tokens.locate(1)
    budget = C.margin * layout.tolerance * C.margin * layout.tolerance
    route, kept, spent = tl.full([], EXACT, tl.int32), tl.full([], 1.0, tl.float32), tl.zeros([], tl.float32)
    if rounding_errors is not None:
        measured, allowed = price_of_rounding(rounding_errors, rounding_norms, head, C)
        if tl.sqrt(allowed) <= C.rounding_share * layout.tolerance:
            route, budget, spent = route + ROUNDED, budget - allowed, measured
    if errors is not None:
        cut, missed = _loosest_cut(errors, norms, head, budget, C)
        share = _share_kept(levels, layout, head, cut, C)
        route = tl.where((route == EXACT) & (share <= C.most_kept), LISTED, route)
        route = tl.where(missed < float("inf"), route, EXACT)
        kept, spent = tl.where(route == EXACT, 1.0, share), tl.where(route == EXACT, 0.0, spent + missed)
        tl.store(cuts + head, cut)
    tl.store(routes + head, route)
    tl.store(outcome + 2 * head, kept)
    tl.store(outcome + 2 * head + 1, tl.sqrt(spent))


@triton.jit
def list_tiles(q, order, lengths, levels, routes, cuts, sorted_q, lists, skips, layout, C: tl.constexpr):
    """What the forward kernel reads of one tile of queries: those queries, and their list.

    `skips` says the same with a bit for each span.
    """
    head, tile = tokens.locate(tl.cdiv(layout.queries, C.tile))
    if tl.load(routes + head) != EXACT:
        places = tile * C.tile + tl.arange(0, C.tile)
        rows = tokens.tokens_at(order, tokens.first_query(layout, head), layout.queries, places)
        queries = tokens.load(tokens.queries_of(q, layout, head), rows, C)
        tokens.store(tokens.of_output(sorted_q, layout, head, C), places, queries, C)

        spans = tl.arange(0, C.most_spans)
        level = tl.load(levels_of(levels, layout, head, tile, C) + spans, spans < layout.spans, C.levels)
        is_kept = level <= tl.load(cuts + head)
        block_sparse.write(
            lists, tl.program_id(0), is_kept, tokens.kept_keys(lengths, layout, head), C.tile << layout.span_bits
        )
        words = tl.sum(tl.where(is_kept, 0, 1 << spans % 32).reshape([C.most_spans // 32, 32]), 1)
        tl.store(skips + tl.program_id(0) * (C.most_spans // 32) + tl.arange(0, C.most_spans // 32), words)
