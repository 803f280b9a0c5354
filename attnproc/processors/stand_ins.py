"""A twin's stand-in for diffusers' attention dispatcher, and when it and the fused processors must step aside."""

import inspect
from collections.abc import Callable
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor

from attnproc.integrations import context_parallel, diffusers_private
from attnproc.ops.attention.function import attend
from attnproc.runtime.watchers import sdpa_is_awaited
from attnproc.settings import Settings


def needs_twin(processor: Any) -> bool:
    """Whether a fused processor must hand this call to the twin, whatever its arguments are."""
    if (arguments := diffusers_private.dispatch_arguments(processor)) is not None:
        backend, parallel_config = arguments
        if parallel_config is not None or stock_reason(backend, None):
            return True
    return sdpa_is_awaited()


def stock_reason(backend: str | None, parallel_config: object) -> str | None:
    """Why a call of diffusers' dispatcher with these two arguments is left to it; None if it is ours."""
    if backend is None:
        backend = diffusers_private.active_backend()
    if backend != AttentionBackendName.NATIVE:
        return f"diffusers' attention backend {getattr(backend, 'value', backend)!r} was chosen"
    return None if parallel_config is None else diffusers_private.context_parallel_obstacle()


def dispatch_obstacle() -> str | None:
    """Why `dispatch_with` cannot stand in for the dispatcher of the installed diffusers; None if it can."""
    theirs, ours = (list(inspect.signature(f).parameters) for f in (dispatch_attention_fn, dispatch_with(Settings())))
    if theirs != ours:
        return "dispatch_attention_fn has other arguments in this diffusers"
    return diffusers_private.active_backend_obstacle()


def dispatch_with(settings: Settings) -> Callable[..., Tensor]:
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
        if attention_kwargs or stock_reason(backend, parallel_config) or sdpa_is_awaited():
            arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs)
            return dispatch_attention_fn(*arguments, backend=backend, parallel_config=parallel_config)
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # Here, unlike in SDPA, [batch, keys] is a key mask.
        if parallel_config is not None:
            meaning = (attn_mask, is_causal, scale, dropout_p)
            return context_parallel.attend(query, key, value, settings, *meaning, parallel_config=parallel_config)
        if query.shape[0] != key.shape[0]:  # SDPA broadcasts a batch of one.
            query, key, value = (x.expand(max(query.shape[0], key.shape[0]), -1, -1, -1) for x in (query, key, value))
        return attend(query, key, value, settings, attn_mask, is_causal, scale, dropout_p)

    return dispatch
