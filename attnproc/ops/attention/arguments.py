"""What `attention` accepts. Only the types are checked in every call, and the rest once a layout."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.runtime import torch_private
from attnproc.runtime.interception import is_plain
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import Problem

# The kernels count tokens and rows (batch x heads x tokens) in 32 bits, with room to spare. Addresses have 64.
MAX_TOKENS = 2**24
MAX_ROWS = 2**29
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Options(NamedTuple):
    """The arguments that are not tensors. `training` says that a backward pass may follow."""

    causal: bool
    scale: float
    dropout_p: float = 0.0
    settings: Settings = Settings()
    training: bool = False
    mask_grad: bool = False


class Call(NamedTuple):
    """One attention call, without its data."""

    problem: Problem
    device: torch.device
    q_shape: torch.Size
    v_shape: torch.Size

    def __str__(self) -> str:
        return str(self.problem)


def check_types(q: object, k: object, v: object) -> None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, not {', '.join(type(x).__name__ for x in (q, k, v))}")


def number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, not a tensor that needs a gradient: it would get none")
    return float(value)


def mask_values(mask: Any, device: torch.device) -> Tensor:
    """A tensor that holds what the mask means."""
    if type(mask) is Tensor:
        return mask
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor or None, not {type(mask).__name__}")
    # torch's `causal_lower_right` and `causal_upper_left` are tensors of uninitialised memory, which SDPA knows by
    # their type. Their module is slow to import, and needless if nobody else has.
    bias: Any = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(mask, bias.CausalBias):
        return mask
    queries, keys = mask.seq_len_q, mask.seq_len_kv
    diagonal = keys - queries if mask.variant == bias.CausalVariant.LOWER_RIGHT else 0
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(diagonal)


def distinct_entries(strides: Sequence[int]) -> tuple[slice, ...]:
    """An index that keeps only the first entry along each axis that these strides broadcast."""
    return tuple(slice(None if stride else 1) for stride in strides)


def without_repeats(x: Tensor) -> Tensor:
    """With a size of 1 where it was expanded, since a copy would write those out.

    A derivative has an entry for each repeat, and a trace must serve other strides, so they get x as it is.
    """
    if not is_plain(x) or 0 not in x.stride() or x.requires_grad or torch_private.may_have_tangents():
        return x
    return x[distinct_entries(x.stride())]


def check_arguments(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> None:
    options.settings.checked()
    if not 0 <= options.dropout_p <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1, not {options.dropout_p}")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise ValueError(
                f"{name} must have 4 dimensions, [batch, tokens, heads, dim], but its shape is {list(x.shape)}"
            )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise TypeError(f"q, k and v must have one floating-point dtype, but have {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, but are on {q.device}, {k.device} and {v.device}")
    if mismatch := _shape_mismatch(q, k, v):
        raise ValueError(
            f"{mismatch}: as [batch, tokens, heads, dim], q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
        )
    if mask is not None:
        _check_mask(mask, q, k)


def _shape_mismatch(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    heads, kv_heads = q.shape[2], k.shape[2]
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        return "q, k and v must have the same batch size"
    if k.shape[1] != v.shape[1] or kv_heads != v.shape[2]:
        return "k and v must have the same numbers of keys and heads"
    if q.shape[3] != k.shape[3]:
        return "q and k must have the same head dim"
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        return "the heads of k and v must divide the heads of q"
    return None


def _check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(
            f"mask must be torch.bool (True keeps a key), or float32 or q's {q.dtype} (added), not {mask.dtype}"
        )
    if mask.device != q.device:
        raise ValueError(f"mask must be on q's device, {q.device}, not on {mask.device}")
    full = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
    if mask.dim() != 4 or any(size != 1 and size != wanted for size, wanted in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"a mask of shape {list(mask.shape)} does not broadcast to [batch, heads, queries, keys] = {full}"
        )


def check_size(q: Tensor, k: Tensor) -> None:
    for name, x in (("q", q), ("k", k)):
        batch, tokens, heads, _ = x.shape
        if tokens > MAX_TOKENS or batch * heads * tokens > MAX_ROWS:
            raise ValueError(
                f"{name} is too large at {list(x.shape)}: attnproc takes at most {MAX_TOKENS:,} tokens, "
                f"and {MAX_ROWS:,} for batch x tokens x heads"
            )
