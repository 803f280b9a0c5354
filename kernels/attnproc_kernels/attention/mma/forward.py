"""O = softmax(Q K^T) V. A block holds a tile of queries, and the keys stream past it.

Most steps take the fixed-max softmax: they keep the reference that they find, with no maximum and no rescaling. A step
of the online softmax raises the reference to its maximum, and is right for every input. The first step is online, and
so is one with keys to hide, and every one over few keys or under dropout. The rest goes by the range of P:

    float16   Trained scores often take P past 2^16. A warp whose row sums overflow does that step again.
    bfloat16  P seldom passes 2^127. A block checks once, at its end, and if that fails does every step again.

Float16 `accumulation` gives P the range of float32 in either dtype. Its one check covers both ranges.

Under a tolerance a block may visit only the key tiles on its list, and may take q and k in 8 bits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import dropout, mask_gluon
from attnproc_kernels.attention.common.block_mask import TILE_BITS, count_tiles
from attnproc_kernels.attention.common.block_range import BlockRange, first_token, key_blocks, listed_blocks
from attnproc_kernels.attention.common.indexing import WorkTile, kv_head_of, log_sum_offset, row_offsets
from attnproc_kernels.attention.common.params import Params
from attnproc_kernels.attention.common.softmax import finite_or_zero, normalisers, rescaling, unnormalised_p
from attnproc_kernels.attention.common.votes import reached_in_warp
from attnproc_kernels.attention.mma import accumulation, conversion, offsets, pieces, qk_int8, row_sums, stream
from attnproc_kernels.attention.mma.accumulation import Accumulator, Weighted
from attnproc_kernels.attention.mma.pieces import Held
from attnproc_kernels.attention.mma.row_sums import RowSums
from attnproc_kernels.attention.mma.stream import Stream
from attnproc_kernels.attention.mma.tile import accumulator, has_step, is_full_step, own_tile, row_indices, zeros

# Of a row's sum. Beyond it, the factor that would bring the sum down to a later reference could underflow to zero.
_RANGE = gl.constexpr(2.0**100)


class Context(NamedTuple):
    q: Held
    q_scales: gl.tensor | None  # what a unit of each row's products is worth, if q and k have 8 bits
    k: Stream
    v: Stream
    seed: gl.tensor | tuple[()]  # its value
    mask: gl.tensor | None
    blocks: BlockRange
    tile: WorkTile
    params: Params


class State(NamedTuple):
    acc_o: Accumulator
    row_sum: RowSums
    row_ref: gl.tensor  # -inf until the row has seen a key


@gluon.jit
def _scores(ctx, step, WITHIN: gl.constexpr, C: gl.constexpr):
    if ctx.q_scales is None:
        return pieces.dot_all(ctx.q, stream.view(ctx.k, step, WITHIN, C), zeros(C.subtile, C), C)
    else:
        return qk_int8.dot_all(ctx.q, stream.view(ctx.k, step, WITHIN, C), C)


@gluon.jit
def _online(state, ctx, step, C: gl.constexpr, least=None):
    """Each softmax gives (the state, with this step in its row sums; P, as one operand for each subtile)."""
    scores, row_max, scale_log2 = (), state.row_ref if least is None else least, ctx.params.scale_log2
    for within in gl.static_range(0, C.tile_n, C.subtile):
        some = _scores(ctx, step, within, C)
        if ctx.q_scales is not None:
            some = (some - qk_int8.ORIGIN) * ctx.q_scales[:, None]
        key = first_token(ctx.blocks, step, C.tile_n) + within
        scores += (mask_gluon.apply_partial(some, ctx.mask, ctx.blocks, ctx.tile, key, ctx.params, C),)
        row_max = gl.maximum(row_max, gl.max(scores[-1], 1))
    row_ref, row_scale = rescaling(state.row_ref, row_max, scale_log2)
    operands, row_sum = (), row_sums.times(state.row_sum, row_scale)
    for i in gl.static_range(len(scores)):
        p = unnormalised_p(scores[i], row_ref[:, None], scale_log2, C.max_offset)
        row_sum, rounded = row_sums.round_and_add(row_sum, p, ctx.v[0][0].dtype, C)
        if C.dropout:
            key = first_token(ctx.blocks, step, C.tile_n) + i * C.subtile
            kept = mask_gluon.apply_dropout(p, ctx.seed, ctx.tile, key, ctx.params, C)
            rounded = accumulation.as_left(kept, ctx.v[0][0].dtype, C)
        operands += (rounded,)
    return State(accumulation.times(state.acc_o, row_scale), row_sum, row_max), operands


@gluon.jit
def _weighted_p(row_sum, scores, scale_log2, offset):
    """exp2(scores * scale_log2 + offset), normalised for float16 accumulation by the exponentials themselves."""
    own_offset = gl.fma(-gl.max(scores, 1), scale_log2, accumulation.LOG2_LARGEST)
    p, weight = gl.exp2(gl.fma(scores, scale_log2[:, None], own_offset[:, None])), gl.exp2(offset - own_offset)
    return row_sums.add_weighted(row_sum, p, weight), Weighted(p.to(gl.float16), weight, accumulation.LARGEST * weight)


@gluon.jit
def _fixed_max(state, ctx, step, C: gl.constexpr):
    offset = gl.fma(state.row_ref, -ctx.params.scale_log2, C.max_offset)
    # A row whose offset is too large is made to overflow.
    offset = gl.where(gl.abs(offset) < offsets.LARGEST, offset, float("inf"))
    scale_log2, _ = gl.broadcast(ctx.params.scale_log2, offset)
    if ctx.q_scales is not None:
        scale_log2 *= ctx.q_scales
        offset = gl.fma(scale_log2, -qk_int8.ORIGIN, offset)  # It rounds by less than one unit of a score.
    operands, row_sum = (), state.row_sum
    for within in gl.static_range(0, C.tile_n, C.subtile):
        scores = _scores(ctx, step, within, C)
        if C.float16_accumulation:
            row_sum, left = _weighted_p(row_sum, scores, scale_log2, offset)
        else:
            p = gl.exp2(gl.fma(scores, scale_log2[:, None], offset[:, None]))
            row_sum, left = row_sums.round_and_add(row_sum, p, ctx.v[0][0].dtype, C)
        operands += (left,)
    return State(state.acc_o, row_sum, state.row_ref), operands


@gluon.jit
def _lse_so_far(state, scale_log2, C: gl.constexpr):
    """As a score. With that as its reference, a row seldom overflows again."""
    octaves = gl.log2(row_sums.total(state.row_sum.rounded, state.row_ref)) - C.max_offset
    is_fine_enough = gl.abs(state.row_ref * scale_log2) < offsets.LARGEST
    return gl.where(is_fine_enough & (octaves > 0), state.row_ref + octaves / scale_log2, state.row_ref)


@gluon.jit
def _fixed_max_or_online(state, ctx, step, C: gl.constexpr):
    if len(ctx.blocks.listed) > 0:
        full = step > 0
    else:
        key = first_token(ctx.blocks, step, C.tile_n)
        full = mask_gluon.is_full(ctx.mask, ctx.blocks, ctx.tile, key, ctx.params, C)
    tried, operands = _fixed_max(state, ctx, step, C)
    if reached_in_warp(tried.row_sum.rounded, float("inf")) | (not full):
        tried, operands = _online(state, ctx, step, C, _lse_so_far(state, ctx.params.scale_log2, C))
    return tried, operands


@gluon.jit
def _step(SOFTMAX: gl.constexpr, state, ctx, step, C: gl.constexpr):
    ahead = stream.begin_step(ctx.k + ctx.v, step, C, ctx.blocks)
    state, operands = SOFTMAX(state, ctx, step, C)
    acc_o = state.acc_o
    for i in gl.static_range(len(operands)):
        acc_o = accumulation.add(acc_o, operands[i], stream.view(ctx.v, step, i * C.subtile, C), C)
    stream.end_step(ctx.k + ctx.v, step, ahead, C, ctx.blocks)
    return State(acc_o, state.row_sum, state.row_ref)


@gluon.jit
def _initial_state(ctx, C: gl.constexpr):
    row_ref = gl.full([C.tile_m], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator(C)))
    return State(accumulation.empty(C.v_dim, C), row_sums.empty(ctx.v[0][0].dtype, C), row_ref)


@gluon.jit
def _mainloop(SOFTMAX: gl.constexpr, ctx, C: gl.constexpr):
    state = _initial_state(ctx, C)
    stream.start(ctx.k + ctx.v, C, ctx.blocks)
    for step in range(ctx.blocks.steps):
        state = _step(SOFTMAX, state, ctx, step, C)
    stream.finish(ctx.k + ctx.v, C)
    return state


@gluon.jit
def _unchecked_mainloop(ctx, C: gl.constexpr):
    """The fixed-max steps have a loop of their own, with no branch in it."""
    state, step, has_reference = _initial_state(ctx, C), 0, False
    stream.start(ctx.k + ctx.v, C, ctx.blocks)
    while has_step(ctx.blocks, step, C):
        state = State(state.acc_o, row_sums.infinite_from(state.row_sum, _RANGE), state.row_ref)
        state = _step(_online, state, ctx, step, C)
        has_reference |= is_full_step(ctx.mask, ctx.blocks, ctx.tile, step, ctx.params, C)
        step += 1
        while has_reference & is_full_step(ctx.mask, ctx.blocks, ctx.tile, step, ctx.params, C):
            state = _step(_fixed_max, state, ctx, step, C)
            step += 1
    stream.finish(ctx.k + ctx.v, C)
    return state


@gluon.jit
def _stayed_in_range(state):
    """Of the whole block. Every comparison fails on NaN."""
    in_range = row_sums.total(state.row_sum.rounded, state.row_ref) < _RANGE
    for i in gl.static_range(len(state.acc_o.sums)):
        in_range &= gl.sum(gl.abs(state.acc_o.sums[i]), 1) < float("inf")
    return gl.min(in_range.to(gl.int32), 0) != 0


@gluon.jit
def _inverse_sums(state):
    return normalisers(row_sums.total(state.row_sum.rounded, state.row_ref))[0]


@gluon.jit
def _epilogue(state, sums, factor, out, stats, params, C: gl.constexpr, FOR_BACKWARD: gl.constexpr):
    batch, head, first = own_tile(params, C)
    out = pieces.contiguous_tokens(out, batch, head, params.heads, params.queries, C.v_dim)
    pieces.store(out, first, sums, factor, C.v_dim, C)
    if stats is not None:
        row_sum = row_sums.total(state.row_sum.exact if FOR_BACKWARD else state.row_sum.rounded, state.row_ref)
        _, log_sum = normalisers(row_sum, C.max_offset)
        queries = row_indices(first, C)
        stats += row_offsets(batch, head, queries, params)
        gl.store(stats, finite_or_zero(state.row_ref), queries < params.queries)
        gl.store(stats + log_sum_offset(params), log_sum, queries < params.queries)


@gluon.jit
def _converted_head(v16, tile, params, C: gl.constexpr):
    return conversion.head_in(v16, tile.batch * params.kv_heads + kv_head_of(tile.head, params), params.keys, C.v_dim)


@gluon.jit
def _attend(q, k, v, seed, mask, lists, grid, v16, params, C: gl.constexpr, ONLINE: gl.constexpr):
    tile = own_tile(params, C)
    batch, head, first = tile
    kv_head = kv_head_of(head, params)
    q = pieces.load(pieces.tokens_of(q, params.q, batch, head, params.queries), first, C.dim, C)
    if grid is None:
        held, q_scales = pieces.hold(q, C.resident, C), None
        keys = stream.of_tokens(pieces.tokens_of(k, params.k, batch, kv_head, params.keys), C.dim, C)
    else:
        held, q_scales = qk_int8.quantise_queries(q, grid + (2 * (batch * params.heads + head) + 1) * C.dim, C)
        keys = qk_int8.stream_of(k + (batch * params.heads + head) * params.keys * C.dim, params.keys, C)
    if C.converted:
        values = pieces.converted_tokens(_converted_head(v16, tile, params, C), params.keys, C.v_dim)
    else:
        values = pieces.tokens_of(v, params.v, batch, kv_head, params.keys)
    blocks = key_blocks(first, C.tile_m, params, C)
    if lists is not None:
        strip = (batch * params.heads + head).to(gl.int32) * count_tiles(params.queries) + (first >> TILE_BITS)
        blocks = listed_blocks(blocks, lists, strip, C)
    values = stream.of_tokens(values, C.v_dim, C)
    ctx = Context(held, q_scales, keys, values, dropout.load_seed(seed), mask, blocks, tile, params)
    if ONLINE:
        state = _mainloop(_online, ctx, C)
    elif C.float16_accumulation:
        state = _unchecked_mainloop(ctx, C)
    elif v.dtype.element_ty == gl.float16:
        state = _mainloop(_fixed_max_or_online, ctx, C)
    else:
        state = _unchecked_mainloop(ctx, C)
        if not _stayed_in_range(state):
            state = _mainloop(_online, ctx, C)
    return state


@gluon.jit
def _finish_float16(state, v16, params, C: gl.constexpr):
    """(the output, whether it may stand)"""
    tile = own_tile(params, C)
    in_range = row_sums.total(state.row_sum.rounded, state.row_ref) < _RANGE
    inverse = gl.where(in_range, _inverse_sums(state), float("nan"))  # which fails the check
    copy = _converted_head(v16, tile, params, C) if C.converted else None
    exists = row_indices(tile.first, C) < params.queries
    return accumulation.finish(accumulation.times(state.acc_o, inverse), copy, exists, C.v_dim, C)


@gluon.jit
def mma_forward(q, k, v, out, stats, seed, mask, lists, routes, grid, v16, params, C: gl.constexpr):
    if routes is not None:
        tile = own_tile(params, C)
        if gl.load(routes + tile.batch * params.heads + tile.head) != C.route:
            return
    if C.float16_accumulation:
        tried = _attend(q, k, v, seed, mask, lists, grid, v16, params, C, ONLINE=False)
        result, stands = _finish_float16(tried, v16, params, C)
        if stands:
            _epilogue(tried, result, 1.0, out, stats, params, C, False)
            return
    F: gl.constexpr = accumulation.in_float32(C)
    state = _attend(q, k, v, seed, mask, lists, grid, v16, params, F, ONLINE=C.always_online or C.float16_accumulation)
    factor = dropout.scaled(_inverse_sums(state), params, C)[:, None]
    _epilogue(state, state.acc_o.sums, factor, out, stats, params, F, lists is None)
