"""The sums of P V, dV, dK and dQ. A GeForce card makes such products twice as fast if they accumulate in float16.

Float16 has neither the range nor the bits for a whole sum, so it holds only that of a short chain of products:

    acc += weight * float32(float16(left / weight) @ right)

Each row of each tile of `left` has its own weight, so P and dS keep the range of float32. `right` is a float16 input,
or a bfloat16 one that `conversion` has scaled by channel. What range is still missing shows in the sums, where `finish`
finds it. The block then does its work again, in float32.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common.half_sums import widen
from attnproc_kernels.attention.mma import conversion, pieces, tile
from attnproc_kernels.attention.mma.gluon_private import mma
from attnproc_kernels.attention.mma.pieces import Pieces

LOG2_LARGEST = gl.constexpr(4)
LARGEST = gl.constexpr(2.0**LOG2_LARGEST.value)
"""What a row's largest entry becomes. A chain of 64 products with a converted tensor then cannot overflow."""
_LEAST_WEIGHT = gl.constexpr(2.0**-126)
_DEPTH = gl.constexpr(16)  # of one mma.sync
# Of a row's `reach`. In a sum below it, the rounding of subnormal numbers could be as large as that of the result.
_FLOOR_IN_FLOAT16 = gl.constexpr(2.0**-13 / LARGEST.value)
_FLOOR_IF_CONVERTED = gl.constexpr(2.0**-20 * conversion.LIMIT.value)
# Single sums fall below the floor by chance. So many in one channel do not.
_TOO_MANY = gl.constexpr(8)


class Accumulator(NamedTuple):
    sums: Pieces
    reach: gl.tensor  # each row's largest entries of `left`, added over the tiles. Only float16 needs it


class Weighted(NamedTuple):
    """A subtile of `left`, as entries * weight[:, None]."""

    entries: gl.tensor
    weight: gl.tensor
    largest: gl.tensor  # of each row, before it was divided


@gluon.constexpr_function
def in_float32(config):
    return config.in_float32()


@gluon.jit
def empty(DIM: gl.constexpr, C: gl.constexpr):
    return Accumulator(pieces.zeros(DIM, C), gl.zeros([C.held], gl.float32, gl.SliceLayout(1, tile.accumulator(C))))


@gluon.jit
def times(acc, factor):
    return Accumulator([piece * factor[:, None] for piece in acc.sums], acc.reach * factor)


@gluon.jit
def as_left(x, DTYPE: gl.constexpr, C: gl.constexpr):
    """A subtile of P or dS, as `add` takes it. DTYPE is that of the right side."""
    if C.float16_accumulation:
        x = gl.convert_layout(x, tile.accumulator(C), assert_trivial=True)
        x = x if x.dtype == gl.float32 else widen(x)
        # The largest entry lands on a power of two, where neither it nor its products round.
        largest = gl.max(gl.abs(x), 1)
        weight = gl.fma(largest, 1 / LARGEST, _LEAST_WEIGHT)
        inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [weight], gl.float32, True, 1)
        return Weighted((x * inverse[:, None]).to(gl.float16), weight, largest)
    else:
        return tile.as_operand(x, DTYPE, C)


@gluon.jit
def _by_instruction(left, C: gl.constexpr):
    """The operands of one mma.sync each."""
    if left.shape[1] == _DEPTH:
        return (gl.convert_layout(left, tile.operand(C, 0), assert_trivial=True),)
    else:
        first, second = left.reshape([C.held, 2, left.shape[1] // 2]).permute((0, 2, 1)).split()
        return _by_instruction(first, C) + _by_instruction(second, C)


@gluon.jit
def _add_in_float16(acc, left, right, C: gl.constexpr):
    entries, weight, largest = left
    operands, sums = _by_instruction(entries, C), acc.sums
    # Each link rounds the whole chain, a sink's term included. A float16 result can afford one such rounding.
    CHAIN: gl.constexpr = len(operands) if C.converted else 1
    for first in gl.static_range(0, len(operands), CHAIN):
        added = ()
        for piece in gl.static_range(len(sums)):
            chain = gl.zeros(sums[piece].shape, gl.float16, tile.accumulator(C))
            for i in gl.static_range(first, first + CHAIN):
                chain = mma(operands[i], right[piece].slice(i * _DEPTH, _DEPTH).load(tile.operand(C, 1)), chain)
            added += (gl.fma(chain.to(gl.float32), weight[:, None], sums[piece]),)
        sums = added
    return Accumulator(sums, acc.reach + largest)


@gluon.jit
def add(acc, left, right, C: gl.constexpr):
    """acc + left @ right, of one subtile. `right` is a `stream.view`."""
    if C.float16_accumulation:
        return _add_in_float16(acc, left, right, C)
    else:
        added = ()
        for piece in gl.static_range(len(acc.sums)):
            added += (mma(left, right[piece].load(tile.operand(C, 1)), acc.sums[piece]),)
        return Accumulator(added, acc.reach)


@gluon.jit
def finish(acc, copy, exists, DIM: gl.constexpr, C: gl.constexpr):
    """(the sums, whether all of the block's are as good as in float32). `copy` is the `right` that was converted."""
    results, lost_in_row, faults = (), gl.zeros_like(acc.reach), gl.to_tensor(0.0)
    for i in gl.static_range(len(acc.sums)):
        sums = acc.sums[i]
        channels = pieces.first_channel(DIM, i) + gl.arange(0, sums.shape[1], gl.SliceLayout(0, tile.accumulator(C)))
        if C.converted:
            scales = conversion.scales_of(copy, channels, DIM)[None, :]
            result, lost = sums * scales, (gl.abs(sums) < _FLOOR_IF_CONVERTED * acc.reach[:, None]) & (scales != 0)
        else:
            # While the weights add up to 1 or less, a subnormal chain loses less than a subnormal result does.
            floor = gl.where(acc.reach > LARGEST, _FLOOR_IN_FLOAT16 * acc.reach, 0.0)
            result, lost = sums, (gl.abs(sums) < floor[:, None]) & (channels < DIM)[None, :]
        lost = gl.where(gl.abs(result) < float("inf"), lost.to(gl.float32), float("inf"))  # NaN fails that too.
        lost = gl.where(exists[:, None], lost, 0.0)
        lost_in_row += gl.sum(lost, 1)
        faults = gl.maximum(faults, gl.max(gl.sum(lost, 0), 0))
        results += (result,)
    return results, (faults < _TOO_MANY) & (gl.max(lost_in_row, 0) < DIM // 2)
