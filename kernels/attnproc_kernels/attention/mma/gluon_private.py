"""What takes Gluon's private names. Where a release lacks them this family fails to import, and the next one serves."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin


@builtin
def mma(left, right, sums, _semantic=None):
    """sums + left @ right. Gluon's `mma_v2` refuses Turing's layout, although the compiler lowers it."""
    result = _semantic.dot(left, right, sums, input_precision=None, max_num_imprecise_acc=None, out_dtype=sums.dtype)
    return gl.tensor(result.handle, sums.type)


@builtin
def keep_alive(buffers, _semantic=None):
    """The compiler reuses shared memory after its last mention, even while a copy into it is in flight."""
    buffers._keep_alive(_semantic=_semantic)
