"""What happens to queries and keys between their projection and attention: a norm, then a rotary embedding.

This file describes the work and needs no Triton. `kernels` does it, and `launchers` takes tensors to the kernels.
"""

from typing import Any, NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """An RMS norm or a layer norm over each head, or over all the heads of a token together."""

    kind: str  # "rms", "layer" or "none"
    eps: float = 0.0
    across_heads: bool = False
    weight: Tensor | None = None
    bias: Tensor | None = None
    gain: float = 1.0  # Multiplies the result before its one rounding.


class Rope(NamedTuple):
    """Tables [rows, dim] that rotate adjacent channels of the last `rows` tokens. Earlier tokens stay as they are."""

    cos: Tensor
    sin: Tensor
    # Both channels of a pair take cos from the even column and sin from the odd one, as in a table of complex numbers.
    pairwise: bool = False
    # A pair is instead a channel of each half of a head, and the tables are [rows, heads, dim / 2], an entry a pair.
    split: bool = False


class Stream(NamedTuple):
    """The queries or the keys of one kind of token, such as text or image."""

    x: Tensor  # [batch, tokens, heads, dim]
    norm: Norm
    rope: Rope | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        """x, weight, bias, cos and sin."""
        cos, sin = (None, None) if self.rope is None else self.rope[:2]
        return self.x, self.norm.weight, self.norm.bias, cos, sin

    def recipe(self) -> tuple[str, float, bool, bool, float, bool]:
        """What is done to it, apart from the tensors that it is done with."""
        _, norm, rope = self
        pairwise, split = (False, False) if rope is None else rope[2:]
        return norm.kind, norm.eps, norm.across_heads, pairwise, norm.gain, split


class Form(NamedTuple):
    """Everything about a stream that decides which code runs. The batch size, lengths and strides do not."""

    heads: int
    dim: int
    kind: str
    across_heads: bool
    pairwise: bool
    dtypes: tuple[Any, ...]  # Of Stream.tensors(), with None for one that is absent.
    split: bool = False

    @classmethod
    def of(cls, stream: Stream) -> "Form":
        (_, _, heads, dim), (kind, _, across_heads, pairwise, _, split) = stream.x.shape, stream.recipe()
        dtypes = tuple([None if tensor is None else tensor.dtype for tensor in stream.tensors()])
        return cls(heads, dim, kind, across_heads, pairwise, dtypes, split)

    @property
    def norm_width(self) -> int:
        return self.heads * self.dim if self.across_heads else self.dim

    def table_shape(self, rows: int) -> tuple[int, ...]:
        return (rows, self.heads, self.dim // 2) if self.split else (rows, self.dim)

    def __str__(self) -> str:
        return f"{self.dtypes[0]}, {self.heads} heads of {self.dim}, {self.kind} norm".removeprefix("torch.")
