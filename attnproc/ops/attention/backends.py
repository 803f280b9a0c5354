"""Attention's backends, fastest first, and a call's way to one of them.

The first call with a layout is checked, gets a backend and is bound to it. A later one is a look-up and a launch.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import fastest, probe, reference
from attnproc.ops.attention.arguments import Call, Options, check_arguments, check_size
from attnproc.runtime import choosing, triton_support
from attnproc.runtime.choosing import Backend, Choice, Explanation, remembered
from attnproc.runtime.warnings import warn_once
from attnproc.settings import Settings
from attnproc_kernels.attention.hopper import tuning as hopper_tuning
from attnproc_kernels.attention.mma import tuning as mma_tuning
from attnproc_kernels.attention.problem import FEW_KEYS, Kernels, Problem
from attnproc_kernels.runtime import cards

MAX_DIM = 512
HOPPER_MAX_DIM = 128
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
        yield f"needs compute capability {wanted}, and this card " + (
            f"has {architecture / 10}" if architecture else "is AMD's"
        )
    yield from _kernel_refusals(call, max_dim)
    if problem.dtype == torch.float32:
        yield "needs float16 or bfloat16, not torch.float32"
    if problem.dim % 8 or problem.v_dim % 8:
        yield f"needs head dims that are multiples of 8, not {problem.dim} and {problem.v_dim}"
    if problem.causal:
        yield "has no causal mask"
    if problem.prescaled or problem.mask_by_query or problem.mask_by_head:
        yield "needs a positive scale, and no mask but a bool one of shape [batch, 1, 1, keys]"


_hopper_refusals = functools.partial(_gluon_refusals, [HOPPER], HOPPER_MAX_DIM)
_mma_refusals = functools.partial(_gluon_refusals, mma_tuning.TABLES, max(mma_tuning.WIDTHS))


def _hopper_variant(call: Call) -> tuple[Problem, torch.device, bool]:
    masked = call.problem.mask_dtype is not None
    return call.problem, call.device, hopper_tuning.prefers_tall_tiles(call.q_shape, masked)


def _hopper_kernels(problem: Problem, device: torch.device, tall_tiles: bool) -> Kernels:
    from attnproc_kernels.attention.hopper.kernels import HopperKernels
    from attnproc_kernels.runtime.launch import Card

    return HopperKernels(problem, Card.of(device), tall_tiles)


def _mma_kernels(problem: Problem, device: torch.device) -> Kernels:
    from attnproc_kernels.attention.mma.kernels import MmaKernels
    from attnproc_kernels.runtime.launch import Card

    return MmaKernels(problem, Card.of(device))


def _portable_variant(call: Call) -> tuple[Problem, torch.device, bool]:
    from attnproc_kernels.attention.portable.tuning import has_few_key_tiles

    return call.problem, call.device, call.problem.training and has_few_key_tiles(call.problem.dim, call.v_shape)


def _portable_kernels(problem: Problem, device: torch.device, few_key_tiles: bool) -> Kernels:
    from attnproc_kernels.attention.portable.kernels import PortableKernels
    from attnproc_kernels.runtime.launch import Card

    return PortableKernels(problem, Card.of(device), few_key_tiles)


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
    if triton_support.interpreting():
        yield 'Triton\'s interpreter is slow, so it serves only backend="triton"'
    elif backend.name == "hopper" and call.problem.few_keys:
        yield f"is slower than the portable kernels over {FEW_KEYS} keys or fewer"
    elif call.problem.wide_float32:
        yield CHUNKED_IS_FASTER


def choose(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Choice:
    """The backend for every pass that this call needs."""
    check_arguments(q, k, v, mask, options)
    check_size(q, k)
    problem = Problem.of(q, v, mask, options.causal, options.scale, options.training)
    call = Call(problem, q.device, q.shape, v.shape, options.dropout_p > 0, options.mask_grad)
    name = options.settings.backend
    if name == "chunked" or not (q.numel() and v.numel()):
        return choosing.first_able([], call, probe.check)
    if name in ("auto", "fastest"):
        ours = choosing.first_able(list(BACKENDS.values()), call, probe.check, passed_over)
        return ours if name == "auto" else fastest.choose(call, ours)
    if name == "torch":
        return fastest.choose(call, None)
    return choosing.insist_on(BACKENDS[name], call, probe.check)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> tuple[Tensor, Tensor | None]:
    """(out, stats), with no autograd. stats is None unless training."""
    key = (options, _layout(q), _layout(k), _layout(v), mask is None or _layout(mask))
    run = remembered.get(key) or _bind(key, "bind_forward", (q, k, v), mask, options)
    if run is _no_kernel:
        meaning = (options.causal, options.scale, options.dropout_p, seed)
        return reference.forward(q, k, v, mask, *meaning, options.training)
    return run(q, k, v, mask)


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Tensor,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """(dq, dk, dv, d_mask). The forward pass made this same choice, so nothing is refused here first."""
    key = (options, _layout(d_out), _layout(q), _layout(k), _layout(v), mask is None or _layout(mask))
    run = remembered.get(key) or _bind(key, "bind_backward", (d_out, q, k, v), mask, options)
    if run is _no_kernel:
        meaning = (options.causal, options.scale, options.dropout_p, seed)
        return reference.backward(d_out, q, k, v, mask, out, stats, *meaning, options.mask_grad)
    # These two come back as we made them, unless a hook or another library has held them in between.
    out = out if out.is_contiguous() and out.data_ptr() % 16 == 0 else _copy(out)
    dq, dk, dv = run(d_out, q, k, v, mask, out, stats.contiguous())
    return dq, dk, dv, None


def _layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _no_kernel() -> None:
    """What is remembered for a layout that chunked math serves."""


def _bind(
    key: Hashable, binder: str, tokens: tuple[Tensor, ...], mask: Tensor | None, options: Options
) -> Callable[..., Any]:
    """Make and remember the function for one layout. `tokens` ends with q, k and v."""
    q, k, v = tokens[-3:]
    explanation, kernels = choice = choose(q, k, v, mask, options)
    choosing.used.add(explanation.backend)
    run: Callable[..., Any] = _no_kernel
    if kernels is not None:
        readable = [kernels.problem.readable(x) for x in tokens]
        as_read = (x if as_it_lies else _copy(x) for x, as_it_lies in zip(tokens, readable, strict=True))
        run = getattr(kernels, binder)(*as_read, mask, options.scale)
        if not all(readable):
            run = functools.partial(_run_on_copies, run, readable)
    elif explanation.refusals and q.device.type not in ("cpu", "meta"):
        _warn_of_chunked_math(explanation, q.device, options.settings)
    choosing.remember(key, choice, run)
    return run


def _warn_of_chunked_math(explanation: Explanation, device: torch.device, settings: Settings) -> None:
    cause = explanation.refusals["mma" if cards.architecture(device) == TURING else "triton"][0]
    won_its_race = any(reasons[0].startswith(fastest.LOST) for reasons in explanation.refusals.values())
    if cause == CHUNKED_IS_FASTER or won_its_race:
        return
    cure = 'Pass backend="chunked" to accept that, or go back to stock attention with attnproc.unpatch.'
    if settings.backend == "auto":
        cure += ' backend="fastest" also tries torch\'s kernels, and `attnproc doctor` shows what that gains.'
    warn_once(cause, f"using chunked math, which is right but slower. The kernel {cause}. {cure}")


def _run_on_copies(run: Callable[..., Any], readable: list[bool], *tensors: Any) -> Any:
    tokens = (x if as_it_lies else _copy(x) for x, as_it_lies in zip(tensors, readable, strict=False))
    return run(*tokens, *tensors[len(readable) :])
