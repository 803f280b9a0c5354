"""Run a kernel in Triton's interpreter, with shims for what it does differently from a GPU.

Outside the interpreter each shim is the Triton builtin itself.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from attnproc_kernels.runtime.locks import lock_for

INTERPRETING: bool = triton.knobs.runtime.interpret


def interpret(kernel: Any, programs: int, params: Any, config: Any, *tensors: Any) -> None:
    import numpy

    # The interpreter keeps its state in globals, and numpy warns of the infinities that masking relies on.
    with lock_for(__name__), numpy.errstate(all="ignore"):
        kernel[(programs,)](*(x.detach() if isinstance(x, Tensor) else x for x in tensors), params, config)


def _python_range(*bounds: Any, **_: Any) -> range:
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


def _dot_rounded_once(a: Any, b: Any, acc: Any = 0.0, **_: Any) -> Any:
    return tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32) + acc


loop = _python_range if INTERPRETING else tl.range
"""`range` for a bound known only at run time, which Triton 3.6's interpreter cannot take under numpy 2.4."""

score_dot = _dot_rounded_once if INTERPRETING else tl.dot
"""`tl.dot` for scores, which need the same bits in every pass, wherever they lie in a tile.

The interpreter multiplies with numpy, whose order of summation varies across a tile on some CPUs (AVX2).
"""
