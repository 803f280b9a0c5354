"""The gradients that are plain products of a panel's stored scores: dQ = scale dS K, and a wide head's dK and dV.

A program makes `held` tokens by `channels` of one gradient. All three share a launch, and so fill each other's waves.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import dropout, panels
from attnproc_kernels.attention.common.indexing import head_of, kv_head_of
from attnproc_kernels.attention.portable import pieces, stored
from attnproc_kernels.runtime.interpreter import loop


@triton.jit
def _query_gradient(index, ds, k, dq, dq_sums, origin, params, C: tl.constexpr):
    tile = panels.locate_queries(index // pieces.count_blocks(C.dim, C), origin, params, C.held, C.mask.banded)
    if panels.queries_take_part(tile, C.held, origin, params, C):
        rows, columns = tl.arange(0, C.held)[:, None], tl.arange(0, C.streamed)
        channels = index % pieces.count_blocks(C.dim, C) * C.channels + tl.arange(0, C.channels)
        k_head = head_of(k, params.k, tile.batch, kv_head_of(tile.head, params))
        acc = tl.zeros([C.held, C.channels], tl.float32)
        start, end = panels.keys_for(tile, C.held, C.streamed, origin, params, C)
        for key in loop(start, end, C.streamed):
            left = stored.load(ds, tile.slot, key, tile.first, columns[None, :], rows, origin, params, C)
            right = pieces.load_channels(k_head, params.k.token, key + columns, params.keys, channels, C.dim)
            acc = pieces.dot(left, right, acc, C)
        total = panels.query_sum(dq, dq_sums, tile, C.held, origin, params, C)
        panels.add_to(total, acc * params.scale, rows, channels[None, :], C.dim)


@triton.jit
def _key_gradient(index, scores, x, strides, factor, result, sums, origin, params, DIM: tl.constexpr, C: tl.constexpr):
    """factor scores^T x, summed over the heads that share the keys."""
    tile = panels.locate_keys(index // pieces.count_blocks(DIM, C), origin, params, C.held, C.mask.banded)
    if panels.keys_take_part(tile, C.held, origin, params, C):
        rows, columns = tl.arange(0, C.held)[:, None], tl.arange(0, C.streamed)
        channels = index % pieces.count_blocks(DIM, C) * C.channels + tl.arange(0, C.channels)
        acc = tl.zeros([C.held, C.channels], tl.float32)
        start, end = panels.queries_for(tile, C.held, C.streamed, origin, params, C)
        group = params.heads // params.kv_heads
        for member in loop(0, group, num_stages=1):
            x_head, slot = head_of(x, strides, tile.batch, tile.head * group + member), tile.slot * group + member
            for query in loop(start, end, C.streamed):
                left = stored.load(scores, slot, tile.first, query, rows, columns[None, :], origin, params, C)
                right = pieces.load_channels(x_head, strides.token, query + columns, params.queries, channels, DIM)
                acc = pieces.dot(left, right, acc, C)
        total = panels.key_sum(result, sums, tile, C.held, origin, params, DIM, C)
        panels.add_to(total, acc * factor, rows, channels[None, :], DIM)


@triton.jit
def portable_dq(ds, k, dq, dq_sums, origin, params, C: tl.constexpr):
    _query_gradient(tl.program_id(0), ds, k, dq, dq_sums, origin, params, C)


@triton.jit
def portable_wide_products(ds, p, q, k, d_out, dq, dk, dv, dq_sums, dk_sums, dv_sums, origin, params, C: tl.constexpr):
    index, key_tiles = tl.program_id(0), params.panel.kv_heads * tl.cdiv(params.panel.keys, C.held)
    first_dv = key_tiles * pieces.count_blocks(C.dim, C)
    first_dq = first_dv + key_tiles * pieces.count_blocks(C.v_dim, C)
    if index < first_dv:
        _key_gradient(index, ds, q, params.q, params.scale, dk, dk_sums, origin, params, C.dim, C)
    elif index < first_dq:
        factor = dropout.scaled(1.0, params, C)
        _key_gradient(index - first_dv, p, d_out, params.d_out, factor, dv, dv_sums, origin, params, C.v_dim, C)
    else:
        _query_gradient(index - first_dq, ds, k, dq, dq_sums, origin, params, C)
