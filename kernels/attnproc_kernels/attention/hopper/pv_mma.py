"""acc_o += P V, without the channels of v that are only padding.

A tile's width is a power of two, so head dim 72 is held as 128. The product can take it in two parts: the first
half, and a tail of 8 channels. Cutting and joining only rename registers, and the compiler keeps none for the zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnproc_kernels.attention.hopper.tile import WGMMA_M, as_operand, as_result, zeros


@gluon.jit
def _halves(tile):
    HALF: gl.constexpr = tile.shape[1] // 2
    left, right = tile.reshape([WGMMA_M, 2, HALF]).permute((0, 2, 1)).split()
    return as_result(left), as_result(right)


@gluon.jit
def _joined(left, right):
    return as_result(gl.join(left, right).permute((0, 2, 1)).reshape([WGMMA_M, 2 * left.shape[1]]))


@gluon.jit
def _narrowed(tile, COLUMNS: gl.constexpr):
    if tile.shape[1] == COLUMNS:
        return tile
    else:
        return _narrowed(_halves(tile)[0], COLUMNS)


@gluon.jit
def _widened(tile, COLUMNS: gl.constexpr):
    if tile.shape[1] == COLUMNS:
        return tile
    else:
        return _widened(_joined(tile, zeros(tile.shape[1])), COLUMNS)


@gluon.jit
def _start_part(p, v, acc_o):
    return warpgroup_mma(as_operand(p, p.dtype, acc_o.shape[1]), v, acc_o, is_async=True)


@gluon.jit
def start_pv(p, v, acc_o, C: gl.constexpr):
    """The products in flight, one for each part."""
    HALF: gl.constexpr = C.v_width // 2
    if C.v_tail:
        left, right = _halves(acc_o)
        head = _start_part(p, v.slice(0, HALF, 1), left)
        return head, _start_part(p, v.slice(HALF, C.v_tail, 1), _narrowed(right, C.v_tail))
    else:
        return (_start_part(p, v, acc_o),)


@gluon.jit
def finish_pv(pending, p):
    """Wait for every product. Until then, nothing else may take P's registers."""
    if len(pending) == 2:
        head, tail, _ = warpgroup_mma_wait(0, deps=[pending[0], pending[1], p])
        return _joined(head, _widened(tail, head.shape[1]))
    else:
        return warpgroup_mma_wait(0, deps=[pending[0], p])[0]
