"""`attention` and `explain`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnproc import dispatch, ops
from attnproc.arguments import Options, check_backend
from attnproc.ops import is_plain

__all__ = ["attention", "check_backend", "explain", "is_plain"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """softmax(q kᵀ · scale + mask) v, as `scaled_dot_product_attention` defines it, with tokens before heads.

    Args:
        q: [batch, queries, heads, dim], with any strides.
        k: [batch, keys, kv_heads, dim], where kv_heads divides heads.
        v: [batch, keys, kv_heads, v dim].
        mask: Broadcasts to [batch, heads, queries, keys]. A bool mask keeps where True; a float mask is added.
        causal: Query i sees keys 0 to i. May be combined with a mask.
        scale: 1 / sqrt(dim) unless given.
        dropout_p: The share of weights to drop.
        backend: "auto", or one of "hopper", "triton" and "chunked", which raises if it cannot serve the call.

    Returns:
        A contiguous [batch, queries, heads, v dim], so that `.flatten(2)` is a view.
    """
    q, k, v, mask, options = _normalise(q, k, v, mask, causal, scale, dropout_p, backend)
    seed = torch.randint(2**62, (), device=q.device) if dropout_p > 0 else None
    if not is_plain(q, k, v, mask):
        meaning = (options.causal, options.scale, options.dropout_p, seed)
        return ops.attention(q, k, v, mask, *meaning, backend, options.training, options.mask_grad)[0]
    if options.training:
        return ops.EagerAttention.apply(q, k, v, mask, seed, options)
    return dispatch.forward(q, k, v, mask, seed, options)[0]


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    backend: str = "auto",
) -> dispatch.Explanation:
    """The backend that `attention` gives these arguments, and why each faster one refuses. Print the result.

    This compiles and checks the kernels, as a first call would.
    """
    return dispatch.choose(*_normalise(q, k, v, mask, causal, scale, dropout_p, backend))[0]


def _normalise(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float | None, dropout_p: float, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Options]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, not {', '.join(type(x).__name__ for x in (q, k, v))}")
    if mask is not None:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor or None, not {type(mask).__name__}")
        if mask.dim() < 4:
            mask = mask[(None,) * (4 - mask.dim())]
    # torch would drop the tangent of an operator that has no forward derivative, without a word.
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in (q, k, v, mask)
    ):
        raise NotImplementedError("attnproc.attention has no forward-mode derivative (JVP). Use stock attention.")
    if torch._C._is_any_autocast_enabled() or q.is_mps:
        q, k, v, mask = ops.autocast(q, k, v, mask)
    if scale is None:
        scale = (q.shape[-1] or 1) ** -0.5 if q.dim() else 1.0
    recording = torch.is_grad_enabled()
    mask_grad = recording and mask is not None and mask.requires_grad
    training = mask_grad or (recording and (q.requires_grad or k.requires_grad or v.requires_grad))
    return q, k, v, mask, Options(bool(causal), float(scale), float(dropout_p), backend, training, mask_grad)
