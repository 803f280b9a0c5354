"""Every private name of torch's that attnproc uses.

They are shortcuts: most ask whether anything unusual is going on, so that a call can skip some work. Where a release
lacks one, the answer is "perhaps", and the caller goes the slower, public way.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.nn.modules import module as all_modules
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from attnproc.runtime.after_import import after_import


def _perhaps() -> bool:
    return True


# Bound once and not wrapped: a warm call asks each of them, and Dynamo knows them as they are.
may_have_dispatch_mode: Callable[[], object] = getattr(torch._C, "_len_torch_dispatch_stack", _perhaps)
may_be_transforming: Callable[[], object] = getattr(torch._C, "_are_functorch_transforms_active", _perhaps)
may_be_tracing: Callable[[], object] = getattr(torch._C, "_is_tracing", _perhaps)
may_be_autocasting: Callable[[], object] = getattr(torch._C, "_is_any_autocast_enabled", _perhaps)
may_have_function_mode: Callable[[], object] = getattr(torch._C, "_len_torch_function_stack", _perhaps)
raw_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

sdpa = getattr(torch._C._nn, "scaled_dot_product_attention", nn.functional.scaled_dot_product_attention)
"""torch's own function, even if another had been assigned to its public name before attnproc was imported."""

_function_modes = getattr(torch.overrides, "_get_current_function_mode_stack", None)
_without_top_mode = getattr(torch.overrides, "_pop_mode_temporarily", None)
_without_dispatch_modes = getattr(_python_dispatch, "_disable_current_modes", contextlib.nullcontext)
_transforms = getattr(torch._C._functorch, "get_interpreter_stack", None)
_is_legacy_batch = getattr(torch._C._functorch, "is_legacy_batchedtensor", None)
_sdpa_choice = getattr(torch, "_fused_sdp_choice", None)


def may_have_tangents() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def may_be_in_func_grad() -> bool:
    """Whether `torch.func.grad`, `vjp` or `jacrev` is at work."""
    return _transforms is None or any(transform.key().name == "Grad" for transform in _transforms() or ())


def may_be_batched_gradient(x: Tensor) -> bool:
    """Whether this is many gradients in the guise of one, as `is_grads_batched=True` makes them."""
    return _is_legacy_batch is None or _is_legacy_batch(x)


def leave_to_aot_autograd(function: Callable[..., Any]) -> None:
    """`torch.compiler.allow_in_graph`, put off until there is a compiler: importing it takes seconds."""
    after_import("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(function))


def autograd_kernel(operator: Any) -> Callable[..., Any] | None:
    """What a `custom_op` runs for autograd, as a function of a keyset and its arguments."""
    try:
        return torch._library.autograd.make_autograd_impl(operator._opoverload, operator)
    except (AttributeError, TypeError):
        return None


def is_fake(x: Tensor) -> bool:
    """Whether this is what `torch.export` puts in the place of a plain tensor."""
    return type(x).__name__ == "FakeTensor"


def function_mode_names() -> list[str]:
    if _function_modes is None:
        return ["a torch function mode"] if torch.overrides.has_torch_function((None,)) else []
    return [f"{type(mode).__module__}.{type(mode).__name__}" for mode in _function_modes()]


@contextlib.contextmanager
def _without_function_modes() -> Iterator[list[TorchFunctionMode]]:
    """Gives the modes that it has set aside, the innermost first."""
    with contextlib.ExitStack() as stack:
        modes = []
        while _without_top_mode and _function_modes and _function_modes():
            modes.append(stack.enter_context(_without_top_mode()))
        yield modes


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _without_function_modes(), _without_dispatch_modes():
        yield


@contextlib.contextmanager
def beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter `mode` as if before all that are active. If they cannot be moved it is left out, and never put first."""
    with _without_function_modes() as others, contextlib.ExitStack() as stack:
        if not function_mode_names():
            for each in (mode, *reversed(others)):
                # Not the class's own `__enter__`, which may have more to it, and has run.
                TorchFunctionMode.__enter__(each)
                stack.push(TorchFunctionMode.__exit__.__get__(each))
        yield


def may_have_hooks(module: nn.Module) -> bool:
    try:
        own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    except AttributeError:
        return True
    return bool(own) or may_have_global_hooks()


def may_have_global_hooks() -> bool:
    try:
        return bool(
            all_modules._global_forward_hooks
            or all_modules._global_forward_pre_hooks
            or all_modules._global_backward_hooks
            or all_modules._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def default_sdpa_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """Which of its kernels SDPA runs for these arguments. Only a benchmark's label depends on it."""
    if _sdpa_choice is None:
        return "unknown"
    return SDPBackend(_sdpa_choice(query, key, value, mask)).name.removesuffix("_ATTENTION").lower()


def is_compiler_tracing() -> bool:
    """Whether a compiler is tracing on this thread. Unlike `is_compiling`, the compiler's own code may ask."""
    context = getattr(getattr(torch, "_guards", None), "TracingContext", None)
    return context is not None and context.try_get() is not None


_saved_tensors_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def current_checkpoint() -> tuple[object, object]:
    """Tokens of the non-reentrant checkpoint that gets the tensors saved now, and of its recomputation. Or None.

    The hook that takes those tensors holds the checkpoint's frame, and each recomputation makes a hook of its own.
    """
    hooks = _saved_tensors_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None, None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if frame := _enclosed(pack, "target_frame_ref"):
        return frame(), pack
    return _enclosed(pack, "frame"), None


def keeps_dtensors(linear: nn.Module) -> bool:
    """Whether `ColwiseParallel(use_local_output=False)` was applied to this module. Only the report depends on it."""
    outputs = (_enclosed(hook, "output_fn") for hook in getattr(linear, "_forward_hooks", {}).values())
    return any(getattr(output, "args", ())[-1:] == (False,) for output in outputs)


def _enclosed(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if hasattr(function, "__code__") else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def wraps_plain_tensor(kind: type) -> bool:
    """Whether this subclass only wraps a plain tensor: in a trace, or until a collective has ended."""
    return kind.__name__ in ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")
