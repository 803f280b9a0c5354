"""A kernel that is wrong, or does not run, never reaches the user."""

import concurrent.futures
import warnings

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import backends, probe
from attnproc_kernels.runtime.launch import Variant
from tests.reference import ON_GPU, Target, assert_same_bits, check, run

pytestmark = pytest.mark.usefixtures("fresh_dispatch")
AUTO = Target("auto", torch.float16)


@pytest.fixture(autouse=True)
def kernels_by_default(monkeypatch):
    """Let "auto" reach the interpreter where there is no GPU."""
    monkeypatch.setattr(backends, "passed_over", lambda backend, call: ())


@pytest.fixture
def plant(monkeypatch):
    """Replace the launches of the kernels whose names end in `name` with `fault(launch, tensors)`."""

    def plant(name, fault):
        def bind(self, *arguments, stock=Variant.bind):
            launch = stock(self, *arguments)
            return (lambda *tensors: fault(launch, tensors)) if self.kernel.__name__.endswith(name) else launch

        monkeypatch.setattr(Variant, "bind", bind)

    return plant


def writes_nothing(launch, tensors):
    pass


def loses_a_token(launch, tensors):
    spoilt = tensors[1].clone()
    spoilt[:, -1] = 0
    launch(tensors[0], spoilt, *tensors[2:])


def fails_to_launch(launch, tensors):
    raise RuntimeError("too many resources requested for launch")


def only_warning(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    (warning,) = [warning for warning in caught if warning.category is dispatch.FallbackWarning]
    return str(warning.message)


@pytest.mark.parametrize("fault", [writes_nothing, loses_a_token, fails_to_launch])
@pytest.mark.parametrize("name", ["portable_forward", "portable_dq", "portable_backward"])
@pytest.mark.not_on_turing
def test_a_planted_fault_gives_the_right_result_and_one_warning(plant, monkeypatch, name, fault):
    monkeypatch.setattr(backends, "BACKENDS", {"triton": backends.BACKENDS["triton"]})
    monkeypatch.setattr(backends, "BACKWARD", {"triton": backends.BACKWARD["triton"]})
    plant(name, fault)
    assert "set aside" in only_warning(lambda: [check(AUTO.case(queries=queries)) for queries in (30, 40)])
    assert dispatch.backends_used() == {"chunked"} and dispatch.failures()


@pytest.mark.parametrize(
    ("name", "dim", "learned"),
    [
        ("negated_deltas", 16, False),
        ("wide_scores", 136, False),
        ("wide_products", 136, False),
        ("bias_gradient", 16, True),
        *[("combine_splits", 16, False)] * ON_GPU,
    ],
)
@pytest.mark.not_on_turing
def test_the_check_covers_every_kernel_of_the_backward_pass(plant, name, dim, learned):
    plant(name, writes_nothing)
    target = Target("triton", torch.float16)
    bias = target.random(9, 9).requires_grad_() if learned else None
    case = target.case(queries=9, keys=9, dim=dim)
    with pytest.raises(dispatch.BackendRefused, match="self-check"):
        case.attend(case.q.requires_grad_(), case.k, case.v, bias)


def test_the_last_check_leaves_no_answer_for_a_kernel_that_writes_nothing(plant, monkeypatch):
    case = Target("triton", torch.float16).case(grads=())
    written = []
    plant("forward", lambda launch, tensors: written.append(tensors[3]) or launch(*tensors))
    run(case)
    dispatch.forget()
    plant("forward", lambda launch, tensors: tensors[3].copy_(written[0]))
    with pytest.raises(dispatch.BackendRefused, match="self-check"):
        case.attend(case.q, case.k, case.v)


@pytest.mark.hopper
@pytest.mark.parametrize("fault", [writes_nothing, loses_a_token, fails_to_launch])
@pytest.mark.parametrize("name", ["hopper_forward", "hopper_backward", "finish_dq"])
def test_the_portable_kernels_take_over_from_the_hopper_ones(plant, name, fault):
    plant(name, fault)
    warning = only_warning(lambda: check(AUTO.case()))
    assert "the hopper kernel" in warning and "set aside" in warning
    assert dispatch.backends_used() == {"triton"}


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("Failed to find C compiler. Please specify via CC environment variable."), "Install gcc"),
        (PermissionError(13, "Permission denied", "/cache"), "TRITON_CACHE_DIR"),
        (AssertionError("an internal error"), "attnproc doctor"),
    ],
)
def test_a_triton_that_cannot_run_gives_one_warning_with_the_cure(monkeypatch, error, advice):
    def fail(*_):
        raise error

    monkeypatch.setattr(Variant, "shared_memory", fail)
    assert advice in only_warning(lambda: [check(AUTO.case(dim=dim)) for dim in (16, 32)])


def test_running_out_of_memory_is_an_error_and_no_verdict(plant):
    errors = [torch.OutOfMemoryError("no room")]

    def once(launch, tensors):
        if errors:
            raise errors.pop()
        launch(*tensors)

    plant("forward", once)
    case = AUTO.case(grads=())
    with pytest.raises(torch.OutOfMemoryError):
        run(case)
    check(case)
    assert "chunked" not in dispatch.backends_used()


def test_the_check_leaves_the_generators_alone():
    def states():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if ON_GPU else ())]

    case = AUTO.case()
    before = states()
    run(case)
    assert all(map(torch.equal, before, states())) and "chunked" not in dispatch.backends_used()


def test_the_check_is_not_disturbed_by_the_callers_modes():
    case = AUTO.case()
    with torch.inference_mode(), torch.autocast(case.q.device.type, torch.float16), torch.device("meta"):
        assert attnproc.explain(case.q, case.k, case.v).backend != "chunked"


def test_threads_share_one_check_and_keep_their_own_results(monkeypatch):
    checks = []
    stock = probe.check
    monkeypatch.setattr(probe, "check", lambda *arguments: checks.append(stock(*arguments)))
    cases = [AUTO.case(queries=20) for _ in range(64 if ON_GPU else 4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, cases))
    assert len(checks) == 1
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, run(case))


def test_under_torch_compile_the_check_runs_inside_the_operator(plant):
    plant("forward", loses_a_token)
    case = AUTO.case()
    compiled = torch.compile(case.attend, fullgraph=True, backend="aot_eager")
    assert "self-check" in only_warning(lambda: check(case, run(case, compiled)))


@pytest.mark.gpu
def test_capture_as_the_first_call_falls_back_and_says_to_warm_up():
    case, graph, outputs = AUTO.case(grads=()), torch.cuda.CUDAGraph(), {}
    case.q.float() @ case.q.float().mT  # cuBLAS cannot start up during a capture either

    def capture():
        with torch.cuda.graph(graph):
            outputs["out"] = case.attend(case.q, case.k, case.v)

    assert "Warm up" in only_warning(capture)
    case.q.normal_()
    graph.replay()
    check(case, outputs)
    assert dispatch.backends_used() == {"chunked"}
    check(case)
    assert len(dispatch.backends_used()) == 2
