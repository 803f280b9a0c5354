"""Attention's backends, fastest first, and the choice among them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.ops.attention import fastest, foresight, probe
from attnproc.ops.attention.arguments import Call, Options, check_arguments, check_size
from attnproc.ops.attention.tolerance.choice import within
from attnproc.runtime import choosing, triton_support
from attnproc.runtime.choosing import Backend, Choice
from attnproc.runtime.compiling import compile_ahead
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


def _needs_no_tensor_cores(call: Call) -> bool:
    """A step of decoding waits for memory. The products of float32 rely on how tensor cores round."""
    problem, rows = call.problem, call.q_shape[1] * call.q_shape[2] // max(call.v_shape[2], 1)
    return problem.few_queries and rows <= 16 and problem.dtype == torch.float16


def _portable_refusals(call: Call) -> Iterator[str]:
    on_turing = cards.architecture(call.device) == TURING and not triton_support.interpreting()
    if on_turing and not _needs_no_tensor_cores(call):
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
    if problem.prescaled and not problem.biased:
        yield "needs a positive scale"


def _hopper_refusals(call: Call) -> Iterator[str]:
    yield from _gluon_refusals([HOPPER], HOPPER_MAX_DIM, call)


def _mma_refusals(call: Call) -> Iterator[str]:
    yield from _gluon_refusals(mma_tuning.TABLES, mma_tuning.widest("forward", cards.architecture(call.device)), call)
    if call.problem.biased or call.problem.mask_by_query or call.problem.mask_by_head:
        yield "takes no mask but a bool one of shape [batch, 1, 1, keys]"


def _mma_backward_refusals(call: Call) -> Iterator[str]:
    yield from _gluon_refusals(mma_tuning.TABLES, mma_tuning.widest("backward", cards.architecture(call.device)), call)
    if call.problem.mask_grad:
        yield "gives the mask no gradient"


def _hopper_backward_refusals(call: Call) -> Iterator[str]:
    yield from _hopper_refusals(call)
    yield from hopper_tuning.backward_refusals(call.problem, call.q_shape)


def _hopper_tiling(call: Call) -> tuple[Tiling]:
    return (hopper_tuning.choose_tiling(call.problem, call.q_shape, call.v_shape[1]),)


def _portable_size(call: Call) -> tuple[int, ...]:
    from attnproc_kernels.attention.portable.tuning import is_small, packed_rows

    small = is_small(call.problem, call.q_shape, call.v_shape)
    return (small, packed_rows(call.q_shape, call.v_shape)) if call.problem.few_queries else (small,)


class Entry(NamedTuple):
    """One family's kernels for one pass."""

    family: str  # its package in `attnproc_kernels.attention`
    refusals: Callable[[Call], Iterator[str]]
    tiling: Callable[[Call], tuple[Hashable, ...]] = lambda call: ()  # what the call's lengths decide


FORWARD = {
    "hopper": Entry("hopper", _hopper_refusals, _hopper_tiling),
    "mma": Entry("mma", _mma_refusals),
    "triton": Entry("portable", _portable_refusals, _portable_size),
}
# Any of these is right on the statistics of any forward kernel. The last takes whatever a forward kernel takes.
BACKWARD = {
    "hopper": Entry("hopper", _hopper_backward_refusals),
    "mma": Entry("mma", _mma_backward_refusals),
    "triton": Entry("portable", _portable_refusals, _portable_size),
}


def backward_entry(first: str, call: Call) -> Entry:
    """The first willing backward kernels, from those of the backend `first` on."""
    *preferred, last = (BACKWARD[each] for each in dropwhile(first.__ne__, FORWARD) if each in BACKWARD)
    return next((entry for entry in preferred if not any(entry.refusals(call))), last)


def _variant(name: str, call: Call, backward_from: str | None = None) -> tuple[Hashable, ...]:
    entries = [FORWARD[name], backward_entry(backward_from or name, call)] if call.problem.training else [FORWARD[name]]
    return call.problem, call.device, *((entry.family, *entry.tiling(call)) for entry in entries)


def _build(problem: Problem, chosen: Sequence[tuple[Any, ...]], card: Any) -> Kernels:
    from attnproc_kernels.attention.common.binder import Binder

    def build(which: str, family: str, *tiling: Hashable) -> Any:
        passes = import_module(f"attnproc_kernels.attention.{family}.passes")
        return getattr(passes, which)(problem, card, *tiling)

    return Binder(problem, *(build(which, *each) for which, each in zip(("forward", "backward"), chosen, strict=False)))


def _kernels(problem: Problem, device: torch.device, *chosen: tuple[Any, ...]) -> Kernels:
    from attnproc_kernels.runtime.launch import Card

    return _build(problem, chosen, Card.of(device))


def _compile_ahead(call: Call, *variant: Any) -> None:
    """This call's kernels for both passes, and those of the calls that will probably follow."""
    variants: list[Any] = [variant]
    for later, name in foresight.after(call):
        if backend := first_willing(later, name):
            variants.append(_accumulations(backend, later)[0].variant(later))
    *dims, last = sorted({problem.dim for problem, *_ in variants})
    what = f"head dims {', '.join(map(str, dims))} and {last}" if dims else f"head dim {last}"
    what = f"{str(call.problem.dtype).removeprefix('torch.')} attention at {what}"
    what += ", forward and backward" * call.problem.training
    compile_ahead([partial(_build, problem, chosen) for problem, _, *chosen in variants], call.device, what)


BACKENDS = {
    name: Backend(name, entry.refusals, _kernels, partial(_variant, name), ahead=_compile_ahead)
    for name, entry in FORWARD.items()
}


def _accumulations(backend: Backend[Call], call: Call) -> list[Backend[Call]]:
    """Float16 accumulation first, where it gains. If it fails its self-check, the same kernels serve in float32."""
    if not cards.is_geforce(call.device) or any(backend.refusals(call)):
        return [backend]
    usual = backend.variant(call)
    if ("mma",) not in usual or not mma_tuning.gains_in_float16(call.problem, call.q_shape[1], call.v_shape[1]):
        return [backend]
    variant = tuple(("mma", "float16") if part == ("mma",) else part for part in usual)
    first = replace(backend, variant=lambda _: variant, accumulation="float16", own_probe=probe.check_rounding)
    return [first, backend]


def _fastest_first(call: Call) -> list[Backend[Call]]:
    """Where only the portable forward kernel serves, or it is the faster, another family's backward may still be."""
    (*backends, portable), first = BACKENDS.values(), next(iter(BACKWARD))
    if call.problem.training and backward_entry(first, call) is not BACKWARD[portable.name]:
        backends.append(replace(portable, variant=partial(_variant, portable.name, backward_from=first)))
    return [*backends, portable]


def _automatic(call: Call) -> list[Backend[Call]]:
    return [way for backend in _fastest_first(call) for way in _accumulations(backend, call)]


def is_tuned(device: torch.device) -> bool:
    """Whether tiles were searched for it. The RTX 50 cards only borrow Ada's."""
    return cards.architecture(device) in (TURING, 80, 86, 89, HOPPER)


def passed_over(backend: Backend[Call], call: Call) -> Iterator[str]:
    """Why "auto" leaves a backend that could serve the call."""
    problem, keys = call.problem, call.v_shape[1]
    if triton_support.interpreting():
        yield 'Triton\'s interpreter is slow, so it serves only backend="triton"'
    elif problem.few_queries and backend.name != "triton" and not any(_portable_refusals(call)):
        yield "is slower than the portable kernels for so few queries, since it does not split the keys"
    elif backend.name == "hopper" and (where := hopper_tuning.loses_to_portable(problem, call.q_shape, keys)):
        yield f"is slower than the portable kernels {where}"
    elif problem.wide_float32:
        yield CHUNKED_IS_FASTER


def first_willing(call: Call, name: str = "auto") -> Backend[Call] | None:
    """Which of our kernels the backend of that name gives the call, if they pass their self-check."""
    if name in BACKENDS:
        return None if any(BACKENDS[name].refusals(call)) else BACKENDS[name]
    backends = _fastest_first(call) if name in ("auto", "fastest") else []
    return next((each for each in backends if not any(each.refusals(call)) and not any(passed_over(each, call))), None)


def choose(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Choice:
    """The backend for every pass that this call needs."""
    check_arguments(q, k, v, mask, options)
    check_size(q, k)
    causal, scale, dropout_p, _, training, mask_grad = options
    call = Call(Problem.of(q, v, mask, causal, scale, training, mask_grad, dropout_p > 0), q.device, q.shape, v.shape)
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
    """For "fastest", our candidate for autotuning."""
    if name == "chunked":
        return choosing.first_able([], call, probe.check)
    if name in ("auto", "fastest"):
        return choosing.first_able(_automatic(call), call, probe.check, passed_over)
    if name == "torch":
        return fastest.choose(call, None)
    return choosing.insist_on(_accumulations(BACKENDS[name], call), call, probe.check)
