"""Stand-ins for the two functions through which diffusers computes attention, and when they must step aside."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from attnproc.functional import attention
from attnproc.integrations import context_parallel


def needs_twin(processor: Any) -> bool:
    """Whether a fused processor must hand this call to the twin, whatever its arguments are."""
    if hasattr(processor, "_attention_backend") and (
        processor._parallel_config is not None or stock_reason(processor._attention_backend, None)
    ):
        return True
    return _intercepted()


def stock_reason(backend: str | None, parallel_config: object) -> str | None:
    """Why a call of diffusers' dispatcher with these two arguments is left to it; None if it is ours."""
    if backend is None:
        backend, _ = attention_dispatch._AttentionBackendRegistry.get_active_backend()
    if backend != AttentionBackendName.NATIVE:
        return f"diffusers' attention backend {getattr(backend, 'value', backend)!r} was chosen"
    return None if parallel_config is None else context_parallel.obstacle()


def dispatch_obstacle() -> str | None:
    """Why `dispatch_on` cannot stand in for the dispatcher of the installed diffusers; None if it can."""
    if not hasattr(getattr(attention_dispatch, "_AttentionBackendRegistry", None), "get_active_backend"):
        return "this diffusers has no _AttentionBackendRegistry.get_active_backend"
    theirs, ours = (list(inspect.signature(f).parameters) for f in (dispatch_attention_fn, dispatch_on("auto")))
    return None if theirs == ours else "dispatch_attention_fn has other arguments in this diffusers"


def sdpa_on(our_backend: str) -> Callable[..., Tensor]:
    """`scaled_dot_product_attention` on our attention. The transposes are views, and the caller undoes them."""

    def sdpa(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if _intercepted():
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if query.ndim == 3:  # One head, as in some autoencoders.
            mask = attn_mask[:, None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
            return sdpa(query[:, None], key[:, None], value[:, None], mask, dropout_p, is_causal, scale).squeeze(1)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return _attend(q, k, v, attn_mask, dropout_p, is_causal, scale, our_backend).transpose(1, 2)

    return sdpa


def dispatch_on(our_backend: str) -> Callable[..., Tensor]:
    """`dispatch_attention_fn` on our attention. The two have the same layout."""

    def dispatch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        attention_kwargs: dict[str, Any] | None = None,
        *,
        backend: Any = None,
        parallel_config: Any = None,
    ) -> Tensor:
        if attention_kwargs or stock_reason(backend, parallel_config) or _intercepted():
            arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs)
            return dispatch_attention_fn(*arguments, backend=backend, parallel_config=parallel_config)
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # Here, unlike in SDPA, [batch, keys] is a key mask.
        if parallel_config is None:
            return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, our_backend)
        return context_parallel.attention(
            query,
            key,
            value,
            mask=attn_mask,
            causal=is_causal,
            scale=scale,
            dropout_p=dropout_p,
            backend=our_backend,
            parallel_config=parallel_config,
        )

    return dispatch


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    backend: str,
) -> Tensor:
    if q.shape[0] != k.shape[0]:  # SDPA broadcasts a batch of one.
        q, k, v = (x.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for x in (q, k, v))
    return attention(q, k, v, mask=mask, causal=causal, scale=scale, dropout_p=dropout, backend=backend)


def _intercepted() -> bool:
    """Whether diffusers is waiting to answer SDPA calls itself, as LayerSkip does with `skip_attention_scores`."""
    return torch._C._len_torch_function_stack() > 0 and any(
        type(mode).__module__.startswith("diffusers.") for mode in _get_current_function_mode_stack()
    )
