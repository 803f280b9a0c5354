"""Tiles of P or dS in the workspace of a panel."""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.mask import zero_outside_band

_STRIP = tl.constexpr(64)
# No tile has fewer queries, and the queries that pad one have scores of zero.
_FEWEST = tl.constexpr(16)


@triton.jit
def _pointers(workspace, slot, key, query, keys, queries, origin, params):
    """`keys` and `queries` count from `key` and `query`, and are shaped to broadcast against the tile."""
    query = tl.cast(query, tl.int32)  # In the interpreter a loop counts in Python ints.
    first = panels.ds_offset(slot, key, query, origin, params, _STRIP) + query % _STRIP // _FEWEST * _FEWEST
    return workspace + first + panels.within_ds(keys, queries, params, _STRIP)


@triton.jit
def store(workspace, tile, slot, key, query, origin, params):
    """`tile` is [keys, queries]."""
    keys, queries = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    pointers = _pointers(workspace, slot, key, query, keys, queries, origin, params)
    tl.store(pointers, tile.to(workspace.dtype.element_ty), keys < params.keys - key)


@triton.jit
def load(workspace, slot, key, query, keys, queries, origin, params, C: tl.constexpr):
    """Zeros past the last key or query, and outside the band."""
    # A bound in sixteens does not keep a load from taking 16 bytes.
    inside = (keys < params.keys - key) & (queries < tl.cdiv(params.queries - query, _FEWEST) * _FEWEST)
    tile = tl.load(_pointers(workspace, slot, key, query, keys, queries, origin, params), inside, 0.0)
    return zero_outside_band(tile, query + queries, key + keys, params, C)
