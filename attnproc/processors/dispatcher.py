"""Our dispatcher, which a twin calls in place of diffusers', and the calls that must run diffusers' own code."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor

from attnproc.integrations import context_parallel, diffusers_private, stock_path
from attnproc.ops.attention.function import attend
from attnproc.processors import examples
from attnproc.runtime import selfcheck
from attnproc.runtime.checkpointing import as_in_forward_pass
from attnproc.runtime.foreign_code import is_from
from attnproc.runtime.interception import must_reach_torch
from attnproc.settings import Settings


def needs_twin(processor: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether a call must go to the twin, whichever fused processor it is for."""
    if (chosen := diffusers_private.dispatch_arguments(processor)) is not None:
        backend, parallel_config = chosen
        if parallel_config is not None or not _is_native(backend) or diffusers_private.replaced_native_backend():
            return True
    return stock_path.is_required(processor, arguments)


def stock_reason(backend: str | None, parallel_config: object) -> str | None:
    """Why a call of diffusers' dispatcher with these two arguments is left to it; None if it is ours."""
    if not _is_native(backend):
        backend = backend or diffusers_private.active_backend()
        return f"diffusers' attention backend {getattr(backend, 'value', backend)!r} was chosen"
    if replacement := diffusers_private.replaced_native_backend():
        return stock_path.replaced("diffusers' native attention backend", replacement)
    return None if parallel_config is None else diffusers_private.context_parallel_obstacle()


def _is_native(backend: str | None) -> bool:
    return (diffusers_private.active_backend() if backend is None else backend) == AttentionBackendName.NATIVE


def dispatch_obstacle() -> str | None:
    """Why `dispatch_with` cannot replace the dispatcher of the installed diffusers; None if it can."""
    ours = dispatch_with(Settings("chunked"), dispatch_attention_fn)
    if list(inspect.signature(dispatch_attention_fn).parameters) != list(inspect.signature(ours).parameters):
        return "dispatch_attention_fn has other arguments in this diffusers"
    if reason := diffusers_private.registry_obstacle():
        return reason
    if stock_path.stock_reason() or stock_reason(None, None) or not is_from(dispatch_attention_fn, "diffusers"):
        return None  # Our dispatcher is not used for now, and the comparison would reach others' code.
    key = dispatch_attention_fn.__code__
    return examples.disagreement(
        key, "the replacement for dispatch_attention_fn", partial(_compare_with_dispatcher, ours)
    )


def _compare_with_dispatcher(ours: Callable[..., Tensor]) -> None:
    with torch.device("meta"):
        q, kv = torch.empty(2, 2, 3, 8), torch.empty(2, 5, 3, 8)
        calls = [(), (examples.keep(2, 5),), (torch.empty(2, 1, 2, 5), 0.0, False, 0.7), (None, 0.0, True)]
    for options in calls:
        call = examples.with_values((q, kv, kv, *options))
        out, expected = ours(*call), dispatch_attention_fn(*call)
        selfcheck.compare("output", out, expected, torch.float32, "the installed dispatcher")


def dispatch_with(settings: Settings, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`stock`, which is `dispatch_attention_fn`, on our attention. The two have the same layout."""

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
        arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs)
        if as_in_forward_pass(stock, _is_native(backend) and diffusers_private.replaced_native_backend()):
            return stock_path.run(settings, stock, *arguments, backend=backend, parallel_config=parallel_config)
        is_elsewhere = as_in_forward_pass(stock, stock_reason(backend, parallel_config))
        if is_elsewhere or attention_kwargs or must_reach_torch(query, key, value, attn_mask):
            return stock(*arguments, backend=backend, parallel_config=parallel_config)
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # Here, unlike in SDPA, [batch, keys] is a key mask.
        if parallel_config is not None:
            return context_parallel.attend(
                query, key, value, settings, attn_mask, is_causal, scale, dropout_p, parallel_config=parallel_config
            )
        if query.shape[0] != key.shape[0]:  # SDPA broadcasts a batch of one.
            query, key, value = (x.expand(max(query.shape[0], key.shape[0]), -1, -1, -1) for x in (query, key, value))
        return attend(query, key, value, settings, attn_mask, is_causal, scale, dropout_p)

    return dispatch
