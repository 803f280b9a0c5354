"""Lengths that fill no whole tile. This file is also the workload for a memory checker:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        python -m pytest tests/ops/attention/hard_inputs/test_ragged.py -k "own_allocations"

Without torch's caching allocator each tensor ends where its allocation does, so that an overrun shows. It takes
minutes with `-n 4`, `--target-processes all`, and `--kernel-name kns=hopper_` or the like to check one family alone.
"""

import pytest
import torch

from attnproc_kernels.attention.problem import BASE_TWO_SCALE
from tests.reference import DEVICE, KERNELS, ON_GPU, Target, check, on, once_a_backend, run

LENGTHS = [(1, 1), (1, 129), (63, 77), (193, 127), (385, 257)] if ON_GPU else [(1, 1), (1, 129), (65, 77)]


def check_on_the_cpu(case):
    """There the checker does not slow the oracle down."""
    results = {name: result.cpu() for name, result in run(case).items()}
    tensors = {name: value.cpu() for name, value in vars(case).items() if torch.is_tensor(value)}
    check(case.but(**tensors), results)


@on(
    *KERNELS,
    Target("mma", torch.bfloat16),
    Target("hopper", torch.float16),
    *[Target("triton", torch.float32)] * ON_GPU,
)
@pytest.mark.parametrize(
    ("dim", "kind"),
    [
        *((dim, kind) for dim in (40, 72, 128) for kind in ("plain", "key mask", "causal bias")),
        *[(72, "key bias"), (128, "mask"), (128, "bias"), (200, "plain"), (256, "mask")] * ON_GPU,
        *[(64, "base two"), (64, "aligned mask"), (128, "aligned bias"), (160, "plain")] * ON_GPU,
        *[(64, "learned bias"), (64, "learned key bias")] * ON_GPU,
        *[(64, "causal"), (128, "causal"), (64, "causal key mask"), (64, "dropout"), (128, "causal dropout")] * ON_GPU,
    ],
)
def test_ragged_lengths_in_their_own_allocations(target, dim, kind):
    for queries, keys in LENGTHS:
        keys += -keys % 16 if "aligned" in kind else 0
        case = target.case(2 if ON_GPU else 1, queries, keys, heads=2, kv_heads=1, dim=dim)
        if kind == "base two":
            case.scale = BASE_TWO_SCALE
        elif "mask" in kind or "bias" in kind:
            shape = (len(case.q), 1, 1, keys) if "key" in kind else (2, queries, keys)
            case.mask = (torch.rand(shape) < 0.7).to(DEVICE) if "mask" in kind else target.random(*shape)
            case.grads += ("mask",) * ("learned" in kind)
        case.causal, case.dropout_p = "causal" in kind, 0.2 * ("dropout" in kind)
        check_on_the_cpu(case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "dim", "masked"), [(1, 128, False), (1, 128, True), (3, 40, True), (21, 72, False)]
)
def test_split_keys_in_their_own_allocations(queries, dim, masked):
    for batch, keys in (1, 2), (1, 77), (1, 9001), (5, 1025), (30, 1025):
        case = Target("auto", torch.float16).case(batch, queries, keys, heads=6, kv_heads=2, dim=dim, grads=())
        case.mask = (torch.rand(batch, 1, queries, keys) < 0.7).to(DEVICE) if masked else None
        check_on_the_cpu(case)


@pytest.mark.gpu
@on(Target("mma", torch.bfloat16), Target("triton", torch.float16))
def test_causal_panels_in_their_own_allocations(panels_of, target):
    panels_of((1, 256, 128))
    for queries, keys in (385, 257), (257, 385), (513, 513):
        check_on_the_cpu(target.case(1, queries, keys, heads=2, kv_heads=1, causal=True))


@on(Target("triton", torch.float16))
@pytest.mark.parametrize("heads", [1, 7] if ON_GPU else [1], ids="{} heads".format)
@pytest.mark.parametrize(("dim", "v_dim"), [(512, 512), (264, 264), (64, 392), (512, 40)] if ON_GPU else [(16, 200)])
def test_overlapping_blocks_of_v_in_their_own_allocations(target, heads, dim, v_dim):
    """With many heads a call is no longer small, and gets other tiles."""
    queries, keys = LENGTHS[-1]
    check_on_the_cpu(target.case(2 if ON_GPU else 1, queries, keys, heads, dim, v_dim=v_dim, causal=dim == 264))


@once_a_backend
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_what_lies_around_a_tensor_is_not_read(target, queries, keys):
    case = target.case(2, queries, keys, dim=40)
    for name in "q", "k", "v", "d_out":
        tensor = getattr(case, name)
        moat = tensor.new_full((2, tensor.shape[1] + 256, 3, 128), torch.nan)
        setattr(case, name, moat[:, 1:-255, 1:2, 8:48].copy_(tensor))
    check(case)
