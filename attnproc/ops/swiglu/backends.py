"""Run on the kernel if it passed the self-check and can read the tensors, and otherwise on the reference."""

from importlib import import_module

from torch import Tensor

from attnproc.ops.swiglu import probe, reference
from attnproc.ops.swiglu.probe import Call
from attnproc.runtime import triton_support
from attnproc.runtime.choosing import Backend, beside_attention
from attnproc.settings import Settings

TRITON: Backend[Call] = Backend(
    "SwiGLU",
    refusals=lambda call: triton_support.refusals(call.device, call.dtype),
    kernels=lambda call: import_module("attnproc_kernels.swiglu"),
)


def forward(attended: Tensor, mlp: Tensor, settings: Settings) -> Tensor:
    kernel = beside_attention(TRITON, Call(mlp.dtype, mlp.device), probe.check, settings).kernels
    return (kernel if kernel and kernel.supports(attended, mlp) else reference).forward(attended, mlp)
