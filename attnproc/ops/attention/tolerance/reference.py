"""Attention within a tolerance, in plain PyTorch: the specification of the kernels. It is slower than exact attention.

For each head:

    1. Sort the queries, and the keys, by k-means, so that a tile holds similar tokens.
    2. Pool each group of keys into one key and value.
    3. Give each pair of tiles a level, by how much its pooled keys could miss.
    4. On a sample of queries, measure the error of every cut through those levels, and that of 8-bit q and k.
    5. Take the loosest cut that is within the tolerance. Tiles beyond it are replaced by their pooled keys.
    6. Audit the output on the queries that rely most on pooled keys. A head that fails is computed exactly.

`Rules` gives the reason for each number. Rounding errors tip some of these choices, so the kernels' plan is as good as
this one, but not the same. Given their plan, `Head.follow` is what they compute.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.ops.attention.tolerance.ordering import Side, order, sample
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.attention.tolerance.rules import Rules


class Choice(NamedTuple):
    route: int
    cut: int
    kept: float  # the share of the tiles
    error: float  # as the probes measured it
    quant_error: float = 0.0  # what quantisation adds to the square of that
    quant_norm: float = 0.0  # the squared norm of a typical output, in the sample that measured quantisation


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    tolerance: float,
    skips: bool = True,
    quantises: bool = False,
    rules: Rules | None = None,
) -> tuple[Tensor, list[Choice]]:
    """(out, each sample's and head's choice). `skips` and `quantises` say what the card can do."""
    outputs, choices = [], []
    for head in heads(q, k, v, mask, scale, rules):
        if skips:
            head.sort()
        levels = head.levels() if skips else None
        out, choice = head.attend(levels, tolerance, quantises)
        outputs.append(out)
        choices.append(choice)
    return torch.stack(outputs).unflatten(0, (len(q), -1)).transpose(1, 2).to(q.dtype).contiguous(), choices


def heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rules: Rules | None) -> list["Head"]:
    (batch, _, count, dim), keys = q.shape, k.shape[1]
    valid = q.new_ones(batch, keys, dtype=torch.bool) if mask is None else mask[:, 0, 0].expand(batch, keys)
    group, dtype = count // k.shape[2], torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(dtype) * scale, k.to(dtype), v.to(dtype)
    return [
        Head(q[b, :, h], k[b, :, h // group], v[b, :, h // group], valid[b], rules or Rules(dim))
        for b in range(batch)
        for h in range(count)
    ]


class PooledKeys(NamedTuple):
    """Each field has one entry for each group of keys."""

    keys: Tensor
    values: Tensor
    bias: Tensor  # added to its score
    spread: Tensor  # the RMS difference between its keys' scores and the pooled key's, over all queries
    value_norm: Tensor  # the RMS norm of its values


class Probed(NamedTuple):
    positions: Tensor
    errors: Tensor  # [probes, cuts]: squared, in units of the typical norm
    typical_norm: Tensor  # of an output, squared


class Head:
    """One head, with q scaled. Keys are padded to whole tiles with masked ones."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, rules: Rules) -> None:
        self.rules, self.span_bits, self.padding = rules, rules.span_bits(len(k)), -len(k) % rules.tile
        self.q_side, self.k_side = Side.of(q, q.new_ones(len(q), dtype=torch.bool), rules), Side.of(k, valid, rules)
        self.given = q, k.where(valid[:, None], 0), v, valid
        self.put_in_order(*(torch.arange(len(x), device=x.device) for x in (q, k)))

    def put_in_order(self, query_order: Tensor, key_order: Tensor) -> None:
        q, k, v, valid = self.given
        self.query_order, self.key_order, self.q = query_order, key_order, q[query_order]
        self.k, self.v = (F.pad(x[key_order], (0, 0, 0, self.padding)) for x in (k, v))
        self.valid = F.pad(valid[key_order], (0, self.padding))
        self.pooled = self._pool()

    def sort(self) -> None:
        query_order, self.outlier_queries = order(self.q_side, self.k_side, self.rules, outliers_first=True)
        key_order, self.outlier_keys = order(self.k_side, self.q_side, self.rules, outliers_first=False)
        self.put_in_order(query_order, key_order)

    def _pool(self) -> PooledKeys:
        """Means under the mean query's softmax. With the bias they are exact for that query."""
        keys, values, valid = (x.unflatten(0, (-1, self.rules.group)) for x in (self.k, self.v, self.valid))
        scores = (keys @ self.q_side.mean).masked_fill(~valid, -math.inf)
        p = scores.softmax(1).where(valid, 0)[..., None]
        key, value = (p * keys).sum(1), (p * values).sum(1)
        centred = (keys - key[:, None]) * self.q_side.deviation
        squares = (centred @ self.q_side.covariance * centred).sum(2), values.square().sum(2)
        spread, norm = ((x.where(valid, 0).sum(1) / valid.sum(1).clamp_min(1)).clamp_min(0).sqrt() for x in squares)
        return PooledKeys(key, value, scores.logsumexp(1) - key @ self.q_side.mean, spread, norm)

    def levels(self) -> Tensor:
        """[query tiles, spans]. Level 0 is always kept, and a masked span lies beyond every cut."""
        rules, pooled, span = self.rules, self.pooled, self.rules.tile << self.span_bits
        # A group is risky if its best key could matter to any of the tile's queries, and pooling represents it badly.
        tiles = self.q.split(rules.tile)
        log_p = torch.stack([(q @ pooled.keys.T + pooled.bias).log_softmax(1).amax(0) for q in tiles])
        pooling_errors = pooled.spread * pooled.value_norm / self._group_mean(pooled.value_norm)
        risks = (log_p + pooled.spread + pooling_errors.log()) / math.log(2)
        risks = _chunked(risks.nan_to_num(math.inf, math.inf, -math.inf), span // rules.group, -math.inf).amax(2)
        halving = (rules.halving_per_spread * self._group_mean(pooled.spread)).clamp_min(rules.min_halving)
        levels = ((1 - risks / halving) * rules.levels_per_halving).nan_to_num(0).clamp(0, rules.levels - 1).long()

        has_keys = self.valid[::span]
        levels[_chunked(self.outlier_queries, rules.tile, False).any(1)] = 0
        levels[:, _chunked(self.outlier_keys, span, False).any(1)] = 0
        levels[:, has_keys.sum() - 1] = 0
        return levels.masked_fill(~has_keys, rules.levels)

    def attend(self, levels: Tensor | None, tolerance: float, quantises: bool) -> tuple[Tensor, Choice]:
        """(the output, the choice that stands after the audit)"""
        probed = None if levels is None else self.probe(levels)
        choice = self._choose(levels, probed, tolerance, quantises)
        if levels is None or probed is None or choice.route == EXACT:
            return self.follow(levels, choice.route, choice.cut), choice
        out, importances = self._block_sparse(levels, choice.route, choice.cut)
        error = self._audit(out, importances, probed, choice)
        if not error <= tolerance:
            return self.follow(None, EXACT, 0), self._exact()
        return out[self.query_order.argsort()], choice._replace(error=error)

    def _exact(self) -> Choice:
        return Choice(EXACT, self.rules.levels - 1, 1.0, 0.0)

    def _choose(self, levels: Tensor | None, probed: Probed | None, tolerance: float, quantises: bool) -> Choice:
        """Every comparison fails on NaN, which leaves the head exact."""
        rules, exact = self.rules, self._exact()
        choice, budget = exact, (rules.margin * tolerance) ** 2
        if quantises and self.valid.any():
            errors, norm = self._quantisation_errors(tolerance)
            spent, allowed = float(errors.sum()), float(errors.sum() + rules.unseen * errors.max())
            if allowed <= (rules.quantisation_share * tolerance) ** 2:
                choice, budget = Choice(QUANTISED, exact.cut, 1.0, spent**0.5, spent, norm), budget - allowed
        if levels is None or probed is None:
            return choice

        errors = probed.errors
        measured, worst = errors.mean(0), errors.amax(0).clamp_max(rules.max_unseen_error) / len(errors)
        # A few queries that are wholly wrong escape the probes. At a looser cut there are more, and they do not.
        unseen, cut = 0.0, 0
        for level in range(rules.levels - 1):
            unseen = max(rules.unseen * float(worst[level]), unseen / 4 ** (1 / rules.levels_per_halving))
            cut = cut if measured[level] + unseen <= budget else level + 1
        kept = float((levels <= cut).double().mean())
        if not measured[cut] < math.inf or (choice.route == EXACT and kept > rules.max_kept):
            return exact
        error = math.sqrt(choice.quant_error + measured[cut])
        return choice._replace(route=choice.route or LISTED, cut=cut, kept=kept, error=error)

    def _quantisation_errors(self, tolerance: float) -> tuple[Tensor, float]:
        """(what each draw adds to the head's squared error, the typical norm). NaN if any scores are too noisy."""
        rules, q = self.rules, self.given[0]
        scaled = q * self._grid()[1]
        # The quantisation noise in the score of a key that lies at the end of every channel's range.
        noise = scaled.abs().amax(1) * (rules.dim / 12) ** 0.5
        # A query's norm counts twice: a large query has both noisier scores and sharper weights.
        importances = scaled.square().sum(1).square().where(noise <= self._max_score_noise() * tolerance, math.nan)
        rows, densities = draw(importances, rules)
        exact, quantised = (self._attend(q[rows], quantised) for quantised in (False, True))
        norms, errors = (x.square().sum(1) / densities[rows] for x in (exact, quantised - exact))
        typical = self._typical_norm(norms)
        return errors / typical / rules.draws, float(typical)

    def _max_score_noise(self) -> Tensor:
        """The limit, in tolerances. An outlier key tightens it."""
        keys = self.k[self.valid]
        centred = (keys - keys.mean(0).clamp(*keys.aminmax(dim=0))) / self._grid()[1]
        radius = centred.square().mean(1).max().sqrt() / 127
        return self.rules.max_score_noise * (self.rules.typical_radius / radius).clamp_max(1) ** 3

    def probe(self, levels: Tensor) -> Probed:
        rules = self.rules
        positions = sample(rules.probes, len(self.q), 0, self.q.device)
        cuts = torch.arange(rules.levels, device=self.q.device)[:, None]
        kept = self._by_tile(levels)[positions // rules.tile, None] <= cuts
        outputs, tile_lse = self._attend_sparsely(self.q[positions], kept, quantised=False)
        lse = tile_lse.logsumexp(2)
        exact, sum_left = outputs[:, -1:], (lse - lse[:, -1:]).exp()  # The last cut skips nothing.
        norms = exact.square().sum(2)
        errors = (outputs - exact).square().sum(2).where(~(sum_left < rules.min_sum_left), 2 * norms)
        typical = self._typical_norm(norms[:, 0])
        return Probed(positions, errors / typical, typical)

    def _audit(self, out: Tensor, importances: Tensor, probed: Probed, choice: Choice) -> float:
        """The head's error, by multiple importance sampling over the probes and new draws."""
        positions, densities = draw(importances, self.rules)
        audited = (out[positions] - self._attend(self.q[positions], quantised=False)).square().sum(1)
        # Quantisation errs most in large queries, whose outputs the probes' norm leaves out.
        norm = probed.typical_norm.clamp_min(choice.quant_norm)
        # A query that skipped nothing has only the error of quantisation, which its own sample measured better.
        only_quantised = (importances[positions] == 0) & (choice.route == QUANTISED)
        audited = (audited / norm).masked_fill(only_quantised, choice.quant_error)
        errors = torch.cat([probed.errors[:, choice.cut] * probed.typical_norm / norm + choice.quant_error, audited])
        expected_picks = self.rules.probes + self.rules.draws * densities[torch.cat([probed.positions, positions])]
        return float((errors / expected_picks).sum().sqrt())

    def follow(self, levels: Tensor | None, route: int, cut: int) -> Tensor:
        """The output, in the queries' original order."""
        if levels is None or route == EXACT:
            out = torch.cat([self._attend(q, route == QUANTISED) for q in self.q.split(self.rules.tile)])
        else:
            out, _ = self._block_sparse(levels, route, cut)
        return out[self.query_order.argsort()]

    def _block_sparse(self, levels: Tensor, route: int, cut: int) -> tuple[Tensor, Tensor]:
        """(the output, each query's importance), in sorted order.

        A query whose few keys were skipped gets far less weight from its kept tiles, and so relies on pooled keys.
        """
        outputs, log_odds = [], []
        for q, kept in zip(self.q.split(self.rules.tile), self._by_tile(levels) <= cut, strict=True):
            out, tile_lse = (x[:, 0] for x in self._attend_sparsely(q, kept.expand(len(q), 1, -1), route == QUANTISED))
            outputs.append(out)
            log_odds.append(tile_lse[:, ~kept].logsumexp(1) - tile_lse[:, kept].logsumexp(1))
        distances = self.q_side.standardised[self.query_order].square().mean(1).sqrt()
        spreads = self._group_mean(self.pooled.spread) * distances
        # A guess at the error: the weight that the skipped keys could have, times how badly they are pooled.
        guesses = (torch.cat(log_odds) + spreads.clamp_max(self.rules.max_spread)).sigmoid() * spreads.clamp_max(1)
        return torch.cat(outputs), guesses.square()

    def _group_mean(self, stat: Tensor) -> Tensor:
        """Empty groups do not count."""
        return stat.sum() / self.valid[:: self.rules.group].sum()

    def _by_tile(self, levels: Tensor) -> Tensor:
        return levels.repeat_interleave(1 << self.span_bits, -1)[..., : len(self.k) // self.rules.tile]

    def _typical_norm(self, norms: Tensor) -> Tensor:
        """The mean squared norm, with the largest few clipped: one large output would excuse all other errors."""
        typical = norms.clamp_max(norms.topk(self.rules.unseen + 1).values[-1]).mean()
        return typical.where((typical > 1e-30) & norms.isfinite().all(), math.nan)

    def _attend(self, q: Tensor, quantised: bool) -> Tensor:
        return self._scores(q, quantised).softmax(1).where(self.valid.any(), 0) @ self.v

    def _attend_sparsely(self, q: Tensor, kept: Tensor, quantised: bool) -> tuple[Tensor, Tensor]:
        """(outputs, each tile's LSE), for each cut in `kept`, which is [queries, cuts, key tiles]."""
        pooled = self.pooled
        exact_o, exact_lse = _attend_by_tile(self._scores(q, quantised), self.v, kept.shape[2])
        pooled_o, pooled_lse = _attend_by_tile(q @ pooled.keys.T + pooled.bias, pooled.values, kept.shape[2])
        tile_lse = exact_lse[:, None].where(kept, pooled_lse[:, None])
        shares = tile_lse.softmax(2)
        return (shares * kept) @ exact_o + (shares * ~kept) @ pooled_o, tile_lse

    def _grid(self) -> tuple[Tensor, Tensor]:
        """(midpoint, step) of each channel, where a key is midpoint + step * an integer from -127 to 127."""
        k_min, k_max = self.k[self.valid].aminmax(dim=0)
        return (k_min + k_max) / 2, ((k_max - k_min) / 254).clamp_min(1e-30)

    def _scores(self, q: Tensor, quantised: bool) -> Tensor:
        if quantised:
            midpoint, k_step = self._grid()
            q_step = (q * k_step).abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
            q8, k8 = (q * k_step / q_step).round(), ((self.k - midpoint) / k_step).round()
            scores = q8 @ k8.T * q_step + q @ midpoint[:, None]
        else:
            scores = q @ self.k.T
        return scores.masked_fill(~self.valid, -math.inf)


def draw(importances: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """(queries drawn by their importance, each query's density: its probability relative to a uniform sample)"""
    importances, count = importances + 1e-30, len(importances)
    densities = rules.uniform_share + (1 - rules.uniform_share) * importances / importances.mean()
    points = sample(rules.draws, 2**22, 4, densities.device) * 2**-22 * count
    drawn = torch.searchsorted(densities.cumsum(0), points.to(densities.dtype), right=True)
    return drawn.clamp_max(count - 1), densities


def _attend_by_tile(scores: Tensor, values: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """Each tile's (output, LSE), as if it were the only one."""
    scores = scores.unflatten(1, (tiles, -1))
    p = scores.softmax(2).where(scores != -math.inf, 0)
    return torch.einsum("qtk,tkd->qtd", p, values.unflatten(0, (tiles, -1))), scores.logsumexp(2)


def _chunked(x: Tensor, length: int, padding: float) -> Tensor:
    """The last dimension, split into chunks of `length`."""
    return F.pad(x, (0, -x.shape[-1] % length), value=padding).unflatten(-1, (-1, length))
