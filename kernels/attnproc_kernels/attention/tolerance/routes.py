"""What a plan asks of a family of kernels. Nothing here needs Triton.

Each head takes one route, which the plan chooses on the GPU. The host launches the forward kernel once for each route,
and a block whose head takes another ends at once. The exact route comes last, so it also serves the heads that fail
their audit.

    EXACT      as with no tolerance
    LISTED     only the key tiles on each list. It leaves statistics, so that the pooled keys can be added
    QUANTISED  q and k in 8 bits, and listed too if the call is long enough to skip tiles
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

EXACT, LISTED, QUANTISED = range(3)


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    routes: Tensor
    mask: Tensor | None = None
    stats: Tensor | None = None
    lists: Tensor | None = None
    grid: Tensor | None = None


RouteLaunch = Callable[[Operands], None]


class Routes(Protocol):
    @property
    def variants(self) -> Mapping[int, Any]:
        """By the routes that the family has."""

    def bind(self, route: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> RouteLaunch: ...
