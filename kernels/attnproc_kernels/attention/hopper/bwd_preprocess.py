"""What the backward pass needs to know of each query, packed so that one copy fetches it for a block of 64 queries.

    P = exp2((S - ROW_REF) * scale_log2 + OFFSET)        dS = P * (dP - DELTA)        DELTA = rowsum(dO * O)

Almost always the reference is small enough to be folded into the offset, which is then the negated LSE, and saves an
instruction a score. A block with a large one says so in LARGE, and keeps the two apart.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.indexing import head_of, load_tokens, locate, log_sum_offset, row_offsets
from attnproc_kernels.attention.hopper.tile import WGMMA_M

ROW_REF, OFFSET, DELTA, LARGE = (tl.constexpr(line * WGMMA_M.value) for line in range(4))
TERMS_A_BLOCK = tl.constexpr(4 * WGMMA_M.value)


@triton.jit
def preprocess_rows(d_out, out, stats, terms, params, C: tl.constexpr):
    """`terms` is [batch x heads x blocks, TERMS_A_BLOCK]. Queries past the end get a P of zero."""
    m_blocks, within = tl.cdiv(params.queries, WGMMA_M), tl.arange(0, WGMMA_M)
    # Heads go fastest here, because they lie side by side in memory.
    batch, m_block, head = locate(tl.program_id(0), params.heads, m_blocks, 1)
    queries = m_block * WGMMA_M + within
    d_out = head_of(d_out, params.d_out, batch, head)
    out += (batch * params.queries * params.heads + head) * C.v_dim
    d_out_tile = load_tokens(d_out, params.d_out.token, queries, params.queries, C.v_dim, C.v_width, True)
    out_tile = load_tokens(out, params.heads * C.v_dim, queries, params.queries, C.v_dim, C.v_width, True)

    stats += row_offsets(batch, head, queries, params)
    row_ref = tl.load(stats, queries < params.queries, 0.0)
    log_sum = tl.load(stats + log_sum_offset(params), queries < params.queries, float("inf"))
    # Below 2^8, float32 holds the LSE to 2^-16, far finer than P is rounded.
    large = tl.max(tl.abs(row_ref), 0) * params.scale_log2 > 2.0**8

    terms += ((batch * params.heads + head) * m_blocks + m_block) * TERMS_A_BLOCK + within
    tl.store(terms + ROW_REF, row_ref)
    tl.store(terms + OFFSET, -tl.where(large, log_sum, tl.fma(row_ref, params.scale_log2, log_sum)))
    tl.store(terms + DELTA, tl.sum(d_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1))
    tl.store(terms + LARGE, large.to(tl.float32))
