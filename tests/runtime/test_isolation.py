"""The self-check neither depends on the state of the process, nor disturbs other threads."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import backends, probe, reference
from attnproc.ops.prologue.function import prologue
from attnproc.runtime import selfcheck
from attnproc.settings import Settings
from tests.ops.prologue.streams import stream
from tests.reference import Target, check

pytestmark = [
    pytest.mark.usefixtures("fresh_dispatch"),
    pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning"),
]
CPU = torch.device("cpu")
PRODUCTS = ("mm", "bmm", "baddbmm_", "addmm")
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


def small(backend="triton", **options):
    return Target(backend, torch.float32).case(**{"queries": 9, "keys": 11, "dim": 16, "grads": ()} | options)


def explain(case):
    return attnproc.explain(case.q.requires_grad_(bool(case.grads)), case.k, case.v, backend=case.backend).backend


class MatrixUnits(TorchDispatchMode):
    """A mock of a CPU with bfloat16 matrix units, which obeys the setting that is in force."""

    products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in PRODUCTS:
            self.products += 1
            if args[0].dtype == torch.float32 and torch.get_float32_matmul_precision() == "medium":
                args = (*args[:-2], *(x.bfloat16().float() for x in args[-2:]))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("grads", [(), ("q",)], ids=["inference", "training"])
def test_a_lower_matmul_precision_does_not_reach_the_reference(grads, monkeypatch, request):
    units, settings = MatrixUnits(), []

    def on_matrix_units(function):
        def run(*arguments):
            settings.append(torch.get_float32_matmul_precision())
            with units:
                return function(*arguments)

        return run

    for name in ("forward", "backward"):
        monkeypatch.setattr(reference, name, on_matrix_units(getattr(reference, name)))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    assert explain(small(grads=grads)) == "triton"
    assert units.products and set(settings) == {"medium"}  # Other threads keep what the user chose.


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        return out / 2 if func in (torch.bmm, torch.matmul) else out


class HalvingLower(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        return out.div_(2) if func.overloadpacket.__name__ in PRODUCTS else out


@pytest.mark.parametrize("mode", [Halving, HalvingLower])
def test_no_mode_reaches_the_reference(mode):
    case = small()
    with mode():
        assert explain(case) == "triton"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_default_dtype_does_not_reach_the_reference(dtype, request):
    case = small()
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    assert explain(case) == "triton"


@pytest.mark.parametrize("error", [FULL_DISK, RuntimeError("ptxas was killed")], ids=["full disk", "killed"])
@pytest.mark.not_on_turing
def test_after_a_passing_error_the_same_call_gets_the_kernel(error, monkeypatch):
    monkeypatch.setattr(backends, "passed_over", lambda backend, call: ())
    case = small("auto")

    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch, pytest.warns(dispatch.FallbackWarning, match="set aside"):
        patch.setattr(probe, "check", fail)
        check(case)
    assert dispatch.backends_used() == {"chunked"} and dispatch.failures()
    check(case)
    assert "triton" in dispatch.backends_used() and not dispatch.failures()


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (FULL_DISK, [0, 2, 4, 8, 16, 32, 64]),
        (RuntimeError("ptxas: No space left on device"), [0, 2, 4, 8, 16, 32, 64]),
        (AttributeError("a change in Triton"), [0, 2]),
        (selfcheck.Disagreement("wrong"), [0]),
    ],
    ids=["full disk", "in words", "fault of the code", "wrong result"],
)
def test_an_error_that_stays_is_tried_ever_less_often(error, attempts, monkeypatch):
    """A call comes each second, and an attempt takes one."""
    clock, tried = [0], []
    monkeypatch.setattr(selfcheck, "monotonic", lambda: clock[0])

    def fail():
        tried.append(clock[0])
        clock[0] += 1
        raise error

    while clock[0] < 100:
        assert selfcheck.vet("variant", "it", CPU, fail, warn=False)
        clock[0] += 1
    assert tried == attempts


def test_a_check_holds_up_only_those_who_need_it(device):
    started, release = threading.Event(), threading.Event()

    def slow_check():
        started.set()
        release.wait()

    def other_work():
        check(small())
        check(small(queries=10))
        return prologue(stream(device), settings=Settings("triton"))

    with ThreadPoolExecutor(2) as pool:
        try:
            checking = pool.submit(selfcheck.vet, "variant", "it", CPU, slow_check, False)
            assert started.wait(60)
            assert pool.submit(other_work).result(120).isfinite().all()
            assert not checking.done() and not dispatch.failures()
        finally:
            release.set()
    assert checking.result() is None


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="only CUDA's capture mode is set")
def test_a_check_leaves_another_threads_capture_whole():
    case, x, graph = small(dim=24), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    x + 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(explain, small(dim=32)).result()  # The thread has used the card before, as a server's has.
        with torch.cuda.graph(graph):
            doubled = x + x
            chosen = pool.submit(explain, case).result()
            out = doubled + 1
    x.fill_(3)
    graph.replay()
    assert chosen == "triton" and not dispatch.failures()
    assert out.tolist() == [7] * 4
    check(case)
