"""What a kernel is told beside its tensors: `Config` when it compiles, and `Params` when it runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from triton import cdiv

from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.problem import LOG2_E, WORKSPACE, Dropout, Problem, score_unit, varies_along
from attnproc_kernels.runtime.launch import Offset, Strides

ConfigT = TypeVar("ConfigT", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each family adds the fields of its own tiles."""

    tile_m: int
    tile_n: int
    dim: int
    v_dim: int
    mask: MaskKind
    max_offset: float
    dropout: bool
    ptx: bool = True  # whether the target is NVIDIA's
    route: int = 0  # under a tolerance, that of the heads which this launch computes

    @classmethod
    def of(cls: type[ConfigT], problem: Problem, packs_mask: bool, key_lists: bool = False, **fields: Any) -> ConfigT:
        mask = MaskKind.of(problem, packs_mask, key_lists)
        fields |= {"max_offset": problem.max_offset, "dropout": problem.dropout}
        return cls(dim=problem.dim, v_dim=problem.v_dim, mask=mask, **fields)


class Inputs(NamedTuple):
    """The call that a launch is bound to. Only the tensors' shapes and strides count."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    dropout_p: float = 0.0
    d_out: Tensor | None = None
    workspace: int = WORKSPACE


class MaskStrides(NamedTuple):
    """0 along an axis that is broadcast."""

    batch: Offset
    head: Offset
    query: Offset
    key: Offset

    @classmethod
    def of(cls, mask: Tensor | None) -> "MaskStrides":
        if mask is None:
            return _NO_STRIDES
        return cls._make([stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)])


_NO_STRIDES = MaskStrides._make([0] * 4)


class MaskShape(NamedTuple):
    """1 along an axis that is broadcast."""

    batch: int
    heads: int
    queries: int

    @classmethod
    def of(cls, mask: Tensor | None) -> "MaskShape":
        return cls(*(mask.shape[axis] if mask is not None and varies_along(mask, axis) else 1 for axis in range(3)))


class Panel(NamedTuple):
    """The size of the part of a call that a backward pass works on at one time."""

    kv_heads: int  # counted through the batch
    keys: int
    queries: int


class Params(NamedTuple):
    """Results are contiguous, so they need no strides. The compiler drops whatever a kernel does not read."""

    q: Strides
    k: Strides
    v: Strides
    d_out: Strides
    mask: MaskStrides
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    splits: int  # the programs that share a tile, as `split_q` and `split_kv` describe
    chains: int  # the sums of dQ to which tiles of keys add in rotation, as `key_lists` describes
    m_tiles: int  # the tiles of queries in all heads
    n_tiles: int  # the tiles of keys in all key heads
    panel: Panel
    scale: float
    scale_log2: float  # what a score is multiplied by inside exp2
    mask_shape: MaskShape
    dropout: Dropout

    @classmethod
    def of(cls, inputs: Inputs, tile_m: int, tile_n: int) -> "Params":
        q, k, v, mask, scale, dropout_p, d_out, _ = inputs
        (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        return cls(
            q=Strides.of(q),
            k=Strides.of(k),
            v=Strides.of(v),
            d_out=Strides.of(q if d_out is None else d_out),
            mask=MaskStrides.of(mask),
            batch=batch,
            heads=heads,
            kv_heads=kv_heads,
            queries=queries,
            keys=keys,
            splits=1,
            chains=1,
            m_tiles=batch * heads * cdiv(queries, tile_m),
            n_tiles=batch * kv_heads * cdiv(keys, tile_n),
            panel=Panel(batch * kv_heads, keys, queries),
            scale=scale,
            scale_log2=score_unit(scale, mask) * LOG2_E,
            mask_shape=MaskShape.of(mask),
            dropout=Dropout.of(dropout_p),
        )
