"""Calls that are still to come. Those that will follow a model's first have their kernels compiled beside its own.

A wrong guess costs only time: every call still chooses its own kernels, and waits for them if it must.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from attnproc.ops.attention.arguments import Call
from attnproc_kernels.attention.problem import Problem


class ExpectedCall(NamedTuple):
    """A call that is still to come. Every backend takes the default one, where it runs at all."""

    dtype: torch.dtype = torch.float16
    dim: int = 64
    v_dim: int = 64
    heads: int = 8
    kv_heads: int = 8
    queries: int = 4096
    keys: int = 4096
    causal: bool = False
    mask: Literal["bool", "key bias", "learned bias"] | None = None
    dropout: bool = False
    training: bool = False

    def on(self, device: torch.device, batch: int = 2) -> Call:
        """As the dispatch would see it."""
        q = torch.empty(batch, self.queries, self.heads, self.dim, dtype=self.dtype, device="meta")
        v = q.new_empty(batch, self.keys, self.kv_heads, self.v_dim)
        mask = {
            None: None,
            "bool": q.new_empty(batch, 1, self.queries, self.keys, dtype=torch.bool),
            "key bias": q.new_empty(batch, 1, 1, self.keys),
            "learned bias": q.new_empty(1, self.queries, self.keys, self.heads).permute(0, 3, 1, 2),  # as T5's
        }[self.mask]
        mask_grad = self.training and self.mask == "learned bias"
        problem = Problem.of(q, v, mask, self.causal, self.dim**-0.5, self.training, mask_grad, self.dropout)
        return Call(problem, device, q.shape, v.shape)

    def __str__(self) -> str:
        dims = f"head dim {self.dim}" + (f" (v: {self.v_dim})" if self.v_dim != self.dim else "")
        traits = [self.causal and "causal", self.mask, self.training and "training", self.dropout and "dropout"]
        return ", ".join([str(self.dtype).removeprefix("torch."), dims, *(trait for trait in traits if trait)])


class Layer(NamedTuple):
    heads: int
    dim: int
    halvings: int  # of the picture's sides, on the way to this layer
    keys: int | None = None  # of cross-attention


_models: WeakKeyDictionary[nn.Module, tuple[Sequence[Layer], str]] = WeakKeyDictionary()


def expect(model: nn.Module, layers: Sequence[Layer], backend: str) -> None:
    """The layers are in the order in which they run."""
    _models[model] = layers, backend


def forget(model: nn.Module) -> None:
    _models.pop(model, None)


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
            sizes = layer.dim, layer.dim, layer.heads, layer.heads, queries, layer.keys or queries
            yield ExpectedCall(problem.dtype, *sizes, training=problem.training).on(call.device, batch), backend
