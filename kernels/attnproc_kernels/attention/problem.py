"""What the kernels and their callers agree on. Nothing here needs Triton.

Row statistics. A forward pass leaves `stats`, [2, batch, heads, queries], from which any backward pass rebuilds

    P = exp2((score - row_ref) * unit * log2(e) - log_sum)

They are the log-sum-exp (LSE) in two parts: row_ref, a score near the row's largest, and log_sum, the log2 of the row's
sum under that reference. One number would not do: added to a score of -1e9, the sum is rounded away. A query that sees
no key has (0, +inf).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
# With this scale P is exp2(q.k), with no multiplication first.
BASE_TWO_SCALE = math.log(2)
# Up to here one tile holds every key, as in cross-attention over a prompt, and other tiles are faster.
FEW_KEYS = 128
# Up to here a call is taken for a step of decoding. Its kernel does not depend on the number of keys.
DECODING_QUERIES = 8
# Those of an H100 SXM or an H200. Tiles go by this and not by the card, so that every Hopper card gives the same bits.
SM90_MULTIPROCESSORS = 132
# The most spans of keys that a block-sparse list has room for.
MOST_SPANS = 1024
# The bytes that a backward pass may take beyond its results and a float32 dQ.
WORKSPACE = 256 << 20

Forward = Callable[..., tuple[Tensor, Tensor | None]]
"""(q, k, v, mask, seed=None) -> (out, stats)"""
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
Backward = Callable[..., Gradients]
"""(d_out, q, k, v, mask, out, stats, seed=None) -> (dq, dk, dv, d_mask)"""


class Generator(NamedTuple):
    """The constants of dropout's generator, as int32."""

    block_bits: int = 4
    mixers: tuple[int, int] = (0x7FEB352D, 0x2C1B3C6D)
    # Of 300 random pairs, this one leaves any two weights of a block the least correlated, by the spectral test.
    query_step: int = 0x080F3AF5
    key_step: int = 0x08377155


GENERATOR = Generator()


class Dropout(NamedTuple):
    threshold: int  # A weight is kept if its random int32 is larger.
    scale: float  # of those that are kept

    @classmethod
    def of(cls, dropout_p: float) -> "Dropout":
        return cls(min(int(dropout_p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - dropout_p) if dropout_p < 1 else 0.0)


def length_class(keys: int) -> int:
    """Rounded up to a power of two. Within one, a launch for few queries serves any number of keys."""
    return 1 << (keys - 1).bit_length()


def is_prescaled(scale: float, mask: Tensor | None) -> bool:
    """Whether a score is fma(q.k, scale, mask). If not it is q.k alone, and the scale rides on the exponential."""
    return scale <= 0 or (mask is not None and mask.dtype != torch.bool)


def score_unit(scale: float, mask: Tensor | None) -> float:
    """What a score is multiplied by inside the softmax."""
    return 1.0 if is_prescaled(scale, mask) else scale


@dataclass(frozen=True)
class Problem:
    """What a call asks of any family. Lengths and head counts are no part of it: they only choose the tiles."""

    dtype: torch.dtype
    dim: int
    v_dim: int
    mask_dtype: torch.dtype | None = None
    mask_by_query: bool = False
    mask_by_head: bool = False
    causal: bool = False
    prescaled: bool = False
    few_keys: bool = False
    training: bool = False
    base_two: bool = False  # bfloat16 with BASE_TWO_SCALE, and no bias
    mask_vector: int = 1  # entries in one load
    mask_by_query_alone: bool = False  # one entry serves all of a query's keys
    mask_grad: bool = False
    dropout: bool = False
    few_queries: bool = False  # and no gradient, dropout or causal mask, so that the keys can be split

    @classmethod
    def of(
        cls,
        q: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        training: bool,
        mask_grad: bool = False,
        dropout: bool = False,
    ) -> "Problem":
        few_queries = not (training or dropout or causal) and _has_few_queries(q, v)
        return cls(
            dtype=q.dtype,
            dim=q.shape[3],
            v_dim=v.shape[3],
            mask_dtype=None if mask is None else mask.dtype,
            mask_by_query=mask is not None and varies_along(mask, 2),
            mask_by_head=mask is not None and varies_along(mask, 1),
            causal=causal,
            prescaled=is_prescaled(scale, mask),
            few_keys=v.shape[1] <= FEW_KEYS and not few_queries,
            training=training,
            base_two=scale == BASE_TWO_SCALE and not is_prescaled(scale, mask) and q.dtype == torch.bfloat16,
            mask_vector=1 if few_queries else _mask_vector(mask),
            mask_by_query_alone=mask is not None and varies_along(mask, 2) and not varies_along(mask, 3),
            mask_grad=mask_grad and mask is not None,
            dropout=dropout,
            few_queries=few_queries,
        )

    @property
    def vector(self) -> int:
        """Elements in one load: 16 bytes, unless the head dims do not divide into those."""
        return math.gcd(16 // self.dtype.itemsize, self.dim, self.v_dim)

    @property
    def max_offset(self) -> float:
        """The log2 of the P that a forward kernel gives to its reference score, before rounding it to `dtype`.

        float16 ends at 2^-24, where thousands of keys can still count if the dominant key's value is small. The
        offset moves that to 2^-32 of the reference, and leaves a score room to outgrow a fixed one.
        """
        return 8.0 if self.dtype == torch.float16 else 0.0

    @property
    def sample_scale(self) -> float:
        """A scale that a call of this problem may have."""
        return BASE_TWO_SCALE if self.base_two else self.dim**-0.5 * (-1 if self.prescaled else 1)

    @property
    def masks_keys_at_most(self) -> bool:
        """Whether the scale is positive, and any mask is a bool one of shape [batch, 1, 1, keys]."""
        return not (self.prescaled or self.mask_by_query or self.mask_by_head)

    @property
    def biased(self) -> bool:
        return self.mask_dtype not in (None, torch.bool)

    @property
    def wide(self) -> bool:
        """Whether dK and dV of a useful tile of keys are too large for a block's registers."""
        return max(self.dim, self.v_dim) > 128

    @property
    def wide_float32(self) -> bool:
        """As in an upcast VAE. Only the smallest tiles of such heads fit a multiprocessor."""
        return self.dtype == torch.float32 and self.wide

    def readable(self, x: Tensor) -> bool:
        """Whether the kernels can read x where it lies. Anything else is copied first."""
        strides = (stride for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True) if size > 1)
        return (
            (x.stride(3) == 1 or x.shape[3] == 1)
            and x.data_ptr() % (self.vector * self.dtype.itemsize) == 0
            and all(stride > 0 and stride % self.vector == 0 for stride in strides)
        )

    def __str__(self) -> str:
        dims = f"head dim {self.dim}" + (f" (v: {self.v_dim})" if self.v_dim != self.dim else "")
        mask = f"{'learned ' * self.mask_grad}{self.mask_dtype} mask"
        traits = {mask: self.mask_dtype, "causal": self.causal, "dropout": self.dropout, "training": self.training}
        words = [str(self.dtype), dims, *(name for name, present in traits.items() if present)]
        return ", ".join(words).replace("torch.", "")


def varies_along(x: Tensor, axis: int) -> bool:
    return x.shape[axis] > 1 and x.stride(axis) != 0


def mask_stride(mask: Tensor | None, axis: int) -> int:
    """0 where the mask broadcasts, or there is none."""
    return mask.stride(axis) if mask is not None and varies_along(mask, axis) else 0


def _mask_vector(mask: Tensor | None) -> int:
    """16 bytes' worth, for a mask with a row for each query if its rows divide into those. Other masks are small."""
    if mask is None or not varies_along(mask, 2) or mask.stride(3) != 1 or mask.data_ptr() % 16:
        return 1
    vector = 16 // mask.itemsize
    return vector if math.gcd(mask.shape[3], *(mask_stride(mask, axis) for axis in range(3))) % vector == 0 else 1


def _has_few_queries(q: Tensor, v: Tensor) -> bool:
    """Whether tiles of queries would be mostly padding, or would leave most of the card idle for long."""
    (batch, queries, heads, dim), (_, keys, _, v_dim) = q.shape, v.shape
    if queries <= DECODING_QUERIES:
        return max(dim, v_dim) <= 256
    is_idle = 2 * batch * heads * math.ceil(queries / 64) <= SM90_MULTIPROCESSORS
    return max(dim, v_dim) <= 128 and keys >= max(1024, 4 * queries) and (queries <= 32 or is_idle)


class Kernels(Protocol):
    """One problem's compiled kernels. Binding does, once a layout, all the host work that no address affects."""

    problem: Problem
    takes_merged_heads: bool  # Bound passes read only addresses, and shape each result as its contiguous input.

    def bind_forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout_p: float = ...
    ) -> Forward: ...

    def bind_backward(
        self,
        d_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float,
        dropout_p: float = ...,
        workspace: int = ...,
    ) -> Backward: ...
