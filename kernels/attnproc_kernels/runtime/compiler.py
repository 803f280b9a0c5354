"""Run Triton's compiler, on many threads at once.

Its front end is Python, and takes a fifth of the time. MLIR, LLVM and ptxas take the rest, and release the GIL.
"""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from attnproc_kernels.runtime.locks import lock_for

_thread = threading.local()


def compile_kernel(kernel: Any, arguments: tuple[Any, ...], target: GPUTarget, options: dict) -> CompiledKernel:
    """`arguments` are those of an ASTSource after the kernel."""
    base: Any = ASTSource
    if kernel.is_gluon():  # Gluon is experimental: a change in it must not take the portable kernels along.
        base = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource

    class Source(base):
        def make_ir(self, *args: Any, **kwargs: Any) -> Any:
            with front_end:  # It ends here, unless the kernel was found on disk.
                getattr(_thread, "announce", lambda: None)()
                return super().make_ir(*args, **kwargs)

    # One at a time, since it swaps the process's warning filters at every statement.
    with contextlib.ExitStack() as front_end:
        front_end.enter_context(lock_for(__name__))
        return triton.compile(Source(kernel, *arguments), target, options)


def side_by_side(compilations: Sequence[Callable[[], object]], announce: Callable[[], None]) -> None:
    """Start them in order, and wait for all. Each that is not found on disk first calls `announce`."""
    pool = ThreadPoolExecutor(os.cpu_count(), "attnproc-compile", setattr, (_thread, "announce", announce))
    try:
        wait([pool.submit(each) for each in compilations])
    finally:
        pool.shutdown(cancel_futures=True)  # So that Ctrl-C waits only for those that have started.
