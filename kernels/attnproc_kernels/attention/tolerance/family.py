"""A family's forward passes, as the `Routes` that a plan asks for."""

from collections.abc import Mapping

from torch import Tensor

from attnproc_kernels.attention.common import packing
from attnproc_kernels.attention.common.binder import Pass
from attnproc_kernels.attention.common.params import Inputs
from attnproc_kernels.attention.tolerance.routes import RouteLaunch


class FamilyRoutes:
    def __init__(self, passes: Mapping[int, Pass]) -> None:
        self.passes = passes
        self.variants = {route: each.variants["forward"] for route, each in passes.items()}

    def bind(self, route: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> RouteLaunch:
        chosen, inputs = self.passes[route], Inputs(q, k, v, mask, scale)
        launch, pack = chosen.bind(inputs), packing.bind(chosen.mask, inputs)
        return lambda x: launch(x.q, x.k, x.v, x.out, x.stats, None, *pack(x.mask), x.lists, x.routes, x.grid)
