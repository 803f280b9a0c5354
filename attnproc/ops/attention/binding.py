"""A call's way to its backend.

The first call with a layout is checked, gets a backend and is bound to it. A later one is a look-up and a launch.
In decoding, the layout leaves out what changes as a cache grows.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import backends, fastest, reference, torch_kernels
from attnproc.ops.attention.arguments import Options, distinct_entries
from attnproc.runtime import choosing
from attnproc.runtime.choosing import BackendRefused, Choice, Explanation, remembered
from attnproc.runtime.layouts import bind_readable, layout, packed_copy
from attnproc.runtime.warnings import warn_once
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import DECODING_QUERIES, Forward, Kernels, Problem, length_class
from attnproc_kernels.runtime import cards


class Binding:
    """One layout's backend, for both passes. With no kernels it is chunked math."""

    def __init__(self, choice: Choice, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> None:
        self.choice, self.kernels, self.options = choice, choice.kernels, options
        self.forward: Forward | None = None
        if self.kernels is not None:
            self.forward = _bind_pass(self.kernels.problem, self.kernels.bind_forward, (q, k, v), mask, options)
        self._mask_strides = () if mask is None else mask.stride()
        self._backwards: dict[Hashable, Callable[..., Any]] = {}

    def backward(
        self,
        d_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        out: Tensor,
        stats: Tensor,
        seed: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """(dq, dk, dv, d_mask). A hook or another library may have held the saved tensors, and changed their layout."""
        if self.kernels is None:
            return reference.backward(d_out, q, k, v, mask, out, stats, seed, self.options)
        key = (layout(d_out), layout(q), layout(k), layout(v), mask is None or layout(mask))
        if (run := self._backwards.get(key)) is None:
            if (run := self._bind_backward(self.kernels, d_out, q, k, v, mask)) is None:
                return backward(d_out, q, k, v, mask, out, stats, seed, self.options)
            self._backwards[key] = run
        out = out if out.is_contiguous() and out.data_ptr() % 16 == 0 else packed_copy(out)
        return run(d_out, q, k, v, mask, out, stats.contiguous(), seed)

    def _bind_backward(
        self, kernels: Kernels, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> Callable[..., Any] | None:
        """None if the tensors have come back as a problem that these kernels were not chosen for."""
        problem, scale, entries = kernels.problem, self.options.scale, None
        if mask is not None and mask.stride() != self._mask_strides and not problem.mask_grad:
            entries = distinct_entries(self._mask_strides)  # A copy writes out what was broadcast.
            mask = mask[entries]
        if Problem.of(q, v, mask, problem.causal, scale, True, problem.mask_grad, problem.dropout) != problem:
            return None
        run = _bind_pass(problem, kernels.bind_backward, (d_out, q, k, v), mask, self.options)
        if entries is None:
            return run
        return lambda d_out, q, k, v, mask, *results: run(d_out, q, k, v, mask[entries], *results)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> tuple[Tensor, Tensor | None, Binding]:
    """(out, stats, the binding that served), with no autograd. stats is None unless training."""
    bound = _binding(q, k, v, mask, options)
    if bound.forward is None:
        return *reference.forward(q, k, v, mask, seed, options), bound
    return *bound.forward(q, k, v, mask, seed), bound


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Tensor | None,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`Binding.backward`, where the forward pass's binding is not at hand. It may have kept no `stats` either.

    Any backend reads the statistics of any other, so one that served the forward pass and refuses now gives way.
    """
    try:
        bound = _binding(q, k, v, mask, options)
    except BackendRefused:
        bound = _binding(q, k, v, mask, options._replace(settings=Settings()))
    if stats is None:
        out, stats, _ = forward(q, k, v, mask, seed, bound.options)
        assert stats is not None
    return bound.backward(d_out, q, k, v, mask, out, stats, seed)


def _binding(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Binding:
    growing_key = _growing_key(q, k, v, mask, options)
    if growing_key and (bound := remembered.get(growing_key)):
        return bound
    key = (options, layout(q), layout(k), layout(v), mask is None or layout(mask))
    if bound := remembered.get(key):
        return bound
    explanation, kernels = choice = backends.choose(q, k, v, mask, options)
    choosing.used.add(explanation.backend)
    if kernels is None and "triton" in explanation.refusals and q.device.type not in ("cpu", "meta"):
        _warn_of_chunked_math(explanation, q.device, options.settings)
    bound = Binding(choice, q, k, v, mask, options)
    takes_any_length = kernels is None or (explanation.backend == "triton" and kernels.problem.few_queries)
    choosing.remember(growing_key if growing_key and takes_any_length else key, choice, bound)
    return bound


def _growing_key(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Hashable:
    """The same for steps of decoding that differ only in the length of the cache. None for any other call."""
    if q.ndim != 4 or q.shape[1] > DECODING_QUERIES or options.settings.backend == "fastest":
        return None
    if not k.ndim == v.ndim == 4 or (keys := k.shape[1]) < 2 or v.shape[1] != keys:
        return None
    of_mask: tuple[Hashable, ...] = ()
    if mask is not None:
        of_mask = mask.shape[:3], mask.shape[3:] == (keys,) or mask.shape[3:], *map(bool, mask.stride())
        of_mask += mask.dtype, mask.device
    return options, layout(q), length_class(keys), _growing_layout(k), _growing_layout(v), of_mask


def _growing_layout(x: Tensor) -> Hashable:
    """Of the strides it keeps what `Problem.readable` asks."""
    (batch, _, heads, dim), (first, second, third, last) = x.shape, x.stride()
    strides = (first | second | third) % 8, first > 0, second > 0, third > 0, last == 1
    return batch, heads, dim, strides, x.dtype, x.device, x.data_ptr() % 16


def _bind_pass(
    problem: Problem, bind: Callable[..., Any], tokens: tuple[Tensor, ...], mask: Tensor | None, options: Options
) -> Callable[..., Any]:
    def bind_tokens(*like: Tensor) -> Callable[..., Any]:
        return bind(*like, mask, options.scale, options.dropout_p)

    return bind_readable(bind_tokens, tokens, [problem.readable(x) for x in tokens])


def _warn_of_chunked_math(explanation: Explanation, device: torch.device, settings: Settings) -> None:
    cause = explanation.refusals["mma" if cards.architecture(device) == backends.TURING else "triton"][0]
    is_fastest = any(reasons[0].startswith(fastest.SLOWER) for reasons in explanation.refusals.values())
    if cause == backends.CHUNKED_IS_FASTER or is_fastest:
        return
    cure = 'Pass backend="chunked" to accept that, or go back to stock attention with attnproc.unpatch.'
    if settings.backend == "auto" and torch_kernels.stock_kernels(device):
        cure += ' backend="fastest" also tries torch\'s kernels, and `attnproc doctor` shows what that gains.'
    warn_once(cause, f"using chunked math, which is right but slower. The kernel {cause}. {cure}")
