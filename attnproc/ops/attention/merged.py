"""Attention on merged heads, [batch, tokens, heads * dim], which is how a layer's projections give and take them.

To split the heads and merge them again takes four views, each a call in the forward pass and a node in the backward
pass. A bound kernel reads only addresses, so a warm call goes without them.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.ops.attention import binding, operator
from attnproc.ops.attention.arguments import Options
from attnproc.runtime import choosing, torch_private
from attnproc.runtime.choosing import remembered
from attnproc.runtime.layouts import layout
from attnproc.runtime.tangents import may_carry_tangents
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import Backward, Forward, Kernels


class _Passes(NamedTuple):
    forward: Forward
    backward: Backward | None
    backward_layouts: Hashable  # of d_out, q, k, v and out


def split(heads: int, *tensors: Tensor) -> list[Tensor]:
    return [x.view(*x.shape[:2], heads, x.shape[2] // heads) for x in tensors]


def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Modes have no say in this. A checkpointed call and its recomputation must save the same shapes."""
    if torch.compiler.is_compiling() or not type(q) is type(k) is type(v) is Tensor:
        return False
    return not (torch_private.may_be_transforming() or torch_private.may_be_tracing() or may_carry_tangents(q, k, v))


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, settings: Settings) -> Tensor:
    """`attention` with no options, for tensors that this module `takes`."""
    if torch_private.may_be_autocasting() or q.is_mps:
        q, k, v = operator.autocast(q, k, v)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return MergedAttention.apply(q, k, v, heads, settings)
    return _forward(q, k, v, heads, settings, False)[0]


def _options(q: Tensor, heads: int, settings: Settings, training: bool) -> Options:
    return Options(False, (q.shape[2] // heads or 1) ** -0.5, 0.0, settings, training)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, heads: int, settings: Settings, training: bool
) -> tuple[Tensor, Any, _Passes | None]:
    """(out, stats, the passes that served, if the heads stayed merged)"""
    if torch_private.may_have_dispatch_mode():
        options, (q, k, v) = _options(q, heads, settings, training), split(heads, q, k, v)
        out, kept = operator.forward(q, k, v, None, None, options)
        return out.flatten(2), kept, None
    key = (layout(q), layout(k), layout(v), heads, settings, training)
    if passes := remembered.get(key):
        return *passes.forward(q, k, v, None), passes

    options, (q, k, v) = _options(q, heads, settings, training), split(heads, q, k, v)
    out, stats, bound = binding.forward(q, k, v, None, None, options)
    kernels = bound.kernels
    if bound.forward and kernels.takes_merged_heads and all(_is_as_result(x, kernels) for x in (q, k, v)):
        backward = kernels.bind_backward(q, q, k, v, None, options.scale) if training else None
        choosing.remember(key, bound.choice, _Passes(bound.forward, backward, (key[0], *key[:3], key[0])))
    return out.flatten(2), stats, None


def _is_as_result(x: Tensor, kernels: Kernels) -> bool:
    """Whether the kernels read x where it lies, and lay out their output and gradients just so."""
    problem, packed = kernels.problem, torch.empty(x.shape, device="meta")
    return problem.dim == problem.v_dim and x.stride() == packed.stride() and problem.readable(x)


class MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, settings: Settings) -> Tensor:
        out, stats, passes = _forward(q, k, v, heads, settings, True)
        ctx.call = passes, heads, settings
        ctx.save_for_backward(q, k, v, out, stats)
        return out

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        (d_out,), (q, k, v, out, stats), (passes, heads, settings) = d_outs, ctx.saved_tensors, ctx.call
        is_plain = operator.is_plain_backward(d_out)
        # A hook may have held the saved tensors, and changed their layout.
        if passes and is_plain and passes.backward_layouts == tuple(map(layout, (d_out, q, k, v, out))):
            return *passes.backward(d_out, q, k, v, None, out, stats.contiguous()), None

        options = _options(q, heads, settings, True)
        d_out, q, k, v, out = split(heads, d_out, q, k, v, out)
        differentiate = binding.backward if is_plain else operator.backward
        dq, dk, dv, _ = differentiate(d_out, q, k, v, None, out, stats, None, options)
        return *(x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) for x in (dq, dk, dv)), None, None
