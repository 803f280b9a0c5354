"""Attention as torch operators, for compilation, tracing and autograd.

The backend is chosen inside them, on real tensors. Exported programs hold their schemas, which have no type for
`Options`, so `to_schema` spells it out and `from_schema` reads it back. A new option is a new last argument with a
default.

`training` and `mask_grad` only let the forward pass prepare. A trace freezes them and `vmap` hides what they are read
from, so the backward pass asks autograd what is needed, and makes up for what was not kept.
"""

from typing import Any

import torch
from torch import Tensor

from attnproc.ops.attention import binding, derivatives
from attnproc.ops.attention.arguments import Options, check_arguments, without_repeats
from attnproc.runtime import torch_private
from attnproc.runtime.interception import is_plain
from attnproc.runtime.tangents import may_carry_tangents, register_decomposition
from attnproc.settings import Settings


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The tensors as autocast hands them to SDPA: floats in the autocast dtype, a mask too, but float64 left alone."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple([x if x is None or x.dtype == dtype else _cast(x, dtype) for x in tensors])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_floating_point() or x.itemsize == 8:
        return x
    return x.to(dtype) if (stored := without_repeats(x)) is x else stored.to(dtype).expand(x.shape)


@torch.library.custom_op("attnproc::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
    training: bool,
    mask_grad: bool,
    tolerance: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """(out, stats). stats is empty unless training."""
    options = Options(causal, scale, dropout_p, Settings(backend, tolerance), training, mask_grad)
    _check_seed(seed, q, dropout_p)
    out, stats, _ = binding.forward(q, k, v, mask, seed, options)
    return out, _new_stats(q, 0) if stats is None else stats


@torch.library.custom_op("attnproc::attention_backward", mutates_args=())
def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Tensor,
    causal: bool,
    scale: float,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
    mask_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(dq, dk, dv, d_mask). d_mask is empty unless mask_grad. Given empty stats, it repeats the forward pass."""
    options = Options(causal, scale, dropout_p, Settings(backend), True, mask_grad)
    kept = None if stats.shape == (0,) else stats
    _check_saved(d_out, q, v, out, kept)
    _check_seed(seed, q, dropout_p)
    dq, dk, dv, d_mask = binding.backward(d_out, q, k, v, mask, out, kept, seed, options)
    return dq, dk, dv, q.new_empty(0) if d_mask is None else d_mask


def _stats_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _new_stats(q: Tensor, *shape: int) -> Tensor:
    return q.new_empty(shape, dtype=_stats_dtype(q))


def _check_seed(seed: Tensor | None, q: Tensor, dropout_p: float) -> None:
    """A traced program draws it on the device that it was traced on, and a kernel would read it wherever it lies."""
    found = None if seed is None else (tuple(seed.shape), seed.dtype, seed.device)
    if dropout_p > 0 and found != (wanted := ((), torch.int64, q.device)):
        raise ValueError(f"the shape, dtype and device of dropout's seed must be {wanted}, not {found}")


def _check_saved(d_out: Tensor, q: Tensor, v: Tensor, out: Tensor, stats: Tensor | None) -> None:
    batch, queries, heads, _ = q.shape
    like_out = ((batch, queries, heads, v.shape[3]), q.dtype, q.device)
    like_stats = ((2, batch, heads, queries), _stats_dtype(q), q.device)
    for name, x, wanted in (("d_out", d_out, like_out), ("out", out, like_out), ("stats", stats, like_stats)):
        if x is not None and (found := (tuple(x.shape), x.dtype, x.device)) != wanted:
            raise ValueError(f"the shape, dtype and device of {name} must be {wanted}, not {found}")


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _, options = from_schema(*rest)
    check_arguments(q, k, v, mask, options)
    batch, queries, heads, _ = q.shape
    stats = _new_stats(q, 2, batch, heads, queries) if options.training else _new_stats(q, 0)
    return q.new_empty(batch, queries, heads, v.shape[3]), stats


@attention_backward.register_fake
def _(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, stats: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    _, options = from_backward_schema(*rest)
    d_mask = mask.new_empty(mask.shape) if mask is not None and options.mask_grad else q.new_empty(0)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), d_mask


def to_schema(seed: Tensor | None, options: Options) -> tuple[Any, ...]:
    """The arguments of `attention` after the mask."""
    causal, scale, dropout_p, (backend, tolerance), training, mask_grad = options
    return causal, scale, dropout_p, seed, backend, training, mask_grad, tolerance


def from_schema(
    causal: bool,
    scale: float,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
    training: bool,
    mask_grad: bool,
    tolerance: float = 0.0,
) -> tuple[Tensor | None, Options]:
    return seed, Options(causal, scale, dropout_p, Settings(backend, tolerance), training, mask_grad)


def to_backward_schema(seed: Tensor | None, options: Options) -> tuple[Any, ...]:
    """The arguments of `attention_backward` after the statistics."""
    return options.causal, options.scale, options.dropout_p, seed, options.settings.backend, options.mask_grad


def from_backward_schema(
    causal: bool, scale: float, dropout_p: float, seed: Tensor | None, backend: str, mask_grad: bool
) -> tuple[Tensor | None, Options]:
    return seed, Options(causal, scale, dropout_p, Settings(backend), True, mask_grad)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """The operator `attention`, for callers that hold `Options`."""
    return attention(q, k, v, mask, *to_schema(seed, options))


def gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    """Of q, k, v and the mask, from what `save` kept."""
    q, k, v, mask, out, stats, seed = ctx.saved_tensors
    return backward(d_out, q, k, v, mask, out, stats, seed, ctx.options._replace(mask_grad=ctx.needs_input_grad[3]))


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Tensor,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The operator `attention_backward`, for callers that hold `Options`."""
    in_func_grad = torch_private.may_be_transforming() and torch_private.may_be_in_func_grad()
    differentiate = _Gradients.apply if in_func_grad or may_carry_tangents(d_out) else attention_backward
    if torch.is_grad_enabled():
        out = out.detach()  # A second derivative accounts for it through q, k and v.
    dq, dk, dv, d_mask = differentiate(d_out, q, k, v, mask, out, stats, *to_backward_schema(seed, options))
    return dq, dk, dv, d_mask if options.mask_grad else None


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    seed, ctx.options = from_schema(*inputs[4:])
    ctx.save_for_backward(*inputs[:4], *output, seed)
    ctx.mark_non_differentiable(output[1])


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    seed, ctx.options = from_backward_schema(*inputs[7:])
    ctx.save_for_backward(*inputs[:7], seed)


def _second_derivative(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    """It takes `out` and `stats` to be those of q, k and v, and so needs neither."""
    d_out, q, k, v, mask, _, _, seed = ctx.saved_tensors
    given = (*cotangents[:3], cotangents[3] if ctx.options.mask_grad else None)
    options = ctx.options._replace(mask_grad=ctx.needs_input_grad[4])
    return *derivatives.double_backward(given, d_out, q, k, v, mask, seed, options), *[None] * 8


class _Gradients(torch.autograd.Function):
    """`attention_backward`'s autograd in the one form that `torch.func.grad` accepts, and that takes a tangent."""

    generate_vmap_rule = True
    backward = staticmethod(_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return attention_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save_backward(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:7], inputs[10])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        """The gradients are linear in d_out. A forward pass with a tangent in another input does not lead here."""
        _, *tensors, seed = ctx.saved_tensors
        return _Gradients.apply(tangents[0], *tensors, *to_backward_schema(seed, ctx.options))


def _with_tangents(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    seed, options = from_schema(*rest)
    check_arguments(q, k, v, mask, options)
    return derivatives.attention(q, k, v, mask, seed, options), _new_stats(q, 0)


def _under_autocast(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    tensors = autocast(q, k, v, mask)
    with torch.autocast(q.device.type, enabled=False):
        return attention(*tensors, *rest)


attention.register_autograd(lambda ctx, d_out, _: (*gradients(ctx, d_out), *[None] * 8), setup_context=save)
attention_backward.register_autograd(_second_derivative, setup_context=_save_backward)
register_decomposition("attention", attention, _with_tangents)
# torch.library.register_autocast fixes the dtype, where SDPA follows the context's.
_library = torch.library.Library("attnproc", "FRAGMENT")
for _key in ("AutocastCPU", "AutocastCUDA"):
    _library.impl("attention", _under_autocast, _key)


def is_plain_backward(d_out: Tensor) -> bool:
    """Whether a backward pass may skip its operator, which has the second derivative for create_graph=True."""
    if torch.is_grad_enabled() or not is_plain(d_out):
        return False
    return not (torch_private.may_have_tangents() or torch_private.may_be_batched_gradient(d_out))


class EagerAttention(torch.autograd.Function):
    """The operator's autograd without the operator, for calls that are plain.

    It saves just what the operator saves: a checkpointed call may go one way, and its recomputation the other.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
    ) -> Tensor:
        out, stats, ctx.binding = binding.forward(q, k, v, mask, seed, options)
        ctx.options = options
        ctx.save_for_backward(q, k, v, mask, out, stats, seed)
        return out

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        (d_out,) = d_outs
        if not is_plain_backward(d_out):
            return *gradients(ctx, d_out), None, None
        return *ctx.binding.backward(d_out, *ctx.saved_tensors), None, None
