"""Running a model with no weights, and noting its calls of SDPA."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from attnproc.cli.shapes import Shape
from benchmarks.denoisers.calls import shape_of

# A new float tensor with more elements than this is an activation, and stays without values.
MOST_REAL_FLOATS = 2**22
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_LIKE_ANOTHER = (Tensor.new_zeros, Tensor.new_ones, Tensor.new_full)


class Recorder(TorchFunctionMode):
    """Weights and activations are on the meta device, while masks, lengths and positions keep their values on the CPU.

    Code that counts a prompt's tokens or indexes by a mask therefore runs, and SDPA gets the mask that a real run
    would give it. Whatever meets a tensor without values loses its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[Shape] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func in (Tensor.to, Tensor.type_as):  # Only the dtype: a tensor keeps its values, or its lack of them.
            return args[0].to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs).dtype)
        if func is Tensor.repeat_interleave and len(args) > 1 and isinstance(args[1], Tensor):
            kwargs = {"output_size": int(args[1].sum())} | kwargs
        if func is Tensor.__setitem__ and any(x.is_meta for x in _tensors(args)):
            return None  # It changes no shape.
        if func in _INDEXING and args[0].is_meta:
            return func(*args)
        if func in _LIKE_ANOTHER and args[0].is_meta:
            kwargs = {"device": "meta"} | kwargs
        elif any(x.is_meta for x in _tensors([args, kwargs])):
            return func(*_without_values(args), **_without_values(kwargs))
        result = func(*args, **kwargs)
        if str(kwargs.get("device")) == "meta" and _deserves_values(result):
            if func in _LIKE_ANOTHER:
                args = [torch.empty(0, dtype=args[0].dtype), *args[1:]]
            return func(*args, **kwargs | {"device": "cpu"})
        return result

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        self.calls[shape_of(query, key, value, attn_mask, is_causal)] += 1
        return torch.empty(*query.shape[:-1], value.shape[-1], dtype=query.dtype, device="meta")


def _deserves_values(result: Any) -> bool:
    return isinstance(result, Tensor) and (not result.is_floating_point() or result.numel() <= MOST_REAL_FLOATS)


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(branch)


def _without_values(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _without_values(branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_without_values, tree))
    return tree.to("meta") if isinstance(tree, Tensor) and tree.dim() else tree
