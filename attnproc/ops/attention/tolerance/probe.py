"""The self-check of a plan and of the kernels that follow it."""

from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.tolerance import reference
from attnproc.runtime.selfcheck import Disagreement, compare, generator
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.attention.tolerance.rules import Rules

_TOLERANCE = 0.05


def check(kernels: Any, call: Call) -> None:
    """Each head is built for one route. It must take that route, match the reference on it, and be near exact."""
    problem, scale = call.problem, call.problem.sample_scale
    q, k, v, mask = _awkward_input(problem)
    inputs = (*(x.to(call.device, problem.dtype) for x in (q, k, v)), mask if mask is None else mask.to(call.device))
    out, plan = kernels.bind(*inputs, scale, _TOLERANCE)(*inputs)

    listed = LISTED if kernels.skips else EXACT
    routes = [QUANTISED if kernels.quantises else listed, listed, EXACT] * len(q)
    if plan.chosen.routes.tolist() != routes:
        raise Disagreement("its plan differs from plain PyTorch's")
    followed, exact = follow(plan, q, k, v, mask, scale, kernels.rules)
    compare("output", out, followed, problem.dtype)
    if not ((followed - exact).norm(dim=(1, 3)) <= 2 * _TOLERANCE * exact.norm(dim=(1, 3))).all():
        raise Disagreement("its plan is beyond twice the tolerance")


def follow(
    plan: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rules: Rules
) -> tuple[Tensor, Tensor]:
    """(the reference's output under the kernels' plan, exact attention)"""
    heads, outputs = reference.heads(q, k, v, mask, scale, rules), []
    for index, (head, route) in enumerate(zip(heads, plan.chosen.routes.tolist(), strict=True)):
        exact, levels, cut = head.follow(None, EXACT, 0), None, 0
        if plan.ranking is not None:
            head.put_in_order(*orders(plan, index, q, k))
            levels, cut = plan.ranking.levels[index].to(q.device), int(plan.chosen.cuts[index])
        outputs.append(torch.stack([head.follow(levels, route, cut), exact]))
    followed, exact = torch.stack(outputs, 1).unflatten(1, (len(q), -1)).transpose(2, 3)
    return followed, exact


def orders(plan: Any, head: int, q: Tensor, k: Tensor) -> list[Tensor]:
    """The sorted order of a head's queries, and that of its keys."""
    (batch, queries, heads, _), keys, found = q.shape, k.shape[1], []
    for first, count in (head * queries, queries), (batch * heads * queries + head * keys, keys):
        found.append(plan.ranking.order[first : first + count].to(q.device) - first)
        if not found[-1].sort().values.equal(torch.arange(count, device=q.device)):
            raise Disagreement("its plan loses tokens")
    return found


def _awkward_input(problem: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Ragged tiles and a hole in the mask, as float64 values that `dtype` holds.

    Heads 0 and 1 have four clusters of tokens, which attend mostly within themselves. Head 2 is noise, with nothing to
    skip. In heads 1 and 2 one huge key leaves the others no precision in 8 bits, and makes the kernels fall back to the
    online softmax.
    """
    random, queries, keys = torch.Generator("cpu").manual_seed(0), 389, 1157  # Fixed, since the routes must be.

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float64, device="cpu")

    q, k, v = (draw(1, length, 3, problem.dim) for length in (queries, keys, keys))
    clusters = draw(4, problem.dim) * (3 / problem.dim**0.5) ** 0.5
    for x, centres, noise in (q, clusters, 0.5), (k, clusters, 0.5), (v, 0.4 * draw(4, problem.dim), 1.0):
        x[0, :, :2] = noise * x[0, :, :2] + centres.repeat(x.shape[1], 1)[: x.shape[1], None]
    v[0, :, 1] += 5 * centres.repeat(keys, 1)[:keys]  # So that this head is far from running exactly.
    q[:, :, 2] *= 2
    k[0, 3, 1:], v[0, 3, 1:] = 1000 * draw(problem.dim).sign(), 0
    q[0, :, 1:] -= (q[0, :, 1:] @ k[0, 3, 1] / k[0, 3, 1].square().sum() + 1e-4)[..., None] * k[0, 3, 1]
    q[0, 7, 1:] += 2e-4 * k[0, 3, 1]
    q *= problem.dim**-0.5 / problem.sample_scale
    # Random signs, so that a stale output in recycled memory cannot pass.
    v *= torch.randn(problem.dim, generator=generator(), dtype=torch.float64, device="cpu").sign()
    mask = None
    if problem.mask_dtype is not None:
        mask = draw(1, 1, 1, keys) > -2
        mask[..., 3], mask[..., 40:100] = True, False
    q, k, v = (x.to(problem.dtype).double() for x in (q, k, v))
    return q, k, v, mask
