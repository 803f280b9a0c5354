"""Sort any mask's tiles into flat and mixed, so that a forward kernel reads the mask only where it has to.

A plane is what one or more heads share. It is cut into bands of TILE queries, or is one band if the mask is the same
for all queries, and each band into tiles of TILE keys. Keys past the end count as masked.

    levels   for each tile, the bias that all of its entries give: 0 or -inf in a bool mask. NaN if it is mixed
    entries  the mixed tiles, as [planes, queries, key tiles, TILE], in bits for a bool mask
    lists    for each band, a `walk` past its tiles of -inf. Only for a mask that varies by query: others hide few tiles

A mask that varies by query alone needs no survey. It is its own entries, as [planes, queries].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc_kernels.attention.common import block_sparse as walk
from attnproc_kernels.attention.problem import MOST_SPANS, Problem, mask_stride, span_bits, varies_along
from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Offset, Pointer, Variant

TILE = tl.constexpr(128)
WORDS = tl.constexpr(TILE.value // 32)
LEVELS = Pointer(torch.float32)


class Survey(NamedTuple):
    levels: Tensor | None = None
    entries: Tensor | None = None
    lists: Tensor | None = None


class Planes(NamedTuple):
    """The steps from a head's plane to that of the next sample and the next head, and the rows of a plane."""

    batch: int
    head: int
    rows: int

    @classmethod
    def of(cls, mask: Tensor | None) -> "Planes":
        batch, heads, rows = _sizes(mask)
        return cls(heads * (batch > 1), int(heads > 1), rows)


class Layout(NamedTuple):
    batch_stride: Offset
    head_stride: Offset
    query_stride: Offset
    key_stride: Offset
    heads: int
    rows: int
    keys: int
    span_bits: int


@dataclass(frozen=True)
class Config:
    rows: int  # of a band
    most_spans: int = MOST_SPANS


@triton.jit
def survey_tiles(mask, levels, entries, layout, C: tl.constexpr):
    tiles, bands = tl.cdiv(layout.keys, TILE), tl.cdiv(layout.rows, C.rows)
    tile, first_row = tl.program_id(0) % tiles, tl.program_id(0) // tiles % bands * C.rows
    plane = (tl.program_id(0) // tiles // bands).to(tl.int64)
    # In one dimension. In two, with neither stride known, Triton would lay a warp across the rows.
    index = tl.arange(0, C.rows * TILE)
    # The last row stands in for those past the end, which so cannot make a flat tile mixed.
    rows, columns = tl.minimum(first_row + index // TILE, layout.rows - 1), index % TILE
    mask += plane // layout.heads * layout.batch_stride + plane % layout.heads * layout.head_stride
    mask += rows * layout.query_stride

    if mask.dtype.element_ty == tl.int1:
        keys = tile * TILE + columns
        bits = tl.load(mask + keys * layout.key_stride, keys < layout.keys, 0).to(tl.int32) << (columns & 31)
        words, index = tl.sum(bits.reshape([C.rows * WORDS, 32]), 1), tl.arange(0, C.rows * WORDS)
        level = _level_of(tl.where(words == -1, 0.0, tl.where(words == 0, float("-inf"), float("nan"))))
        rows = first_row + index // WORDS
        entries += ((plane * layout.rows + rows) * tiles + tile) * WORDS
        tl.store(entries + index % WORDS, words, rows < layout.rows)
    else:
        # Of 32 columns of a product, a thread holds 2 in every 8. Stored side by side, they take it one load.
        keys = tile * TILE + (columns & ~30 | columns << 2 & 24 | columns >> 2 & 6)
        biases = tl.load(mask + keys * layout.key_stride, keys < layout.keys, float("-inf"))
        level = _level_of(biases.to(tl.float32))
        if level != level:
            tl.store(entries + ((plane * layout.rows + rows) * tiles + tile) * TILE + columns, biases)
    tl.store(levels + tl.program_id(0), level)


@triton.jit
def _level_of(biases):
    highest = tl.max(biases)
    return tl.where(tl.min((biases == highest).to(tl.int32)) != 0, highest, float("nan"))


@triton.jit
def list_seen_tiles(levels, lists, layout, C: tl.constexpr):
    tiles, spans = tl.cdiv(layout.keys, TILE), tl.arange(0, C.most_spans)
    levels += tl.program_id(0).to(tl.int64) * tiles
    is_seen = spans < 0
    for within in loop(0, 1 << layout.span_bits):
        tile = (spans << layout.span_bits) + within
        is_seen |= tl.load(levels + tile, tile < tiles, float("-inf")) != float("-inf")
    # A walk cannot be empty, so a band that sees nothing visits the first span.
    last, span = tl.max(tl.where(is_seen, spans, 0)), (1 << layout.span_bits) * TILE
    walk.write(lists, tl.program_id(0), is_seen | (spans == last), tl.minimum(layout.keys, (last + 1) * span), span)


def entries_type(problem: Problem) -> Pointer | None:
    if (dtype := problem.mask_dtype) is None:
        return None
    if problem.mask_by_query_alone:
        return Pointer(dtype)
    return Pointer(torch.int32, 4) if dtype == torch.bool else Pointer(dtype, 16 // dtype.itemsize)


def variants(problem: Problem) -> dict[str, Variant]:
    if problem.mask_dtype is None or problem.mask_by_query_alone:
        return {}
    tensors = Pointer(problem.mask_dtype), LEVELS, entries_type(problem)
    if not problem.mask_by_query:
        return {"survey": Variant(survey_tiles, tensors, Layout, Config(1), warps=1)}
    return {
        "survey": Variant(survey_tiles, tensors, Layout, Config(TILE.value), warps=16),
        "lists": Variant(list_seen_tiles, (LEVELS, walk.LISTS), Layout, Config(TILE.value)),
    }


def bind(problem: Problem, mask: Tensor | None, keys: int) -> Callable[[Any], Survey]:
    """A function from the mask to its survey."""
    if mask is None:
        nothing = Survey()
        return lambda _: nothing
    (batch, heads, rows), tiles = _sizes(mask), triton.cdiv(keys, TILE.value)
    if problem.mask_by_query_alone:
        return lambda mask: Survey(entries=mask[:batch, :heads, :, 0].contiguous())
    bands, kernels = batch * heads * triton.cdiv(rows, TILE.value), variants(problem)
    strides = (Offset(mask_stride(mask, axis)) for axis in range(4))
    layout = Layout._make((*strides, heads, rows, keys, span_bits(keys, TILE.value)))
    survey_tiles = kernels["survey"].bind(mask.device, bands * tiles, layout)
    list_tiles = kernels["lists"].bind(mask.device, bands, layout) if problem.mask_by_query else None
    entry, per_row = (torch.int32, WORDS) if mask.dtype == torch.bool else (mask.dtype, TILE)
    entries_size = batch * heads * rows * tiles * per_row.value

    def survey(mask: Tensor) -> Survey:
        levels, entries = mask.new_empty(bands * tiles, dtype=torch.float32), mask.new_empty(entries_size, dtype=entry)
        survey_tiles(mask, levels, entries)
        if list_tiles is None:
            return Survey(levels, entries)
        lists = mask.new_empty((bands, walk.LIST_LENGTH.value), dtype=torch.int32)
        list_tiles(levels, lists)
        return Survey(levels, entries, lists)

    return survey


def _sizes(mask: Tensor | None) -> list[int]:
    """Its samples, heads and queries, counting once what is only broadcast."""
    return [mask.shape[axis] if mask is not None and varies_along(mask, axis) else 1 for axis in range(3)]
