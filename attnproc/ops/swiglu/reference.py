"""The joined SwiGLU in plain PyTorch: the specification of its kernel, and the fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(attended: Tensor, mlp: Tensor) -> Tensor:
    gate, value = mlp.chunk(2, -1)
    return torch.cat([attended, F.silu(gate) * value], -1)
