"""Our operators inside diffusers' context parallelism. Diffusers moves the tensors, and we do the attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnproc.integrations import diffusers_private
from attnproc.ops.attention import operator, statistics
from attnproc.ops.attention.arguments import Options, number
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import score_unit


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    settings: Settings,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    *,
    parallel_config: Any,
) -> Tensor:
    """As `attnproc.attention`, where each rank holds a part of the tokens."""
    if dropout_p > 0:
        raise ValueError("attnproc does not apply dropout under context parallelism")
    if mask is not None:
        # The ring would apply one mask to every rank's keys, and neither engine returns a mask's gradient.
        if parallel_config.context_parallel_config.ring_degree > 1:
            raise ValueError("ring attention cannot apply a mask: use ulysses_degree in place of ring_degree")
        if mask.requires_grad and torch.is_grad_enabled():
            raise ValueError("context parallelism computes no gradient for a mask")
        mask = mask[(None,) * (4 - mask.dim())]
    q, k, v, mask = operator.autocast(q, k, v, mask)
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return diffusers_private.run_context_parallel(
        q,
        k,
        v,
        mask,
        is_causal=causal,
        scale=q.shape[3] ** -0.5 if scale is None else number("scale", scale),
        enable_gqa=q.shape[2] != k.shape[2],
        forward=functools.partial(_forward, settings=settings, training=training),
        backward=functools.partial(_backward, settings=settings),
        config=parallel_config,
    )


def _forward(
    ctx: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    enable_gqa: bool,
    return_lse: bool,
    *,
    save: bool,
    settings: Settings,
    training: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """Ulysses calls this once, with all tokens of some heads. The ring calls it for each rank's keys."""
    options = Options(causal=False, scale=scale, settings=settings, training=training or return_lse)
    out, stats = operator.forward(q, k, v, mask, None, options)
    if save:
        ctx.scale = scale
        # The ring merges its parts, and hands the merged results to the backward pass itself.
        ctx.save_for_backward(q, k, v, mask, *((None, None) if return_lse else (out, stats)))
    if not return_lse:
        return out
    return out, statistics.to_lse(stats, score_unit(scale, mask)).transpose(1, 2)


def _backward(
    ctx: Any,
    d_out: Tensor,
    query: Tensor | None = None,
    key: Tensor | None = None,
    value: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    settings: Settings,
) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():  # diffusers moves the tensors between ranks where autograd does not see it.
        raise NotImplementedError("context parallelism has no second derivative: pass create_graph=False")
    q, k, v, mask, own_out, stats = ctx.saved_tensors
    if lse is None:
        out = own_out
    else:
        k, v = key, value
        lse = lse.transpose(1, 2).to(torch.promote_types(q.dtype, torch.float32))
        stats = statistics.from_lse(lse, score_unit(ctx.scale, mask))
    options = Options(causal=False, scale=ctx.scale, settings=settings)
    rest = operator.to_backward_schema(None, options)
    return operator.attention_backward(d_out, q, k, v, mask, out, stats, *rest)[:3]
