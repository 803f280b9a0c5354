"""The prologue: q/k norm, rotary embedding and the joining of streams, in one pass over memory."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnproc.functional import is_plain
from attnproc.prologue import dispatch, ops, spec
from attnproc_kernels.prologue import Stream


def prologue(*streams: Stream, backend: str = "auto") -> Tensor:
    """The streams, normed and rotated, one after another along the tokens. The tables get no gradient."""
    first = streams[0]
    if len(streams) > 1 and any(_traits(stream) != _traits(first) for stream in streams[1:]):
        return torch.cat([prologue(stream, backend=backend) for stream in streams], 1)
    if _is_for_plain_torch(streams):
        return spec.join(streams)

    tensors, description = ops.flatten(streams)
    if not is_plain(*tensors):
        return ops.prologue(tensors, backend, *description)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return ops.EagerPrologue.apply(backend, description, *tensors)
    return dispatch.forward(streams, backend)


def _is_for_plain_torch(streams: tuple[Stream, ...]) -> bool:
    return (
        streams[0].norm.kind == "none"
        or forward_ad._current_level >= 0  # An operator would drop a tangent without a word.
        # The compiler fuses a lone norm as well as we do, and launches it more cheaply.
        or (torch.compiler.is_compiling() and all(stream.rope is None for stream in streams))
    )


def _traits(stream: Stream) -> tuple:
    """What streams must share to be written into one tensor by one operator."""
    batch, _, heads, dim = stream.x.shape
    return batch, heads, dim, stream.x.dtype, stream.x.device, ops.settings(stream)
