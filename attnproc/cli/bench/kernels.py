"""Measurements of one attention call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnproc.cli.bench import shares
from attnproc.cli.bench.peers import PEERS, Absent, Peer
from attnproc.cli.bench.timing import Call, Stopwatch
from attnproc.cli.common import SDPA_BACKENDS, one_line
from attnproc.cli.shapes import Inputs, Shape, exact_head, head_error
from attnproc.ops.attention.function import attention, explain
from attnproc.runtime import torch_private

Attend = Callable[..., Any]
"""Takes q, k and v, and then the mask if that is learned."""

RIVALS = ("sdpa", *SDPA_BACKENDS, "flex", "fa3", "sage")
_SEED = 0


def measure_passes(
    shape: Shape,
    dtype: torch.dtype,
    against: str,
    watch: Stopwatch,
    backward: bool,
    backend: str = "auto",
    tolerance: float = 0.0,
) -> dict[str, Any]:
    """The forward pass, or both passes, beside one of torch's kernels or a peer. A slowed card times only ours."""
    inputs = shape.draw(watch.device, dtype)
    peer = PEERS.get(against)
    if peer and (refusal := peer.refusal(inputs, backward)):
        return {"refused": refusal}
    try:
        rival, their_inputs = _peers_kernel(peer, inputs) if peer else (_torchs_kernel(against, shape, inputs), inputs)
    except Absent as absence:
        return {"refused": str(absence), "absent": True}

    options: dict[str, Any] = {"backend": backend, "tolerance": tolerance}
    options |= {"causal": shape.is_causal, "dropout_p": shape.dropout}

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = inputs.mask) -> Tensor:
        return attention(q, k, v, mask=mask, **options)

    served = explain(*(x.detach().requires_grad_(backward) for x in inputs[:3]), mask=inputs.mask, **options)
    if watch.peak and served.backend in ("torch", "chunked"):
        return {"refused": f"the {served.backend} backend serves this call, and is not slowed"}
    theirs, ours = passes(rival, their_inputs, backward), passes(attend, inputs, backward)
    exact = None if shape.dropout else exact_head(inputs, backward, shape.causal)

    def error_of(kernel: Attend, call: Call) -> float:
        expected = exact or exact_head(inputs, backward, shape.causal, _drawn_dropout(kernel, shape, inputs, backward))
        torch.manual_seed(_SEED)
        first, *rest = call()
        if shape.padded and inputs.mask is not None:  # Kernels differ in what they give a query that sees no key.
            first = first.where(inputs.mask.any(-1).mT[..., None], 0)
        return head_error([first, *rest], expected)

    try:
        their_error = error_of(rival, theirs)
    except (RuntimeError, ValueError, AssertionError) as error:  # SageAttention checks its arguments by assert
        if against == "sdpa" or isinstance(error, torch.OutOfMemoryError):
            raise
        return {"refused": one_line(error)}
    our_error = error_of(attend, ours)
    if not math.isfinite(our_error):
        raise ArithmeticError("attnproc's result is not finite")

    memory = watch.peak_memory(theirs), watch.peak_memory(ours)
    if watch.peak and backward:
        result = shares.of_peak(shape, watch, lambda: attend(*_leaves(inputs)), ours)
    elif watch.peak:
        result = shares.of_peak(shape, watch, ours)
    elif peer and not peer.capturable:
        result = watch.compare(theirs, ours)
        result["graphed"] = False
    else:
        result = watch.compare(watch.graphed(theirs), watch.graphed(ours))
    result["theirs"] |= {"memory": memory[0], "error": their_error if math.isfinite(their_error) else None}
    result["ours"] |= {"memory": memory[1], "error": our_error}
    if against == "sdpa" and not (shape.is_causal or shape.kv_heads or shape.dropout):  # The look-up takes none.
        q, k, v = (x.detach().transpose(1, 2).requires_grad_(backward) for x in inputs[:3])
        result["theirs"]["kernel"] = torch_private.default_sdpa_kernel(q, k, v, inputs.mask)
    if peer:
        result["theirs"]["version"] = peer.version()
    return result | {"flops": shape.flops(backward), "accumulation": served.accumulation}


def measure_mask(shape: Shape, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    """Our forward pass with a key mask, beside our own without. A shape with no padding loses its last key."""
    padding = shape.padding or range(shape.keys - 1, shape.keys)
    q, k, v, _, mask = replace(shape, padding=padding).draw(watch.device, dtype)
    pair = partial(attention, q, k, v), partial(attention, q, k, v, mask=mask)
    for call in pair:
        call()
    return watch.compare(*map(watch.graphed, pair))


def measure_host(shape: Shape, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    """The host time of a warm call. Each side gets its own layout, so that neither pays for a transpose."""
    q, k, v, _, mask = shape.draw(watch.device, dtype)
    theirs = partial(scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
    ours = partial(attention, q, k, v, mask=mask)
    with torch.no_grad():
        theirs()
        ours()
        return watch.compare(theirs, ours, host=True)


def measure_cpu(shape: Shape, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    """Chunked math beside torch's fused CPU kernel, whatever else the machine has."""
    on_cpu = Stopwatch(torch.device("cpu"), watch.seconds)
    return measure_passes(shape, dtype, against, on_cpu, backward=False) | {"threads": torch.get_num_threads()}


def passes(attend: Attend, inputs: Inputs, backward: bool) -> Call:
    def forward() -> Sequence[Tensor]:
        return [attend(inputs.q, inputs.k, inputs.v)]

    def forward_and_backward() -> Sequence[Tensor]:
        leaves = _leaves(inputs)
        return torch.autograd.grad(attend(*leaves), leaves, inputs.d_out)[:3]

    return forward_and_backward if backward else forward


def _leaves(inputs: Inputs) -> list[Tensor]:
    """New ones for each call: old ones would tie the backward pass to a stream outside the captured graph."""
    learned = [inputs.mask] if inputs.mask is not None and inputs.mask.requires_grad else []
    return [x.detach().requires_grad_() for x in (*inputs[:3], *learned)]


def _drawn_dropout(attend: Attend, shape: Shape, inputs: Inputs, backward: bool) -> Tensor:
    """The factors that a kernel gives the last sample's weights under our seed, [heads, queries, keys].

    With one-hot values, each channel of the output is one key's weight, which is zero if it was dropped.
    """
    channels, kept = inputs.v.shape[3], []
    for first in range(0, shape.keys, channels):
        v = torch.zeros_like(inputs.v)
        v[:, first : first + channels].diagonal(dim1=1, dim2=3).fill_(1)
        # With gradients as in the measured call, so that the same kernel draws.
        q, k, v = (x.detach().requires_grad_(backward) for x in (inputs.q, inputs.k, v))
        torch.manual_seed(_SEED)
        kept.append(attend(q, k, v)[-1] != 0)
    return torch.cat(kept, dim=2)[..., : shape.keys].transpose(0, 1).double() / (1 - shape.dropout)


def heads_last(attend: Attend) -> Attend:
    """A kernel of torch's, on the views that a model's projections would give it."""
    return lambda q, k, v, *mask: attend(*(x.transpose(1, 2) for x in (q, k, v)), *mask).transpose(1, 2)


def _peers_kernel(peer: Peer, inputs: Inputs) -> tuple[Attend, Inputs]:
    if not peer.heads_first:
        return peer.load(), inputs
    # Copied here, outside its time, so that the views that it gets are contiguous.
    q, k, v, d_out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs[:4])
    return heads_last(peer.load()), Inputs(q, k, v, d_out, inputs.mask)


def _torchs_kernel(name: str, shape: Shape, inputs: Inputs) -> Attend:
    def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = inputs.mask) -> Tensor:
        attend = partial(scaled_dot_product_attention, attn_mask=mask, dropout_p=shape.dropout)
        if not (shape.padded and shape.kv_heads):
            return attend(q, k, v, is_causal=shape.is_causal, enable_gqa=bool(shape.kv_heads))
        # Beside a mask, enable_gqa can end on SDPA's MATH backend, so transformers takes one of these two ways.
        if shape.queries == 1:
            return attend(q.reshape(shape.batch, shape.kv_heads, -1, shape.dim), k, v).flatten(1, 2)[:, :, None]
        group = shape.heads // shape.kv_heads
        return attend(q, *(x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v)))

    kernel = sdpa if name == "sdpa" else _flex(inputs) if name == "flex" else sdpa_kernel(SDPA_BACKENDS[name])(sdpa)
    return heads_last(kernel)


def _flex(inputs: Inputs) -> Attend:
    block_mask = None
    if inputs.mask is not None:
        keep = inputs.mask.flatten()
        block_mask = flex_attention.create_block_mask(
            lambda batch, head, query, key: keep[key], None, None, inputs.q.shape[1], len(keep), device=keep.device
        )
    # After a few shapes, torch.compile would stop compiling and run FlexAttention's slow reference instead.
    torch.compiler.reset()
    return partial(torch.compile(flex_attention.flex_attention, dynamic=False), block_mask=block_mask)
