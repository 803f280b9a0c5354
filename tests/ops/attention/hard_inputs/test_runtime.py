"""Repeats, processes, streams, graphs, devices and memory."""

import gc
import itertools
import subprocess
import sys

import pytest
import torch

from attnproc.ops.attention import reference
from attnproc_kernels.attention.common import panel_sizes
from tests.conftest import ARCHITECTURE
from tests.reference import (
    DEVICE,
    ON_GPU,
    Target,
    assert_same_bits,
    both_passes,
    check,
    in_half_precision,
    on,
    on_every_backend,
    once_a_backend,
    run,
)

TENSORS = ("q", "k", "v", "d_out")
ANOTHER_PROCESS = """
import sys, torch
from tests.reference import run
torch.set_num_threads(int(sys.argv[2]))
# Torch aborts if Python exits while autograd's GPU thread still waits for the GIL, with stock attention too.
torch.autograd.set_multithreading_enabled(False)
torch.save([run(case) for case in torch.load(sys.argv[1], weights_only=False)], sys.argv[1])
"""


def peak_memory(function):
    """The most bytes that `function` held at once."""
    gc.collect()  # What earlier calls left behind must not be freed while we count.
    if ON_GPU:
        # Autograd's own thread may still hold the last call's gradients, and drops them before its next task.
        torch.ones((), device=DEVICE, requires_grad=True).neg().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@once_a_backend
def test_twenty_runs_give_the_same_bits(target):
    case = target.case(queries=19, keys=77, heads=2, kv_heads=1)
    first = check(case)
    for _ in range(19):
        assert_same_bits(run(case), first)


@pytest.mark.gpu
@on_every_backend
@pytest.mark.parametrize(("keys", "dim"), [(77, 64), (1100, 64), (1100, 128)])
def test_two_hundred_runs_on_a_full_gpu_give_the_same_bits(target, keys, dim):
    case = target.case(2, 1100, keys, heads=12, kv_heads=6, dim=dim)
    first = check(case)
    for _ in range(199):
        assert_same_bits(run(case), first)


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize(
    ("dim", "mask"), [(256, None), (128, torch.bool), (128, torch.float32), (64, None), (72, None)]
)
def test_a_hundred_runs_with_masks_and_sharp_rows_give_the_same_bits(target, dim, mask):
    case = target.case(2, 1100, 1100, heads=12, dim=dim)
    case.q[:, ::97] *= 10
    case.k[:, 500] *= 8
    if mask is not None:
        case.mask = torch.ones(1100, 1100, dtype=mask, device=DEVICE).tril(200)
    first = check(case)
    for _ in range(99):
        assert_same_bits(run(case), first)


def test_another_process_gives_the_same_bits(tmp_path, pytestconfig):
    in_float16 = Target("mma" if ARCHITECTURE == 75 else "triton", torch.float16)
    targets = [Target("auto", torch.bfloat16), in_float16, Target("chunked", torch.float32)]
    lengths = {"queries": 1100, "keys": 1100} if ON_GPU else {}  # Long, so that both processes accumulate alike.
    cases = [target.case(heads=2, kv_heads=1, **lengths) for target in targets]
    path = tmp_path / "cases.pt"
    torch.save(cases, path)
    command = [sys.executable, "-c", ANOTHER_PROCESS, path, str(torch.get_num_threads())]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    for case, results in zip(cases, torch.load(path), strict=True):
        assert_same_bits(run(case), results)


@pytest.mark.gpu
@once_a_backend
def test_work_goes_to_the_current_stream(target):
    case = target.case()
    expected = check(case)
    late = case.but(q=torch.zeros_like(case.q))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # A kernel on any other stream would run before q arrives.
        late.q.copy_(case.q)
        results = run(late)
    side.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.gpu
@once_a_backend
def test_a_captured_graph_reads_new_inputs(target):
    captured, later = (target.case(mask=torch.rand(333, device=DEVICE) < 0.7, keys=333) for _ in range(2))
    later.k[:, 300] *= 100  # The replay overflows a softmax reference where the capture did not.
    later.mask[300] = True
    expected = check(later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(captured, captured.attend)
    for name in *TENSORS, "mask":
        getattr(captured, name).copy_(getattr(later, name))
    graph.replay()
    assert_same_bits(results, expected)


@pytest.mark.gpu
@once_a_backend
def test_a_warm_call_never_waits_for_the_gpu(target):
    case = target.case(mask=torch.rand(333, device=DEVICE) < 0.7, keys=333)
    expected = run(case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@once_a_backend
def test_tensors_on_a_gpu_that_is_not_the_current_one(target):
    case = target.case()
    check(case)
    check(case.but(**{name: getattr(case, name).to("cuda:1") for name in TENSORS}))
    assert torch.cuda.current_device() == 0


@once_a_backend
def test_memory_beyond_the_workspace_grows_no_more_than_linearly(monkeypatch, fresh_dispatch, target):
    def with_a_small_workspace(*arguments, choose=panel_sizes.choose):
        return choose(*arguments[:-1], min(arguments[-1], workspace))

    workspace = 2**24 if ON_GPU else 2**18
    monkeypatch.setattr(panel_sizes, "choose", with_a_small_workspace)
    tokens = 4000 if ON_GPU else {"triton": 40, "chunked": 400}[target.backend]
    short, long = (target.case(queries=length, keys=length, heads=2) for length in (tokens, 10 * tokens))
    run(short), run(long)  # First use has costs of its own.
    # On a GPU the allowance is also for sizes that the allocator rounds up.
    allowance = (workspace + 4 * long.q.numel()) * (target.backend != "chunked") + (2**22 if ON_GPU else 0)
    assert peak_memory(lambda: run(long)) <= 10 * peak_memory(lambda: run(short)) + allowance


@on(Target("chunked", torch.float32))
@pytest.mark.parametrize(
    "shape",
    [(1, 12_416, 12_416, 1), (1, 124_160, 124_160, 1), (64, 1024, 1024, 8)]
    if ON_GPU
    else [(1, 12_416, 12_416, 1), (1, 124_160, 600, 1), (1, 600, 124_160, 1), (16, 256, 256, 16)],
    ids=str,
)
def test_the_fallback_stays_inside_a_fixed_budget(set_threads, target, shape):
    set_threads(2)
    case = target.case(*shape, dim=8)
    budget = 2**29 if ON_GPU else 2**24
    # The output and dQ, with the statistics; dK and dV, with their float32 sums.
    results = 3 * case.q.nbytes + 4 * case.k.nbytes
    assert peak_memory(lambda: run(case)) <= results + budget


@on(Target("chunked", torch.bfloat16), Target("chunked", torch.float32))
@pytest.mark.parametrize("grads", [(), ("q", "k", "v")], ids=["inference", "training"])
@pytest.mark.parametrize("axis", ["queries", "keys"])
def test_the_fallback_copies_no_more_of_a_longer_input(monkeypatch, target, grads, axis):
    monkeypatch.setattr(reference, "KEY_SUM", 2**19)  # So that the shorter input fills it too.

    def beyond_the_results(tokens):
        case = target.case(**{"queries": 8, "keys": 8, axis: tokens}, heads=2, grads=grads)
        results = case.q.nbytes
        if grads:  # dQ and two statistics a query; dK and dV.
            results += case.q.nbytes + 8 * case.q[..., 0].numel() + 2 * case.k.nbytes
        return peak_memory(lambda: run(case)) - results

    beyond_the_results(8)  # On a GPU, first use allocates cuBLAS's workspaces, which stay.
    assert beyond_the_results(124_160) <= beyond_the_results(12_416) + (2**23 if ON_GPU else 0)


@on(Target("chunked", torch.bfloat16))
def test_the_fallback_sums_long_wide_keys_inside_a_fixed_budget(set_threads, target):
    set_threads(2)
    case = target.case(queries=8, keys=124_160, heads=1, dim=512)
    sums, tiles = 2**27, 2**27 if ON_GPU else 2**24
    assert peak_memory(lambda: run(case)) <= 2 * case.k.nbytes + sums + tiles
