"""Attention's part of the self-check."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnproc.ops.attention import reference, sample
from attnproc.ops.attention.arguments import Call
from attnproc.runtime.selfcheck import Disagreement, compare, generator
from attnproc_kernels.attention.problem import FEW_KEYS, WORKSPACE, Kernels, Problem

# The error that float16 accumulation may have, as a multiple of float32 accumulation's.
FLOAT16_ACCUMULATION_ERRORS = {torch.float16: 1.5, torch.bfloat16: 1.25}

_Input = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]
"""q, k, v, dO and the mask"""


def check(kernels: Kernels, call: Call, square: bool = False) -> None:
    """Compare with chunked math. That runs on the CPU, where a fault of the GPU's software cannot reach it."""
    problem, on_cpu = call.problem, call.device.type == "cpu"
    given = _awkward_input(problem, problem.sample_scale, on_cpu, square)
    # With no workspace this input takes the paths of a long call, which carries its sums between launches.
    for name, result, expected in _results(kernels, problem, given, call.device, (0,) if on_cpu else (0, WORKSPACE)):
        compare(name, result, expected, problem.dtype)
    if problem.few_queries:  # And with too few keys to split.
        q, k, v, d_out, mask = given
        given = q, k[:, :39], v[:, :39], d_out, mask if mask is None else mask[..., :39]
        for name, result, expected in _results(kernels, problem, given, call.device, ()):
            compare(name, result, expected, problem.dtype)


def check_rounding(kernels: Kernels, call: Call) -> None:
    """Hold float16 accumulation to its error bound, which tensor cores that truncate their sums would break.

    The input is noise, so that no block falls back to float32, and so that the errors are known: with float32
    accumulation they are two roundings, of P or dS and of the result.
    """
    problem, random = call.problem, generator()
    *like, mask = _awkward_input(problem, problem.sample_scale, False, False)
    q, k, v, d_out = (torch.empty_like(x).normal_(generator=random) for x in like)
    q *= problem.dim**-0.5 / abs(problem.sample_scale)
    q, k, v, d_out = (x.to(problem.dtype).float() for x in (q, k, v, d_out))
    bound = FLOAT16_ACCUMULATION_ERRORS[problem.dtype]
    for name, result, expected in _results(kernels, problem, (q, k, v, d_out, mask), call.device, (WORKSPACE,)):
        error, rounding = ((x.cpu().float() - expected).norm() for x in (result, expected.to(problem.dtype)))
        if not error <= bound * 2**0.5 * rounding:
            raise Disagreement(f"its {name} has more than {bound} times the error of float32 accumulation")


def _results(
    kernels: Kernels, problem: Problem, given: _Input, device: torch.device, workspaces: tuple[int, ...]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """(a name, the kernels' result, chunked math's)"""
    (q, k, v, d_out, mask), scale = given, problem.sample_scale
    q_there, k_there, v_there, d_out_there = (x.to(device, problem.dtype) for x in (q, k, v, d_out))
    inputs = (q_there, k_there, v_there, mask if mask is None else mask.to(device))
    options, seed = sample.options_for(problem), sample.seed_for(problem)
    seed_there, dropout_p = seed if seed is None else seed.to(device), options.dropout_p

    out, stats = kernels.bind_forward(*inputs, scale, dropout_p)(*inputs, seed_there)
    expected, expected_stats = reference.forward(q, k, v, mask, seed, options)
    yield "output", out, expected
    if stats is not None and expected_stats is not None:
        exact = reference.backward(d_out, q, k, v, mask, out.cpu().float(), expected_stats, seed, options)
        for workspace in workspaces:
            backward = kernels.bind_backward(d_out_there, *inputs, scale, dropout_p, workspace)
            gradients = backward(d_out_there, *inputs, out, stats, seed_there)
            for name, gradient, wanted in zip(sample.GRADIENTS, gradients, exact, strict=True):
                if gradient is not None and wanted is not None:
                    yield name, gradient, wanted.float()


def check_at_size(kernels: Kernels, call: Call) -> None:
    """`check`, and again at the call's own size, beside chunked math on the same device."""
    check(kernels, call, sample.is_square_causal(call))
    trial = sample.Sample.like(call)
    expected = trial.bind(None)()
    for name, result in trial.bind(kernels)().items():
        compare(name, result, expected[name].cpu().float(), call.problem.dtype)


def _awkward_input(problem: Problem, scale: float, small: bool, square: bool) -> _Input:
    """Ragged tiles, grouped heads, each kind of mask tile and huge scores, as float32 values that `dtype` holds."""
    # The interpreter takes milliseconds a tile. On a GPU, 645 keys go once around the longest pipeline.
    batch, queries, keys = (1, 19, FEW_KEYS + 3) if small else (2, 197, 645 if problem.dim <= 128 else 165)
    queries = 389 if problem.training and not small else queries  # Enough for several programs to split them.
    queries = 19 if problem.few_queries else queries  # So that the keys are split on any card.
    keys = 77 if problem.few_keys else keys
    keys = queries if square else keys + -keys % problem.mask_vector
    winner = 100 if 128 < keys < 256 else 200 if keys >= 256 else 3  # Where no kernel starts, if there is room.
    random = generator()

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

    q, d_out = draw(batch, queries, 2, problem.dim), draw(batch, queries, 2, problem.v_dim)
    k, v = draw(batch, keys, 1, problem.dim), draw(batch, keys, 1, problem.v_dim)
    q *= problem.dim**-0.5 / abs(scale)
    if problem.base_two and problem.dim > 2:
        # The last query starts on a score of 40, whichever end comes first, and so needs a reference.
        q[..., 1], k[..., 1] = 0, 0
        q[-1, -1, :, 1], k[-1, :: keys - 1, 0, 1] = 2.5 / scale, 16
        d_out[-1, -1] /= 64
    if problem.dim > 1:
        # One key scores 256 above the rest for a query of the first head, and 16 for one of the second. That takes the
        # Gluon kernels down their paths that rescale. Those queries' dS is all cancellation, so a small dO keeps its
        # rounding from passing for a fault.
        q[0, ..., 0], k[0, ..., 0] = 0, 0
        q[0, 7, :, 0], k[0, winner, 0, 0] = torch.tensor([16 / scale, 1 / scale], device="cpu"), 16
        d_out[0, 7] /= 64
    mask = None
    if problem.mask_dtype is not None:
        bias = draw(batch, 2 if problem.mask_by_head else 1, queries if problem.mask_by_query else 1, keys)
        bias[..., 40:50], bias[..., 128:256], bias[..., 256:384], bias[..., 384:512] = -torch.inf, 0, -torch.inf, 0.5
        bias[..., winner] = 0
        if problem.mask_by_query_alone:
            bias = bias[..., :1]
            bias[:, :, 2], bias[:, :, 7] = -torch.inf, 0
            # Summed over a query's keys, the gradient would be nothing but rounding.
            bias = bias.repeat(1, 1, 1, keys) if problem.mask_grad else bias
        mask = bias > -1 if problem.mask_dtype == torch.bool else bias.to(problem.mask_dtype)
    q, k, v, d_out = (x.to(problem.dtype).float() for x in (q, k, v, d_out))
    return q, k, v, d_out, mask
