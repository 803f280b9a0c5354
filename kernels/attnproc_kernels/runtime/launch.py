"""Compile a kernel as an explicit variant, and launch it cheaply.

`kernel[grid](...)` inspects every argument on every call, and recompiles when a length happens to be divisible by 16.
Here a variant states its types once, so it compiles once, with or without a GPU. Every kernel is written as

    def kernel(tensor, tensor, ..., params, C: tl.constexpr)

where `params` is a NamedTuple of run-time numbers, nested at will, and C is a frozen dataclass. Numbers that differ
from one launch to the next go among the tensors, as `Integers`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NewType, get_type_hints

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from attnproc_kernels.runtime import DoesNotFit, cards, compiler, cuda_driver, interpreter, targets

Offset = NewType("Offset", int)
"""A 64-bit field of params. A plain int has 32 bits."""
Stride = NewType("Stride", int)
"""A 64-bit field of params that is a multiple of its variant's `vector`."""

MOST_LOCAL_MEMORY = 128
"""Bytes a thread. Up to here spills cost a forward kernel a tenth of its speed at most. With 176 it can lose half."""

_TENSOR_MEMORY_COLUMNS = 512
_SCALAR_TYPES: dict[Any, str] = {int: "i32", float: "fp32", Offset: "i64", Stride: "i64"}
_ELEMENT_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_ELEMENT_TYPES |= {torch.bool: "u1", torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}


class Strides(NamedTuple):
    """Of a [batch, tokens, heads, dim] tensor whose last stride is 1."""

    batch: Stride
    token: Stride
    head: Stride

    @classmethod
    def of(cls, x: Tensor) -> "Strides":
        # torch leaves any number as the stride of a dimension of size 1.
        shape, stride = x.shape, x.stride()
        return cls._make([stride[0] * (shape[0] > 1), stride[1] * (shape[1] > 1), stride[2] * (shape[2] > 1)])


@dataclass(frozen=True)
class Card:
    """What compilation needs to know of a GPU. `target` is None in the interpreter."""

    target: GPUTarget | None
    shared_memory: int
    multiprocessors: int
    device: int | None = None  # for CUDA's driver, where the card is at hand
    on_paper: bool = False  # Every variant is taken to fit it, so that choosing one compiles nothing.

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Card":
        if interpreter.INTERPRETING:
            return Card(None, 2**31, 4)
        gpu: Any = torch.cuda.get_device_properties(device)
        if generation := cards.emulated(device):
            target, shared = GPUTarget("cuda", generation.architecture, 32), generation.shared_memory
        elif torch.version.hip:
            target = GPUTarget("hip", gpu.gcnArchName.split(":")[0], gpu.warp_size)
            shared = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        else:
            target, shared = GPUTarget("cuda", 10 * gpu.major + gpu.minor, 32), gpu.shared_memory_per_block_optin
        if not targets.is_compilable(target):
            raise DoesNotFit(f"needs a Triton that compiles for {targets.name_of(target)}, unlike {triton.__version__}")
        return Card(target, shared, gpu.multi_processor_count, None if torch.version.hip else device.index)


@dataclass(frozen=True)
class Pointer:
    """A tensor argument whose address is a multiple of `vector` elements."""

    dtype: torch.dtype
    vector: int = 1

    @property
    def triton_type(self) -> str:
        return "*" + _ELEMENT_TYPES[self.dtype]


@dataclass(frozen=True)
class Descriptor:
    """A tensor argument that Hopper's copy engine (TMA) moves in blocks of this shape and Gluon layout."""

    dtype: torch.dtype
    block: tuple[int, ...]
    layout: Any

    @property
    def triton_type(self) -> str:
        return f"tensordesc<{_ELEMENT_TYPES[self.dtype]}{list(self.block)},{self.layout!r}>"


@dataclass(frozen=True)
class Integers:
    """An argument that is a flat NamedTuple of integers."""

    kind: Any

    @property
    def triton_type(self) -> Any:
        return _triton_type(self.kind)


@dataclass(frozen=True)
class Variant:
    """One compilation of a kernel. A tensor that is None here is the constant None in the kernel."""

    kernel: Any
    tensors: tuple[Pointer | Descriptor | Integers | None, ...]
    params: type
    config: Any
    vector: int = 1
    warps: int = 4
    stages: int = 1
    registers: int | None = None

    def compile(self, target: GPUTarget) -> CompiledKernel:
        return _compile(self, target)

    def shared_memory(self, card: Card) -> int:
        return 0 if card.target is None or card.on_paper else self.compile(card.target).metadata.shared

    def tensor_memory(self, card: Card) -> int:
        """In columns. Only Blackwell's data-centre cards have any."""
        if card.target is None or card.on_paper:
            return 0
        return getattr(self.compile(card.target).metadata, "tmem_size", None) or 0

    def local_memory(self, card: Card) -> int:
        """The bytes a thread that its spills take. 0 where there is no driver to ask."""
        if card.device is None or card.on_paper:
            return 0
        return cuda_driver.local_memory(self.compile(card.target), card.device)

    def bind(
        self, device: torch.device, programs: int, params: Any, views: Iterable[Tensor] = ()
    ) -> Callable[..., None]:
        """A function of the tensors alone that launches on `device`'s current stream.

        `views` gives the shape and strides behind each Descriptor, in order; meta tensors will do. A Gluon
        kernel's last tensors may be left out of a launch where they are None.
        """
        target = Card.of(device).target
        if target is None:
            return functools.partial(interpreter.interpret, self.kernel, programs, params, self.config)
        if target.backend != "cuda":
            return _bind_through_triton(self, target, device, programs, params)
        return _bind_through_driver(self, target, device, programs, params, iter(views))


def allocator(like: Tensor, shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Makes a contiguous result of `shape` beside a tensor laid out as `like`. empty_like is the quickest way."""
    if like.shape == shape and like.stride() == torch.empty(shape, device="meta").stride():
        return torch.empty_like
    return lambda beside: beside.new_empty(shape)


def first_that_fits(variants: Iterable[Variant], card: Card) -> Variant:
    """Of ever smaller variants. The compiler enforces neither a card's shared memory nor its tensor memory."""
    for variant in variants:
        if (needed := variant.shared_memory(card)) > (limit := card.shared_memory):
            unit = "bytes of shared memory"
        elif (needed := variant.tensor_memory(card)) > (limit := _TENSOR_MEMORY_COLUMNS):
            unit = "columns of tensor memory"
        else:
            return variant
    raise DoesNotFit(
        f"needs {needed:,} {unit} for the smallest tiles of {variant.kernel.__name__}, and the card has {limit:,}"
    )


def first_unspilled(variants: Iterable[Variant], card: Card) -> Variant:
    """The first that does not spill heavily. If all do, the one that spills least."""
    spills = {}
    for variant in variants:
        spills[variant] = variant.local_memory(card)
        if spills[variant] <= MOST_LOCAL_MEMORY:
            return variant
    return min(spills, key=spills.__getitem__)


@functools.cache
def _fields(kind: Any, path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], Any]]:
    """The position and type of every number in a class of params."""
    if kind in _SCALAR_TYPES:
        return [(path, kind)]
    return [
        each for index, field in enumerate(get_type_hints(kind).values()) for each in _fields(field, (*path, index))
    ]


def number_types(params: type) -> list[str]:
    return [_SCALAR_TYPES[kind] for _, kind in _fields(params)]


def _triton_type(kind: Any) -> Any:
    return _SCALAR_TYPES.get(kind) or kind(*map(_triton_type, get_type_hints(kind).values()))


def _as_constexpr(config: Any) -> Any:
    """The compiler hands a kernel a dataclass's fields as they are, and shapes must be constexpr."""
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    return dataclasses.replace(config, **{name: tl.constexpr(value) for name, value in vars(config).items()})


@functools.cache
def _compile(variant: Variant, target: GPUTarget) -> CompiledKernel:
    names = variant.kernel.arg_names
    types = ["constexpr" if tensor is None else tensor.triton_type for tensor in variant.tensors]
    signature = dict(zip(names, [*types, _triton_type(variant.params), "constexpr"], strict=True))
    constants = {name: None for name, kind in signature.items() if kind == "constexpr"}
    constants[names[-1]] = _as_constexpr(variant.config)
    multiples: dict[tuple[int, ...], int] = {}
    for index, tensor in enumerate([*variant.tensors, Integers(variant.params)]):
        if isinstance(tensor, Pointer):
            multiples[index,] = tensor.vector * tensor.dtype.itemsize
        elif isinstance(tensor, Integers):
            multiples |= {path: variant.vector for path, kind in _fields(tensor.kind, (index,)) if kind is Stride}
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items()}
    # With fusion off, a product and a sum merge only where we write fma, so both passes round a score alike.
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": False}
    options["sanitize_overflow"] = False  # Dropout's arithmetic wraps, under TRITON_DEBUG too.
    if variant.registers and target.backend == "cuda":
        options["maxnreg"] = variant.registers
    return compiler.compile_kernel(variant.kernel, (signature, constants, hints), target, options)


def _bind_through_driver(
    variant: Variant, target: GPUTarget, device: torch.device, programs: int, params: Any, views: Iterator[Tensor]
) -> Callable[..., None]:
    compiled = variant.compile(target)
    copies = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())

    def argument(tensor: Pointer | Descriptor | Integers) -> cuda_driver.Argument:
        if isinstance(tensor, Descriptor):
            return cuda_driver.TensorMap(next(views), next(copies))
        return cuda_driver.ADDRESS if isinstance(tensor, Pointer) else number_types(tensor.kind)

    tensors = [None if tensor is None else argument(tensor) for tensor in variant.tensors]
    numbers = [
        (_SCALAR_TYPES[kind], functools.reduce(tuple.__getitem__, path, params))
        for path, kind in _fields(variant.params)
    ]
    return cuda_driver.Launch(compiled, device.index, programs, tensors, numbers)


def _bind_through_triton(
    variant: Variant, target: GPUTarget, device: torch.device, programs: int, params: Any
) -> Callable[..., None]:
    # Triton ties a compiled kernel to the device that first loads it, so each device gets its own.
    with torch.cuda.device(device):
        run = _compile_for_device(variant, target, device)[programs, 1, 1]

    def launch(*tensors: Tensor | None) -> None:
        with torch.cuda.device(device):
            run(*tensors, params, variant.config)

    return launch


@functools.cache
def _compile_for_device(variant: Variant, target: GPUTarget, device: torch.device) -> CompiledKernel:
    return _compile.__wrapped__(variant, target)
