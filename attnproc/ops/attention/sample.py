"""A call of the user's size on random values, cut down where that would take long or much memory.

torch's kernels change their ways with the size, so they are checked on one. "fastest" times every backend on one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnproc.ops.attention import reference
from attnproc.ops.attention.arguments import Call, Options
from attnproc.runtime.selfcheck import generator
from attnproc_kernels.attention.problem import Kernels, Problem

# (tokens, elements of one tensor): enough to fill the device.
_GPU_LIMITS, _CPU_LIMITS = (8192, 2**23), (1024, 2**19)
_MOST_TOKENS_UNDER_A_FULL_MASK = 1024
GRADIENTS = ("dQ", "dK", "dV", "the mask's gradient")


def _sizes(call: Call) -> tuple[int, int, int, int, int]:
    """(batch, queries, keys, heads, kv_heads)"""
    (batch, queries, heads, dim), (_, keys, kv_heads, v_dim) = call.q_shape, call.v_shape
    tokens, elements = _CPU_LIMITS if call.device.type == "cpu" else _GPU_LIMITS
    if call.problem.mask_by_query:
        tokens = min(tokens, _MOST_TOKENS_UNDER_A_FULL_MASK)
    queries, keys, group = min(queries, tokens), min(keys, tokens), heads // kv_heads
    fitting = max(1, elements // (group * max(queries, keys) * max(dim, v_dim)))
    # Under a mask there is a second sample, for one that sees no key.
    fewest = 1 if batch == 1 and call.problem.mask_dtype is None else 2
    kv_heads = max(1, min(kv_heads, fitting // fewest))
    return max(fewest, min(batch, fitting // kv_heads)), queries, keys, group * kv_heads, kv_heads


def options_for(problem: Problem) -> Options:
    dropout_p = 0.25 * problem.dropout
    return Options(
        problem.causal, problem.sample_scale, dropout_p, training=problem.training, mask_grad=problem.mask_grad
    )


def seed_for(problem: Problem) -> Tensor | None:
    """On the CPU. It leaves the user's random numbers as they were."""
    return torch.randint(2**62, (), generator=generator(), device="cpu") if problem.dropout else None


def is_square_causal(call: Call) -> bool:
    """torch's flash kernel means another diagonal by "causal" unless the lengths agree, so it is checked on such."""
    return call.problem.causal and call.q_shape[1] == call.v_shape[1]


def size_class(call: Call) -> tuple[int, ...]:
    """Calls whose samples lie between the same powers of two share a verdict, so a growing length is seldom new."""
    return is_square_causal(call), *((size - 1).bit_length() for size in _sizes(call))


@dataclass(frozen=True)
class Sample:
    problem: Problem
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    mask: Tensor | None

    @classmethod
    def like(cls, call: Call) -> "Sample":
        problem, (batch, queries, keys, heads, kv_heads) = call.problem, _sizes(call)
        random = torch.Generator(call.device).manual_seed(generator().initial_seed())

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random, dtype=problem.dtype, device=call.device)

        mask = None
        if problem.mask_dtype is not None:
            bias = draw(batch, heads if problem.mask_by_head else 1, queries if problem.mask_by_query else 1, keys)
            bias[..., keys - keys // 8 :], bias[-1, 0, 0] = -torch.inf, -torch.inf
            mask = bias.isfinite() if problem.mask_dtype == torch.bool else bias.to(problem.mask_dtype)
        q, d_out = (draw(batch, queries, heads, dim) for dim in (problem.dim, problem.v_dim))
        k, v = (draw(batch, keys, kv_heads, dim) for dim in (problem.dim, problem.v_dim))
        return cls(problem, q * (problem.dim**-0.5 / abs(problem.sample_scale)), k, v, d_out, mask)

    def bind(self, kernels: Kernels | None) -> Callable[[], dict[str, Tensor]]:
        """Every pass that the call needs, on these kernels or on chunked math. No sample has dropout."""
        problem, inputs = self.problem, (self.q, self.k, self.v, self.mask)
        scale, options = problem.sample_scale, options_for(problem)
        forward = kernels and kernels.bind_forward(*inputs, scale)
        backward = kernels.bind_backward(self.d_out, *inputs, scale) if kernels and problem.training else None

        def run() -> dict[str, Tensor]:
            out, stats = forward(*inputs) if forward else reference.forward(*inputs, None, options)
            if stats is None:
                return {"output": out}
            saved = (self.d_out, *inputs, out, stats)
            gradients = backward(*saved) if backward else reference.backward(*saved, None, options)
            return {"output": out} | {name: x for name, x in zip(GRADIENTS, gradients, strict=True) if x is not None}

        return run
