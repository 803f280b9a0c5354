"""A bias's gradient: a panel's stored dS, summed in a fixed order along the axes in which the bias is broadcast."""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import launches, panels
from attnproc_kernels.attention.common.binder import Launch
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.portable import stored
from attnproc_kernels.runtime.interpreter import loop
from attnproc_kernels.runtime.launch import Variant


@triton.jit
def bias_gradient(ds, d_mask, d_mask_sums, origin, params, C: tl.constexpr):
    shape, by_query = params.mask_shape, params.mask_shape.queries > 1
    panel, group = params.panel, params.heads // params.kv_heads
    key_tiles, query_tiles = tl.cdiv(panel.keys, C.tile_n), tl.where(by_query, tl.cdiv(panel.queries, C.tile_m), 1)
    index = tl.program_id(0)
    key = origin.keys * panels.GRAIN + index % key_tiles * C.tile_n
    first_query = origin.queries * panels.GRAIN + index // key_tiles % query_tiles * C.tile_m
    end_query = tl.minimum(first_query + tl.where(by_query, C.tile_m, panel.queries), params.queries)

    # Counted through the batch, the heads that share this one's bias are `begin`, and every `step`th up to `end`.
    panel_start, panel_end = origin.kv_head * group, (origin.kv_head + panel.kv_heads) * group
    own = panel_start + index // key_tiles // query_tiles
    batch, head = own // params.heads % shape.batch, own % params.heads % shape.heads
    begin, step = batch * params.heads + head, tl.where(shape.heads > 1, params.heads, 1)
    end = tl.where(shape.batch > 1, batch + 1, params.batch) * params.heads
    # The first of them in the panel sums for all.
    if (own >= end) | (own - step >= tl.maximum(begin, panel_start)):
        return

    keys, queries = tl.arange(0, C.tile_n)[:, None], tl.arange(0, C.tile_m)[None, :]
    total = tl.zeros([C.tile_n, C.tile_m], tl.float32)
    for member in loop(own, tl.minimum(end, panel_end), step):
        for query in loop(first_query, end_query, C.tile_m):
            total += stored.load(ds, member - panel_start, key, query, keys, queries, origin, params, C).to(tl.float32)
    if not by_query:
        total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), total.shape)

    row = tl.where(by_query, first_query, 0)
    offset = ((batch * shape.heads + head).to(tl.int64) * shape.queries + row) * params.keys
    is_first = (own == begin) & (by_query | (origin.queries == 0))
    is_last = (end - 1 - (end - 1 - begin) % step < panel_end) & (by_query | (end_query == params.queries))
    entries = panels.Sum(d_mask_sums + offset, d_mask + offset, 1, shape.queries - row, is_first, is_last)
    panels.add_to(entries, total, queries, key + keys, params.keys)


def bind(variant: Variant, inputs: Inputs, params: Params) -> Launch:
    assert inputs.mask is not None
    queries, keys = inputs.mask.shape[2:]
    if keys == 1:  # A softmax ignores what is added to all its scores. The sum would hold nothing but rounding.
        return lambda ds, d_mask, *_: d_mask.zero_()
    query_tiles = launches.query_tiles(params, variant.config.tile_m if queries > 1 else params.panel.queries)
    programs = query_tiles * triton.cdiv(params.panel.keys, variant.config.tile_n)
    return variant.bind(inputs.q.device, programs, params)
