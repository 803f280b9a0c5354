"""Key-padding masks, as one bit a key. A tile whose bits are all set, as most are, costs one comparison."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.problem import mask_stride
from attnproc_kernels.runtime.launch import Offset, Pointer, Variant

WORDS = Pointer(torch.int32, 4)
_KEYS_A_PROGRAM = 1024


class MaskLayout(NamedTuple):
    batch_stride: Offset
    key_stride: Offset
    keys: int


@triton.jit
def pack_key_mask(mask, words, layout, KEYS: tl.constexpr):
    """Bool [batch, keys] to int32 [batch, keys / 32], padded with zeros to a multiple of KEYS."""
    program, per_sample = tl.program_id(0), tl.cdiv(layout.keys, KEYS)
    word, bit = tl.arange(0, KEYS // 32), tl.arange(0, 32)[None, :]
    keys = program % per_sample * KEYS + word[:, None] * 32 + bit
    kept = tl.load(mask + program // per_sample * layout.batch_stride + keys * layout.key_stride, keys < layout.keys, 0)
    tl.store(words + program * (KEYS // 32) + word, tl.sum(kept.to(tl.int32) << bit, 1))


PACKING = Variant(pack_key_mask, (Pointer(torch.bool), Pointer(torch.int32)), MaskLayout, _KEYS_A_PROGRAM)


def words_apart(mask: Tensor | None, keys: int) -> int:
    """From one sample's bits to the next one's."""
    return triton.cdiv(keys, _KEYS_A_PROGRAM) * _KEYS_A_PROGRAM // 32 if mask_stride(mask, 0) else 0


def bind(mask: Tensor | None, k: Tensor) -> Callable[[Any], Tensor | None]:
    """A function from the mask to its bits."""
    if mask is None:
        return lambda _: None
    batch_stride, key_stride = (Offset(mask_stride(mask, axis)) for axis in (0, 3))
    programs = (k.shape[0] if batch_stride else 1) * triton.cdiv(k.shape[1], _KEYS_A_PROGRAM)
    launch = PACKING.bind(k.device, programs, MaskLayout(batch_stride, key_stride, k.shape[1]))

    def pack(mask: Tensor) -> Tensor:
        words = mask.new_empty(programs * _KEYS_A_PROGRAM // 32, dtype=torch.int32)
        launch(mask, words)
        return words

    return pack


@gluon.jit
def is_kept(words, layout, batch, keys):
    return (gl.load(words + batch * layout.mask_stride + (keys >> 5)) >> (keys & 31)) & 1 != 0


@gluon.jit
def is_whole(words, layout, batch, first, C: gl.constexpr):
    """Whether every key of the tile at `first` exists and is kept."""
    if C.masked:
        words += batch * layout.mask_stride + (first >> 5)
        common = gl.load(words)
        for i in gl.static_range(1, C.columns // 32):
            common &= gl.load(words + i)
        return common == -1
    else:
        return first + C.columns <= layout.keys


@gluon.jit
def hide_keys(scores, words, layout, batch, first, C: gl.constexpr):
    """-inf for the keys that are masked or past the end."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    if C.masked:
        words += batch * layout.mask_stride + (first >> 5)
        word = gl.zeros_like(column) + gl.load(words)
        for i in gl.static_range(1, scores.shape[1] // 32):
            word = gl.where(column >> 5 == i, gl.load(words + i), word)
        if scores.shape[1] < 32:
            word >>= first & 31
        kept = (word >> (column & 31)) & 1 != 0
    else:
        kept = column < layout.keys - first
    return gl.where(kept[None, :], scores, float("-inf"))
