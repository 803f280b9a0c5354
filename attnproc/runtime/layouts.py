"""A kernel is bound once to the layouts of its tensors, and then serves all others that are laid out alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


def layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


def packed_copy(x: Tensor) -> Tensor:
    """Contiguous, and aligned too."""
    return x.clone(memory_format=torch.contiguous_format)


def bind_readable(
    bind: Callable[..., Callable[..., Any]], tensors: Sequence[Any], readable: Sequence[bool]
) -> Callable[..., Any]:
    """`bind(*tensors)`, whose result takes these tensors first. Each call copies those that are not `readable`."""
    if all(readable):
        return bind(*tensors)

    def as_read(given: Sequence[Any]) -> list[Any]:
        return [x if as_it_lies else packed_copy(x) for x, as_it_lies in zip(given, readable, strict=False)]

    run = bind(*as_read(tensors))
    return lambda *given: run(*as_read(given), *given[len(readable) :])
