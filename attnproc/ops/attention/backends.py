"""Attention's backends, fastest first, and the choice among them."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from attnproc.ops.attention import fastest, probe
from attnproc.ops.attention.arguments import Call, Options, check_arguments, check_size
from attnproc.ops.attention.tolerance.choice import within
from attnproc.runtime import choosing, triton_support
from attnproc.runtime.choosing import Backend, Choice
from attnproc_kernels.attention.hopper import tuning as hopper_tuning
from attnproc_kernels.attention.hopper.tuning import Tiling
from attnproc_kernels.attention.mma import tuning as mma_tuning
from attnproc_kernels.attention.problem import Kernels, Problem
from attnproc_kernels.runtime import cards

MAX_DIM = 512
HOPPER_MAX_DIM = 256
TURING, HOPPER = 75, 90
CHUNKED_IS_FASTER = "is slower than chunked math in float32 above head dim 128"
UNTUNED = (
    'attnproc is not tuned for this device: backend="fastest" may be faster, and `attnproc doctor` shows by how much.'
)


def _kernel_refusals(call: Call, max_dim: int) -> Iterator[str]:
    yield from triton_support.refusals(call.device, call.problem.dtype)
    if (dim := max(call.problem.dim, call.problem.v_dim)) > max_dim:
        yield f"needs a head dim of at most {max_dim}, not {dim}"
    if call.dropout:
        yield "has no dropout: pass dropout_p=0, or put the model in eval mode"
    if call.mask_grad:
        yield "gives the mask no gradient: detach the mask, or run under torch.no_grad()"


def _portable_refusals(call: Call) -> Iterator[str]:
    if cards.architecture(call.device) == TURING and not triton_support.interpreting():
        yield "needs compute capability 8.0 (Ampere) or later to use the tensor cores, and this card has 7.5"
    yield from _kernel_refusals(call, MAX_DIM)


def _gluon_refusals(architectures: Collection[int], max_dim: int, call: Call) -> Iterator[str]:
    problem, device = call.problem, call.device
    if triton_support.interpreting():
        yield "does not run in Triton's interpreter"
    elif device.type == "cuda" and (architecture := cards.architecture(device)) not in architectures:
        wanted = " or ".join(str(each / 10) for each in architectures)
        found = f"has {architecture / 10}" if architecture else "is AMD's"
        yield f"needs compute capability {wanted}, and this card {found}"
    yield from _kernel_refusals(call, max_dim)
    if problem.dtype == torch.float32:
        yield "needs float16 or bfloat16, not torch.float32"
    if problem.dim % 8 or problem.v_dim % 8:
        yield f"needs head dims that are multiples of 8, not {problem.dim} and {problem.v_dim}"
    if problem.causal:
        yield "has no causal mask"


def _hopper_refusals(call: Call) -> Iterator[str]:
    yield from _gluon_refusals([HOPPER], HOPPER_MAX_DIM, call)
    if call.problem.prescaled and not call.problem.biased:
        yield "needs a positive scale"


def _mma_refusals(call: Call) -> Iterator[str]:
    yield from _gluon_refusals(mma_tuning.TABLES, max(mma_tuning.WIDTHS), call)
    if not call.problem.masks_keys_at_most:
        yield "needs a positive scale, and no mask but a bool one of shape [batch, 1, 1, keys]"


def _hopper_variant(call: Call) -> tuple[Problem, torch.device, Tiling, bool]:
    tiling = hopper_tuning.choose_tiling(call.problem, call.q_shape, call.v_shape[1])
    leaves_backward = call.problem.training and not hopper_tuning.has_backward(call.problem)
    return call.problem, call.device, tiling, leaves_backward and _portable_variant(call)[-1]


def _hopper_kernels(problem: Problem, device: torch.device, tiling: Tiling, small: bool) -> Kernels:
    from attnproc_kernels.attention.hopper.kernels import HopperKernels
    from attnproc_kernels.runtime.launch import Card

    return HopperKernels(problem, Card.of(device), tiling, small)


def _mma_kernels(problem: Problem, device: torch.device) -> Kernels:
    from attnproc_kernels.attention.mma.kernels import MmaKernels
    from attnproc_kernels.runtime.launch import Card

    return MmaKernels(problem, Card.of(device))


def _portable_variant(call: Call) -> tuple[Problem, torch.device, bool]:
    from attnproc_kernels.attention.portable.tuning import is_small

    return call.problem, call.device, is_small(call.problem, call.q_shape, call.v_shape)


def _portable_kernels(problem: Problem, device: torch.device, small: bool) -> Kernels:
    from attnproc_kernels.attention.portable.kernels import PortableKernels
    from attnproc_kernels.runtime.launch import Card

    return PortableKernels(problem, Card.of(device), small)


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("hopper", _hopper_refusals, _hopper_kernels, _hopper_variant),
        Backend("mma", _mma_refusals, _mma_kernels, lambda call: (call.problem, call.device)),
        Backend("triton", _portable_refusals, _portable_kernels, _portable_variant),
    )
}


def is_tuned(device: torch.device) -> bool:
    """Whether tiles were searched for it. The RTX 50 cards only borrow Ada's."""
    return cards.architecture(device) in (TURING, 80, 86, 89, HOPPER)


def passed_over(backend: Backend[Call], call: Call) -> Iterator[str]:
    """Why "auto" leaves a backend that could serve the call."""
    problem, keys = call.problem, call.v_shape[1]
    if triton_support.interpreting():
        yield 'Triton\'s interpreter is slow, so it serves only backend="triton"'
    elif backend.name == "hopper" and (where := hopper_tuning.loses_to_portable(problem, call.q_shape, keys)):
        yield f"is slower than the portable kernels {where}"
    elif problem.wide_float32:
        yield CHUNKED_IS_FASTER


def choose(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Choice:
    """The backend for every pass that this call needs."""
    check_arguments(q, k, v, mask, options)
    check_size(q, k)
    problem = Problem.of(q, v, mask, options.causal, options.scale, options.training)
    call = Call(problem, q.device, q.shape, v.shape, options.dropout_p > 0, options.mask_grad)
    name, tolerance = options.settings.checked()
    if not (q.numel() and v.numel()):
        name = "chunked"
    choice = _exact(call, name)
    if tolerance:
        choice = within(tolerance, call, choice)
    if name == "fastest" and not choice.explanation.tolerance:
        return fastest.choose(call, choice)
    return choice


def _exact(call: Call, name: str) -> Choice:
    """For "fastest", our entrant in the race."""
    if name == "chunked":
        return choosing.first_able([], call, probe.check)
    if name in ("auto", "fastest"):
        return choosing.first_able(list(BACKENDS.values()), call, probe.check, passed_over)
    if name == "torch":
        return fastest.choose(call, None)
    return choosing.insist_on(BACKENDS[name], call, probe.check)
