"""The calls that will follow a model's first, so that their kernels can compile beside its own.

A wrong guess costs only time: every call still chooses its own kernels, and waits for them if it must.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from attnproc.ops.attention.arguments import Call
from attnproc_kernels.attention.problem import Problem


class Layer(NamedTuple):
    heads: int
    dim: int
    halvings: int  # of the picture's sides, on the way to this layer
    keys: int | None = None  # of cross-attention


_models: WeakKeyDictionary[nn.Module, tuple[Sequence[Layer], str]] = WeakKeyDictionary()


def expect(model: nn.Module, layers: Sequence[Layer], backend: str) -> None:
    """The layers are in the order in which they run. With none, nothing is expected of the model any more."""
    _models.pop(model, None)
    if layers:
        _models[model] = layers, backend


def after(call: Call) -> Iterator[tuple[Call, str]]:
    """The calls of each model whose first this may be, with the name of its backend. The longest are first."""
    problem, (batch, tokens, heads, dim) = call.problem, call.q_shape
    if call.v_shape != call.q_shape or problem.causal or problem.mask_dtype:
        return
    for layers, backend in list(_models.values()):
        if (layers[0].heads, layers[0].dim) != (heads, dim):
            continue
        for layer in sorted(dict.fromkeys(layers), key=lambda layer: layer.keys is not None):
            queries = -(-tokens * 4 ** layers[0].halvings // 4**layer.halvings)
            q, v = (
                torch.empty(batch, length, layer.heads, layer.dim, dtype=problem.dtype, device="meta")
                for length in (queries, layer.keys or queries)
            )
            foreseen = Problem.of(q, v, None, False, layer.dim**-0.5, problem.training)
            yield Call(foreseen, call.device, q.shape, v.shape), backend
