"""Attention under `torch.func`, and for exporters that know only torch's operators."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import operator
from attnproc.ops.attention.arguments import Options
from attnproc.runtime import torch_private
from attnproc.settings import Settings


def as_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """The same call to torch's function."""
    causal = options.causal and mask is None
    if options.causal and mask is not None:
        seen = torch.arange(q.shape[1], device=q.device)[:, None] >= torch.arange(k.shape[1], device=q.device)
        mask = mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -math.inf)
    if (group := int(q.shape[2] // k.shape[2])) > 1:
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (
        torch_private.sdpa(q, k, v, mask, options.dropout_p, causal, scale=options.scale).transpose(1, 2).contiguous()
    )


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    """Dynamo makes this one node of its graph, so it takes the operator's arguments and not `Options`."""
    seed, options = operator.from_schema(*rest)
    # What needs a gradient is not known at this level.
    if torch_private.may_be_in_func_grad():
        options = options._replace(settings=Settings(options.settings.backend), training=True, mask_grad=False)
        return _Attention.apply(q, k, v, mask, *operator.to_schema(seed, options))[0]
    return operator.forward(q, k, v, mask, seed, options._replace(training=False, mask_grad=False))[0]


torch_private.leave_to_aot_autograd(attend)


class _Attention(torch.autograd.Function):
    """The operator's autograd in the one form that `torch.func.grad` accepts."""

    generate_vmap_rule = True
    setup_context = staticmethod(operator.save)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return operator.attention(*arguments)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        return *operator.gradients(ctx, d_outs[0]), *[None] * 8


class _Samples:
    """What `vmap` maps over, folded into the batch, so that it takes one launch."""

    def __init__(self, count: int, q: Tensor, q_axis: int | None) -> None:
        self.count, self.batch = count, q.shape[1 if q_axis == 0 else 0]

    def fold(self, x: Tensor, mapped: int | None, batch_axis: int = 0) -> Tensor:
        x = x.unsqueeze(batch_axis) if mapped is None else x.movedim(mapped, batch_axis)
        sizes = (*x.shape[:batch_axis], self.count, self.batch, *x.shape[batch_axis + 2 :])
        return x.expand(sizes).flatten(batch_axis, batch_axis + 1)

    def fold_mask(self, mask: Tensor | None, mapped: int | None, for_gradient: bool) -> Tensor | None:
        is_shared = mask is None or (mapped is None and mask.shape[0] == 1 and not for_gradient)
        return mask if mask is None or is_shared else self.fold(mask, mapped)

    def unfold(self, x: Tensor, batch_axis: int = 0) -> Tensor:
        return x.unflatten(batch_axis, (self.count, self.batch))


def _one_by_one(function: Any, count: int, axes: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """Dropout depends on a weight's place in the batch, and each sample may have a seed of its own."""
    calls = ([x if a is None else x.select(a, i) for x, a in zip(arguments, axes, strict=True)] for i in range(count))
    results = tuple(map(torch.stack, zip(*(function(*call) for call in calls), strict=True)))
    return results, (0,) * len(results)


@operator.attention.register_vmap
def _(info: Any, axes: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Any, Any]:
    seed, asked = operator.from_schema(*rest)
    # A mapped tensor never says that it needs a gradient. These do.
    needed = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (q, k, v, mask)]
    options = asked._replace(training=asked.training or any(needed), mask_grad=asked.mask_grad or needed[3])
    if seed is not None:
        forward, seed_axis = partial(operator.forward, options=options), axes[7]
        return _one_by_one(forward, info.batch_size, (*axes[:4], seed_axis), (q, k, v, mask, seed))
    samples = _Samples(info.batch_size, q, axes[0])
    q, k, v = map(samples.fold, (q, k, v), axes)
    out, stats = operator.forward(q, k, v, samples.fold_mask(mask, axes[3], False), None, options)
    if asked.training:
        return (samples.unfold(out), samples.unfold(stats, 1)), (0, 1)
    return (samples.unfold(out), stats.new_empty(0)), (0, None)


@operator.attention_backward.register_vmap
def _(info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
    d_out, q, k, v, mask, out, stats, *rest = arguments
    seed, options = operator.from_backward_schema(*rest)
    if seed is not None:
        return _one_by_one(operator.attention_backward, info.batch_size, axes, arguments)
    samples = _Samples(info.batch_size, q, axes[1])
    *gradients, d_mask = operator.attention_backward(
        *map(samples.fold, (d_out, q, k, v), axes),
        samples.fold_mask(mask, axes[4], options.mask_grad),
        samples.fold(out, axes[5]),
        samples.fold(stats, axes[6], 1) if stats.dim() >= 4 else stats.new_empty(0),
        *rest,
    )
    if options.mask_grad:
        d_mask = samples.unfold(d_mask)
        if mask.shape[1 if axes[4] == 0 else 0] == 1:
            d_mask = d_mask.sum(1, keepdim=True)
    return (*map(samples.unfold, gradients), d_mask), (0, 0, 0, 0 if options.mask_grad else None)
