"""The two shapes of layer that the families share: one stream of tokens, or text and image attending together.

Each tensor is dropped as soon as the next exists, so that a layer never holds more than four of q's size.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc.processors.fused.operations import attend, prologue
from attnproc.processors.fused.parts import is_hooked_now
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import BASE_TWO_SCALE
from attnproc_kernels.prologue import Norm, Rope, Stream


class Layer(NamedTuple):
    attn: Any
    settings: Settings
    norms: list[Norm]  # In the order of parts.JOINT_NORMS.
    head_shape: tuple[int, int]  # (heads, dim), with -1 for the one that the family infers from the projection's width.
    packed: bool = False  # One module projects q, k and v.
    scale: float | None = None  # Most families ignore `attn.scale`.
    rope_by_sample: bool = False  # In `attend_alone`, the tables have a row for each token of each sample.
    text_last: bool = False  # In `attend_jointly`, the order of the tokens and so of the mask.


def fold_scale(q: Tensor, *norms: Norm, scale: float | None = None) -> tuple[Any, ...]:
    """(*norms, scale) for the same attention, with the queries' norms scaling them so that q.k is a power of two.

    That saves the Hopper kernel a multiplication for each score, and adds no rounding. float16 would gain nothing,
    since its weights always need a reference.
    """
    if q.dtype != torch.bfloat16 or any(norm.kind == "none" for norm in norms):
        return *norms, scale
    gain = (q.shape[-1] ** -0.5 if scale is None else scale) / BASE_TWO_SCALE
    return *(Norm(*norm[:-1], gain=gain) for norm in norms), BASE_TWO_SCALE


def prologue_by_sample(stream: Stream, *, settings: Settings) -> Tensor:
    """The prologue shares its tables among samples. Where each has its own, it is given one long sample."""
    x, norm, rope = stream
    return prologue(Stream(x.flatten(0, 1)[None], norm, rope), settings=settings).reshape(x.shape)


def attend_alone(layer: Layer, tokens: Tensor, rope: Rope | None = None, mask: Tensor | None = None) -> Tensor:
    """Self-attention up to the output projection."""
    q, k, v = _project(layer, tokens, "to_qkv", ("to_q", "to_k", "to_v"))
    q_norm, scale = fold_scale(q, layer.norms[0], scale=layer.scale)
    prepare = prologue_by_sample if layer.rope_by_sample else prologue
    q = prepare(Stream(q, q_norm, rope), settings=layer.settings)
    k = prepare(Stream(k, layer.norms[1], rope), settings=layer.settings)
    return attend(q, k, v, layer.settings.in_layer(layer.attn), mask, scale=scale).flatten(2)


def attend_jointly(
    layer: Layer,
    text: Tensor,
    image: Tensor,
    text_rope: Rope | None = None,
    image_rope: Rope | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Attention over both streams, up to the output projections. The text's result is first. Both are contiguous."""
    order = slice(None, None, -1 if layer.text_last else 1)
    settings = layer.settings.in_layer(layer.attn)
    image_q_norm, image_k_norm, text_q_norm, text_k_norm = layer.norms
    lengths = [text.shape[1], image.shape[1]][order]
    image_q, image_k, image_v = _project(layer, image, "to_qkv", ("to_q", "to_k", "to_v"))
    text_q, text_k, text_v = _project(layer, text, "to_added_qkv", ("add_q_proj", "add_k_proj", "add_v_proj"))

    v = torch.cat([text_v, image_v][order], 1)
    del text_v, image_v
    streams = [Stream(text_k, text_k_norm, text_rope), Stream(image_k, image_k_norm, image_rope)][order]
    k = prologue(*streams, settings=settings)
    del text_k, image_k, streams
    text_q_norm, image_q_norm, scale = fold_scale(image_q, text_q_norm, image_q_norm, scale=layer.scale)
    streams = [Stream(text_q, text_q_norm, text_rope), Stream(image_q, image_q_norm, image_rope)][order]
    del text_q, image_q

    if k.shape[0] == 1:
        q = prologue(*streams, settings=settings)
        del streams
        return attend(q, k, v, settings, mask, scale=scale).flatten(2).split_with_sizes(lengths, 1)[order]
    # In a larger batch, slices of one output are not contiguous and Linear would copy them.
    if torch.compiler.is_compiling() and not torch.is_grad_enabled():
        parts = tuple(prologue(stream, settings=settings) for stream in streams)  # The compiler norms these in place.
    else:
        # Joined and split again. Where a model discards its last text output, the text queries then get the
        # gradient of zeros that stock gives them: DistributedDataParallel treats a missing one as an error.
        parts = prologue(*streams, settings=settings).split_with_sizes(lengths, 1)
    del streams
    masks = (mask, mask) if mask is None or mask.shape[2] == 1 else mask.split_with_sizes(lengths, 2)
    return tuple(
        attend(queries, k, v, settings, rows, scale=scale).flatten(2)
        for queries, rows in zip(parts, masks, strict=True)
    )[order]


def project_out(attn: Any, x: Tensor) -> Tensor:
    linear, dropout = attn.to_out
    x = linear(x)
    # A dropout that does nothing still costs host time.
    idle = type(dropout) is nn.Dropout and not (dropout.training and dropout.p) and not is_hooked_now(dropout)
    return x if idle else dropout(x)


def _project(layer: Layer, tokens: Tensor, packed_name: str, names: tuple[str, ...]) -> list[Tensor]:
    if layer.packed:
        projections = getattr(layer.attn, packed_name)(tokens).chunk(3, -1)
    else:
        projections = [getattr(layer.attn, name)(tokens) for name in names]
    return [torch.unflatten(projection, -1, layer.head_shape) for projection in projections]
