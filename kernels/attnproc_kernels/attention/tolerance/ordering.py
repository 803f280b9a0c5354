"""Rank the tokens by k-means, so that sorting by rank brings similar ones together.

A tile of similar queries then needs few tiles of keys. Two queries are similar if the keys give them similar scores, so
the metric for one side is the other side's covariance. After one k-means iteration on a sample, the centroids are put
in a chain in which neighbours are close. A token ranks by its nearest centroid, and then by where it lies between that
centroid's neighbours.

A token that is far from every centroid is an outlier, such as an attention sink or a query that looks at one far key.
No sample represents those, so they get tiles of their own, which are never approximated. Outlier keys rank after the
others, and masked keys last. Outlier queries rank first: their tile visits every key, and if it started last the whole
card would wait for it.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import sides, tokens

RANKS = tl.constexpr(2**14)
"""The ranks of one side. The side's number goes in the bits above, so one sort of int32 orders every side."""
OUTLIER = tl.constexpr(2**13)
"""The bit of a rank that is set for an outlier key, and clear for an outlier query."""


@triton.jit
def _load_metric(covariances, params, side, C: tl.constexpr):
    covariance = sides.load_covariance(covariances, (side + params.all_heads) % (2 * params.all_heads), C)
    channels = tl.arange(0, C.dim)
    return (covariance + tl.where(channels[:, None] == channels[None, :], C.ridge, 0.0)).to(covariance.dtype)


@triton.jit
def _load_centroids(centroids, side, C: tl.constexpr):
    return tokens.load(tokens.of_plan(centroids, side, C.centroids, C), tl.arange(0, C.centroids), C)


@triton.jit
def _squared_norms(x, metric):
    """(x @ metric, the squared norms of x in that metric)"""
    x_metric = tl.dot(x, metric)
    return x_metric.to(x.dtype), tl.sum(x_metric * x.to(tl.float32), 1)


@triton.jit
def _nearest(x, metric, centroids, centroid_norms, C: tl.constexpr):
    """(x @ metric, each token's nearest centroid, its distance to that)"""
    x_metric, norms = _squared_norms(x, metric)
    squares = tl.fma(tl.dot(x_metric, tl.trans(centroids)), -2.0, centroid_norms[None, :])
    # With the centroid's index in the low bits of the distance, one reduction gives both the min and the argmin.
    tagged = squares.to(tl.int32, bitcast=True) & -C.centroids | tl.arange(0, C.centroids)[None, :]
    least = tl.min(tagged.to(tl.float32, bitcast=True), 1)
    nearest, least = least.to(tl.int32, bitcast=True) & (C.centroids - 1), least + norms
    # Shorter distances are lost to the products' rounding. A NaN token keeps a NaN distance, and becomes an outlier.
    return x_metric, nearest, tl.sqrt(tl.where(least > norms / 64, least, norms / 64))


@triton.jit
def tally_members(q, k, mask, moments, covariances, centroids, sums, tallies, params, C: tl.constexpr):
    """The assignment step of k-means, on one split of the sample.

    `sums` gets the sum of each cluster's members. `tallies` gets their counts, and then the sums of all distances and
    of their squares.
    """
    side, split = tokens.locate(C.kmeans_splits)
    source, clusters = sides.tokens_of(q, k, params, side), tl.arange(0, C.centroids)
    mean, deviation = sides.load_moments(moments, side, C)
    metric, points = _load_metric(covariances, params, side, C), _load_centroids(centroids, side, C)
    _, norms = _squared_norms(points, metric)

    total, members = tl.zeros([C.centroids, C.dim], tl.float32), tl.zeros([C.centroids, 16], tl.float32)
    distances, squares = tl.zeros([C.step], tl.float32), tl.zeros([C.step], tl.float32)
    for first in range(0, C.kmeans_samples // C.kmeans_splits, C.step):
        strata = split * (C.kmeans_samples // C.kmeans_splits) + first + tl.arange(0, C.step)
        rows = tokens.sample(strata, C.kmeans_samples, source.count, 2)
        x, valid = sides.load_valid(source, mask, params, side, rows, C)
        x = sides.standardise(x, mean, deviation)
        _x_metric, nearest, distance = _nearest(x, metric, points, norms, C)
        one_hot = tl.where(clusters[:, None] == tl.where(valid, nearest, -1)[None, :], 1.0, 0.0).to(points.dtype)
        total = tl.dot(one_hot, x, total)
        members = tl.dot(one_hot, tl.full([C.step, 16], 1, points.dtype), members)  # Cheaper than a sum across warps.
        distance = tl.where(valid, distance, 0.0)
        distances, squares = distances + distance, squares + distance * distance

    tokens.store(tokens.of_plan(sums, side * C.kmeans_splits + split, C.centroids, C), clusters, total, C)
    tallies += (side * C.kmeans_splits + split) * 2 * C.centroids
    tl.store(tallies + clusters, tl.max(members, 1))
    tl.store(tallies + C.centroids, tl.sum(distances))
    tl.store(tallies + C.centroids + 1, tl.sum(squares))


@triton.jit
def _chain(gram, C: tl.constexpr):
    """Each centroid's position in the chain, by recursive bisection along the principal direction."""
    positions, size = tl.arange(0, C.centroids), C.centroids
    while size > 1:
        first = positions // size * size
        together = first[:, None] == first[None, :]
        along = (positions == first).to(tl.float32)
        for _ in range(4):  # Power iteration, in every part at once.
            along -= tl.sum(tl.where(together, along[None, :], 0.0), 1) / size
            along = tl.sum(tl.where(together, gram * along[None, :], 0.0), 1)
        along = tl.where(along == along, along, 0.0)
        is_tie_before = (along[None, :] == along[:, None]) & (positions[None, :] < positions[:, None])
        positions = first + tl.sum((together & ((along[None, :] < along[:, None]) | is_tie_before)).to(tl.int32), 1)
        size //= 2
    return positions


@triton.jit
def update_centroids(covariances, sums, tallies, centroids, axes, limits, params, C: tl.constexpr):
    """The update step of k-means. The centroids are stored in chain order, each with the axis between its neighbours.

    `limits` is [sides, (the distance beyond which a token is an outlier, centroid . axis), centroids].
    """
    side, _ = tokens.locate(1)
    clusters, own = tl.arange(0, C.centroids), tokens.of_plan(centroids, side, C.centroids, C)
    seeds, metric = _load_centroids(centroids, side, C), _load_metric(covariances, params, side, C)
    total, members, distances, squares = seeds.to(tl.float32), tl.zeros([C.centroids], tl.float32), 0.0, 0.0
    for split in range(C.kmeans_splits):
        total += _load_centroids(sums, side * C.kmeans_splits + split, C)
        tally = tallies + (side * C.kmeans_splits + split) * 2 * C.centroids
        members += tl.load(tally + clusters)
        distances, squares = distances + tl.load(tally + C.centroids), squares + tl.load(tally + C.centroids + 1)
    points = (total * (1 / (1 + members))[:, None]).to(seeds.dtype)

    count = tl.maximum(tl.sum(members), 1.0)
    # The distances were to the seeds. Moving a centroid lowers its members' mean squared distance by the move's square.
    left = 1 - tl.sum(members * _squared_norms(points - seeds, metric)[1]) / (squares + 1e-30)
    limit = sides.outlier_limit(distances, squares, count, C) * tl.sqrt(tl.maximum(left, 0.25)) + 2.0**-4

    positions = _chain(tl.dot(_squared_norms(points, metric)[0], tl.trans(points)), C)
    # A centroid that was seeded among outliers would hide them. It has few members, and a limit of 0 disables it.
    tl.store(limits + 2 * side * C.centroids + positions, tl.where(members * 8 * C.centroids < count, 0.0, limit))
    tl.debug_barrier()  # Every warp has read the seeds.
    tokens.store(own, positions, points, C)
    tl.debug_barrier()
    axis = tokens.load(own, tl.minimum(clusters + 1, C.centroids - 1), C)
    axis -= tokens.load(own, tl.maximum(clusters - 1, 0), C)
    axis_metric, length = _squared_norms(axis, metric)
    factor = tl.rsqrt(length + 1e-30) / limit
    tokens.store(tokens.of_plan(axes, side, C.centroids, C), clusters, axis * factor[:, None], C)
    origin = tl.sum(axis_metric.to(tl.float32) * tokens.load(own, clusters, C).to(tl.float32), 1) * factor
    tl.store(limits + (2 * side + 1) * C.centroids + clusters, origin)


@triton.jit
def rank_tokens(q, k, mask, moments, covariances, centroids, axes, limits, ranks, params, C: tl.constexpr):
    side, block = tokens.locate(tl.cdiv(tl.maximum(params.queries, params.keys), C.block))
    source = sides.tokens_of(q, k, params, side)
    mean, deviation = sides.load_moments(moments, side, C)
    metric, points = _load_metric(covariances, params, side, C), _load_centroids(centroids, side, C)
    limit = tl.load(limits + 2 * side * C.centroids + tl.arange(0, C.centroids))
    norms = tl.where(limit == 0, 1e30, _squared_norms(points, metric)[1])
    limit = tl.max(limit)
    ranks += sides.first_token(params, side)

    for first in range(0, C.block, C.step):
        rows = block * C.block + first + tl.arange(0, C.step)
        x, valid = sides.load_valid(source, mask, params, side, rows, C)
        x_metric, nearest, distance = _nearest(sides.standardise(x, mean, deviation), metric, points, norms, C)
        axis = tokens.load_unmasked(axes + side * C.centroids * C.dim, nearest, C)
        along = tl.sum((x_metric * axis).to(tl.float32), 1) - tl.load(limits + (2 * side + 1) * C.centroids + nearest)
        bins = (along + 1) * (C.bins / 2)
        bins = tl.where(bins > 0, tl.minimum(bins, C.bins - 1), 0.0).to(tl.int32)
        rank = tl.where(distance <= limit, nearest * C.bins + bins, nearest + OUTLIER)
        rank = tl.where(side < params.all_heads, rank ^ OUTLIER, tl.where(valid, rank, RANKS - 1))
        tl.store(ranks + rows, side.to(tl.int32) * RANKS + rank, rows < source.count)
