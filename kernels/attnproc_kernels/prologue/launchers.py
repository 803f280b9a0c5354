"""Tensors to the prologue's kernels: which variant runs, on what grid."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from attnproc_kernels.prologue import Form, kernels
from attnproc_kernels.runtime.launch import Pointer, Strides, Variant, allocator

TASKS = ("forward", "backward", "affine backward")
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, None}
# In elements. Beyond 64 heads of 128, one token no longer fits in a program's registers.
_SMALLEST_TILE, _LARGEST_TILE = 2048, 8192
# Up to four 16-byte loads in flight for each thread. Two leave the memory idle, and eight gain nothing.
_ELEMENTS_PER_WARP = 32 * 32
# When the norm trains, a program sums over this many tokens or more, so that few partial sums are left to add up.
_TOKENS_PER_SUM = 8


def supports(form: Form) -> bool:
    tile = next_power_of_2(form.heads) * next_power_of_2(form.dim)
    return form.dim % 2 == 0 and 0 < tile <= _LARGEST_TILE and _DTYPES.issuperset(form.dtypes)


def readable(form: Form, task: str, tensors: Sequence[Tensor | None]) -> list[bool]:
    """For each of `bind`'s tensors, whether the kernel can take it as it lies. It can take a contiguous copy of any."""
    x, *constants, last = tensors
    vector = _vector(form)
    dense = [each is None or (each.is_contiguous() and _has_whole_vectors(each, vector)) for each in constants]
    return [_has_whole_vectors(x, vector), *dense, task == "forward" or _has_whole_vectors(last, vector)]


def bind(form: Form, task: str, eps: float, gain: float, *tensors: Any) -> Callable[..., Any]:
    """A function of tensors that are laid out as these, which are those of a `Stream` and one more.

    The forward pass writes into that one, which is some of the tokens of a contiguous tensor. The backward pass takes
    it for the incoming gradient. It returns the gradient of x and, if affine, those of the weight and any bias as the
    rows of one float32 tensor.
    """
    x, _, bias, cos, _, last = tensors
    chosen, (batch, tokens, _, _) = variant(form, task), x.shape
    per_sample = cdiv(tokens, chosen.config.tile_tokens * chosen.config.tiles)
    result = last if task == "forward" else torch.empty(x.shape, device="meta")
    unrotated = tokens if cos is None else tokens - cos.shape[0]
    params = kernels.Params(tokens, per_sample, unrotated, eps, gain, *map(Strides.of, (x, result, last)))
    launch = chosen.bind(x.device, batch * per_sample, params)
    if task == "forward":
        return launch
    new_dx, sums_shape = allocator(x, x.shape), (batch * per_sample, 1 if bias is None else 2, form.norm_width)

    def backward(x: Tensor, weight: Any, bias: Any, cos: Any, sin: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        dx, sums = new_dx(x), x.new_empty(sums_shape, dtype=torch.float32) if task == "affine backward" else None
        launch(x, weight, bias, cos, sin, dx, d_out, sums)
        # Partial sums added in a fixed order, where atomics would give other bits on every run.
        return dx, None if sums is None else sums.sum(0)

    return backward


def variant(form: Form, task: str) -> Variant:
    vector, affine_grad = _vector(form), task == "affine backward"
    heads, dim = next_power_of_2(form.heads), next_power_of_2(form.dim)
    tokens = max(1, _SMALLEST_TILE // (heads * dim))
    tiles = cdiv(_TOKENS_PER_SUM, tokens) if affine_grad else 1
    steps = form.kind == "layer", form.across_heads, form.pairwise, form.split
    config = kernels.Config(form.heads, form.dim, *steps, tokens, heads, dim, tiles)
    kernel, dtypes = kernels.forward, [*form.dtypes, form.dtypes[0]]
    if task != "forward":
        kernel, dtypes = kernels.backward, [*dtypes, form.dtypes[0], torch.float32 if affine_grad else None]
    pointers = tuple(None if dtype is None else Pointer(dtype, min(vector, 16 // dtype.itemsize)) for dtype in dtypes)
    warps = tokens * heads * dim // _ELEMENTS_PER_WARP
    return Variant(kernel, pointers, kernels.Params, config, vector, warps)


def representative_variants(half: torch.dtype) -> Iterator[Variant]:
    """Every task for the forms of real models, and for one that pads both heads and channels."""
    full = torch.float32
    forms = [
        Form(24, 128, "rms", False, False, (half, half, None, full, full)),  # Flux
        Form(38, 64, "rms", False, False, (torch.float16, full, None, None, None)),  # SD3.5 Large under autocast
        Form(48, 64, "layer", False, False, (half, half, half, full, full)),  # CogVideoX
        Form(40, 128, "rms", True, True, (half, half, None, half, half)),  # Wan
        Form(1, 2048, "rms", False, False, (half, half, None, full, full)),  # LTX-Video, as one wide head
        Form(32, 128, "rms", True, False, (half, half, None, full, full), split=True),  # LTX-2
        Form(12, 256, "layer", False, False, (half, None, None, None, None)),  # AuraFlow
        Form(3, 40, "layer", True, False, (full, full, full, full, full)),
    ]
    return (variant(form, task) for form in forms for task in TASKS)


def _vector(form: Form) -> int:
    return math.gcd(16 // form.dtypes[0].itemsize, form.dim // 2 if form.split else form.dim)


def _has_whole_vectors(x: Any, vector: int) -> bool:
    """Whether its rows can be loaded `vector` elements at a time."""
    *outer, last = x.stride()
    return last == 1 and x.data_ptr() % min(vector * x.itemsize, 16) == 0 and math.gcd(*outer) % vector == 0
