"""Whether a call can gain from its tolerance, and the kernels that it then gets. All others run exactly."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.tolerance import outcomes, probe
from attnproc.runtime import choosing
from attnproc.runtime.choosing import Backend, Choice
from attnproc.runtime.compiling import compile_ahead
from attnproc_kernels.attention.hopper.tuning import choose_tiling
from attnproc_kernels.attention.problem import Forward, Problem
from attnproc_kernels.runtime import cards

# Below it, the rounding of bfloat16 would be a large part of the error.
LEAST = 0.01
# Of queries and of keys. With fewer, measuring costs more than it saves.
TOKENS_TO_SKIP, TOKENS_TO_QUANTISE = 16384, 2048
DIMS = (64, 128)


def refusals(call: Call, backend: str, tolerance: float) -> Iterator[str]:
    """`backend` is the one that would serve the call exactly."""
    problem, queries, keys = call.problem, call.q_shape[1], call.v_shape[1]
    if tolerance < LEAST:
        yield f"it is below {LEAST}"
    if problem.training:
        yield "the call needs a gradient"
    if problem.dropout:
        yield "the call has dropout"
    if problem.causal or not problem.masks_keys_at_most:
        yield "it needs a positive scale, and no mask but a bool one of shape [batch, 1, 1, keys]"
    if problem.dim not in DIMS or problem.v_dim != problem.dim:
        yield f"it needs a head dim of 64 or 128 throughout, not {problem.dim} and {problem.v_dim}"
    if min(queries, keys) < (fewest := TOKENS_TO_QUANTISE if backend == "mma" else TOKENS_TO_SKIP):
        yield f"the call is too short to gain: {queries:,} queries and {keys:,} keys, where {fewest:,} of each pay"
    elif 16 * keys > 17 * queries:
        yield "copies of so many keys would take more than four times the memory of q"
    if backend not in ("hopper", "mma"):
        yield f'it needs the "hopper" or "mma" kernels, and "{backend}" serves this call'
    elif cards.architecture(call.device) == 75:
        yield "on Turing the plan's kernels would have no tensor cores"


def _kernels(problem: Problem, device: torch.device, family: str, skips: bool, *options: Hashable) -> Any:
    from attnproc_kernels.attention.tolerance.family import FamilyRoutes
    from attnproc_kernels.attention.tolerance.kernels import TolerantKernels
    from attnproc_kernels.runtime.launch import Card

    passes = import_module(f"attnproc_kernels.attention.{family}.passes")

    def build(card: Card) -> TolerantKernels:
        return TolerantKernels(problem, card, FamilyRoutes(passes.routes(problem, card, *options)), skips)

    compile_ahead([build], device, f"a tolerance at head dim {problem.dim}")
    return build(Card.of(device))


@dataclass(frozen=True)
class _Within:
    """Tolerant kernels, as `binding` expects any forward pass."""

    kernels: Any
    problem: Problem
    tolerance: float
    takes_merged_heads = False

    def bind_forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, *_: float) -> Forward:
        run = self.kernels.bind(q, k, v, mask, scale, self.tolerance)

        def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> tuple[Tensor, None]:
            out, plan = run(q, k, v, mask)
            if listener := outcomes.listener.get():
                listener(plan.chosen.outcome)
            return out, None

        return forward


def within(tolerance: float, call: Call, exact: Choice) -> Choice:
    """The choice for a call with a tolerance, given that for the same call with none."""
    family = exact.explanation.backend
    skips = min(call.q_shape[1], call.v_shape[1]) >= TOKENS_TO_SKIP
    options: tuple[Hashable, ...] = skips, exact.explanation.accumulation
    if family == "hopper":
        options = (choose_tiling(call.problem, call.q_shape, call.v_shape[1]),)
    backend = Backend[Call](
        "tolerance",
        lambda call: refusals(call, family, tolerance),
        _kernels,
        lambda call: (call.problem, call.device, family, skips, *options),
    )
    found, kernels = choosing.first_able([backend], call, probe.check)
    if kernels is None:
        refused = exact.explanation.refusals | found.refusals
        return exact._replace(explanation=replace(exact.explanation, refusals=refused))
    ways = ["skips tiles"] * skips + ["rounds q and k to 8 bits"] * kernels.quantises
    summary = f"{tolerance:g}, and so it {' and '.join(ways)} in each head that allows it"
    return Choice(replace(exact.explanation, tolerance=summary), _Within(kernels, call.problem, tolerance))
