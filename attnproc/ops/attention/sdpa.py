"""`attention` with the arguments, layout and broadcasting of torch's function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.ops.attention.arguments import check_types, mask_values, without_repeats
from attnproc.ops.attention.function import attend
from attnproc.runtime import torch_private
from attnproc.runtime.interception import intercept_sdpa, intercepting_modes, must_reach_torch
from attnproc.settings import Settings


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    backend: str = "auto",
    tolerance: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on [..., heads, tokens, dim].

    `backend` and `tolerance` are `attention`'s. The result has the query's memory order, as torch's has. That costs a
    copy unless the query has its tokens before its heads, as the usual `.transpose(1, 2)` leaves it.
    """
    check_types(query, key, value)
    settings = Settings(backend, tolerance)
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if not (modes := intercepting_modes()):
        return _compute_as_torch(settings, *arguments, scale, enable_gqa)
    # A mode intercepts whatever function has torch's name now. If that is a wrapper which has led here, passing the
    # call on would run it twice. LayerSkip is the mode that was made to answer all the same.
    named = F.scaled_dot_product_attention
    if getattr(named, "func", named) is scaled_dot_product_attention or (
        named is not torch_private.sdpa and any(mode.startswith("diffusers.") for mode in modes)
    ):
        # This takes the mode off the stack first, so a call that it passes on does not come back to it.
        return torch.overrides.handle_torch_function(named, arguments, *arguments, scale=scale, enable_gqa=enable_gqa)
    return run_on_ours(settings, torch_private.sdpa, *arguments, scale=scale, enable_gqa=enable_gqa)


def compute(
    settings: Settings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For callers who have seen to it that no mode intercepts the call, and who take any memory order."""
    if must_reach_torch(query, key, value, attn_mask):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return torch_private.sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)
    leading = None
    if not _is_folded(query, key, value, enable_gqa):
        leading, (query, key, value, attn_mask) = _fold(query, key, value, attn_mask, enable_gqa)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attend(q, k, v, settings, attn_mask, is_causal, scale, dropout_p).transpose(1, 2)
    return out if leading is None else out.view(*leading, *out.shape[2:])


def run_on_ours(settings: Settings, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run code as it is, and compute those of its calls of torch's SDPA that no mode answers."""
    return intercept_sdpa(partial(_compute_as_torch, settings), function, *args, **kwargs)


def _compute_as_torch(settings: Settings, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With the memory order of torch's result, which code that was written for torch's function may `.view`."""
    out = compute(settings, query, key, *args, **kwargs)
    if must_reach_torch(query, key, out):
        return out
    # torch's fused kernels follow the query. A call that none of them takes has a contiguous result.
    is_broadcast = not query.shape[:-3] == key.shape[:-3] == out.shape[:-3] or query.shape[:-1] != out.shape[:-1]
    if is_broadcast or query.dim() > 4 or query.stride(-1) != 1 or query.is_contiguous():
        return out.contiguous()
    if query.dim() == 4 and query.stride(0) >= query.stride(2) >= query.stride(1) > 0:  # As `compute` leaves it.
        return out
    order = _memory_order(query)
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(out.dim())])


def _memory_order(x: Tensor) -> list[int]:
    """The dimensions, outermost first. One whose stride says nothing keeps its place."""
    movable = [dim for dim in range(x.dim() - 1) if x.shape[dim] != 1 and x.stride(dim) != 0]
    order: list[int] = []
    for dim in movable:  # Dynamo cannot give symbolic strides to `sorted`.
        order.insert(len([outer for outer in order if x.stride(outer) >= x.stride(dim)]), dim)
    return [order[movable.index(dim)] if dim in movable else dim for dim in range(x.dim())]


def _is_folded(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether the tensors are [batch, heads, tokens, dim] with nothing left to broadcast, as nearly all are."""
    q, k, v = query.shape, key.shape, value.shape
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _fold(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[list[int], tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """The result's leading dimensions, and the arguments with those folded into [batch, heads]."""
    mask = None if mask is None else mask_values(mask, query.device)
    leading = _leading_dimensions(query, key, value, mask, enable_gqa)
    # A lone leading dimension is a batch, as in the autoencoders that have one head.
    has_heads = len(leading) > 1 or (len(leading) == 1 and enable_gqa)
    *batch, heads = leading if has_heads else (*leading, 1)

    def with_heads(x: Tensor) -> Tensor:
        x = x[(None,) * (len(leading) + 2 - x.dim())]
        return x if has_heads else x.unsqueeze(-3)

    def fold(x: Tensor, heads: int) -> Tensor:
        if x.shape[-3] not in (1, heads):
            x = x.repeat_interleave(heads // x.shape[-3], -3)
        return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])

    query, key, value = with_heads(query), with_heads(key), with_heads(value)
    kv_heads = math.lcm(key.shape[-3], value.shape[-3])
    if mask is not None:
        mask = with_heads(mask)
        entries, mask = mask.shape[-2:], without_repeats(mask)
        # A mask that all samples share stays one mask: its gradient would otherwise be held once for each.
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(1, *mask.shape[-3:]) if is_shared else fold(mask, mask.shape[-3])
        mask = mask.expand(-1, -1, *entries)
    return leading, (fold(query, heads), fold(key, kv_heads), fold(value, kv_heads), mask)


def _leading_dimensions(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> list[int]:
    def mismatch(rule: str) -> ValueError:
        named = zip(("query", "key", "value", "attn_mask"), (query, key, value, mask), strict=True)
        return ValueError(f"{rule}: " + ", ".join(f"{name} is {list(x.shape)}" for name, x in named if x is not None))

    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise mismatch("query, key and value must be [..., tokens, dim]")
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = ([1] * (rank - x.dim()) + list(x.shape[:-2]) for x in (query, key, value))
    if enable_gqa and rank > 2:
        if any(heads != q[-1] and (heads == 0 or q[-1] % heads) for heads in (k[-1], v[-1])):
            raise mismatch("the heads of key and value must divide the heads of query")
        k[-1] = v[-1] = 1
    leading = [a if a != 1 else b if b != 1 else c for a, b, c in zip(q, k, v, strict=True)]
    if not all(_broadcasts(sizes, leading) for sizes in (q, k, v)):
        raise mismatch("the dimensions before [tokens, dim] must broadcast, and grouped heads need enable_gqa=True")
    if mask is not None and not _broadcasts(list(mask.shape[:-2]), leading):
        raise mismatch("attn_mask must broadcast to [..., queries, keys]")
    return leading


def _broadcasts(sizes: list[int], full: list[int]) -> bool:
    aligned = zip(reversed(sizes), reversed(full), strict=False)
    return len(sizes) <= len(full) and all(size == 1 or size == wanted for size, wanted in aligned)
