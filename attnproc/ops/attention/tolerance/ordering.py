"""The reference's order of one head's tokens: by k-means, so that similar ones are together, with outliers apart.

Two queries are similar if the keys give them similar scores. So the distances between queries are measured with the
keys' covariance, and those between keys with the queries'.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc_kernels.attention.tolerance.rules import Rules


def sample(count: int, length: int, salt: int, device: torch.device) -> Tensor:
    """One token from each of `count` equal strata. Golden-ratio offsets keep them from lining up with video frames."""
    strata = torch.arange(count, device=device)
    return ((strata << 16) + ((strata + salt * 4099) * 40503 & 65535)) * length // (count << 16)


class Side(NamedTuple):
    """A head's queries or its keys."""

    standardised: Tensor  # (tokens - mean) / deviation
    valid: Tensor  # not masked
    mean: Tensor
    deviation: Tensor
    covariance: Tensor  # of the standardised tokens

    @classmethod
    def of(cls, x: Tensor, valid: Tensor, rules: Rules) -> "Side":
        rows = sample(rules.moment_samples, len(x), 0, x.device)
        sampled = x[rows[valid[rows]]]
        count = max(len(sampled), 1)
        mean = sampled.sum(0) / count
        covariance = (sampled - mean).T @ (sampled - mean) / count
        # Where all tokens are equal, the floor keeps rounding errors from passing for variance.
        variance = covariance.diagonal().mean() + mean.square().mean() * 2**-20 + 1e-30
        standardised = ((x - mean) / variance.sqrt()).where(valid[:, None], 0)
        return cls(standardised, valid, mean, variance.sqrt(), covariance / variance)


def order(side: Side, other: Side, rules: Rules, outliers_first: bool) -> tuple[Tensor, Tensor]:
    """(the tokens in sorted order, which of those are outliers). Masked keys come last."""
    x = side.standardised
    metric = other.covariance + rules.ridge * torch.eye(rules.dim, dtype=x.dtype, device=x.device)
    # One k-means iteration, on a sample.
    seeds = x[sample(rules.centroids, len(x), 1, x.device)]
    rows = sample(rules.kmeans_samples, len(x), 2, x.device)
    sampled = x[rows[side.valid[rows]]]
    nearest, distances = _nearest(sampled, seeds, metric)
    members = nearest.bincount(minlength=rules.centroids)
    centroids = seeds.index_add(0, nearest, sampled) / (1 + members[:, None])

    # The distances were to the seeds. Moving a centroid lowers its members' mean squared distance by the move's square.
    moved = members * ((centroids - seeds) @ metric * (centroids - seeds)).sum(1)
    left = 1 - moved.sum() / (distances.square().sum() + 1e-30)
    limit = _outlier_limit(distances, rules) * left.clamp_min(0.25).sqrt() + 2**-4

    chain = _chain(centroids, metric)
    # A centroid that was seeded among outliers would hide them. It has few members, and is disabled.
    centroids, disabled = centroids[chain], members[chain] * 8 * rules.centroids < len(sampled)
    nearest, distances = _nearest(x, centroids, metric, disabled)
    axes = torch.cat([centroids[1:], centroids[-1:]]) - torch.cat([centroids[:1], centroids[:-1]])
    axes = axes / (axes @ metric * axes).sum(1, keepdim=True).sqrt()
    along = ((x - centroids[nearest]) @ metric * axes[nearest]).sum(1) / limit
    bins = ((along + 1) * rules.bins / 2).nan_to_num(0).clamp(0, rules.bins - 1).long()
    is_low_variance, count = _is_low_variance_outlier(side, rules), rules.centroids * rules.bins
    is_outlier, first_outlier = is_low_variance | ~(distances <= limit), -count if outliers_first else count
    ranks = torch.where(is_outlier, first_outlier + nearest * ~is_low_variance, nearest * rules.bins + bins)
    tokens = ranks.where(side.valid, 2 * count).argsort(stable=True)
    return tokens, (is_outlier & side.valid)[tokens]


def _outlier_limit(distances: Tensor, rules: Rules) -> Tensor:
    mean = distances.mean()
    deviation = (distances - mean).square().mean().sqrt()
    return torch.minimum(rules.outlier_ratio * mean, mean + rules.outlier_deviations * deviation)


def _is_low_variance_outlier(side: Side, rules: Rules) -> Tensor:
    """Whether a token lies far out in a direction in which its side hardly varies."""
    x = side.standardised
    base = torch.eye(rules.dim, dtype=x.dtype, device=x.device) - side.covariance / rules.dim
    norms = (x @ base.matrix_power(rules.dim)).norm(dim=1)  # Nearly x exp(-covariance).
    rows = sample(rules.moment_samples, len(x), 3, x.device)
    return norms > _outlier_limit(norms[rows[side.valid[rows]]], rules) + rules.low_variance_margin


def _nearest(x: Tensor, centroids: Tensor, metric: Tensor, disabled: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(the nearest centroid, the distance to it)"""
    norms, centroid_norms = ((y @ metric * y).sum(1) for y in (x, centroids))
    squares = norms[:, None] - 2 * x @ metric @ centroids.T + centroid_norms
    least, nearest = (squares if disabled is None else squares.masked_fill(disabled, math.inf)).min(1)
    return nearest, torch.maximum(least, norms / 64).sqrt()  # Shorter ones are lost to the kernels' rounding.


def _chain(centroids: Tensor, metric: Tensor) -> Tensor:
    """The centroids' order, by recursive bisection along the principal direction."""
    parts = torch.arange(len(centroids), device=centroids.device)[None]
    while parts.shape[1] > 1:
        gram = centroids[parts] @ metric @ centroids[parts].mT
        along = (parts == parts[:, :1]).to(centroids.dtype)[..., None]
        for _ in range(4):  # Power iteration.
            along = gram @ (along - along.mean(1, keepdim=True))
        parts = parts.gather(1, along[..., 0].nan_to_num(0).argsort(dim=1, stable=True)).view(2 * len(parts), -1)
    return parts.flatten()
