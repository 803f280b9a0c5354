"""What follows attention in Flux.2's single blocks: a gated MLP's activation, joined to the attention output."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from attnproc import backends, selfcheck
from attnproc.functional import is_plain


def join_swiglu(attended: Tensor, mlp: Tensor, backend: str) -> Tensor:
    """[attended, silu(first half of mlp) * second half], along the channels. Only inference has a kernel."""
    device, dtype = mlp.device, mlp.dtype
    differentiating = attended.requires_grad or mlp.requires_grad or forward_ad._current_level >= 0
    if is_plain(attended, mlp) and not differentiating and backends.runs_triton(backend, device, dtype):
        from attnproc_kernels import swiglu

        check = functools.partial(_check, device, dtype)
        name = f"the SwiGLU kernel for {dtype}"
        if swiglu.supports(attended, mlp) and selfcheck.vet((name, device), name, device, check) is None:
            return swiglu.forward(attended, mlp)
    return _in_torch(attended, mlp)


def _in_torch(attended: Tensor, mlp: Tensor) -> Tensor:
    gate, value = mlp.chunk(2, -1)
    return torch.cat([attended, F.silu(gate) * value], -1)


def _check(device: torch.device, dtype: torch.dtype) -> None:
    from attnproc_kernels import swiglu

    packed = torch.randn(2, 3, 40 + 2 * 2056, generator=selfcheck.generator(), dtype=dtype, device="cpu")
    there, exact = packed.to(device), packed.float()
    result = swiglu.forward(there[..., :40].contiguous(), there[..., 40:])
    selfcheck.compare("output", result, _in_torch(exact[..., :40], exact[..., 40:]), dtype)
