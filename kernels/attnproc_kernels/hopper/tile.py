"""What the Hopper kernels share: their arguments, and the register layouts of a warpgroup's tiles."""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.launch import Offset

ROWS = gl.constexpr(64)
"""What one wgmma computes, and so what one warpgroup holds."""


@dataclass(frozen=True)
class Config:
    """A block has `groups` consumers. The other side streams past them `columns` tokens at a time."""

    groups: int
    columns: int
    stages: int
    width: int
    v_width: int
    v_dim: int
    masked: bool
    training: bool
    x_regs: int = 0
    x_qstages: int = 2
    x_fold: int = 2
    x_mode: int = 0


class Layout(NamedTuple):
    heads: int
    kv_heads: int
    queries: int
    keys: int
    tiles: int
    mask_stride: int  # words of key bits from one sample to the next
    all_heads: int  # batch x heads
    pitch: Offset  # of the rows that the dQ launch leaves for the dK/dV launch
    scale: float
    exponent: float


@gluon.constexpr_function
def accumulator(columns):
    """Of a wgmma result, [64, columns]."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand(columns):
    """Of the left operand of a wgmma whose result has `columns`. A result converts to it with no data moved."""
    return gl.DotOperandLayout(operand_index=0, parent=accumulator(columns), k_width=2)


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def row_indices(first, COLUMNS: gl.constexpr):
    return first + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(COLUMNS)))


@gluon.jit
def by_row(values, tile):
    """One value a row, ready to broadcast against `tile`."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def locate(tile, length, heads, C: gl.constexpr):
    """(batch, head, first token) of a tile. Neighbours share a head, so that its other side stays in the L2 cache."""
    per_head = gl.cdiv(length, C.groups * ROWS)
    return tile // per_head // heads, tile // per_head % heads, tile % per_head * (C.groups * ROWS)
