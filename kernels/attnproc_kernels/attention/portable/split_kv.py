"""The forward pass for few queries, as in decoding. Its time is that of reading K and V.

A tile's rows are the queries of all the heads in a group, which so share one read. Where the tiles are too few to fill
the card, several programs split each one's keys. They leave their sums in a workspace, [queries x heads, splits, dim]
and then each split's row_max and row_sum, and `merge_splits` adds those in a fixed order.

A cache grows with every token, so each launch is told the number of keys and their strides.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.common import schedule
from attnproc_kernels.attention.common.binder import Launch
from attnproc_kernels.attention.common.indexing import WorkTile, head_of, locate
from attnproc_kernels.attention.common.params import Inputs, MaskStrides, Params
from attnproc_kernels.attention.common.softmax import normalisers, rescaling
from attnproc_kernels.attention.portable import forward, pieces
from attnproc_kernels.attention.problem import length_class
from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Strides, Variant

MOST_SPLITS = 64
# A program of the merge takes all splits of some pieces of rows. With fewer splits it takes more pieces, since starting
# thousands of programs would take longer than their work.
_PIECE, _MERGED = tl.constexpr(32), tl.constexpr(128)
_SPLIT_CLASSES = tl.constexpr((4, 16, MOST_SPLITS))


class Length(NamedTuple):
    keys: int


class Grown(NamedTuple):
    """The fields of `Params` that a step reads, as they are in this launch."""

    k: Strides
    v: Strides
    mask: MaskStrides
    queries: tl.tensor
    keys: tl.tensor
    scale: tl.tensor
    scale_log2: tl.tensor


@triton.jit
def _statistics(sums, params, V_DIM: tl.constexpr):
    """(row_max, row_sum) in the workspace."""
    count = params.batch * params.queries * params.heads * params.splits
    return sums + count * V_DIM, sums + count * (V_DIM + 1)


@triton.jit
def portable_split_kv(q, k, v, out, sums, mask, length, k_strides, v_strides, mask_strides, params, C: tl.constexpr):
    grown = Grown(k_strides, v_strides, mask_strides, params.queries, length.keys, params.scale, params.scale_log2)
    group, split = params.heads // params.kv_heads, tl.program_id(0) % params.splits
    batch, kv_head, first = locate(tl.program_id(0) // params.splits, group * params.queries, params.kv_heads, C.tile_m)
    rows = first + tl.arange(0, C.tile_m)
    queries, heads = rows // group, kv_head * group + rows % group
    q = head_of(q, params.q, batch, heads[:, None])
    k, v = head_of(k, grown.k, batch, kv_head), head_of(v, grown.v, batch, kv_head)
    q_tile = pieces.load(q, params.q.token, queries, params.queries, C.dim, C.widths, True)

    tile, state = WorkTile(batch, heads[:, None] if C.mask.by_head else 0, 0), forward.initial_state(C)
    first_step, end_step = schedule.share_of(split, tl.cdiv(grown.keys, C.tile_n), params)
    for key in loop(first_step * C.tile_n, end_step * C.tile_n, C.tile_n):
        state = forward.step(state, q_tile, k, v, (), mask, tile, queries, key, grown, C, True)

    acc_o, row_max, row_sum = state
    if params.splits == 1:
        result = pieces.times(acc_o, normalisers(row_sum)[0][:, None])
        pieces.store(out, result, batch, heads, params.heads, queries, params.queries, C.v_dim)
    else:
        slots, slots_a_query = heads * params.splits + split, params.heads * params.splits
        pieces.store(sums, acc_o, batch, slots, slots_a_query, queries, params.queries, C.v_dim)
        slots += (batch * params.queries + queries) * slots_a_query
        row_maxes, row_sums = _statistics(sums, params, C.v_dim)
        tl.store(row_maxes + slots, row_max, queries < params.queries)
        tl.store(row_sums + slots, row_sum, queries < params.queries)


@triton.jit
def _merge(sums, out, params, V_DIM: tl.constexpr, SPLITS: tl.constexpr):
    """Tiles are [splits, pieces, channels]."""
    A_ROW: tl.constexpr = (V_DIM + _PIECE - 1) // _PIECE
    parts = tl.program_id(0) * (_MERGED // SPLITS) + tl.arange(0, _MERGED // SPLITS)
    rows, channels = parts // A_ROW, (parts % A_ROW * _PIECE)[:, None] + tl.arange(0, _PIECE)[None, :]
    is_row, splits = rows < params.batch * params.queries * params.heads, tl.arange(0, SPLITS)[:, None]
    slots, exists = rows[None, :] * params.splits + splits, is_row[None, :] & (splits < params.splits)
    row_maxes, row_sums = _statistics(sums, params, V_DIM)
    row_max, row_sum = tl.load(row_maxes + slots, exists, float("-inf")), tl.load(row_sums + slots, exists, 0.0)
    inside = exists[:, :, None] & (channels < V_DIM)[None, :, :]
    acc_o = tl.load(sums + (slots[:, :, None] * V_DIM + channels[None, :, :]), inside, 0.0)

    _, row_scale = rescaling(row_max, tl.max(row_max, 0)[None, :], params.scale_log2)
    inverse, _ = normalisers(tl.sum(row_sum * row_scale, 0))
    result = (tl.sum(acc_o * row_scale[:, :, None], 0) * inverse[:, None]).to(out.dtype.element_ty)
    tl.store(out + (rows[:, None] * V_DIM + channels), result, is_row[:, None] & (channels < V_DIM))


@triton.jit
def merge_splits(sums, out, params, V_DIM: tl.constexpr):
    if params.splits <= _SPLIT_CLASSES[0]:
        _merge(sums, out, params, V_DIM, _SPLIT_CLASSES[0])
    elif params.splits <= _SPLIT_CLASSES[1]:
        _merge(sums, out, params, V_DIM, _SPLIT_CLASSES[1])
    else:
        _merge(sums, out, params, V_DIM, _SPLIT_CLASSES[2])


def bind(main: Variant, merge: Variant, slots: int, inputs: Inputs) -> Launch:
    """The launch serves any keys of the same `length_class`. The card runs `slots` programs at once."""
    config, device = main.config, inputs.q.device
    params = Params.of(inputs, config.tile_m, config.tile_n)
    rows = params.batch * params.queries * params.heads
    tiles = params.batch * params.kv_heads * cdiv(params.queries * params.heads // params.kv_heads, config.tile_m)
    splits = min(schedule.count_splits(tiles, length_class(params.keys), config.tile_n, slots), MOST_SPLITS)
    params, size = params._replace(splits=splits), rows * splits * (config.v_dim + 2)
    pieces_a_program = _MERGED.value // next(each for each in _SPLIT_CLASSES.value if splits <= each)
    attend = main.bind(device, tiles * splits, params)
    add_up = merge.bind(device, cdiv(rows * cdiv(config.v_dim, _PIECE.value), pieces_a_program), params)

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: None, seed: None, mask: Tensor | None) -> None:
        sums = q.new_empty(size, dtype=torch.float32) if splits > 1 else out  # Any address serves where none is used.
        attend(q, k, v, out, sums, mask, Length(k.shape[1]), Strides.of(k), Strides.of(v), MaskStrides.of(mask))
        if splits > 1:
            add_up(sums, out)

    return launch
