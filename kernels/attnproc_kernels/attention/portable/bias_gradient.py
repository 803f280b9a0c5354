"""A bias's gradient: a panel's stored dS, summed in a fixed order along the axes in which the bias is broadcast."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnproc_kernels.attention.common import launches, panels
from attnproc_kernels.attention.common.binder import Launch
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.portable import stored
from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Variant


class Sizes(NamedTuple):
    """The call, and the shape of the bias. A stride of 0 is not a broadcast here: each entry has its own gradient."""

    params: Params
    batch: int
    heads: int
    queries: int
    keys: int


@triton.jit
def _run(index, size, first_grain, side, length, TILE: tl.constexpr):
    """Along one axis of tokens: (what is left of `index`, start, end, whether the sum starts here, whether it ends)."""
    start, tiles = first_grain * panels.GRAIN, tl.where(size > 1, tl.cdiv(side, TILE), 1)
    first = start + index % tiles * TILE
    end = tl.minimum(first + tl.where(size > 1, TILE, side), length)
    return index // tiles, first, end, (size > 1) | (start == 0), (size > 1) | (end == length)


@triton.jit
def bias_gradient(ds, d_mask, d_mask_sums, origin, sizes, C: tl.constexpr):
    params, index = sizes.params, tl.program_id(0)
    panel = params.panel
    index, first_key, end_key, first_keys, last_keys = _run(
        index, sizes.keys, origin.keys, panel.keys, params.keys, C.tile_n
    )
    slot, first_query, end_query, first_queries, last_queries = _run(
        index, sizes.queries, origin.queries, panel.queries, params.queries, C.tile_m
    )
    # Counted through the batch, the heads that share this one's bias are `begin`, and every `step`th up to `end`.
    group = params.heads // params.kv_heads
    panel_start, panel_end = origin.kv_head * group, (origin.kv_head + panel.kv_heads) * group
    own = panel_start + slot
    batch, head = own // params.heads % sizes.batch, own % params.heads % sizes.heads
    begin, step = batch * params.heads + head, tl.where(sizes.heads > 1, params.heads, 1)
    end = tl.where(sizes.batch > 1, batch + 1, params.batch) * params.heads
    # The first of them in the panel sums for all.
    if (own >= end) | (own - step >= tl.maximum(begin, panel_start)):
        return

    within_keys, within_queries = tl.arange(0, C.tile_n)[:, None], tl.arange(0, C.tile_m)[None, :]
    total = tl.zeros([C.tile_n, C.tile_m], tl.float32)
    for member in loop(own, tl.minimum(end, panel_end), step):
        for key in loop(first_key, end_key, C.tile_n):
            for query in loop(first_query, end_query, C.tile_m):
                tile = stored.load(ds, member - panel_start, key, query, within_keys, within_queries, origin, params, C)
                total += tile.to(tl.float32)
    if sizes.queries == 1:
        total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), total.shape)
    if sizes.keys == 1:
        total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), total.shape)

    key, query = tl.where(sizes.keys > 1, first_key, 0), tl.where(sizes.queries > 1, first_query, 0)
    row = ((batch * sizes.heads + head).to(tl.int64) * sizes.queries + query) * sizes.keys
    is_first = (own == begin) & first_keys & first_queries
    is_last = (end - 1 - (end - 1 - begin) % step < panel_end) & last_keys & last_queries
    entries = panels.Sum(d_mask_sums + row, d_mask + row, 1, sizes.queries - query, is_first, is_last)
    panels.add_to(entries, total, within_queries, key + within_keys, sizes.keys)


def bind(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    assert inputs.mask is not None
    sizes, config, panel = Sizes(params, *inputs.mask.shape), variant.config, params.panel
    query_tiles = launches.query_tiles(params, config.tile_m if sizes.queries > 1 else panel.queries)
    key_tiles = triton.cdiv(panel.keys, config.tile_n) if sizes.keys > 1 else 1
    return variant.bind(inputs.q.device, query_tiles * key_tiles, sizes)
