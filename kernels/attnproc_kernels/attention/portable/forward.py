"""O = softmax(S) V, with a running maximum. A program holds one tile of queries and walks the keys."""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers, relative_weights
from attnproc_kernels.attention.portable import pieces
from attnproc_kernels.attention.portable.tile import (
    head_of,
    key_bounds,
    locate,
    masked,
    row_offsets,
    second_plane,
)
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def _absorb(state, q_tile, k, v, mask, layout, batch, head, rows, start, C: tl.constexpr, EDGE: tl.constexpr):
    weighted, highest, total = state
    columns = start + tl.arange(0, C.columns)
    k_tile = pieces.load(k, layout.k.token, columns, layout.keys, C.dim, C.widths, EDGE)
    v_tile = pieces.load(v, layout.v.token, columns, layout.keys, C.v_dim, C.v_widths, EDGE)
    scores = pieces.dot_all(q_tile, k_tile, C.precision)
    scores = masked(scores, mask, layout, batch, head, rows[:, None], columns[None, :], C, EDGE)

    new_highest = tl.maximum(highest, tl.max(scores, 1))
    reference = finite_or_zero(new_highest)
    shrink = relative_weights(highest, reference, layout.exponent)
    weights = relative_weights(scores, reference[:, None], layout.exponent, C.lift)
    weighted = pieces.add_weighted(pieces.times(weighted, shrink[:, None]), weights, v_tile, C.precision)
    return weighted, new_highest, total * shrink + tl.sum(weights, 1)


@triton.jit
def portable_forward(q, k, v, mask, out, stats, layout, C: tl.constexpr):
    batch, head, tile = locate(tl.program_id(0), tl.cdiv(layout.queries, C.rows), layout.heads)
    kv_head = head // (layout.heads // layout.kv_heads)
    q, k, v = (
        head_of(q, layout.q, batch, head),
        head_of(k, layout.k, batch, kv_head),
        head_of(v, layout.v, batch, kv_head),
    )
    rows = tile * C.rows + tl.arange(0, C.rows)
    q_tile = pieces.load(q, layout.q.token, rows, layout.queries, C.dim, C.widths, True)

    total = tl.zeros([C.rows], tl.float32)
    state = (pieces.zeros(C.rows, C.v_widths), total - float("inf"), total)
    whole, end = key_bounds(tile * C.rows, layout, C)
    for start in loop(0, whole, C.columns):
        state = _absorb(state, q_tile, k, v, mask, layout, batch, head, rows, start, C, False)
    for start in loop(whole, end, C.columns, num_stages=1):
        state = _absorb(state, q_tile, k, v, mask, layout, batch, head, rows, start, C, True)

    weighted, highest, total = state
    inverse, log_total = normalisers(total, C.lift)
    pieces.store(
        out, pieces.times(weighted, inverse[:, None]), batch, head, layout.heads, rows, layout.queries, C.v_dim
    )
    if stats is not None:
        stats += row_offsets(layout, batch, head, rows)
        tl.store(stats, finite_or_zero(highest), rows < layout.queries)
        tl.store(stats + second_plane(layout), log_total, rows < layout.queries)
