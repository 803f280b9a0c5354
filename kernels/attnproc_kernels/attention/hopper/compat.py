"""The Gluon names that differ between Triton releases."""

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

# Triton 3.8 brought the short names. From 3.9 the long ones still exist, but raise.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@builtin
def _async_add(desc, coordinates, source, _semantic=None):
    where = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, where, source.handle)


# The compiler has long had this copy, but Gluon has a name for it only from 3.8 on.
async_add = getattr(tma, "async_atomic_add", _async_add)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
