"""`attention` and `explain`."""

from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import backends, binding, derivatives, dropout, operator, transforms
from attnproc.ops.attention.arguments import Options, check_arguments, check_types, mask_values, number
from attnproc.runtime import torch_private
from attnproc.runtime.choosing import Explanation
from attnproc.runtime.interception import is_exporting_to_onnx, is_plain
from attnproc.runtime.tangents import may_carry_tangents
from attnproc.settings import Settings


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
    tolerance: float = 0.0,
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
        backend: "auto"; "fastest", which also tries torch's kernels; or one of "hopper", "mma", "triton", "torch" and
            "chunked", which raises if it cannot serve the call.
        tolerance: How far each sample and head may be from exact, relative to its norm, as estimated from a sample of
            the queries. Long calls that need no gradient skip work within it. Below 0.01, every call is exact.

    Returns:
        A contiguous [batch, queries, heads, v dim], so that `.flatten(2)` is a view.
    """
    return attend(q, k, v, Settings(backend, tolerance), mask, causal, scale, dropout_p)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    settings: Settings,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`attention`, for callers that carry their settings."""
    q, k, v, mask, options = _normalise(q, k, v, settings, mask, causal, scale, dropout_p)
    seed = dropout.draw_seed(q.device) if dropout_p > 0 else None
    if may_carry_tangents(q, k, v, mask):
        check_arguments(q, k, v, mask, options)
        return derivatives.attention(q, k, v, mask, seed, options)
    if not is_plain(q, k, v, mask):
        return _attend_intercepted(q, k, v, mask, seed, options)
    if options.training:
        return operator.EagerAttention.apply(q, k, v, mask, seed, options)
    return binding.forward(q, k, v, mask, seed, options)[0]


def _attend_intercepted(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> Tensor:
    settings = options.settings
    if type(settings.tolerance) is not float:
        options = options._replace(settings=settings.checked())
    if is_exporting_to_onnx():
        return transforms.as_sdpa(q, k, v, mask, options)
    if torch_private.may_be_transforming():
        check_arguments(q, k, v, mask, options)  # While the shapes are still the caller's.
        return transforms.attend(q, k, v, mask, *operator.to_schema(seed, options))
    if torch.jit.is_tracing():  # It traces again with no gradients, and expects the same graph.
        options = options._replace(settings=Settings(settings.checked().backend), training=False, mask_grad=False)
    return operator.forward(q, k, v, mask, seed, options)[0]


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
    tolerance: float = 0.0,
) -> Explanation:
    """The backend that `attention` gives these arguments, why each faster one refuses, and what the tolerance does.

    Print the result. This compiles and checks the kernels, as a first call would.
    """
    return backends.choose(
        *_normalise(q, k, v, Settings(backend, tolerance), mask, causal, scale, dropout_p)
    ).explanation


def _normalise(
    q: Tensor, k: Tensor, v: Tensor, settings: Settings, mask: Any, causal: bool, scale: float | None, dropout_p: float
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Options]:
    check_types(q, k, v)
    if mask is not None:
        mask = mask_values(mask, q.device)
        if mask.dim() < 4:
            mask = mask[(None,) * (4 - mask.dim())]
    if torch_private.may_be_autocasting() or q.is_mps:
        q, k, v, mask = operator.autocast(q, k, v, mask)
    if scale is None:
        scale = (q.shape[-1] or 1) ** -0.5 if q.dim() else 1.0
    if not type(scale) is type(dropout_p) is float:
        scale, dropout_p = number("scale", scale), number("dropout_p", dropout_p)
    recording = torch.is_grad_enabled()
    mask_grad = recording and mask is not None and mask.requires_grad
    training = mask_grad or (recording and (q.requires_grad or k.requires_grad or v.requires_grad))
    return q, k, v, mask, Options(bool(causal), scale, dropout_p, settings, training, mask_grad)
