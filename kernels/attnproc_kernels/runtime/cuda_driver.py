"""Launch a compiled kernel through the CUDA driver, with its parameters packed once.

An eager UNet step is bound by the host, and Triton's launcher rebuilds every parameter and TMA descriptor on each call.
Here a call only replaces the addresses. It also needs no C compiler, which Triton's launcher does.
"""

import contextlib
import ctypes
import functools
import re
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from attnproc_kernels.runtime import cards, slowing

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


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_memory", c_uint32),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


class TensorMap:
    """A TMA descriptor parameter for tensors laid out as `view`. `copy` is the compiler's description of one block."""

    def __init__(self, view: Tensor, copy: dict[str, Any]) -> None:
        self._storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(self._storage) % _TENSOR_MAP_BYTES
        self._map = (c_uint64 * (_TENSOR_MAP_BYTES // 8)).from_buffer(self._storage, padding)
        self._address = c_void_p()
        rank = view.dim()
        # The stride of a dimension of size 1 is never used, but the driver still checks it.
        pitches = [view.stride(axis) * view.itemsize if view.shape[axis] > 1 else 16 for axis in range(rank - 1)]
        self._replace_address = functools.partial(library().cuTensorMapReplaceAddress, self._map, self._address)
        self._update = functools.partial(  # The first address has the whole descriptor encoded.
            library().cuTensorMapEncodeTiled,
            self._map,
            _TENSOR_MAP_TYPES[view.dtype],
            rank,
            self._address,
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
        if address == self._address.value:
            return
        self._address.value = address
        if status := self._update():
            self._address.value = None
            _check(status)
        self._update = self._replace_address
        self._map[1] &= self._bits_kept


ADDRESS = "address"
Argument = str | list[str] | TensorMap
"""ADDRESS, or the types of some integers that each launch sets, or a descriptor."""


@functools.cache
def parameter_sizes(compiled: Any) -> list[int]:
    """The size in bytes of each parameter that the kernel's PTX declares."""
    declarations = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param[^,]*?\.[busf](\d+)[^,\[]*(?:\[(\d+)\])?", declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _check_convention(compiled: Any, parameters: Sequence[Any]) -> None:
    """Against the kernel's PTX: another calling convention must fail here, not on the GPU."""
    metadata = compiled.metadata
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if scratch or list(map(ctypes.sizeof, parameters)) != parameter_sizes(compiled):
        raise RuntimeError(f"this Triton passes parameters to {compiled.name} in a way that attnproc does not know")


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
        self._maps = [(i, each.point_at) for i, each in enumerate(tensors) if isinstance(each, TensorMap)]
        self._addresses = [i for i, each in enumerate(tensors) if each == ADDRESS]
        integers = {i: each for i, each in enumerate(tensors) if isinstance(each, list)}
        self._integers = list(integers)
        # What a launch sets lies in slots of 8 bytes, for one call to fill. An int32 is the low half of its slot.
        slots = [(i, "i64") for i in self._addresses] + [(i, kind) for i in integers for kind in integers[i]]
        buffer = (c_int64 * len(slots))()
        self._fill = functools.partial(struct.Struct(f"{len(slots)}q").pack_into, buffer, 0)
        by_tensor = [list(each.parameters) if isinstance(each, TensorMap) else [] for each in tensors]
        for slot, (i, kind) in enumerate(slots):
            by_tensor[i].append(_NUMBER_TYPES[kind].from_buffer(buffer, 8 * slot))
        self._parameters = [parameter for each in by_tensor for parameter in each]
        self._parameters += [_NUMBER_TYPES[kind](value) for kind, value in numbers]
        self._parameters += [c_uint64(), c_uint64()]  # Triton's global and profiling scratch, which we do not use
        _check_convention(compiled, self._parameters)

        threads, shared_memory = 32 * compiled.metadata.num_warps, _shared_memory(compiled, device)
        self._config = _LaunchConfig((programs, 1, 1), (threads, 1, 1), shared_memory)
        pointers = (c_void_p * len(self._parameters))(*map(ctypes.addressof, self._parameters))
        self._launch = functools.partial(
            library().cuLaunchKernelEx, byref(self._config), load(compiled, device), pointers, None
        )
        self._device, self._context, self._found = device, _context(device).value, c_void_p()
        self._find_context = functools.partial(library().cuCtxGetCurrent, byref(self._found))
        self._lock = threading.Lock()  # A forked process may inherit it held, but cannot use CUDA either.

    def __call__(self, *tensors: Any) -> None:
        # The driver copies the parameters during the launch; until then they must not change.
        with self._lock:
            self._find_context()
            if self._found.value == self._context:
                self._run(tensors)
            else:
                with _current(self._device):
                    self._run(tensors)

    def _run(self, tensors: Sequence[Any]) -> None:
        for index, point_at in self._maps:
            point_at(tensors[index].data_ptr())
        values = [tensors[index].data_ptr() for index in self._addresses]
        for index in self._integers:
            values += tensors[index]
        self._fill(*values)
        self._config.stream = current_stream(self._device)
        if status := self._launch():
            _check(status)
