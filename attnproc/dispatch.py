"""Choose a backend for a call, and remember the choice for every later call of the same layout."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attnproc import backends, chunked, fallback, selfcheck
from attnproc.arguments import Options, check_arguments, check_size
from attnproc.backends import Backend, Call
from attnproc.fallback import FallbackWarning
from attnproc.selfcheck import failures
from attnproc_kernels.problem import Kernels, Problem

__all__ = ["BackendRefused", "FallbackWarning", "backends_used", "failures", "forget"]

# Every new length is a new layout. Binding one again takes well under a millisecond.
_MAX_LAYOUTS = 4096
_bound: dict[Hashable, Callable[..., Any]] = {}
_kernels: dict[Hashable, Kernels] = {}
_used: set[str] = set()


class BackendRefused(RuntimeError):
    """The backend that was asked for by name cannot serve the call."""


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The backend that a call gets, and why each faster one refused."""

    backend: str
    refusals: dict[str, tuple[str, ...]]

    def __str__(self) -> str:
        lines = (f"  not {name}: {reason}" for name, reasons in self.refusals.items() for reason in reasons)
        return "\n".join([f"backend: {self.backend}", *lines])


def choose(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> tuple[Explanation, Kernels | None]:
    """The first backend whose kernels, for every pass that is needed, compile, fit and pass the self-check."""
    check_arguments(q, k, v, mask, options)
    check_size(q, k)
    problem = Problem.of(q, v, mask, options.causal, options.scale, options.training)
    call = Call(problem, q.device, options.dropout_p > 0, options.mask_grad)
    automatic = options.backend == "auto"
    refusals: dict[str, tuple[str, ...]] = {}
    if options.backend == "chunked" or not (q.numel() and v.numel()):
        return Explanation("chunked", refusals), None
    for backend in backends.KERNEL_BACKENDS:
        if automatic or backend.name == options.backend:
            reasons = tuple(backend.refusals(call)) or tuple(backends.passed_over(backend, call) if automatic else ())
            key = (backend.name, problem, q.device)
            if not reasons:
                check = functools.partial(_compile_and_check, key, backend, call)
                verdict = selfcheck.vet(key, f"the {backend.name} kernel for {problem}", q.device, check, automatic)
                if verdict is None:
                    return Explanation(backend.name, refusals), _kernels[key]
                reasons = (verdict,)
            refusals[backend.name] = reasons
    if not automatic:
        reasons_text = "".join(f"\n  {reason}" for reason in refusals[options.backend])
        raise BackendRefused(f'backend="{options.backend}" cannot serve this call ({problem}):{reasons_text}')
    return Explanation("chunked", refusals), None


def _compile_and_check(key: Hashable, backend: Backend, call: Call) -> None:
    kernels = backend.compile(call.problem, call.device)
    selfcheck.check_attention(kernels, call.problem, call.device)
    _kernels[key] = kernels


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> tuple[Tensor, Tensor | None]:
    """(out, stats), with no autograd. stats is None unless training."""
    key = (options, _layout(q), _layout(k), _layout(v), mask is None or _layout(mask))
    run = _bound.get(key) or _bind(key, "bind_forward", (q, k, v), mask, options)
    if run is _no_kernel:
        return chunked.forward(q, k, v, mask, options.causal, options.scale, options.dropout_p, seed, options.training)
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
    run = _bound.get(key) or _bind(key, "bind_backward", (d_out, q, k, v), mask, options)
    if run is _no_kernel:
        meaning = (options.causal, options.scale, options.dropout_p, seed)
        return chunked.backward(d_out, q, k, v, mask, out, stats, *meaning, options.mask_grad)
    # These two come back as we made them, unless a hook or another library has held them in between.
    out = out if out.is_contiguous() and out.data_ptr() % 16 == 0 else _copy(out)
    dq, dk, dv = run(d_out, q, k, v, mask, out, stats.contiguous())
    return dq, dk, dv, None


def _layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _no_kernel() -> None:
    """Stands in `_bound` for a layout that chunked math serves."""


def _bind(
    key: Hashable, binder: str, tokens: tuple[Tensor, ...], mask: Tensor | None, options: Options
) -> Callable[..., Any]:
    """Make and remember the function for one layout. `tokens` ends with q, k and v."""
    q, k, v = tokens[-3:]
    explanation, kernels = choose(q, k, v, mask, options)
    _used.add(explanation.backend)
    run: Callable[..., Any] = _no_kernel
    if kernels is not None:
        readable = [kernels.problem.readable(x) for x in tokens]
        as_read = (x if as_it_lies else _copy(x) for x, as_it_lies in zip(tokens, readable, strict=True))
        run = getattr(kernels, binder)(*as_read, mask, options.scale)
        if not all(readable):
            run = functools.partial(_run_on_copies, run, readable)
    elif explanation.refusals and q.device.type not in ("cpu", "meta"):
        cause = explanation.refusals["triton"][0]
        cure = 'Pass backend="chunked" to accept that, or go back to stock attention with attnproc.unpatch.'
        if cause != backends.CHUNKED_IS_FASTER:
            fallback.warn_once(cause, f"using chunked math, which is right but slower. The kernel {cause}. {cure}")
    if (selfcheck.CAPTURING,) not in explanation.refusals.values():
        if len(_bound) >= _MAX_LAYOUTS:
            _bound.clear()
        _bound[key] = run
    return run


def _run_on_copies(run: Callable[..., Any], readable: list[bool], *tensors: Any) -> Any:
    tokens = (x if as_it_lies else _copy(x) for x, as_it_lies in zip(tensors, readable, strict=False))
    return run(*tokens, *tensors[len(readable) :])


def backends_used() -> set[str]:
    """The backends that have served a call in this process."""
    return set(_used)


def forget() -> None:
    """Drop every decision, verdict and warning given, as if no call had been made."""
    for memory in (_bound, _kernels, _used):
        memory.clear()
    selfcheck.forget()
    fallback.forget()
