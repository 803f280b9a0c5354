"""Shapes, strides and addresses that kernels get wrong."""

import pytest
import torch

from attnproc_kernels.attention.portable.tuning import is_small
from attnproc_kernels.attention.problem import Problem
from tests.reference import (
    DEVICE,
    KERNELS,
    ON_GPU,
    Target,
    assert_same_bits,
    check,
    on,
    on_every_backend,
    once_a_backend,
    run,
)

TENSORS = ("q", "k", "v", "d_out")


@on_every_backend
@pytest.mark.parametrize("dim", [8, 40, 72, 80, 128, 160, 256, 384, 512])
def test_odd_head_dims(target, dim):
    check(target.case(heads=2, dim=dim) if ON_GPU else target.case(queries=19, keys=131, heads=2, dim=dim))


@on(Target("hopper", torch.bfloat16), Target("hopper", torch.float16))
@pytest.mark.parametrize(("dim", "v_dim"), [(88, 88), (96, 96), (104, 104), (64, 72), (192, 192), (192, 128)])
def test_no_channel_of_v_is_taken_for_padding(target, dim, v_dim):
    case = target.case(heads=2, dim=dim, v_dim=v_dim, grads=())
    case.k[:, 200] *= 8  # A late maximum, so that what has been summed is rescaled.
    check(case)


@once_a_backend
@pytest.mark.parametrize(("dim", "v_dim"), [(9, 9), (20, 20), (64, 24), (24, 64), (75, 24), (24, 138)])
def test_head_dims_that_differ_or_fill_no_vector(target, dim, v_dim):
    check(target.case(queries=19, keys=131, heads=2, dim=dim, v_dim=v_dim))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim"), [(72, 72), (128, 128), (160, 160), (192, 136), (24, 138)])
def test_enough_tokens_to_fill_the_card(dim, v_dim):
    case = Target("triton", torch.bfloat16).case(2, 2197, 645, heads=8, kv_heads=4, dim=dim, v_dim=v_dim)
    assert not is_small(Problem.of(case.q, case.v, None, False, 1.0, True), case.q.shape, case.v.shape)
    check(case)


@on_every_backend
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(target, kv_heads):
    lengths = {} if ON_GPU else {"queries": 19, "keys": 33}
    check(target.case(batch=2, heads=6, kv_heads=kv_heads, **lengths))


@once_a_backend
@pytest.mark.parametrize("name", TENSORS)
def test_an_unaligned_tensor_after_an_aligned_call(target, name):
    case = target.case(queries=33, keys=77, heads=2)
    expected = check(case)
    tensor = getattr(case, name)
    shifted = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
    odd_rows = tensor.new_empty(*tensor.shape[:3], 65)[..., :64].copy_(tensor)
    inference = run(case.but(grads=()))
    for view in shifted, odd_rows:
        assert_same_bits(run(case.but(**{name: view})), expected)
        assert_same_bits(run(case.but(**{name: view}, grads=())), inference)


@once_a_backend
@pytest.mark.parametrize("axis", range(4))
def test_expanded_inputs(target, axis):
    case = target.case(2, 33, 77, heads=2)
    check(case.but(k=case.k.narrow(axis, 0, 1).expand_as(case.k), v=case.v.narrow(axis, 1, 1).expand_as(case.v)))


@once_a_backend
def test_one_layout_at_other_addresses(target):
    cases = [target.case(queries=33, keys=77) for _ in range(3)]
    results = [run(case) for case in cases]
    for case, result in zip(cases, results, strict=True):
        check(case, result)


@once_a_backend
@pytest.mark.parametrize("shape", [(70000, 2, 1, 8), (8192, 16, 8, 40), (1, 2, 70000, 8)], ids=str)
def test_more_samples_or_heads_than_a_grid_axis_holds(target, shape):
    if target.backend == "triton" and not ON_GPU:
        pytest.skip("the interpreter has no grid limit, and would take hours")
    batch, tokens, heads, dim = shape
    if not ON_GPU and batch == 8192:
        pytest.skip("the float64 oracle needs gigabytes here, and a CPU has no grid limit")
    check(target.case(batch, tokens, tokens, heads, dim))


@on(*KERNELS, Target("chunked", torch.float16))
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_beyond_32_bits(target, axis):
    case = target.case(3, 3, 3, heads=3)
    storage = case.q.new_empty(2**31 + 4 * case.q.numel())  # On a CPU, pages that nothing touches cost nothing.
    strides = [2**30 if index == axis else stride for index, stride in enumerate(case.q.stride())]
    views = {
        name: storage.as_strided(case.q.shape, strides, index * case.q.numel()).copy_(getattr(case, name))
        for index, name in enumerate(TENSORS)
    }
    assert_same_bits(run(case.but(**views)), check(case))


@once_a_backend
@pytest.mark.parametrize("shape", [(3, 1, 1, 5), (1, 3, 1, 5), (1, 1, 3, 5), (1, 1, 5, 3)], ids=str)
def test_mask_offsets_beyond_32_bits(target, shape):
    mask = torch.rand(shape, device=DEVICE) < 0.6
    case = target.case(*shape[:1], *shape[2:], heads=shape[1], mask=mask)
    strides = [2**30 if size == 3 else 1 for size in shape]
    view = mask.new_empty(2**31 + 5).as_strided(shape, strides).copy_(mask)
    assert_same_bits(run(case.but(mask=view)), check(case))


@pytest.mark.gpu
@on(*KERNELS)
def test_results_of_more_than_two_billion_elements(target):
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    one = target.case(queries=1024, keys=77, heads=8)
    results = run(one.but(**{name: getattr(one, name).repeat(4100, 1, 1, 1) for name in TENSORS}))
    last = {name: result[-1:].clone() for name, result in results.items()}
    del results
    torch.cuda.empty_cache()
    check(one, last)


@once_a_backend
@pytest.mark.parametrize("kind", ["plain", "key mask", "causal"])
@pytest.mark.filterwarnings("ignore:Deterministic behavior")
def test_no_result_depends_on_unwritten_memory(target, kind):
    case = target.case(queries=70, causal=kind == "causal")
    if kind == "key mask":
        case.mask = torch.arange(case.k.shape[1], device=DEVICE) < 9
    torch.use_deterministic_algorithms(True, warn_only=True)  # This fills every `torch.empty` with NaN.
    try:
        assert torch.empty_like(case.q).isnan().all()
        results = run(case)
    finally:
        torch.use_deterministic_algorithms(False)
    check(case, results)
