"""`join_swiglu`."""

from torch import Tensor

from attnproc.ops.swiglu import backends, operator, reference
from attnproc.settings import Settings


def join_swiglu(attended: Tensor, mlp: Tensor, settings: Settings) -> Tensor:
    """[attended, silu(first half of mlp) * second half], along the channels."""
    if operator.must_be_seen(attended, mlp):
        return reference.forward(attended, mlp)
    return backends.forward(attended, mlp, settings)
