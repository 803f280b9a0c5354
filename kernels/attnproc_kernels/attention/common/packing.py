"""Turn a call's mask into what its kernel takes: the tensor itself, or a `block_mask` and its lists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.common import block_mask, block_sparse, key_lists
from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.runtime.launch import Pointer, Variant

Pack = Callable[[Any], tuple[Tensor | None, ...]]
"""mask -> (the mask or its buffer, and then the lists if there are any)"""

_TILE = block_mask.TILE.value


def pointer(kind: MaskKind) -> Pointer | None:
    """The type of a kernel's `mask` argument."""
    if kind.dtype is None:
        return None
    if not kind.packed:
        return Pointer(kind.dtype, kind.vector)
    dtype = kind.dtype if kind.biased else torch.int32
    return Pointer(dtype, 16 // dtype.itemsize)


def variants(kind: MaskKind) -> dict[str, Variant]:
    """The packer, and then the kernel that writes the lists."""
    if kind.dtype is None or not kind.packed:
        return {}
    rows, warps = (_TILE, 16) if kind.by_query else (1, 1)
    config = block_mask.Config(rows, kind.biased, kind.by_head, kind.transposed)
    packer = Variant(block_mask.pack_tiles, (Pointer(kind.dtype), pointer(kind)), Params, config, warps=warps)
    found, tensors = {"pack_transposed" if kind.transposed else "pack": packer}, (pointer(kind), block_sparse.LISTS)
    if kind.listed:
        found["list"] = Variant(block_mask.list_tiles, tensors, Params, config)
    elif kind.key_lists:
        found["key_list"] = Variant(key_lists.list_strips, tensors, Params, key_lists.Config(kind))
    return found


def bind(kind: MaskKind, inputs: Inputs) -> Pack:
    if not (kernels := variants(kind)):
        return lambda mask: (mask,)
    (packer, *lister), device = kernels.values(), inputs.q.device
    params = Params.of(inputs, _TILE, _TILE)
    as_packed = _transposed(params) if kind.transposed else params
    (batch, heads, rows), tiles = as_packed.mask_shape, cdiv(as_packed.keys, _TILE)
    strips = batch * heads * cdiv(rows, _TILE)
    dtype, per_tile = (kind.dtype, _TILE) if kind.biased else (torch.int32, block_mask.WORDS.value)
    size = (batch * heads * rows * per_tile + strips) * tiles
    lists_shape = key_lists.shape(params) if kind.key_lists else (strips, block_sparse.LIST_LENGTH.value)
    launch_pack = packer.bind(device, strips * tiles, as_packed)
    launch_list = lister[0].bind(device, lists_shape[0], params) if lister else None

    def pack(mask: Tensor) -> tuple[Tensor, ...]:
        packed = mask.new_empty(size, dtype=dtype)
        launch_pack(mask, packed)
        if launch_list is None:
            return (packed,)
        lists = mask.new_empty(lists_shape, dtype=torch.int32)
        launch_list(packed, lists)
        return packed, lists

    return pack


def _transposed(params: Params) -> Params:
    return params._replace(
        queries=params.keys,
        keys=params.queries,
        mask=params.mask._replace(query=params.mask.key, key=params.mask.query),
        mask_shape=params.mask_shape._replace(queries=params.keys),
    )
