"""The backend "torch": one of SDPA's fused kernels, behind the same contract as ours. It never counts as ours.

These kernels have gone wrong on strides that their tests did not have. So whatever the caller's layout, they get every
tensor, dO too, in the one that the self-check gave them.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnproc.ops.attention import sample, statistics
from attnproc.ops.attention.arguments import Call, distinct_entries
from attnproc.ops.attention.sdpa_private import KERNELS, Fused, Inputs
from attnproc.runtime.choosing import Backend
from attnproc_kernels.attention.problem import Backward, Forward, Gradients, Problem, score_unit
from attnproc_kernels.runtime import cards

_BIAS_ALIGNMENT = 16  # elements, for the efficient kernel


def stock_kernels(device: torch.device) -> list[str]:
    """The names of those that SDPA has on this device, or on the card that it emulates."""
    if device.type == "cuda" and (generation := cards.emulated(device)):
        return ["flash", "efficient"] if generation.architecture >= 80 else ["efficient"]
    return [*KERNELS.get(device.type, ())]


def backends(device: torch.device) -> list[Backend[Call]]:
    def backend(name: str, fused: Fused) -> Backend[Call]:
        def variant(call: Call) -> tuple[Hashable, ...]:
            return call.problem, call.device, sample.size_class(call)

        refusals = functools.partial(_refusals, fused)
        return Backend(f"torch {name}", refusals, lambda problem, *_: TorchKernels(problem, fused), variant)

    return [backend(name, KERNELS[device.type][name]) for name in stock_kernels(device)]


def _refusals(fused: Fused, call: Call) -> Iterator[str]:
    problem = call.problem
    biased = problem.mask_dtype not in (None, torch.bool)
    if problem.dtype == torch.float64:
        yield "needs float16, bfloat16 or float32, not torch.float64"
    elif problem.dropout:
        yield "is run with no dropout: pass dropout_p=0, or put the model in eval mode"
    elif problem.training and fused.backward is None:
        yield "has no backward pass"
    elif problem.training and biased:
        yield "keeps one LSE a query for its backward pass, in which a float mask can round the sum away"
    elif biased and problem.mask_dtype != problem.dtype:
        yield f"needs a mask that is bool or {problem.dtype}, not {problem.mask_dtype}"
    elif problem.causal and problem.mask_dtype is not None:
        yield "takes a mask or is causal, but not both"
    elif problem.mask_by_query_alone and call.v_shape[1] > 1:
        yield "would expand a mask of one entry a query to all the keys"
    elif not _takes(fused, call):
        yield fused.refusal


@torch.enable_grad()
def _takes(fused: Fused, call: Call) -> bool:
    """Ask torch, with tensors that have the call's sizes and next to no memory."""
    (batch, queries, heads, dim), (_, keys, _, v_dim), problem = call.q_shape, call.v_shape, call.problem

    def empty(tokens: int, width: int) -> Tensor:
        row = torch.empty(width, dtype=problem.dtype, device=call.device)
        return row.expand(batch, heads, tokens, width)

    q = empty(queries, dim).requires_grad_(problem.training)
    bias = None if problem.mask_dtype is None else empty(queries, keys)
    return fused.takes(Inputs(q, empty(keys, dim), empty(keys, v_dim), bias, problem.causal, 1.0))


@dataclass(frozen=True)
class TorchKernels:
    problem: Problem
    fused: Fused
    takes_merged_heads = False

    def bind_forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout_p: float = 0.0
    ) -> Forward:
        prepare, training, unit = self._bind_inputs(q, k, v, scale), self.problem.training, score_unit(scale, mask)

        def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> tuple[Tensor, Tensor | None]:
            out, lse = self.fused.forward(prepare(q, k, v, mask), training)[:2]
            if training and mask is not None:  # What a query that sees no key gets depends on the build.
                lse = lse.nan_to_num(math.nan, 0, 0)
            return out.transpose(1, 2).contiguous(), statistics.from_lse(lse, unit) if training else None

        return forward

    def bind_backward(
        self,
        d_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float,
        dropout_p: float = 0.0,
        workspace: int = 0,
    ) -> Backward:
        prepare, like_out, fused_backward = self._bind_inputs(q, k, v, scale), _by_head(d_out), self.fused.backward
        assert fused_backward is not None
        unit = score_unit(scale, mask)

        def backward(
            d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, stats: Tensor, *_: object
        ) -> Gradients:
            lse = statistics.to_lse(stats, unit)
            gradients = fused_backward(like_out(d_out), prepare(q, k, v, mask), like_out(out), lse)
            dq, dk, dv = (x.transpose(1, 2) for x in gradients[:3])
            if k.shape[2] != q.shape[2]:
                dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (dk, dv))
            return (dq if scale > 0 else dq * _sign(scale)).contiguous(), dk.contiguous(), dv.contiguous(), None

        return backward

    def _bind_inputs(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Callable[..., Inputs]:
        like_q, like_k, like_v = (_by_head(x, group=q.shape[2] // x.shape[2]) for x in (q, k, v))

        def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Inputs:
            # Some of these kernels take the maximum before they scale, so the scale's sign goes into q.
            signed = q if scale > 0 else q * _sign(scale)
            bias = None if mask is None else _bias(mask, q, k)
            return Inputs(like_q(signed), like_k(k), like_v(v), bias, self.problem.causal, abs(scale) or 1.0)

        return prepare


def _sign(scale: float) -> float:
    return -1.0 if scale else 0.0


def _by_head(like: Tensor, group: int = 1) -> Callable[[Tensor], Tensor]:
    """Gives [batch, heads, tokens, dim], stored by token, with each head `group` times."""
    batch, tokens, heads, dim = like.shape
    heads *= group
    # Stated in full, since torch leaves any number as the stride of a size of 1.
    shape, strides = (batch, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1)
    return lambda x: (x if group == 1 else x.repeat_interleave(group, 2)).contiguous().as_strided(shape, strides)


def _bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """[batch, heads, queries, keys], stored only along the sizes that the mask varies in."""
    mask, keys = mask[distinct_entries(mask.stride()[:3])], k.shape[1]
    bias = q.new_zeros(*mask.shape[:3], keys + -keys % _BIAS_ALIGNMENT)[..., :keys]
    bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
    return bias.expand(q.shape[0], q.shape[2], q.shape[1], keys)
