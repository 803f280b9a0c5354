"""Whether any Triton kernel can run in this process, on a device and in a dtype. attnproc imports without Triton."""

import functools
import importlib
from collections.abc import Iterator

import torch

from attnproc.runtime import torch_private
from attnproc.settings import Settings

OLDEST_TRITON = (3, 6)


@functools.cache
def _absence() -> str | None:
    """Import the kernels' runtime, or say why that fails."""
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
            return f"needs Triton 3.6 or later, not {version}: upgrade torch, which brings its own"
        from attnproc_kernels.runtime import cuda_driver, launch  # noqa: F401
    except (ImportError, AttributeError, OSError) as error:
        return f"needs Triton, which does not import ({error}): install the `triton` that matches your torch"
    cuda_driver.current_stream = torch_private.raw_current_stream or cuda_driver.current_stream
    return None


def interpreting() -> bool:
    return _absence() is None and importlib.import_module("attnproc_kernels.runtime.interpreter").INTERPRETING


def is_wanted(settings: Settings) -> bool:
    """The interpreter is slow, so it runs only for those who ask for it by name."""
    return settings.backend == "triton" if interpreting() else settings.backend != "chunked"


def refusals(device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    if absence := _absence():
        yield absence
    if interpreting():
        if dtype == torch.bfloat16:
            yield "Triton's interpreter computes bfloat16 wrongly: unset TRITON_INTERPRET, or use float16"
        if device.type not in ("cpu", "cuda"):
            yield f"Triton's interpreter needs CPU or CUDA tensors, not {device.type}"
    elif device.type != "cuda":
        yield f"needs a CUDA or ROCm GPU, not {device.type}"
    elif not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        yield f"needs compute capability 8.0 (Ampere) or later, and this card has {capability[0]}.{capability[1]}"
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        yield f"needs float16, bfloat16 or float32, not {dtype}"
