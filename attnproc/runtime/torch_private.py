"""Every private name of torch's that attnproc uses.

Most ask whether anything unusual is going on, so that a call can skip some work. One check at import looks for all of
them. If it fails, none is used: the answer is then "perhaps", and every call takes the slower, public way.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.nn.modules import module as all_modules
from torch.overrides import TorchFunctionMode

from attnproc.runtime.after_import import after_import

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
NAMES = (
    "_C._are_functorch_transforms_active",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._functorch.get_interpreter_stack",
    "_C._functorch.is_legacy_batchedtensor",
    "_C._is_any_autocast_enabled",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack",
    "_C._nn.scaled_dot_product_attention",
    "_fused_sdp_choice",
    "_guards.TracingContext.try_get",
    "_library.autograd.make_autograd_impl",
    "autograd.forward_ad._current_level",
    "overrides._get_current_function_mode_stack",
    "overrides._pop_mode_temporarily",
    "utils._python_dispatch._disable_current_modes",
    *(f"nn.modules.module._global{table}" for table in HOOK_TABLES),
    *(["_C._cuda_getCurrentRawStream"] if torch.backends.cuda.is_built() else []),
)


def _check() -> str | None:
    try:
        attrgetter(*NAMES)(torch)
        attrgetter(*HOOK_TABLES)(nn.Module())
        # Importing attnproc calls this one, so other parameters would end the import.
        inspect.signature(torch._library.autograd.make_autograd_impl).bind("op", "info")
    except (AttributeError, TypeError) as error:
        return f"attnproc does not know the internals of torch {torch.__version__} ({error})"
    return None


obstacle = _check()
"""Why every call takes the public way; None if the private names are used."""


def may_have_tangents() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return forward_ad._current_level >= 0


def may_be_in_func_grad() -> bool:
    """Whether `torch.func.grad`, `vjp` or `jacrev` is at work."""
    return any(transform.key().name == "Grad" for transform in torch._C._functorch.get_interpreter_stack() or ())


def may_be_batched_gradient(x: Tensor) -> bool:
    """Whether this is many gradients in the guise of one, as `is_grads_batched=True` makes them."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def autograd_kernel(overload: Any, operator: Any) -> Callable[..., Any] | None:
    """What a `custom_op` runs for autograd, as a function of a keyset and its arguments."""
    return torch._library.autograd.make_autograd_impl(overload, operator)


def function_mode_names() -> list[str]:
    modes = torch.overrides._get_current_function_mode_stack()
    return [f"{type(mode).__module__}.{type(mode).__name__}" for mode in modes]


@contextlib.contextmanager
def _without_function_modes() -> Iterator[list[TorchFunctionMode]]:
    """Gives the modes that it has taken off the stack, the innermost first."""
    with contextlib.ExitStack() as stack:
        count = torch._C._len_torch_function_stack()
        yield [stack.enter_context(torch.overrides._pop_mode_temporarily()) for _ in range(count)]


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _without_function_modes(), torch.utils._python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter `mode` as if before all that are active."""
    with _without_function_modes() as others, contextlib.ExitStack() as stack:
        for each in (mode, *reversed(others)):
            # Not the class's own `__enter__`, which may have more to it, and has run.
            TorchFunctionMode.__enter__(each)
            stack.push(TorchFunctionMode.__exit__.__get__(each))
        yield


def may_have_hooks(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or may_have_global_hooks()


def may_have_global_hooks() -> bool:
    return bool(
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def default_sdpa_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """Which of its kernels SDPA runs for these arguments. Only a benchmark's label depends on it."""
    return SDPBackend(torch._fused_sdp_choice(query, key, value, mask)).name.removesuffix("_ATTENTION").lower()


def is_compiler_tracing() -> bool:
    """Whether a compiler is tracing on this thread. Unlike `is_compiling`, the compiler's own code may ask."""
    return torch._guards.TracingContext.try_get() is not None


def current_checkpoint() -> tuple[object, object]:
    """Tokens of the non-reentrant checkpoint that gets the tensors saved now, and of its recomputation. Or None.

    The hook that takes those tensors holds the checkpoint's frame, and each recomputation makes a hook of its own.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None, None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if frame := _enclosed(pack, "target_frame_ref"):
        return frame(), pack
    return _enclosed(pack, "frame"), None


def keeps_dtensors(linear: nn.Module) -> bool:
    """Whether `ColwiseParallel(use_local_output=False)` was applied to this module. Only the report depends on it."""
    outputs = (_enclosed(hook, "output_fn") for hook in linear._forward_hooks.values())
    return any(getattr(output, "args", ())[-1:] == (False,) for output in outputs)


def _enclosed(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if hasattr(function, "__code__") else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def leave_to_aot_autograd(function: Callable[..., Any]) -> None:
    """`torch.compiler.allow_in_graph`, put off until there is a compiler: importing it takes seconds."""
    after_import("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(function))


def is_fake(x: Tensor) -> bool:
    """Whether this is what `torch.export` puts in the place of a plain tensor."""
    return type(x).__name__ == "FakeTensor"


def wraps_plain_tensor(kind: type) -> bool:
    """Whether this subclass only wraps a plain tensor: in a trace, or until a collective has ended."""
    return kind.__name__ in ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")


if obstacle is None:
    # Bound and not wrapped: a warm call asks each of them, and Dynamo knows them as they are.
    may_have_dispatch_mode: Callable[[], object] = torch._C._len_torch_dispatch_stack
    may_have_function_mode: Callable[[], object] = torch._C._len_torch_function_stack
    may_be_transforming: Callable[[], object] = torch._C._are_functorch_transforms_active
    may_be_tracing: Callable[[], object] = torch._C._is_tracing
    may_be_autocasting: Callable[[], object] = torch._C._is_any_autocast_enabled
    raw_current_stream: Any = torch._C._cuda_getCurrentRawStream if torch.backends.cuda.is_built() else None
    # torch's own function, even if another had been assigned to its public name before attnproc was imported.
    sdpa = torch._C._nn.scaled_dot_product_attention
else:
    from attnproc.runtime.torch_public import *  # noqa: F403
