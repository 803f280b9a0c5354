"""What `FlopCounterMode` counts for our operators: the products of SDPA's MATH backend, with none for rebuilding."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def register(flop_counter: ModuleType) -> None:
    flop_counter.register_flop_formula(torch.ops.attnproc.attention, get_raw=True)(_forward)
    flop_counter.register_flop_formula(torch.ops.attnproc.attention_backward, get_raw=True)(_backward)


def _product(q: Tensor, k: Tensor, dim: int) -> int:
    batch, queries, heads, _ = q.shape
    return 2 * batch * heads * queries * k.shape[1] * dim


def _forward(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> int:
    return _product(q, k, q.shape[3] + v.shape[3])


def _backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    dq, dk, dv, d_mask = q.requires_grad, k.requires_grad, v.requires_grad, rest[-1]
    if not (dq or dk or dv or d_mask):  # A transform or a compiler has hidden which are needed.
        dq = dk = dv = True
    dp = dq or dk or d_mask
    return _product(q, k, (dq + dk) * q.shape[3] + (dp + dv) * v.shape[3])
