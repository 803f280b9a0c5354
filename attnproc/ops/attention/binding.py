"""A call's way to its backend.

The first call with a layout is checked, gets a backend and is bound to it. A later one is a look-up and a launch.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import backends, fastest, reference
from attnproc.ops.attention.arguments import Options
from attnproc.runtime import choosing
from attnproc.runtime.choosing import Explanation, remembered
from attnproc.runtime.warnings import warn_once
from attnproc.settings import Settings
from attnproc_kernels.runtime import cards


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
    explanation, kernels = choice = backends.choose(q, k, v, mask, options)
    choosing.used.add(explanation.backend)
    run: Callable[..., Any] = _no_kernel
    if kernels is not None:
        readable = [kernels.problem.readable(x) for x in tokens]
        as_read = (x if as_it_lies else _copy(x) for x, as_it_lies in zip(tokens, readable, strict=True))
        run = getattr(kernels, binder)(*as_read, mask, options.scale)
        if not all(readable):
            run = functools.partial(_run_on_copies, run, readable)
    elif "triton" in explanation.refusals and q.device.type not in ("cpu", "meta"):
        _warn_of_chunked_math(explanation, q.device, options.settings)
    choosing.remember(key, choice, run)
    return run


def _warn_of_chunked_math(explanation: Explanation, device: torch.device, settings: Settings) -> None:
    cause = explanation.refusals["mma" if cards.architecture(device) == backends.TURING else "triton"][0]
    won_its_race = any(reasons[0].startswith(fastest.LOST) for reasons in explanation.refusals.values())
    if cause == backends.CHUNKED_IS_FASTER or won_its_race:
        return
    cure = 'Pass backend="chunked" to accept that, or go back to stock attention with attnproc.unpatch.'
    if settings.backend == "auto":
        cure += ' backend="fastest" also tries torch\'s kernels, and `attnproc doctor` shows what that gains.'
    warn_once(cause, f"using chunked math, which is right but slower. The kernel {cause}. {cure}")


def _run_on_copies(run: Callable[..., Any], readable: list[bool], *tensors: Any) -> Any:
    tokens = (x if as_it_lies else _copy(x) for x, as_it_lies in zip(tensors, readable, strict=False))
    return run(*tokens, *tensors[len(readable) :])
