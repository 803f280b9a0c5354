"""Attention on given tensors beside default SDPA: the speed of each, and its error on a sample of the queries."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnproc import attention, explain
from attnproc.cli.bench.kernels import Attend, default_sdpa_kernel, heads_last, passes
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.shapes import Inputs, relative_error

SAMPLED_QUERIES = 64


def sides(inputs: Inputs, causal: bool = False, backend: str = "auto") -> tuple[Attend, Attend]:
    """Theirs and ours, as functions of q, k and v."""
    grouped = inputs.q.shape[2] != inputs.k.shape[2]
    sdpa = partial(scaled_dot_product_attention, attn_mask=inputs.mask, is_causal=causal, enable_gqa=grouped)
    return heads_last(sdpa), partial(attention, mask=inputs.mask, causal=causal, backend=backend)


def compare(
    inputs: Inputs, watch: Stopwatch, *, backward: bool = False, causal: bool = False, backend: str = "auto"
) -> dict[str, Any]:
    """The figures of a record of `attnproc bench`. With `backward` the errors are those of dQ."""
    calls = [passes(attend, inputs, backward) for attend in sides(inputs, causal, backend)]
    rows = sampled_queries(inputs)
    exact = exact_rows(inputs, rows, backward, causal)
    errors = [relative_error(call()[0][:, rows], exact) for call in calls]
    if not math.isfinite(errors[1]):
        raise ArithmeticError("attnproc's result is not finite")
    figures = watch.compare(*map(watch.graphed, calls))
    for side, error in zip(("theirs", "ours"), errors, strict=True):
        figures[side]["error"] = error if math.isfinite(error) else None

    q, k, v = (x.detach().requires_grad_(backward) for x in inputs[:3])
    if not causal and q.shape[2] == k.shape[2]:  # The look-up takes neither option.
        figures["theirs"]["kernel"] = default_sdpa_kernel(inputs, backward)
    return figures | {"backends": [explain(q, k, v, mask=inputs.mask, causal=causal, backend=backend).backend]}


def sampled_queries(inputs: Inputs) -> Tensor:
    """Evenly spread, with the first and the last."""
    queries = inputs.q.shape[1]
    return torch.linspace(0, queries - 1, min(queries, SAMPLED_QUERIES), device=inputs.q.device).round().long()


def exact_rows(inputs: Inputs, rows: Tensor, backward: bool, causal: bool) -> Tensor:
    """These queries' output or dQ, for every sample and head, in float64. One that sees no key gets zeros."""
    q = inputs.q[:, rows].double().requires_grad_(backward)
    k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (inputs.k, inputs.v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    if inputs.mask is not None:
        mask = inputs.mask.expand(-1, -1, inputs.q.shape[1], -1)[:, :, rows]
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.arange(k.shape[1], device=k.device) > rows[:, None], -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(blind, 0).softmax(-1) * ~blind, v)
    return torch.autograd.grad(out, q, inputs.d_out[:, rows].double())[0] if backward else out
