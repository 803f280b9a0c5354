"""The backends, fastest first. Each says why it refuses a call, from facts that are known before anything compiles."""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from attnproc_kernels.problem import FEW_KEYS, Kernels, Problem

OLDEST_TRITON = (3, 6)
MAX_DIM = 512
HOPPER_MAX_DIM = 128
CHUNKED_IS_FASTER = "is slower than chunked math in float32 above head dim 128"


@dataclass(frozen=True)
class Call:
    """One attention call, without its data."""

    problem: Problem
    device: torch.device
    dropout: bool
    mask_grad: bool


@dataclass(frozen=True)
class Backend:
    name: str
    refusals: Callable[[Call], Iterator[str]]
    compile: Callable[[Problem, torch.device], Kernels]


@functools.cache
def _triton_absence() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
            return f"needs Triton 3.6 or later, not {version}: upgrade torch, which brings its own"
        importlib.import_module("attnproc_kernels.launch")
    except (ImportError, AttributeError, OSError) as error:
        return f"needs Triton, which does not import ({error}): install the `triton` that matches your torch"
    return None


def interpreting() -> bool:
    return _triton_absence() is None and importlib.import_module("attnproc_kernels.interpreter").INTERPRETING


def triton_refusals(device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    """Why no Triton kernel at all can run on this device in this dtype."""
    if absence := _triton_absence():
        yield absence
    if interpreting():
        if dtype == torch.bfloat16:
            yield "Triton's interpreter computes bfloat16 wrongly: unset TRITON_INTERPRET, or use float16"
        if device.type not in ("cpu", "cuda"):
            yield f"Triton's interpreter needs CPU or CUDA tensors, not {device.type}"
    elif device.type != "cuda":
        yield f"needs a CUDA or ROCm GPU, not {device.type}"
    elif not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        yield f"needs compute capability 8.0 (Ampere) or later, and this card has {capability[0]}.{capability[1]}"
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        yield f"needs float16, bfloat16 or float32, not {dtype}"


def runs_triton(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels around attention should run when the user asks for `backend`."""
    wanted = backend == "triton" if interpreting() else backend != "chunked"
    return wanted and not any(triton_refusals(device, dtype))


def _kernel_refusals(call: Call, max_dim: int) -> Iterator[str]:
    yield from triton_refusals(call.device, call.problem.dtype)
    if (dim := max(call.problem.dim, call.problem.v_dim)) > max_dim:
        yield f"needs a head dim of at most {max_dim}, not {dim}"
    if call.dropout:
        yield "has no dropout: pass dropout_p=0, or put the model in eval mode"
    if call.mask_grad:
        yield "gives the mask no gradient: detach the mask, or run under torch.no_grad()"


def _portable_refusals(call: Call) -> Iterator[str]:
    return _kernel_refusals(call, MAX_DIM)


def _hopper_refusals(call: Call) -> Iterator[str]:
    problem, device = call.problem, call.device
    if interpreting():
        yield "does not run in Triton's interpreter"
    elif device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)):
        yield f"needs compute capability 9.0 (H100, H200), which {torch.cuda.get_device_name(device)} is not"
    yield from _kernel_refusals(call, HOPPER_MAX_DIM)
    if problem.dtype == torch.float32:
        yield "needs float16 or bfloat16, not torch.float32"
    if problem.dim % 8 or problem.v_dim % 8:
        yield f"needs head dims that are multiples of 8, not {problem.dim} and {problem.v_dim}"
    if problem.causal:
        yield "has no causal mask"
    if problem.prescaled or problem.mask_by_query or problem.mask_by_head:
        yield "needs a positive scale, and no mask but a bool one of shape [batch, 1, 1, keys]"


def _compile_hopper(problem: Problem, device: torch.device) -> Kernels:
    from attnproc_kernels.hopper.kernels import HopperKernels
    from attnproc_kernels.launch import Card

    return HopperKernels(problem, Card.of(device))


def _compile_portable(problem: Problem, device: torch.device) -> Kernels:
    from attnproc_kernels.launch import Card
    from attnproc_kernels.portable.kernels import PortableKernels

    return PortableKernels(problem, Card.of(device))


KERNEL_BACKENDS = (
    Backend("hopper", _hopper_refusals, _compile_hopper),
    Backend("triton", _portable_refusals, _compile_portable),
)
NAMES = ("auto", *(backend.name for backend in KERNEL_BACKENDS), "chunked")


def passed_over(backend: Backend, call: Call) -> Iterator[str]:
    """Why "auto" leaves a backend that could serve the call."""
    if interpreting():
        yield 'Triton\'s interpreter is slow, so it serves only backend="triton"'
    elif backend.name == "hopper" and call.problem.few_keys:
        yield f"is slower than the portable kernels over {FEW_KEYS} keys or fewer"
    elif call.problem.wide_float32:
        yield CHUNKED_IS_FASTER
