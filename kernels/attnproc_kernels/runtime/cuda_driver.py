"""Launch a compiled kernel through the CUDA driver, with its parameters packed once.

An eager UNet step is bound by the host, and Triton's launcher rebuilds every parameter and TMA descriptor on each call.
Here a call only replaces the addresses. It also needs no C compiler, which Triton's launcher does.
"""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from attnproc_kernels.runtime import cards, slowing
from attnproc_kernels.runtime.locks import lock_for

_NUMBER_TYPES: dict[str, Any] = {"i32": c_int32, "i64": c_int64, "fp32": c_float}
# Enumerations of cuda.h.
_OUT_OF_MEMORY = 2
_LOCAL_SIZE, _MAX_DYNAMIC_SHARED_SIZE = 3, 8
_TENSOR_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_L2_PROMOTION_128B = 2
_TENSOR_MAP_BYTES = 128


def current_stream(device: int) -> int:
    """The address of torch's current stream. A caller that knows a quicker way to it may put that in its place."""
    return torch.cuda.current_stream(device).cuda_stream


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


def _driver_version() -> int:
    version = c_int32()
    _check(library().cuDriverGetVersion(byref(version)))
    return version.value


@functools.cache
def _context(device: int) -> c_void_p:
    """The context that torch uses. Making it current serves a second GPU, and autograd's threads, which have none."""
    handle, context = c_int32(), c_void_p()
    _check(library().cuDeviceGet(byref(handle), device))
    _check(library().cuDevicePrimaryCtxRetain(byref(context), handle))
    return context


@contextlib.contextmanager
def _current(device: int) -> Iterator[ctypes.CDLL]:
    _check(library().cuCtxPushCurrent_v2(_context(device)))
    try:
        yield library()
    finally:
        library().cuCtxPopCurrent_v2(None)


def _code(compiled: Any, device: int) -> bytes:
    """The driver assembles an emulated card's PTX for the card at hand."""
    gpu = torch.device("cuda", device)
    if not cards.emulated(gpu):
        return compiled.kernel
    return (slowing.slowed(compiled.asm["ptx"]) if cards.is_slowed(gpu) else compiled.asm["ptx"]).encode()


def _shared_memory(compiled: Any, device: int) -> int:
    needed = compiled.metadata.shared
    return slowing.crowded(needed) if cards.is_slowed(torch.device("cuda", device)) else needed


@functools.cache
def load(compiled: Any, device: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    with _current(device) as cuda:
        _check(cuda.cuModuleLoadData(byref(module), _code(compiled, device)))
        _check(cuda.cuModuleGetFunction(byref(function), module, compiled.name.encode()))
        _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, _shared_memory(compiled, device)))
    return function


def local_memory(compiled: Any, device: int) -> int:
    size = c_int32()
    with _current(device) as cuda:
        _check(cuda.cuFuncGetAttribute(byref(size), _LOCAL_SIZE, load(compiled, device)))
    return size.value


class Address:
    """A pointer parameter."""

    def __init__(self) -> None:
        self.parameters: list[Any] = [c_uint64()]
        self.point_at = functools.partial(setattr, self.parameters[0], "value")


class Numbers:
    """Integer parameters that each launch sets."""

    def __init__(self, types: Sequence[str]) -> None:
        self.parameters: list[Any] = [_NUMBER_TYPES[kind]() for kind in types]

    def set_to(self, values: Sequence[int]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.value = value


class TensorMap:
    """A TMA descriptor parameter for tensors laid out as `view`. `copy` is the compiler's description of one block."""

    def __init__(self, view: Tensor, copy: dict[str, Any]) -> None:
        self._storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(self._storage) % _TENSOR_MAP_BYTES
        self._map = (c_uint64 * (_TENSOR_MAP_BYTES // 8)).from_buffer(self._storage, padding)
        self._address: int | None = None
        rank = view.dim()
        # The stride of a dimension of size 1 is never used, but the driver still checks it.
        pitches = [view.stride(axis) * view.itemsize if view.shape[axis] > 1 else 16 for axis in range(rank - 1)]
        self._type_and_rank = (_TENSOR_MAP_TYPES[view.dtype], rank)
        self._geometry = (
            (c_uint64 * rank)(*reversed(view.shape)),
            (c_uint64 * rank)(*reversed(pitches)),
            (c_uint32 * rank)(*reversed(copy["block_size"])),
            (c_uint32 * rank)(*[1] * rank),
            0,  # not interleaved
            copy["swizzle"],
            _L2_PROMOTION_128B,
            0,  # reads past an edge give zeros
        )
        # Drivers up to 13.1 set a bit that lets the copy engine read past a small tensor. Triton clears it too.
        span = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True)) * view.itemsize
        self._bits_kept = ~(1 << 21) if span + 1 < 128 * 1024 and _driver_version() <= 13010 else ~0
        self.parameters: list[Any] = [self._map, *map(c_int32, view.shape), *map(c_int64, view.stride())]

    def point_at(self, address: int) -> None:
        if address == self._address:
            return
        if self._address is None:
            _check(
                library().cuTensorMapEncodeTiled(self._map, *self._type_and_rank, c_void_p(address), *self._geometry)
            )
        else:
            _check(library().cuTensorMapReplaceAddress(self._map, c_void_p(address)))
        self._map[1] &= self._bits_kept
        self._address = address


Argument = Address | Numbers | TensorMap


@functools.cache
def parameter_sizes(compiled: Any) -> list[int]:
    """The size in bytes of each parameter that the kernel's PTX declares."""
    declarations = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param[^,]*?\.[busf](\d+)[^,\[]*(?:\[(\d+)\])?", declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def pack(compiled: Any, tensors: Sequence[Argument | None], numbers: Sequence[tuple[str, float]]) -> list[Any]:
    """The kernel's parameters, checked against its PTX: another calling convention must fail here, not on the GPU."""
    parameters = [parameter for tensor in tensors if tensor for parameter in tensor.parameters]
    parameters += [_NUMBER_TYPES[kind](value) for kind, value in numbers]
    parameters += [c_uint64(), c_uint64()]  # Triton's global and profiling scratch, which our kernels do not use
    metadata = compiled.metadata
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if scratch or list(map(ctypes.sizeof, parameters)) != parameter_sizes(compiled):
        raise RuntimeError(f"this Triton passes parameters to {compiled.name} in a way that attnproc does not know")
    return parameters


class Launch:
    """A kernel with its grid and numbers fixed. Call it with the tensors in the variant's order."""

    def __init__(
        self,
        compiled: Any,
        device: int,
        programs: int,
        tensors: Sequence[Argument | None],
        numbers: Sequence[tuple[str, float]],
    ) -> None:
        self._parameters = pack(compiled, tensors, numbers)
        self._pointers = (c_void_p * len(self._parameters))(*map(ctypes.addressof, self._parameters))
        self._targets = [(i, each.point_at) for i, each in enumerate(tensors) if isinstance(each, Address | TensorMap)]
        self._numbers = [(i, each.set_to) for i, each in enumerate(tensors) if isinstance(each, Numbers)]
        threads = 32 * compiled.metadata.num_warps
        self._shape = (load(compiled, device), programs, 1, 1, threads, 1, 1, _shared_memory(compiled, device))
        self._device, self._context, self._cuda = device, _context(device), library()

    def __call__(self, *tensors: Any) -> None:
        cuda = self._cuda
        stream = c_void_p(current_stream(self._device))
        # The driver copies the parameters during the launch; until then they must not change.
        with lock_for(id(self)):
            cuda.cuCtxPushCurrent_v2(self._context)
            try:
                for index, point_at in self._targets:
                    point_at(tensors[index].data_ptr())
                for index, set_to in self._numbers:
                    set_to(tensors[index])
                _check(cuda.cuLaunchKernel(*self._shape, stream, self._pointers, None))
            finally:
                cuda.cuCtxPopCurrent_v2(None)
