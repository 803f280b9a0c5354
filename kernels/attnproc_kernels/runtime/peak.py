"""A loop of bare products with float32 accumulation, which shows the tensor rate that `slowing` leaves a card."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from attnproc_kernels.runtime.launch import Card, Pointer, Variant


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int


class Params(NamedTuple):
    steps: int


@gluon.jit
def _clock():
    """The multiprocessor's count of its own cycles, once every warp of the block has come this far."""
    return gl.inline_asm_elementwise("bar.sync 0; mov.u64 $0, %clock64;", "=l", [], gl.int64, is_pure=False, pack=1)


@gluon.jit
def _load(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return gl.load(x + rows[:, None] * COLUMNS + columns[None, :])


@gluon.jit
def bare_products(a, b, out, cycles, params, C: gl.constexpr):
    """In Gluon, because plain Triton would read the operands from shared memory at every step."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [C.warps // 4, 4], [16, 8])
    a_tile = _load(a, C.rows, C.depth, gl.DotOperandLayout(0, MMA, 2))
    b_tile = _load(b, C.depth, C.columns, gl.DotOperandLayout(1, MMA, 2))
    total = gl.zeros([C.rows, C.columns], gl.float32, MMA)
    start = _clock()
    for _ in range(params.steps):
        total = mma_v2(a_tile, b_tile, total)
    gl.store(cycles + gl.program_id(0), _clock() - start)
    gl.store(out + gl.program_id(0), gl.sum(gl.sum(total, 1), 0))  # Or the compiler would drop the products.


# Each warp has 16 independent accumulators. With them a block needs more than half of a multiprocessor's registers, so
# no two blocks share one, and a block's cycles are all its own.
TILE = Tile(rows=256, columns=128, depth=16, warps=16)
_TENSORS = tuple(map(Pointer, (torch.float16, torch.float16, torch.float32, torch.int64)))
VARIANT = Variant(bare_products, _TENSORS, Params, TILE, warps=TILE.warps)
STEPS = 4096  # About 5 ms at a GeForce card's rate.
BLOCK_FLOPS = 2 * TILE.rows * TILE.columns * TILE.depth * STEPS


class Products:
    """A call launches one block on each multiprocessor, and does `flops` in all."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        a, b = (
            torch.randn(shape, generator=generator, device=device, dtype=torch.float16)
            for shape in ((TILE.rows, TILE.depth), (TILE.depth, TILE.columns))
        )
        blocks = Card.of(a.device).multiprocessors  # A tensor's device has an index, which the driver needs.
        self.flops = blocks * BLOCK_FLOPS
        self._cycles = a.new_zeros(blocks, dtype=torch.int64)
        self._tensors = a, b, a.new_empty(blocks, dtype=torch.float32), self._cycles
        self._launch = VARIANT.bind(a.device, blocks, Params(STEPS))

    def __call__(self) -> None:
        self._launch(*self._tensors)

    def flops_a_clock(self) -> float:
        """Of the median multiprocessor, in the last call."""
        return BLOCK_FLOPS / self._cycles.median().item()
