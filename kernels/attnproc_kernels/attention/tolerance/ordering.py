"""Give each token a rank, such that sorting by it brings like tokens together.

Two queries are alike if the keys give them like scores, so one side's distances are measured with the other side's
covariance. Centres are moved by one round of k-means and put in a chain, and a token ranks by its nearest centre, then
by where it lies between that centre's neighbours. Stray keys rank after those, and masked keys last. Stray queries rank
first: their tile visits every key, and if it started last the whole card would wait for it.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import sides, tokens

RANKS = tl.constexpr(2**14)
"""Of one side. With the side above them, one sort of int32 orders every side."""
STRAY = tl.constexpr(2**13)


@triton.jit
def _load_metric(covariances, layout, side, C: tl.constexpr):
    covariance = sides.load_covariance(covariances, (side + layout.all_heads) % (2 * layout.all_heads), C)
    channels = tl.arange(0, C.dim)
    return (covariance + tl.where(channels[:, None] == channels[None, :], C.ridge, 0.0)).to(covariance.dtype)


@triton.jit
def _load_centres(centres, side, C: tl.constexpr):
    return tokens.load(tokens.of_plan(centres, side, C.centres, C), tl.arange(0, C.centres), C)


@triton.jit
def _squared_norms(x, metric):
    """(x in the metric, its squared norms)"""
    seen = tl.dot(x, metric)
    return seen.to(x.dtype), tl.sum(seen * x.to(tl.float32), 1)


@triton.jit
def _nearest(x, metric, centres, centre_norms, C: tl.constexpr):
    """(x in the metric, its nearest centre, the distance to that)"""
    seen, norms = _squared_norms(x, metric)
    squares = tl.fma(tl.dot(seen, tl.trans(centres)), -2.0, centre_norms[None, :])
    # With its index in its last bits, one minimum finds both.
    tagged = squares.to(tl.int32, bitcast=True) & -C.centres | tl.arange(0, C.centres)[None, :]
    least = tl.min(tagged.to(tl.float32, bitcast=True), 1)
    nearest, least = least.to(tl.int32, bitcast=True) & (C.centres - 1), least + norms
    # Shorter distances are lost to the products' rounding. A NaN stays, and makes a stray.
    return seen, nearest, tl.sqrt(tl.where(least > norms / 64, least, norms / 64))


@triton.jit
def tally_members(q, k, mask, moments, covariances, centres, sums, tallies, layout, C: tl.constexpr):
    """For one part of a sample: each centre's members, summed and counted, and the moments of the distances."""
    side, part = tokens.locate(C.parts)
    x, cells = sides.tokens_of(q, k, layout, side), tl.arange(0, C.centres)
    mean, deviation = sides.load_moments(moments, side, C)
    metric, points = _load_metric(covariances, layout, side, C), _load_centres(centres, side, C)
    _, norms = _squared_norms(points, metric)

    total, members = tl.zeros([C.centres, C.dim], tl.float32), tl.zeros([C.centres, 16], tl.float32)
    distances, squares = tl.zeros([C.step], tl.float32), tl.zeros([C.step], tl.float32)
    for first in range(0, C.tallied // C.parts, C.step):
        draws = part * (C.tallied // C.parts) + first + tl.arange(0, C.step)
        rows = tokens.sample(draws, C.tallied, x.count, 2)
        some, counts = sides.load_kept(x, mask, layout, side, rows, C)
        some = sides.standardise(some, mean, deviation)
        _seen, nearest, distance = _nearest(some, metric, points, norms, C)
        belongs = tl.where(cells[:, None] == tl.where(counts, nearest, -1)[None, :], 1.0, 0.0).to(points.dtype)
        total = tl.dot(belongs, some, total)
        members = tl.dot(belongs, tl.full([C.step, 16], 1, points.dtype), members)  # Cheaper than a sum across warps.
        distance = tl.where(counts, distance, 0.0)
        distances, squares = distances + distance, squares + distance * distance

    tokens.store(tokens.of_plan(sums, side * C.parts + part, C.centres, C), cells, total, C)
    tallies += (side * C.parts + part) * 2 * C.centres
    tl.store(tallies + cells, tl.max(members, 1))
    tl.store(tallies + C.centres, tl.sum(distances))
    tl.store(tallies + C.centres + 1, tl.sum(squares))


@triton.jit
def _chain(gram, C: tl.constexpr):
    """Each centre's place: halve them along their principal direction, again and again."""
    places, size = tl.arange(0, C.centres), C.centres
    while size > 1:
        first = places // size * size
        together = first[:, None] == first[None, :]
        along = (places == first).to(tl.float32)
        for _ in range(4):  # Power iteration, in every part at once.
            along -= tl.sum(tl.where(together, along[None, :], 0.0), 1) / size
            along = tl.sum(tl.where(together, gram * along[None, :], 0.0), 1)
        along = tl.where(along == along, along, 0.0)
        is_tie_before = (along[None, :] == along[:, None]) & (places[None, :] < places[:, None])
        places = first + tl.sum((together & ((along[None, :] < along[:, None]) | is_tie_before)).to(tl.int32), 1)
        size //= 2
    return places


@triton.jit
def move_centres(covariances, sums, tallies, centres, axes, limits, layout, C: tl.constexpr):
    """To the means of their members, and into a chain. Each gets a limit, and an axis between its neighbours.

    `limits` is [sides, (the distance beyond which a token strays, centre . axis), centres].
    """
    side, _ = tokens.locate(1)
    cells, own = tl.arange(0, C.centres), tokens.of_plan(centres, side, C.centres, C)
    drawn, metric = _load_centres(centres, side, C), _load_metric(covariances, layout, side, C)
    total, members, distances, squares = drawn.to(tl.float32), tl.zeros([C.centres], tl.float32), 0.0, 0.0
    for part in range(C.parts):
        total += _load_centres(sums, side * C.parts + part, C)
        tally = tallies + (side * C.parts + part) * 2 * C.centres
        members += tl.load(tally + cells)
        distances, squares = distances + tl.load(tally + C.centres), squares + tl.load(tally + C.centres + 1)
    points = (total * (1 / (1 + members))[:, None]).to(drawn.dtype)

    count = tl.maximum(tl.sum(members), 1.0)
    # The distances were to the centres as drawn. Moving one takes that step's square from each member's square.
    left = 1 - tl.sum(members * _squared_norms(points - drawn, metric)[1]) / (squares + 1e-30)
    limit = sides.stray_limit(distances, squares, count, C) * tl.sqrt(tl.maximum(left, 0.25)) + 2.0**-4

    places = _chain(tl.dot(_squared_norms(points, metric)[0], tl.trans(points)), C)
    # A centre that was drawn from among the strays would hide them. It has few members, and now gets none.
    tl.store(limits + 2 * side * C.centres + places, tl.where(members * 8 * C.centres < count, 0.0, limit))
    tl.debug_barrier()  # Every warp has read the centres as drawn.
    tokens.store(own, places, points, C)
    tl.debug_barrier()
    axis = tokens.load(own, tl.minimum(cells + 1, C.centres - 1), C) - tokens.load(own, tl.maximum(cells - 1, 0), C)
    seen, length = _squared_norms(axis, metric)
    factor = tl.rsqrt(length + 1e-30) / limit
    tokens.store(tokens.of_plan(axes, side, C.centres, C), cells, axis * factor[:, None], C)
    origin = tl.sum(seen.to(tl.float32) * tokens.load(own, cells, C).to(tl.float32), 1) * factor
    tl.store(limits + (2 * side + 1) * C.centres + cells, origin)


@triton.jit
def rank_tokens(q, k, mask, moments, covariances, centres, axes, limits, ranks, layout, C: tl.constexpr):
    side, part = tokens.locate(tl.cdiv(tl.maximum(layout.queries, layout.keys), C.rows))
    x = sides.tokens_of(q, k, layout, side)
    mean, deviation = sides.load_moments(moments, side, C)
    metric, points = _load_metric(covariances, layout, side, C), _load_centres(centres, side, C)
    limit = tl.load(limits + 2 * side * C.centres + tl.arange(0, C.centres))
    norms = tl.where(limit == 0, 1e30, _squared_norms(points, metric)[1])
    limit = tl.max(limit)
    ranks += sides.first_place(layout, side)

    for first in range(0, C.rows, C.step):
        rows = part * C.rows + first + tl.arange(0, C.step)
        some, counts = sides.load_kept(x, mask, layout, side, rows, C)
        seen, nearest, distance = _nearest(sides.standardise(some, mean, deviation), metric, points, norms, C)
        axis = tokens.load_unmasked(axes + side * C.centres * C.dim, nearest, C)
        along = tl.sum((seen * axis).to(tl.float32), 1) - tl.load(limits + (2 * side + 1) * C.centres + nearest)
        place = (along + 1) * (C.places / 2)
        place = tl.where(place > 0, tl.minimum(place, C.places - 1), 0.0).to(tl.int32)
        rank = tl.where(distance <= limit, nearest * C.places + place, nearest + STRAY)
        rank = tl.where(side < layout.all_heads, rank ^ STRAY, tl.where(counts, rank, RANKS - 1))
        tl.store(ranks + rows, side.to(tl.int32) * RANKS + rank, rows < x.count)
