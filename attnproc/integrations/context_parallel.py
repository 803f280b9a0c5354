"""Our operators inside diffusers' context parallelism. Diffusers moves the tensors, and we do the attention."""

import functools
import math
from typing import Any

import torch
from diffusers.models import attention_dispatch
from torch import Tensor

from attnproc import ops
from attnproc_kernels.problem import score_unit

_ENGINE = "_templated_context_parallel_attention"


def obstacle() -> str | None:
    """Why context-parallel calls have to stay stock, if they do."""
    return None if hasattr(attention_dispatch, _ENGINE) else f"this version of diffusers has no {_ENGINE}"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    backend: str,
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
    q, k, v, mask = ops.autocast(q, k, v, mask)
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return getattr(attention_dispatch, _ENGINE)(
        q,
        k,
        v,
        mask,
        is_causal=causal,
        scale=q.shape[3] ** -0.5 if scale is None else scale,
        enable_gqa=q.shape[2] != k.shape[2],
        forward_op=functools.partial(_forward, backend=backend, training=training),
        backward_op=functools.partial(_backward, backend=backend),
        _parallel_config=parallel_config,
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
    _save_ctx: bool,
    _parallel_config: Any,
    *,
    backend: str,
    training: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """Ulysses calls this once, with all tokens of some heads. The ring calls it for each rank's keys."""
    out, stats = ops.attention(q, k, v, mask, False, scale, 0.0, None, backend, training or return_lse, False)
    if _save_ctx:
        ctx.scale = scale
        # The ring merges its parts, and hands the merged results to the backward pass itself.
        ctx.save_for_backward(q, k, v, mask, *((None, None) if return_lse else (out, stats)))
    if not return_lse:
        return out
    lse = stats[0] * score_unit(scale, mask) + stats[1] * math.log(2)
    return out, lse.transpose(1, 2)


def _backward(
    ctx: Any,
    d_out: Tensor,
    query: Tensor | None = None,
    key: Tensor | None = None,
    value: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    backend: str,
) -> tuple[Tensor, ...]:
    q, k, v, mask, own_out, stats = ctx.saved_tensors
    if lse is None:
        out = own_out
    else:
        k, v = key, value
        stats = torch.stack([torch.zeros_like(lse), lse / math.log(2)]).transpose(2, 3)
    return ops.attention_backward(d_out, q, k, v, mask, out, stats, False, ctx.scale, 0.0, None, backend, False)[:3]
