"""O = softmax(Q K^T) V. One block a multiprocessor walks over tiles of queries.

The softmax subtracts a reference from each score only to keep the exponential in range; any reference gives the same
result. A consumer therefore starts with a quick softmax, and checks each finished tile:

    FIXED    bfloat16. The reference is the first key tile's maximum. There is no running maximum and no rescaling,
             which is safe almost always, since bfloat16 has float32's exponent range.
    RUNNING  float16, whose weights would overflow at 2^16. A running maximum, with one fma a score.
    CAREFUL  A running maximum that is subtracted before scaling. Right for every input.

The first tile that fails the check is not stored. Its consumer turns CAREFUL for good, so it fails at most once, and
the block redoes those tiles at its end.

Under a tolerance each tile has a block of its own, because lists differ in length, and the hardware then balances them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from attnproc_kernels.attention import walk
from attnproc_kernels.attention.hopper.pipeline import (
    fill,
    matrix,
    new_barriers,
    new_buffers,
    new_ring,
    read_scalar,
    receive,
    release,
    specialise,
    uniform,
    write_out,
    write_scalar,
)
from attnproc_kernels.attention.hopper.row_sums import SHARES, add_rounded, new_eighths, shares_of, start_adding
from attnproc_kernels.attention.hopper.tile import ROWS, as_operand, by_row, locate, row_indices, start_product, zeros
from attnproc_kernels.attention.key_mask import hide_keys, is_whole
from attnproc_kernels.attention.softmax import finite_or_zero, normalisers, relative_weights

FIXED, RUNNING, CAREFUL = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Each(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any


class Rings(NamedTuple):
    q: Any
    k: Any
    v: Any


class Shared(NamedTuple):
    descs: Any
    buffers: Any
    rings: Any
    failed: Any  # each consumer's failed tile, or `layout.tiles` for none
    judged: Any  # a barrier: `failed` is complete
    eighths: Any
    words: Any
    lists: Any
    stats: Any
    layout: Any


@gluon.jit
def _next_item(s, item, WARPS: gl.constexpr, C: gl.constexpr):
    """A block's work: its own tiles, then `tiles + t` for each failed tile t in rising order, then `2 * tiles`."""
    tiles = s.layout.tiles
    following = item + gl.num_programs(0)
    if following >= tiles:
        mbarrier.wait(s.judged.index(0), 0)
        following = 2 * tiles
        for group in gl.static_range(C.groups):
            redo = tiles + uniform(read_scalar(s.failed.index(group), WARPS))
            following = gl.where(redo > item, gl.minimum(following, redo), following)
    return following


@gluon.jit
def _keys_to_visit(s, C: gl.constexpr):
    """(a walk, or the layout if every key is visited; the number of key tiles)"""
    if s.lists is None:
        return s.layout, gl.cdiv(s.layout.keys, C.columns)
    else:
        visit = walk.read(s.lists, gl.program_id(0), C.columns)
        return visit, uniform(visit.turns)


@gluon.jit
def _producer(s, C: gl.constexpr):
    layout = s.layout
    visit, key_tiles = _keys_to_visit(s, C)
    item, done, step = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while item < 2 * layout.tiles:
        batch, head, first = locate(item % layout.tiles, layout.queries, layout.heads, C)
        kv_head = head // (layout.heads // layout.kv_heads)
        for group in gl.static_range(C.groups):
            fill(s.rings.q, done * C.groups + group, s.descs.q, [batch, head, first + group * ROWS, 0], s.buffers.q)
        # The last key tile goes first, so that only the step before the consumers' loop can be ragged.
        for j in range(key_tiles - 1, -1, -1):
            key = j * C.columns if s.lists is None else walk.first_key(visit, key_tiles - 1 - j, C.columns)
            fill(s.rings.k, step, s.descs.k, [batch, kv_head, key, 0], s.buffers.k)
            fill(s.rings.v, step, s.descs.v, [batch, kv_head, key, 0], s.buffers.v)
            step += 1
        done += 1
        item = _next_item(s, item, 1, C)


@gluon.jit
def _start_scores(s, q, step, C: gl.constexpr):
    k = matrix(s.buffers.k, receive(s.rings.k, step))
    return start_product(q, k, C.dim)


@gluon.jit
def _weights(scores, reference, exponent, MODE: gl.constexpr):
    if MODE == CAREFUL:
        return relative_weights(scores, reference[:, None], exponent)
    else:
        return gl.exp2(gl.fma(scores, exponent, -(reference * exponent)[:, None]))


@gluon.jit
def _attend(s, batch, done, GROUP: gl.constexpr, MODE: gl.constexpr, C: gl.constexpr):
    """One consumer's 64 queries against their keys: (sum of weight * v, reference, sum of weights)."""
    SUM_BY_PRODUCT: gl.constexpr = MODE == FIXED and C.sum_by_product
    exponent = s.layout.exponent
    visit, key_tiles = _keys_to_visit(s, C)
    step, first = done * key_tiles, (gl.cdiv(visit.keys, C.columns) - 1) * C.columns
    q = matrix(s.buffers.q, receive(s.rings.q, done * C.groups + GROUP))

    scores = warpgroup_mma_wait(0, deps=[_start_scores(s, q, step, C)])
    release(s.rings.k, step)
    scores = hide_keys(scores, s.words, visit, batch, first, C)
    highest = gl.max(scores, 1)
    reference = finite_or_zero(highest)
    exact = _weights(scores, reference, exponent, MODE)
    shares = zeros(SHARES) if MODE == FIXED else shares_of(exact)
    weighted = zeros(C.v_width)
    v_slot = receive(s.rings.v, step)

    # Each turn starts the next tile's scores and the last tile's P V, and does the softmax while P V runs.
    for _ in range(1, key_tiles):
        # Rounded here and not in the turn before: from Triton 3.8 on, a loop unpacks the 16-bit pairs that it carries.
        weights = as_operand(exact, q.dtype, C.v_width)
        first -= C.columns
        if C.masked:
            whole = is_whole(s.words, s.layout, batch, first, C)
        pending_scores = _start_scores(s, q, step + 1, C)
        pending = warpgroup_mma(weights, matrix(s.buffers.v, v_slot), weighted, is_async=True)
        if SUM_BY_PRODUCT:
            pending_shares = start_adding(shares, weights, s.eighths)
        elif MODE == FIXED:
            shares = add_rounded(shares, weights)
        scores = warpgroup_mma_wait(2 if SUM_BY_PRODUCT else 1, deps=[pending_scores])
        release(s.rings.k, step + 1)
        if C.masked:
            if not whole:
                scores = hide_keys(scores, s.words, s.layout, batch, first, C)
        if MODE != FIXED:
            previous, highest = highest, gl.maximum(highest, gl.max(scores, 1))
            reference = finite_or_zero(highest)
            if MODE == CAREFUL:
                shrink = relative_weights(previous, reference, exponent)
            else:
                shrink = gl.exp2(previous * exponent - reference * exponent)
        exact = _weights(scores, reference, exponent, MODE)
        if MODE != FIXED:
            shares = gl.fma(shares, by_row(shrink, shares), shares_of(exact))
        # Placed here, this wait also does the work of `keep_order`.
        v_slot = receive(s.rings.v, step + 1)
        weighted, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        if SUM_BY_PRODUCT:
            shares = warpgroup_mma_wait(0, deps=[pending_shares])
        release(s.rings.v, step)
        if MODE != FIXED:
            weighted *= by_row(shrink, weighted)
        step += 1

    weights = as_operand(exact, q.dtype, C.v_width)
    pending = warpgroup_mma(weights, matrix(s.buffers.v, v_slot), weighted, is_async=True)
    release(s.rings.q, done * C.groups + GROUP)
    if SUM_BY_PRODUCT:
        shares = warpgroup_mma_wait(0, deps=[start_adding(shares, weights, s.eighths)])
    elif MODE == FIXED:
        shares = add_rounded(shares, weights)
    weighted, weights = warpgroup_mma_wait(0, deps=[pending, weights])
    release(s.rings.v, step)
    return weighted, reference, gl.convert_layout(gl.sum(shares, 1), reference.type.layout)


@gluon.jit
def _is_trustworthy(weighted, reference, total, exponent):
    """Whether a quick softmax stayed in range. Every comparison fails on NaN."""
    # Past 2^10 the rounding of reference * exponent shows in the weights. A sum can be small only behind a mask.
    sound = (gl.abs(reference * exponent) < 2.0**10) & (total > 2.0**-20) & (total < 2.0**100)
    finite = gl.convert_layout(gl.sum(gl.abs(weighted), 1), total.type.layout) < float("inf")
    return uniform(gl.min((sound & finite).to(gl.int32), 0)) != 0


@gluon.jit
def _do_tile(s, tile, done, wanted, GROUP: gl.constexpr, MODE: gl.constexpr, C: gl.constexpr):
    """Compute a tile, and store it if it is `wanted` and right. Returns whether it was stored."""
    layout = s.layout
    batch, head, first = locate(tile, layout.queries, layout.heads, C)
    first += GROUP * ROWS
    weighted, reference, total = _attend(s, batch, done, GROUP, MODE, C)
    if MODE != CAREFUL:
        wanted = _is_trustworthy(weighted, reference, total, layout.exponent)
    if wanted:
        inverse, log_total = normalisers(total)
        tma.store_wait(0)
        write_out(s.descs.out, [batch, head, first, 0], s.buffers.out, GROUP, weighted * by_row(inverse, weighted))
        if C.training:
            if MODE != CAREFUL:
                # The quick weights hold the rounding error of reference * exponent; those of the backward pass do not.
                log_total -= gl.fma(reference, layout.exponent, -(reference * layout.exponent))
            rows = row_indices(first, C.columns)
            stats = s.stats + (batch * layout.heads + head) * layout.queries + rows
            gl.store(stats, reference, rows < layout.queries)
            gl.store(stats + layout.all_heads * layout.queries, log_total, rows < layout.queries)
    return wanted


@gluon.jit
def _consumer(s, GROUP: gl.constexpr, C: gl.constexpr):
    QUICK: gl.constexpr = FIXED if s.descs.q.dtype == gl.bfloat16 else RUNNING
    tiles, stride = s.layout.tiles, gl.num_programs(0)
    item, done, failed = gl.program_id(0), gl.to_tensor(0), tiles
    while (item < tiles) & (failed == tiles):
        failed = gl.where(_do_tile(s, item, done, True, GROUP, QUICK, C), tiles, item)
        item += stride
        done += 1
    write_scalar(s.failed.index(GROUP), failed)
    mbarrier.arrive(s.judged.index(0))

    # Consumers share the rings, so all of them go through a redo. Only the one that failed stores it.
    item = _next_item(s, item - stride, 4, C)
    while item < 2 * tiles:
        _do_tile(s, item % tiles, done, (item < tiles) | (item == tiles + failed), GROUP, CAREFUL, C)
        item = _next_item(s, item, 4, C)
        done += 1
    tma.store_wait(0)


@gluon.jit
def hopper_forward(q, k, v, out, words, stats, routes, lists, layout, C: gl.constexpr):
    if routes is not None:
        if gl.load(routes + gl.program_id(0) // gl.cdiv(layout.queries, C.groups * ROWS)) != C.route:
            return
    buffers = Each(
        new_buffers(q, C.held_stages * C.groups),
        new_buffers(k, C.stages),
        new_buffers(v, C.stages),
        new_buffers(out, C.groups),
    )
    rings = Rings(new_ring(C.held_stages * C.groups, 1), new_ring(C.stages, C.groups), new_ring(C.stages, C.groups))
    failed = gl.allocate_shared_memory(gl.int32, [C.groups, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    judged = new_barriers(1, C.groups)
    eighths = new_eighths(q.dtype, C.columns) if C.sum_by_product else None
    shared = Shared(Each(q, k, v, out), buffers, rings, failed, judged, eighths, words, lists, stats, layout)
    specialise(_consumer, _producer, shared, C)
