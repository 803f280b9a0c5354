"""The first-use check: no compiled variant serves a user until it has agreed with plain PyTorch on this machine."""

import itertools
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from attnproc import chunked
from attnproc.fallback import warn_once
from attnproc_kernels.problem import FEW_KEYS, DoesNotFit, Kernels, Problem

# Of a row's norm: several times what rounding gives, and well under the effect of one lost key.
_TOLERANCES = {torch.bfloat16: 2.0**-5, torch.float16: 2.0**-8, torch.float32: 2.0**-13}
CAPTURING = "was not checked yet, and cannot be while a CUDA graph is captured"

_lock = threading.RLock()
_verdicts: dict[Hashable, tuple[str | None, str | None]] = {}
# A new input for each check: recycled memory could hold the last one's answer and clear a kernel that writes nothing.
_seeds = itertools.count()


class Disagreement(Exception):
    """A kernel's result is not the reference's."""


def vet(key: Hashable, what: str, device: torch.device, check: Callable[[], object], warn: bool = True) -> str | None:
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


def check_attention(kernels: Kernels, problem: Problem, device: torch.device) -> None:
    """Compare with chunked math. That runs on the CPU, where a fault of the GPU's software cannot reach it."""
    scale = problem.dim**-0.5 * (-1 if problem.prescaled else 1)
    q, k, v, d_out, mask = _awkward_input(problem, scale, small=device.type == "cpu")
    q_there, k_there, v_there, d_out_there = (x.to(device, problem.dtype) for x in (q, k, v, d_out))
    inputs = (q_there, k_there, v_there, mask if mask is None else mask.to(device))
    options = (problem.causal, scale, 0.0, None)

    out, stats = kernels.bind_forward(*inputs, scale)(*inputs)
    expected, expected_stats = chunked.forward(q, k, v, mask, *options, problem.training)
    compare("output", out, expected, problem.dtype)
    if stats is not None and expected_stats is not None:
        gradients = kernels.bind_backward(d_out_there, *inputs, scale)(d_out_there, *inputs, out, stats)
        references = chunked.backward(d_out, q, k, v, mask, out.cpu().float(), expected_stats, *options, False)
        for name, gradient, reference in zip(("dQ", "dK", "dV"), gradients, references[:3], strict=True):
            compare(name, gradient, reference, problem.dtype)


def _awkward_input(problem: Problem, scale: float, small: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Ragged tiles, grouped heads, a hole in the mask and one huge score, as float32 values that `dtype` holds."""
    # The interpreter takes milliseconds a tile. On a GPU, 645 keys go once around the longest ring of buffers.
    batch, queries, keys = (1, 19, FEW_KEYS + 3) if small else (2, 197, 645 if problem.dim <= 128 else 165)
    keys = 77 if problem.few_keys else keys
    random = generator()

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

    q, d_out = draw(batch, queries, 2, problem.dim), draw(batch, queries, 2, problem.v_dim)
    k, v = draw(batch, keys, 1, problem.dim), draw(batch, keys, 1, problem.v_dim)
    if problem.dim > 1:
        # Key 3 scores 256 above the rest for one query, which takes the Hopper kernels down their careful paths.
        # That query's dS is all cancellation, so a small dO keeps its rounding from passing for a fault.
        q[0, ..., 0], k[0, ..., 0] = 0, 0
        q[0, 7, 0, 0], k[0, 3, 0, 0] = 16 / scale, 16
        d_out[0, 7, 0] /= 64
    mask = None
    if problem.mask_dtype is not None:
        bias = draw(batch, 2 if problem.mask_by_head else 1, queries if problem.mask_by_query else 1, keys)
        bias[..., 3], bias[..., 40:50] = 0, -torch.inf
        bias[..., 128:256] = 0
        mask = bias > -1 if problem.mask_dtype == torch.bool else bias.to(problem.mask_dtype)
    q, k, v, d_out = (x.to(problem.dtype).float() for x in (q, k, v, d_out))
    return q, k, v, d_out, mask
