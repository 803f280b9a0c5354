"""The kinds of mask, and what they do to a tile of scores.

A call can hide keys in two ways, and may use both:

    by position   Each query sees one band of keys. `keys_seen_by` and `queries_seeing` define it. From them every main
                  loop learns which tiles to skip and which to mask, so a new band needs no change outside this file.
    by a tensor   A bool mask, or a bias. A kernel reads it in place, or as `block_mask` has packed it.

Indices of queries and keys arrive shaped to broadcast against the tile, so it may lie either way round.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attnproc_kernels.attention.problem import Problem


@dataclass(frozen=True)
class MaskKind:
    """All that a kernel knows of the mask when it compiles."""

    causal: bool
    prescaled: bool  # as `problem.is_prescaled` defines it
    dtype: torch.dtype | None  # of the tensor, if there is one
    by_head: bool  # whether the tensor may vary along that axis
    by_query: bool
    by_key: bool
    packed: bool
    key_lists: bool  # whether a packed mask serves a kernel that holds keys, and skips empty tiles
    vector: int  # entries in one load, where the tensor is read in place

    @classmethod
    def of(cls, problem: Problem, packs: bool, key_lists: bool = False) -> "MaskKind":
        """`packs` is a family's preference. A mask with one entry for each query has nothing to pack."""
        by_key = problem.mask_dtype is not None and not problem.mask_by_query_alone
        return cls(
            causal=problem.causal,
            prescaled=problem.prescaled,
            dtype=problem.mask_dtype,
            by_head=problem.mask_by_head,
            by_query=problem.mask_by_query,
            by_key=by_key,
            packed=packs and by_key,
            key_lists=key_lists and by_key,
            vector=1 if packs else problem.mask_vector,
        )

    @property
    def banded(self) -> bool:
        return self.causal

    @property
    def biased(self) -> bool:
        return self.dtype not in (None, torch.bool)

    @property
    def in_place(self) -> bool:
        return self.dtype is not None and not self.packed

    @property
    def listed(self) -> bool:
        """Whether each tile of queries gets a block-sparse list. A mask that is the same for all hides few tiles."""
        return self.packed and self.by_query and not self.key_lists

    @property
    def uneven(self) -> bool:
        """Whether the tiles of a head visit different numbers of the other side's."""
        return self.banded or (self.packed and self.by_query)

    @property
    def transposed(self) -> bool:
        """Whether the packed mask has a row for each key."""
        return self.key_lists and self.by_query


@triton.jit
def keys_seen_by(query, params, C: tl.constexpr):
    """(first, last) of a query's band. They may lie past the end, but are never negative, and rise with the query."""
    first, last = 0, params.keys - 1
    if C.mask.causal:
        last = query
    return first, last


@triton.jit
def queries_seeing(key, params, C: tl.constexpr):
    """(first, last) of the queries whose bands hold a key."""
    first, last = 0, params.queries - 1
    if C.mask.causal:
        first = key
    return first, last


@triton.jit
def _is_seen(queries, keys, params, C: tl.constexpr):
    is_seen = keys < params.keys
    if C.mask.banded:
        first, last = keys_seen_by(queries, params, C)
        # Unsigned, so that it compiles to nothing where the band starts at 0.
        is_seen &= (tl.cast(first, tl.uint32) <= keys.to(tl.uint32)) & (keys <= last)
    return is_seen


@triton.jit
def apply_band(scores, queries, keys, params, C: tl.constexpr):
    """-inf outside each query's band, and past the last key."""
    return tl.where(_is_seen(queries, keys, params, C), scores, float("-inf"))


@triton.jit
def zero_outside_band(stored, queries, keys, params, C: tl.constexpr):
    """For P or dS from a workspace, where a tile that was skipped holds anything."""
    if C.mask.banded:
        stored = tl.where(_is_seen(queries, keys, params, C), stored, 0.0)
    return stored


@triton.jit
def _in_vectors(entries, C: tl.constexpr):
    """The same number, in a form that tells the compiler what divides it."""
    return entries // C.mask.vector * C.mask.vector


@triton.jit
def apply_in_place(scores, mask, batch, head, queries, keys, params, C: tl.constexpr):
    """Apply a mask tensor from where it lies. A bias is added even if a query's keys share it, as it can round them."""
    pointers = mask + _in_vectors(batch * params.mask.batch + head * params.mask.head, C)
    if C.mask.by_key:
        pointers += keys if C.mask.vector > 1 else keys.to(tl.int64) * params.mask.key
        inside = keys < _in_vectors(params.keys, C)
        if C.mask.by_query:
            pointers += queries.to(tl.int64) * _in_vectors(params.mask.query, C)
            inside &= queries < params.queries
        entries = tl.load(pointers, inside, 0)
    else:
        entries = tl.load(pointers + tl.minimum(queries, params.queries - 1).to(tl.int64) * params.mask.query)
    if C.mask.biased:
        return tl.fma(scores, params.scale, entries.to(tl.float32))
    else:
        return tl.where(entries, scores, float("-inf"))


@triton.jit
def apply_mask(scores, mask, batch, head, queries, keys, params, C: tl.constexpr, EDGE: tl.constexpr):
    """From q.k to the scores that the softmax sees. Only an EDGE tile can reach outside a band or past the last key."""
    if C.mask.prescaled and not C.mask.biased:
        scores *= params.scale
    if C.mask.in_place:
        scores = apply_in_place(scores, mask, batch, head, queries, keys, params, C)
    if EDGE:
        scores = apply_band(scores, queries, keys, params, C)
    return scores
