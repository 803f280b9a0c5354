"""dQ = scale dS K, dK = scale dS^T Q and dV = P^T dO.

Every result has one writer, so there are no atomics and the bits never vary. The price is that both launches rebuild P.
The dQ launch goes first, and leaves delta = rowsum(dO * O) for the other.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.softmax import final_weights, score_gradients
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
def _load_stats(stats, layout, offsets, inside):
    """Rows past the last query get weights of zero."""
    return tl.load(stats + offsets, inside, 0.0), tl.load(stats + second_plane(layout) + offsets, inside, float("inf"))


@triton.jit
def _add_to_dq(dq, held, k, v, mask, layout, batch, head, rows, start, C: tl.constexpr, EDGE: tl.constexpr):
    q_tile, d_out_tile, reference, log_total, delta = held
    columns = start + tl.arange(0, C.columns)
    k_tile = pieces.load(k, layout.k.token, columns, layout.keys, C.dim, C.widths, EDGE)
    v_tile = pieces.load(v, layout.v.token, columns, layout.keys, C.v_dim, C.v_widths, EDGE)
    scores = pieces.dot_all(q_tile, k_tile, C.precision)
    scores = masked(scores, mask, layout, batch, head, rows[:, None], columns[None, :], C, EDGE)
    weights = final_weights(scores, reference[:, None], log_total[:, None], layout.exponent)
    d_weights = pieces.dot_all(d_out_tile, v_tile, C.precision)
    d_scores = score_gradients(weights, d_weights, delta[:, None])
    return pieces.add_weighted(dq, d_scores, k_tile, C.precision)


@triton.jit
def portable_dq(q, k, v, mask, d_out, stats, deltas, out, dq, layout, C: tl.constexpr):
    batch, head, tile = locate(tl.program_id(0), tl.cdiv(layout.queries, C.rows), layout.heads)
    kv_head = head // (layout.heads // layout.kv_heads)
    q, d_out = head_of(q, layout.q, batch, head), head_of(d_out, layout.d_out, batch, head)
    k, v = head_of(k, layout.k, batch, kv_head), head_of(v, layout.v, batch, kv_head)
    out += (batch * layout.queries * layout.heads + head) * C.v_dim
    rows = tile * C.rows + tl.arange(0, C.rows)
    q_tile = pieces.load(q, layout.q.token, rows, layout.queries, C.dim, C.widths, True)
    d_out_tile = pieces.load(d_out, layout.d_out.token, rows, layout.queries, C.v_dim, C.v_widths, True)
    out_tile = pieces.load(out, layout.heads * C.v_dim, rows, layout.queries, C.v_dim, C.v_widths, True)

    offsets, inside = row_offsets(layout, batch, head, rows), rows < layout.queries
    delta = pieces.dot_each(d_out_tile, out_tile)
    tl.store(deltas + offsets, delta, inside)
    reference, log_total = _load_stats(stats, layout, offsets, inside)
    held = (q_tile, d_out_tile, reference, log_total, delta)

    dq_tile = pieces.zeros(C.rows, C.widths)
    whole, end = key_bounds(tile * C.rows, layout, C)
    for start in loop(0, whole, C.columns):
        dq_tile = _add_to_dq(dq_tile, held, k, v, mask, layout, batch, head, rows, start, C, False)
    for start in loop(whole, end, C.columns, num_stages=1):
        dq_tile = _add_to_dq(dq_tile, held, k, v, mask, layout, batch, head, rows, start, C, True)
    pieces.store(dq, pieces.times(dq_tile, layout.scale), batch, head, layout.heads, rows, layout.queries, C.dim)


@triton.jit
def portable_dkv(q, k, v, mask, d_out, stats, deltas, dk, dv, layout, C: tl.constexpr):
    """Tiles are transposed here, [keys, queries]. dk and dv are [parts, batch, keys, kv_heads, dim]."""
    sample, kv_head, tile = locate(tl.program_id(0), tl.cdiv(layout.keys, C.columns), layout.kv_heads)
    part, batch = (sample // layout.batch).to(tl.int32), sample % layout.batch
    k, v = head_of(k, layout.k, batch, kv_head), head_of(v, layout.v, batch, kv_head)
    columns = tile * C.columns + tl.arange(0, C.columns)
    k_tile = pieces.load(k, layout.k.token, columns, layout.keys, C.dim, C.widths, True)
    v_tile = pieces.load(v, layout.v.token, columns, layout.keys, C.v_dim, C.v_widths, True)

    share = tl.cdiv(tl.cdiv(layout.queries, C.rows), layout.parts) * C.rows
    first, end = part * share, tl.minimum((part + 1) * share, layout.queries)
    if C.causal:
        first = tl.maximum(first, tile * C.columns // C.rows * C.rows)
    dk_tile, dv_tile = pieces.zeros(C.columns, C.widths), pieces.zeros(C.columns, C.v_widths)
    group = layout.heads // layout.kv_heads
    for member in loop(0, group, num_stages=1):
        head = kv_head * group + member
        q_head, d_out_head = head_of(q, layout.q, batch, head), head_of(d_out, layout.d_out, batch, head)
        for start in loop(first, end, C.rows):
            rows = start + tl.arange(0, C.rows)
            q_tile = pieces.load(q_head, layout.q.token, rows, layout.queries, C.dim, C.widths, True)
            d_out_tile = pieces.load(d_out_head, layout.d_out.token, rows, layout.queries, C.v_dim, C.v_widths, True)
            offsets, inside = row_offsets(layout, batch, head, rows), rows < layout.queries
            reference, log_total = _load_stats(stats, layout, offsets, inside)
            delta = tl.load(deltas + offsets, inside, 0.0)

            # Keys past the end need no mask: whatever they give stays in their own rows, which are not stored.
            if C.precision == "tf32x3":
                # Its three products are not symmetric, and a huge score must have the very bits it had going forward.
                scores = tl.trans(pieces.dot_all(q_tile, k_tile, C.precision))
            else:
                scores = pieces.dot_all(k_tile, q_tile, C.precision)
            scores = masked(scores, mask, layout, batch, head, rows[None, :], columns[:, None], C, C.causal)
            weights = final_weights(scores, reference[None, :], log_total[None, :], layout.exponent)
            dv_tile = pieces.add_weighted(dv_tile, weights, d_out_tile, C.precision)
            d_weights = pieces.dot_all(v_tile, d_out_tile, C.precision)
            d_scores = score_gradients(weights, d_weights, delta[None, :])
            dk_tile = pieces.add_weighted(dk_tile, d_scores, q_tile, C.precision)
    pieces.store(dk, pieces.times(dk_tile, layout.scale), sample, kv_head, layout.kv_heads, columns, layout.keys, C.dim)
    pieces.store(dv, dv_tile, sample, kv_head, layout.kv_heads, columns, layout.keys, C.v_dim)
