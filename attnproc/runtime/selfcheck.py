"""The first-use check: no compiled variant serves a user until it has agreed with plain PyTorch on this machine."""

import itertools
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from attnproc.runtime.warnings import warn_once
from attnproc_kernels.runtime import DoesNotFit

# Of a row's norm: several times what rounding gives, and well under the effect of one lost key.
_TOLERANCES = {torch.bfloat16: 2.0**-5, torch.float16: 2.0**-8, torch.float32: 2.0**-13}
CAPTURING = "was not checked yet, and cannot be while a CUDA graph is captured"

_lock = threading.RLock()
_verdicts: dict[Hashable, tuple[str | None, str | None]] = {}
# A new input for each check: recycled memory could hold the last one's answer and clear a kernel that writes nothing.
_seeds = itertools.count()


class Disagreement(Exception):
    """A kernel's result is not the reference's."""


def vet(key: Hashable, what: str, device: torch.device, check: Callable[[], object], warn: bool) -> str | None:
    """Why the variant `key` may not be used, or None if it may. `check` compiles, runs and compares it, once.

    A caller that remembers its decision must not remember CAPTURING.
    """
    with _lock:
        if key in _verdicts:
            cause, warning = _verdicts[key]
        elif device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            cause, warning = CAPTURING, f"{what} {CAPTURING}. Warm up with one eager call before capturing."
        else:
            cause, warning = _verdicts[key] = _judge(what, device, check)
    if warn and cause and warning:
        # By cause: a broken installation stops every variant, and deserves one warning.
        warn_once(cause, warning)
    return cause


def _judge(what: str, device: torch.device, check: Callable[[], object]) -> tuple[str | None, str | None]:
    """(cause, warning). A card that is merely too small has a cause, but is no failure to warn of."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
            check()
    except DoesNotFit as error:
        return str(error), None
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
            raise
        cause, cure = _diagnose(error)
        return cause, f"{what} {cause}, and is set aside. Results stay right, but come more slowly. {cure}"
    return None, None


def _diagnose(error: Exception) -> tuple[str, str]:
    report = "Please report this with the output of `attnproc doctor`."
    if isinstance(error, Disagreement):
        return f"failed its self-check ({error})", report
    if "compiler" in str(error).lower() and not hasattr(error, "src"):
        return "cannot be launched (Triton found no C compiler)", "Install gcc or clang, or set CC."
    if isinstance(error, OSError) and error.filename:
        return f"cannot be compiled ({error.strerror})", (
            f"Triton could not use {error.filename!r}. Set TRITON_CACHE_DIR to a folder that can be written."
        )
    last_line = (str(error).strip().splitlines() or [""])[-1][:200]
    return f"failed to compile or launch ({type(error).__name__}: {last_line})", report


def failures() -> list[str]:
    """The variants that were set aside, with the causes."""
    with _lock:
        return [warning for _, warning in _verdicts.values() if warning]


def forget() -> None:
    with _lock:
        _verdicts.clear()


def generator() -> torch.Generator:
    """A private CPU generator for a check's input, so that the user's random numbers stay as they were."""
    return torch.Generator("cpu").manual_seed(next(_seeds))


def compare(name: str, result: Tensor, reference: Tensor, dtype: torch.dtype) -> None:
    """Raise unless every row of `result`, computed in `dtype`, is the float32 reference's."""
    norms = reference.norm(dim=-1)
    errors = (result.cpu().float() - reference).norm(dim=-1)
    if not (errors <= _TOLERANCES[dtype] * (norms + norms.mean())).all():
        raise Disagreement(f"its {name} differs from plain PyTorch's")
