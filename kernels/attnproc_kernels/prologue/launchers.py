"""Tensors to the prologue's kernels: which variant runs, on what grid."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from attnproc_kernels.prologue import Form, Stream, kernels
from attnproc_kernels.runtime.launch import Pointer, Strides, Variant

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


def forward(form: Form, stream: Stream, out: Tensor) -> None:
    """Write the stream into `out`, which is some of the tokens of a contiguous tensor."""
    x, *others = _readable_tensors(form, stream)
    launch, _ = _bind(form, "forward", *_extent(stream), x.stride(), out.stride(), out.stride())
    launch(x, *others, out)


def backward(form: Form, d_out: Tensor, stream: Stream, affine_grad: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient of x and, if asked for, those of the weight and any bias as the rows of one float32 tensor."""
    x, *others = _readable_tensors(form, stream)
    d_out, dx = _readable(d_out, _vector(form)), x.new_empty(x.shape)
    task = "affine backward" if affine_grad else "backward"
    launch, programs = _bind(form, task, *_extent(stream), x.stride(), dx.stride(), d_out.stride())
    rows = 1 if stream.norm.bias is None else 2
    sums = x.new_empty((programs, rows, form.norm_width), dtype=torch.float32) if affine_grad else None
    launch(x, *others, dx, d_out, sums)
    # Partial sums added in a fixed order, where atomics would give other bits on every run.
    return dx, None if sums is None else sums.sum(0)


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
    pointers = tuple(None if dtype is None else Pointer(dtype, vector) for dtype in dtypes)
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


def _extent(stream: Stream) -> tuple[torch.device, int, int, int, tuple[float, float]]:
    x, norm, rope = stream
    return x.device, x.shape[0], x.shape[1], 0 if rope is None else rope.cos.shape[0], (norm.eps, norm.gain)


@functools.lru_cache(maxsize=1024)
def _bind(
    form: Form, task: str, device: torch.device, batch: int, tokens: int, rotated: int, norm: tuple, *strides: tuple
) -> tuple[Callable[..., None], int]:
    chosen = variant(form, task)
    per_sample = cdiv(tokens, chosen.config.tile_tokens * chosen.config.tiles)
    params = kernels.Params(tokens, per_sample, tokens - rotated, *norm, *(Strides(*each[:3]) for each in strides))
    return chosen.bind(device, batch * per_sample, params), batch * per_sample


def _vector(form: Form) -> int:
    return math.gcd(16 // form.dtypes[0].itemsize, form.dim // 2 if form.split else form.dim)


def _readable_tensors(form: Form, stream: Stream) -> list:
    vector = _vector(form)
    _, *others = stream.tensors()
    return [_readable(stream.x, vector), *(t if t is None else _readable(t.contiguous(), vector) for t in others)]


def _readable(x: Tensor, vector: int) -> Tensor:
    """x itself if its rows can be loaded `vector` elements at a time, and otherwise a copy."""
    *outer, last = x.stride()
    if last == 1 and math.gcd(x.data_ptr() // x.itemsize, *outer) % vector == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
