"""delta = rowsum(dO * O), which a backward pass needs for each query before it starts."""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.indexing import WorkTile, head_of, load_tokens, locate, row_offsets


@triton.jit
def locate_rows(params, TILE: tl.constexpr, PADDED: tl.constexpr = 1):
    """A program's queries, of a count rounded up to PADDED. Heads go fastest, as they lie side by side in memory."""
    m_blocks = tl.cdiv(tl.cdiv(params.queries, PADDED) * PADDED, TILE)
    batch, m_block, head = locate(tl.program_id(0), params.heads, m_blocks, 1)
    return WorkTile(batch, head.to(tl.int64), m_block * TILE)


@triton.jit
def deltas_of(d_out, out, tile, params, TILE: tl.constexpr, V_DIM: tl.constexpr):
    WIDTH: tl.constexpr = triton.next_power_of_2(V_DIM)
    batch, head, first = tile
    queries = first + tl.arange(0, TILE)
    d_out = head_of(d_out, params.d_out, batch, head)
    out += (batch * params.queries * params.heads + head) * V_DIM
    d_out_tile = load_tokens(d_out, params.d_out.token, queries, params.queries, V_DIM, WIDTH, True)
    out_tile = load_tokens(out, params.heads * V_DIM, queries, params.queries, V_DIM, WIDTH, True)
    return tl.sum(d_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1)


@triton.jit
def negated_deltas(d_out, out, less_deltas, params, SHAPE: tl.constexpr):
    """SHAPE is (queries a program, v's head dim). Negated, they can be where the sums of dP start."""
    tile = locate_rows(params, SHAPE[0])
    queries, deltas = tile.first + tl.arange(0, SHAPE[0]), deltas_of(d_out, out, tile, params, SHAPE[0], SHAPE[1])
    tl.store(less_deltas + row_offsets(tile.batch, tile.head, queries, params), -deltas, queries < params.queries)
