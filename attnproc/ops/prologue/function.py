"""`prologue`."""

import torch
from torch import Tensor

from attnproc.ops.prologue import backends, operator, reference
from attnproc.runtime import torch_private
from attnproc.runtime.interception import is_plain
from attnproc.runtime.tangents import may_carry_tangents
from attnproc.settings import Settings
from attnproc_kernels.prologue import Stream


def prologue(*streams: Stream, settings: Settings) -> Tensor:
    """The streams, normed and rotated, one after another along the tokens. The tables are constants."""
    first = streams[0]
    if len(streams) > 1 and any(_traits(stream) != _traits(first) for stream in streams[1:]):
        return torch.cat([prologue(stream, settings=settings) for stream in streams], 1)
    tensors, description = operator.flatten(streams)
    if first.norm.kind == "none" or may_carry_tangents(*tensors):
        return reference.join(streams)
    if not is_plain(*tensors):
        if _is_for_plain_torch(streams):
            return reference.join(streams)
        return operator.prologue(tensors, settings.backend, *description)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return operator.EagerPrologue.apply(settings, streams, description, *tensors)
    return backends.forward(streams, settings)


def _is_for_plain_torch(streams: tuple[Stream, ...]) -> bool:
    return bool(
        torch_private.may_be_transforming()  # torch.func can neither map nor differentiate one that takes a list.
        or torch.jit.is_tracing()  # Nor can the tracer record one.
        # The compiler fuses a lone norm as well as we do, and launches it more cheaply.
        or (torch.compiler.is_compiling() and all(stream.rope is None for stream in streams))
    )


def _traits(stream: Stream) -> tuple:
    """What streams must share to be written into one tensor by one operator."""
    batch, _, heads, dim = stream.x.shape
    return batch, heads, dim, stream.x.dtype, stream.x.device, stream.recipe()
