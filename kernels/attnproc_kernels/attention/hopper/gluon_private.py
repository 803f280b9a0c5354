"""What takes Gluon's private names, on a release that has no public one."""

from triton.experimental.gluon.language.nvidia.hopper import tma

if hasattr(tma, "async_atomic_add"):
    async_add = tma.async_atomic_add
else:  # Before Triton 3.8 the compiler has this copy, but Gluon has no name for it.
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    @builtin
    def async_add(desc, coordinates, source, _semantic=None):
        where = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, where, source.handle)
