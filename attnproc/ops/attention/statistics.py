"""Between our two statistics a query (`problem.py`), and the one LSE of torch's kernels and of ring attention."""

import math

import torch
from torch import Tensor

from attnproc_kernels.attention.problem import LOG2_E

_SMALLEST_DIVISOR = 2.0**-64


def to_lse(stats: Tensor, unit: float) -> Tensor:
    """[batch, heads, queries]. row_ref can be far from its row's maximum, so both statistics count."""
    return (stats[1] * math.log(2)).add_(stats[0], alpha=unit)


def from_lse(lse: Tensor, unit: float) -> Tensor:
    """The second statistic holds what the first one's rounding lost, so that `lse` comes back to the last bit."""
    row_ref = lse / max(unit, _SMALLEST_DIVISOR)
    return torch.stack((row_ref, lse.sub(row_ref, alpha=unit).mul_(LOG2_E)))
