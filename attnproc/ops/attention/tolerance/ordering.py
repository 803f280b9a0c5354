"""The reference's order of one head's tokens, which brings like ones together.

Two queries are alike if the keys give them like scores. So the distances between queries are measured with the keys'
covariance, and those between keys with the queries'.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc_kernels.attention.tolerance.rules import Rules


def sample(count: int, length: int, salt: int, device: torch.device) -> Tensor:
    """One token from each of `count` equal runs. Steps of the golden ratio keep them from lining up with a frame."""
    draws = torch.arange(count, device=device)
    return ((draws << 16) + ((draws + salt * 4099) * 40503 & 65535)) * length // (count << 16)


class Side(NamedTuple):
    """A head's queries or its keys."""

    standard: Tensor  # the tokens, less the mean, over the deviation
    kept: Tensor
    mean: Tensor
    deviation: Tensor
    covariance: Tensor  # of the standard tokens

    @classmethod
    def of(cls, x: Tensor, kept: Tensor, rules: Rules) -> "Side":
        rows = sample(rules.surveyed, len(x), 0, x.device)
        surveyed = x[rows[kept[rows]]]
        count = max(len(surveyed), 1)
        mean = surveyed.sum(0) / count
        covariance = (surveyed - mean).T @ (surveyed - mean) / count
        variance = covariance.diagonal().mean() + mean.square().mean() * 2**-20 + 1e-30  # Never all rounding.
        standard = ((x - mean) / variance.sqrt()).where(kept[:, None], 0)
        return cls(standard, kept, mean, variance.sqrt(), covariance / variance)


def order(side: Side, other: Side, rules: Rules, strays_first: bool) -> tuple[Tensor, Tensor]:
    """(the tokens in their order, which of those are strays). Masked keys come last."""
    x = side.standard
    metric = other.covariance + rules.ridge * torch.eye(rules.dim, dtype=x.dtype, device=x.device)
    drawn = x[sample(rules.centres, len(x), 1, x.device)]
    rows = sample(rules.tallied, len(x), 2, x.device)
    some = x[rows[side.kept[rows]]]
    nearest, distances = _nearest(some, drawn, metric)
    members = nearest.bincount(minlength=rules.centres)
    centres = drawn.index_add(0, nearest, some) / (1 + members[:, None])

    # The distances were to the centres as drawn. Moving one takes that step's square from each member's square.
    moved = members * ((centres - drawn) @ metric * (centres - drawn)).sum(1)
    left = 1 - moved.sum() / (distances.square().sum() + 1e-30)
    limit = _stray_limit(distances, rules) * left.clamp_min(0.25).sqrt() + 2**-4

    chain = _chain(centres, metric)
    # A centre that was drawn from among the strays would hide them. It has few members, and now gets none.
    centres, barred = centres[chain], members[chain] * 8 * rules.centres < len(some)
    nearest, distances = _nearest(x, centres, metric, barred)
    axes = torch.cat([centres[1:], centres[-1:]]) - torch.cat([centres[:1], centres[:-1]])
    axes = axes / (axes @ metric * axes).sum(1, keepdim=True).sqrt()
    along = ((x - centres[nearest]) @ metric * axes[nearest]).sum(1) / limit
    places = ((along + 1) * rules.places / 2).nan_to_num(0).clamp(0, rules.places - 1).long()
    is_odd, count = _is_odd(side, rules), rules.centres * rules.places
    is_stray, first_stray = is_odd | ~(distances <= limit), -count if strays_first else count
    ranks = torch.where(is_stray, first_stray + nearest * ~is_odd, nearest * rules.places + places)
    tokens = ranks.where(side.kept, 2 * count).argsort(stable=True)
    return tokens, (is_stray & side.kept)[tokens]


def _stray_limit(distances: Tensor, rules: Rules) -> Tensor:
    usual = distances.mean()
    deviation = (distances - usual).square().mean().sqrt()
    return torch.minimum(rules.stray_ratio * usual, usual + rules.stray_deviations * deviation)


def _is_odd(side: Side, rules: Rules) -> Tensor:
    """Whether a token lies far out where its side hardly varies. A query and a key can meet there unforeseen."""
    x = side.standard
    base = torch.eye(rules.dim, dtype=x.dtype, device=x.device) - side.covariance / rules.dim
    oddness, rows = (x @ base.matrix_power(rules.dim)).norm(dim=1), sample(rules.surveyed, len(x), 3, x.device)
    return oddness > _stray_limit(oddness[rows[side.kept[rows]]], rules) + rules.least_oddness


def _nearest(x: Tensor, centres: Tensor, metric: Tensor, barred: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(the nearest centre, the distance to it)"""
    norms, centre_norms = ((y @ metric * y).sum(1) for y in (x, centres))
    squares = norms[:, None] - 2 * x @ metric @ centres.T + centre_norms
    least, nearest = (squares if barred is None else squares.masked_fill(barred, math.inf)).min(1)
    return nearest, torch.maximum(least, norms / 64).sqrt()  # Shorter ones are lost to the kernels' rounding.


def _chain(centres: Tensor, metric: Tensor) -> Tensor:
    """Halve them along their principal direction, again and again."""
    parts = torch.arange(len(centres), device=centres.device)[None]
    while parts.shape[1] > 1:
        gram = centres[parts] @ metric @ centres[parts].mT
        along = (parts == parts[:, :1]).to(centres.dtype)[..., None]
        for _ in range(4):
            along = gram @ (along - along.mean(1, keepdim=True))
        parts = parts.gather(1, along[..., 0].nan_to_num(0).argsort(dim=1, stable=True)).view(2 * len(parts), -1)
    return parts.flatten()
