"""The operations as fused processors call them.

A projection can turn a plain tensor into a DTensor or another subclass. It is then too late to run the stock code
instead, so the rest of the layer runs on torch's own operators.
"""

import torch
from torch import Tensor

from attnproc.ops.attention import function as attention
from attnproc.ops.attention import merged
from attnproc.ops.prologue import function as fused_prologue
from attnproc.ops.prologue import reference
from attnproc.runtime import torch_private
from attnproc.runtime.interception import is_plain, must_reach_torch
from attnproc.settings import Settings
from attnproc_kernels.prologue import Stream


def prologue(*streams: Stream, settings: Settings) -> Tensor:
    if must_reach_torch(streams[0].x, streams[-1].x):
        return reference.join(streams)
    return fused_prologue.prologue(*streams, settings=settings)


def attend(
    q: Tensor, k: Tensor, v: Tensor, settings: Settings, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    if not must_reach_torch(q, k, v, mask):
        return attention.attend(q, k, v, settings, mask, False, scale)
    if (group := q.shape[2] // k.shape[2]) > 1:  # Few of SDPA's kernels take grouped heads beside a mask.
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return torch_private.sdpa(q, k, v, mask, scale=scale).transpose(1, 2)


def attend_merged(q: Tensor, k: Tensor, v: Tensor, heads: int, settings: Settings, mask: Tensor | None) -> Tensor:
    """`attend` from and to [batch, tokens, heads * dim]."""
    if mask is None and merged.takes(q, k, v):
        return merged.attend(q, k, v, heads, settings)
    q, k, v = merged.split(heads, q, k, v)
    return attend(q, k, v, settings, mask).flatten(2)


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    """x * sigmoid(logits)."""
    differentiating = x.requires_grad or logits.requires_grad or torch_private.may_have_tangents()
    if differentiating or not is_plain(x, logits) or not (x.is_cuda or x.is_cpu):
        return x * logits.sigmoid()
    # The sigmoid is the derivative of softplus, so this is the same product in one pass over memory and not two.
    # These two devices compute it in float32, where exp(20) is finite and the sigmoid of more than 20 is 1.
    return torch.ops.aten.softplus_backward.default(x, logits, beta=1, threshold=20)
