"""Forward-mode and second derivatives, in plain PyTorch that autograd and `torch.func` can differentiate further.

A tile is some queries against all of their keys, in float32 or wider. Only one is held at a time, unless autograd is
recording, which keeps them all. The notation is `reference`'s, and so are the weights that dropout drops.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import reference
from attnproc.ops.attention.arguments import Options
from attnproc.ops.attention.dropout import is_kept
from attnproc_kernels.attention.problem import Dropout

# The most scores in a tile, unless one query has more.
CPU_TILE, GPU_TILE = 1 << 20, 1 << 24
# Every tensor is viewed with these axes first: batch, kv head, head in its group, query. It has 1 where it broadcasts.
_TILED_AXES = 4


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options) -> Tensor:
    """The forward pass, for inputs that carry tangents."""
    tiles = _Tiles(q, k, seed, options)

    def attend(rows: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Sequence[Tensor]:
        k, v = k.squeeze(3), v.squeeze(3)
        p, row_sum = tiles.softmax(rows, q, k, mask)
        return [(tiles.dropout(rows)(p) @ v) / row_sum]

    inputs = tiles.by_query(q), tiles.by_key(k), tiles.by_key(v), tiles.by_score(mask)
    (out,) = tiles.map(attend, inputs, results_like=[0])
    return _by_token(out, (*q.shape[:3], v.shape[3]), q.dtype).contiguous()


def double_backward(
    cotangents: Sequence[Any],
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor | None, ...]:
    """The backward pass of the backward pass, from the gradients (A, B, C, E) of (dQ, dK, dV, d mask).

    Gives those of d_out, q, k and v, and the mask's if `options.mask_grad`. E may be None. With centre(X) for
    X - rowsum(P ∘ X), and dP = dropout(dO Vᵀ), the sum to differentiate is

        Σ P ∘ (centre(T) ∘ centre(dP) + dropout(dO Cᵀ))        where T = (A Kᵀ + Q Bᵀ) · scale + E
    """
    tiles, scale = _Tiles(q, k, seed, options), options.scale

    def differentiate(rows: Tensor, d_out: Tensor, q: Tensor, *rest: Any) -> Sequence[Tensor]:
        k, v, mask, a, b, c, e = rest
        k, v, b, c = (x.squeeze(3) for x in (k, v, b, c))
        p, dropout = torch.div(*tiles.softmax(rows, q, k, mask)), tiles.dropout(rows)

        def centre(x: Tensor) -> Tensor:
            return x - (p * x).sum(-1, keepdim=True)

        t = (a @ k.mT + q @ b.mT) * scale
        t, dp = centre(t if e is None else t + e), centre(dropout(d_out @ v.mT))
        ds, pt = p * dp, dropout(p * t)
        g_scores = p * centre(t * dp + dropout(d_out @ c.mT))
        g_d_out, g_q = pt @ v + dropout(p) @ c, (ds @ b + g_scores @ k) * scale
        g_k, g_v = (ds.mT @ a + g_scores.mT @ q) * scale, pt.mT @ d_out
        results = [g_d_out, g_q, *(x.sum(2, keepdim=True).unsqueeze(3) for x in (g_k, g_v))]
        return [*results, g_scores.sum_to_size(mask.shape)] if options.mask_grad else results

    views: Any = tiles.by_query, tiles.by_key, tiles.by_key, tiles.by_score
    inputs = [view(x) for tensors in ((q, k, v, mask), cotangents) for view, x in zip(views, tensors, strict=True)]
    found = tiles.map(differentiate, (tiles.by_query(d_out), *inputs), results_like=range(4 + options.mask_grad))
    g_mask = found[4].reshape(mask.shape).to(mask.dtype) if mask is not None and options.mask_grad else None
    return *(_by_token(g, x.shape, x.dtype) for g, x in zip(found, (d_out, q, k, v), strict=False)), g_mask


def _by_token(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    batch, tokens, heads, dim = shape
    return x.reshape(batch, heads, tokens, dim).transpose(1, 2).to(dtype)


@dataclass
class _Tiles:
    """How one call is cut into tiles, and the mathematics of a tile. Nothing works in place, which `vmap` needs."""

    q: Tensor
    k: Tensor
    seed: Tensor | None
    options: Options

    def __post_init__(self) -> None:
        (batch, queries, heads, _), (_, keys, kv_heads, _) = self.q.shape, self.k.shape
        self.shape = (batch, kv_heads, heads // max(kv_heads, 1), queries)
        self.keys = torch.arange(keys, device=self.q.device)
        self.dtype = torch.promote_types(self.q.dtype, torch.float32)

    def by_query(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(*self.shape, x.shape[3]).to(self.dtype)

    def by_key(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).unsqueeze(2).unsqueeze(3).to(self.dtype)

    def by_score(self, mask: Tensor | None) -> Tensor | None:
        if mask is None:
            return None
        return mask.unsqueeze(2) if mask.shape[1] == 1 else mask.reshape(len(mask), *self.shape[1:3], *mask.shape[2:])

    def map(self, function: Callable[..., Any], tensors: Sequence[Any], results_like: Sequence[int]) -> Sequence[Any]:
        """Put together what `function(rows, *tensors)` gives for each tile. `rows` numbers the call's queries.

        Each result is joined along the axes in which the tensor that it is like varies, and summed along the others.
        """
        most = CPU_TILE if self.q.is_cpu else GPU_TILE

        def cut(axis: int, rows: Tensor, *tensors: Any) -> Sequence[Any]:
            scores = rows.numel() * len(self.keys)
            if axis == _TILED_AXES or scores <= most:
                return function(rows, *tensors)
            step = max(1, rows.shape[axis] * most // scores)
            varies = [x is not None and x.shape[axis] > 1 for x in tensors]
            parts = (x.split(step, axis) if it else itertools.repeat(x) for x, it in zip(tensors, varies, strict=True))
            results = (cut(axis + 1, *tile) for tile in zip(rows.split(step, axis), *parts, strict=False))

            def join(so_far: Sequence[Tensor], more: Sequence[Tensor]) -> Sequence[Tensor]:
                pairs = zip(results_like, so_far, more, strict=True)
                return [torch.cat([x, y], axis) if varies[like] else x + y for like, x, y in pairs]

            # Tile by tile. Small results that waited for the end would keep malloc from reusing any tile's room.
            return functools.reduce(join, results)

        with reference.without_autocast(self.q):
            return cut(0, torch.arange(math.prod(self.shape), device=self.q.device).view(self.shape), *tensors)

    def softmax(self, rows: Tensor, q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """(p, row_sum), whose quotient is P. A query that sees no key gets zeros, in every derivative too."""
        scores = (q * self.options.scale) @ k.mT
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if self.options.causal:
            scores = scores.where(self.keys <= rows[..., None] % self.shape[3], -math.inf)
        if len(self.keys):  # A softmax does not depend on its row_ref, so neither do its derivatives.
            scores = scores - scores.detach().amax(-1, keepdim=True).clamp_min(torch.finfo(self.dtype).min)
        p = scores.exp()
        row_sum = p.sum(-1, keepdim=True)
        return p, row_sum.where(row_sum != 0, 1)

    def dropout(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        share = self.options.dropout_p
        if self.seed is None or share == 0:
            return lambda x: x
        kept = is_kept(self.seed, rows, self.keys, self.shape[3], share)
        return lambda x: x.where(kept, 0) * Dropout.of(share).scale
