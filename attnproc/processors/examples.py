"""The small inputs on which our processors are compared with diffusers' own.

They are described on the meta device and filled here, in float64, which no setting of torch's makes less precise.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.runtime import isolation, selfcheck

HEADS, DIM, WIDTH = 2, 8, 16
TEXT, IMAGE = 3, 5


def disagreement(key: Hashable, what: str, compare: Callable[[], None]) -> str | None:
    """Why `what` may not serve, or None. The comparison runs once, and warns if it fails."""
    cause = selfcheck.vet(key, what, torch.device("cpu"), partial(isolation.on_a_new_thread, compare), warn=True)
    return cause and type(cause)(f"{what} {cause}")


def tokens(batch: int, length: int) -> Tensor:
    return torch.empty(batch, length, WIDTH)


def rope_tables(*shape: int) -> tuple[Tensor, Tensor]:
    """cos and sin."""
    return torch.empty(*shape, DIM), torch.empty(*shape, DIM)


def keep(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bool)


def pack(layer: Any, *names: str) -> nn.Module:
    """The layer with modules that project q, k and v at once, as `fuse_qkv_projections` leaves it."""
    for name in names:
        setattr(layer, name, nn.Linear(WIDTH, 3 * WIDTH))
    layer.fused_projections = True
    return layer


def filled(layer: nn.Module) -> nn.Module:
    """With weights that make attention sharp, and every norm different."""
    for name, parameter in list(layer.named_parameters()):
        path, _, attribute = name.rpartition(".")
        # As plain tensors, since loaders such as `init_empty_weights` intercept every new parameter in the process.
        delattr(layer.get_submodule(path), attribute)
        weight = 0.4 * with_values(parameter) + ("norm" in name)
        setattr(layer.get_submodule(path), attribute, weight.requires_grad_())
    return layer.eval()


def with_values(example: Any) -> Any:
    """The same arguments on the CPU. A bool mask drops every third key."""
    if isinstance(example, list | tuple):
        return tuple(map(with_values, example))
    if not isinstance(example, Tensor):
        return example
    if example.dtype == torch.bool:
        return torch.arange(example.numel(), device="cpu").view(example.shape) % 3 != 1
    dtype = torch.complex128 if example.is_complex() else torch.float64
    return torch.randn(example.shape, generator=selfcheck.generator(), dtype=dtype, device="cpu")
