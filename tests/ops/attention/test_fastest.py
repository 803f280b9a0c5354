"""backend="fastest", and the backend "torch" that it may choose."""

import collections
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import sdpa_private, torch_kernels
from attnproc.ops.prologue import backends as prologue_backends
from attnproc.runtime import autotune, triton_support
from tests.common import assert_matches
from tests.ops.attention.torch_backend import FASTEST, coins, explain, only
from tests.pipelines import denoiser, predict
from tests.reference import DEVICE, ON_GPU, Target, both_passes, check, run

pytestmark = pytest.mark.usefixtures("fresh_dispatch")
KERNELS = torch_kernels.stock_kernels(DEVICE)


def operators(function):
    with profile(activities=[ProfilerActivity.CPU]) as watched:
        function()
    return collections.Counter(event.name for event in watched.events() if "scaled_dot_product" in event.name)


CALLS = {
    "plain": lambda target: target.case(2, heads=3, dim=40),
    "77 keys": lambda target: target.case(keys=77),
    "grouped heads": lambda target: target.case(2, heads=6, kv_heads=2),
    "causal": lambda target: target.case(queries=150, keys=150, causal=True),
    "causal, top left": lambda target: target.case(queries=37, causal=True),
    "negative scale": lambda target: target.case(scale=-0.2),
    "no scale": lambda target: target.case(scale=0.0),
    "a blind sample": lambda target: target.case(
        2, keys=77, mask=coins(2, 1, 1, 77) & coins(1).new_tensor([1, 0]).view(2, 1, 1, 1)
    ),
    "blind queries": lambda target: target.case(queries=40, keys=77, mask=coins(40, 77) & coins(40, 1)),
    "a bias": lambda target: target.case(queries=40, keys=77, heads=2, mask=target.random(2, 40, 77), grads=()),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", KERNELS)
def test_each_of_torchs_kernels_means_what_ours_do(monkeypatch, name, call, dtype):
    only(monkeypatch, name, sdpa_private.KERNELS[DEVICE.type][name])
    case = CALLS[call](Target("torch", dtype))
    narrow = ON_GPU and name != "efficient"
    if narrow and (dtype == torch.float32 or case.mask is not None or call == "causal, top left"):
        pytest.skip("not every torch has this in its flash and cuDNN kernels")
    check(case)
    check(case.but(grads=()))
    assert dispatch.backends_used() == {"torch"}


def test_the_kernel_that_was_checked_serves_whatever_sdpa_is_told_later(autotuner):
    case = FASTEST.case()
    run(case)
    served = operators(lambda: run(case))
    with sdpa_kernel(SDPBackend.MATH):
        assert operators(lambda: run(case)) == served
    forward, backward = sorted(served)
    assert backward == f"{forward}_backward" and "math" not in forward and set(served.values()) == {1}


def test_auto_never_runs_sdpa():
    assert not operators(lambda: run(Target("auto", torch.float16).case()))


@pytest.mark.parametrize("winner", ["torch", "ours"])
def test_one_timing_serves_calls_of_like_size(autotuner, winner):
    autotuner.winner, ours = winner, explain(Target("auto", torch.float16).case(keys=200)).backend
    for keys in 200, 201, 256:
        check(case := FASTEST.case(keys=keys))
    (candidates,) = autotuner
    assert candidates[0] == ours and dispatch.backends_used() == {"torch" if winner == "torch" else ours}
    assert f"not {ours if winner == 'torch' else candidates[1]}: is slower here than" in str(explain(case))
    run(FASTEST.case(keys=257))
    run(case.but(grads=()))
    assert len(autotuner) == 3


def test_the_clock_finds_the_faster(monkeypatch):
    now = [0.0]

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    monkeypatch.setattr(autotune, "perf_counter", lambda: now[0])
    candidates = {"slow": taking(0.5), "quick": taking(0.001)}
    assert autotune.times("a key", DEVICE, lambda: candidates) == pytest.approx({"slow": 0.5, "quick": 0.001})


def test_a_first_call_leaves_the_users_random_numbers_alone():
    case = FASTEST.case()
    states = lambda: [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]  # noqa: E731
    before = states()
    results = run(case)
    assert all(map(torch.equal, before, states()))
    check(case, results)


def test_nothing_is_timed_while_a_model_is_exported(autotuner):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return attnproc.attention(q, k, v, backend="fastest")

    case = FASTEST.case(grads=())
    program = torch.export.export(Attend(), (case.q, case.k, case.v))
    assert not autotuner
    check(case, {"out": program.module()(case.q, case.k, case.v)})
    assert len(autotuner) == 1


def test_a_compiled_call_trains_on_the_winner(autotuner):
    case = FASTEST.case()
    check(case, both_passes(case, torch.compile(case.attend, fullgraph=True, backend="aot_eager")))
    assert dispatch.backends_used() == {"torch"} and len(autotuner) == 1


@pytest.mark.gpu
def test_nothing_is_timed_during_a_capture_and_autotuning_is_still_to_come(autotuner):
    case = FASTEST.case(grads=())
    for backend in "auto", "torch":
        run(case.but(backend=backend))
    autotuner.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.attend(case.q, case.k, case.v)
    graph.replay()
    check(case, {"out": out})
    assert not autotuner and explain(case).backend == "torch" and len(autotuner) == 1


@pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (lambda case: {"mask": torch.full((77,), -1e4, device=DEVICE).half()}, "float mask can round the sum away"),
        (lambda case: {"mask": torch.randn(77, device=DEVICE), "grads": ()}, "bool or torch.float16"),
        (lambda case: {"mask": coins(77), "causal": True}, "not both"),
    ],
)
def test_what_torch_cannot_do_stays_with_ours(autotuner, changes, reason):
    case = FASTEST.case(keys=77)
    case = case.but(**changes(case))
    check(case)
    assert not autotuner and reason in str(explain(case))
    with pytest.raises(dispatch.BackendRefused, match=reason):
        explain(case.but(backend="torch"))


def test_the_report_does_not_pass_torchs_kernel_off_as_ours(autotuner):
    model, inputs = denoiser("flux", device=DEVICE)
    expected = predict(model, inputs)
    assert "not ours" not in str(attnproc.patch(model)).splitlines()[-1]
    assert "not ours" in str(attnproc.patch(model, "torch")).splitlines()[-1]
    report = attnproc.patch(model, "fastest")
    with torch.no_grad():
        assert_matches(predict(model, inputs), expected)
    assert str(report).endswith("Used so far: torch (not ours)")


def test_the_fused_prologue_stays_when_torch_wins(autotuner, monkeypatch):
    from attnproc_kernels.prologue import launchers

    launched = mock.Mock(side_effect=lambda run, *tensors: run(*tensors))
    monkeypatch.setattr(triton_support, "interpreting", lambda: False)  # So that the interpreter is not passed over.
    monkeypatch.setattr(prologue_backends, "TRITON", replace(prologue_backends.TRITON, refusals=lambda call: ()))
    monkeypatch.setattr(launchers, "bind", lambda *call, bind=launchers.bind: partial(launched, bind(*call)))
    model, inputs = denoiser("flux", device=DEVICE)
    attnproc.patch(model, "fastest")
    with torch.no_grad():
        predict(model, inputs)
        launched.reset_mock()
        predict(model, inputs)
    assert launched.called and dispatch.backends_used() == {"torch"}


def test_dropout_stays_with_ours(autotuner):
    case = FASTEST.case()
    explanation = attnproc.explain(case.q, case.k, case.v, dropout_p=0.5, backend="fastest")
    assert explanation.backend != "torch" and not autotuner


@pytest.mark.gpu
def test_the_warning_about_chunked_math_names_the_way_out(autotuner):
    case = Target("auto", torch.float16).case(dim=520)
    with pytest.warns(dispatch.FallbackWarning, match='backend="fastest".*attnproc doctor'):
        run(case)
    dispatch.forget()
    autotuner.winner = "ours"
    with warnings.catch_warnings():
        warnings.simplefilter("error", dispatch.FallbackWarning)
        run(case.but(backend="fastest"))
