"""SwiGLU's part of the self-check."""

from typing import Any, NamedTuple

import torch

from attnproc.ops.swiglu import reference
from attnproc.runtime.selfcheck import compare, generator


class Call(NamedTuple):
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return str(self.dtype)


def check(kernel: Any, call: Call) -> None:
    """Compare with the reference on the CPU: a slice of a packed projection, wider than one block and ragged."""
    packed = torch.randn(2, 3, 40 + 2 * 2056, generator=generator(), dtype=call.dtype, device="cpu")
    there, exact = packed.to(call.device), packed.float()
    result = kernel.forward(there[..., :40].contiguous(), there[..., 40:])
    compare("output", result, reference.forward(exact[..., :40], exact[..., 40:]), call.dtype)
