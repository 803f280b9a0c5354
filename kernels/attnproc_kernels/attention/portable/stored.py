"""Tiles of P or dS in the workspace of a panel."""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.mask import zero_outside_band
from attnproc_kernels.attention.common.panels import STRIP

_FEWEST = tl.constexpr(16)  # queries in any kernel's tile


@triton.jit
def _pointers(workspace, slot, key, query, keys, queries, origin, params):
    """`keys` and `queries` count from `key` and `query`, and are shaped to broadcast against the tile."""
    query = tl.cast(query, tl.int32)  # In the interpreter a loop counts in Python ints.
    # Spelled so that the compiler sees the alignment.
    first = workspace + panels.ds_offset(slot, key, query, origin, params) + query % STRIP // _FEWEST * _FEWEST
    return first + (queries // STRIP * panels.strip_stride(params) + queries % STRIP + keys * STRIP)


@triton.jit
def store(workspace, tile, slot, key, query, origin, params):
    """`tile` is [keys, queries]."""
    keys, queries = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    pointers = _pointers(workspace, slot, key, query, keys, queries, origin, params)
    tl.store(pointers, tile.to(workspace.dtype.element_ty), keys < params.keys - key)


@triton.jit
def load(workspace, slot, key, query, keys, queries, origin, params, C: tl.constexpr):
    """Zeros past the last key or query, and outside the band."""
    # The queries that pad a tile have scores of zero, and a bound that is aligned lets a load take 16 bytes.
    written = tl.cdiv(params.queries - query, _FEWEST) * _FEWEST
    inside = (keys < params.keys - key) & (queries < written)
    tile = tl.load(_pointers(workspace, slot, key, query, keys, queries, origin, params), inside, 0.0)
    return zero_outside_band(tile, query + queries, key + keys, params, C)
