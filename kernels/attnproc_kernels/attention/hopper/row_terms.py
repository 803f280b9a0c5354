"""What the backward pass needs to know of each query, packed so that one copy fetches it for a block of 64 queries.

    P = exp2((S - REFERENCE) * exponent + OFFSET)        dS = P * (dP - DELTA)        DELTA = rowsum(dO * O)

Almost always the reference is small enough to be folded into the offset, which saves an instruction a score. A block
with a large one says so in LARGE, and keeps the two apart.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.hopper.tile import ROWS
from attnproc_kernels.attention.portable.tile import head_of, load_tokens, locate
from attnproc_kernels.runtime.launch import Strides

REFERENCE, OFFSET, DELTA, LARGE = (tl.constexpr(line * ROWS.value) for line in range(4))
TERMS_A_BLOCK = tl.constexpr(4 * ROWS.value)


class TermsLayout(NamedTuple):
    d_out: Strides
    out: Strides
    batch: int
    heads: int
    queries: int
    exponent: float


@triton.jit
def pack_row_terms(d_out, out, stats, terms, layout, C: tl.constexpr):
    """`terms` is [batch x heads x blocks, TERMS_A_BLOCK]. Queries past the end get weights of zero."""
    # Heads go fastest, because they lie side by side in memory.
    blocks = tl.cdiv(layout.queries, ROWS)
    batch, block, head = locate(tl.program_id(0), layout.heads, blocks)
    sample_head, within = batch * layout.heads + head, tl.arange(0, ROWS)
    rows = block * ROWS + within
    d_out, out = head_of(d_out, layout.d_out, batch, head), head_of(out, layout.out, batch, head)
    d_out_tile = load_tokens(d_out, layout.d_out.token, rows, layout.queries, C.v_dim, C.v_width, True)
    out_tile = load_tokens(out, layout.out.token, rows, layout.queries, C.v_dim, C.v_width, True)

    stats += sample_head * layout.queries + rows
    reference = tl.load(stats, rows < layout.queries, 0.0)
    log_total = tl.load(stats + layout.batch * layout.heads * layout.queries, rows < layout.queries, float("inf"))
    # Below 2^8, float32 holds the sum to 2^-16, far finer than the weights are rounded.
    large = tl.max(tl.abs(reference), 0) * layout.exponent > 2.0**8

    terms += (sample_head * blocks + block) * TERMS_A_BLOCK + within
    tl.store(terms + REFERENCE, reference)
    tl.store(terms + OFFSET, -tl.where(large, log_total, tl.fma(reference, layout.exponent, log_total)))
    tl.store(terms + DELTA, tl.sum(d_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1))
    tl.store(terms + LARGE, large.to(tl.float32))
