"""Where the tests run: on the GPU if there is one, otherwise on the CPU with Triton's interpreter."""

import dataclasses
import functools
import gc
import importlib.util
import os
from unittest import mock

import pytest
import torch

from attnproc_kernels.attention.mma.tuning import TABLES
from attnproc_kernels.runtime import cards

ARCHITECTURE = cards.architecture(torch.device("cuda")) if torch.cuda.is_available() else None
ON_GEFORCE = torch.cuda.is_available() and cards.is_geforce(torch.device("cuda"))

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it is set before any test module is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "hopper: needs a GPU of compute capability 9.0")
    config.addinivalue_line("markers", "mma: needs a card of the mma kernels, or ATTNPROC_AS_CARD")
    config.addinivalue_line("markers", "geforce: needs a GeForce card from the RTX 30 on, or ATTNPROC_AS_CARD=rtx3090")
    config.addinivalue_line("markers", "not_on_turing: needs bfloat16 or the portable kernels")
    config.addinivalue_line("markers", "tolerant: needs a card on which a tolerance takes effect")
    config.addinivalue_line("markers", "tiling(name): every shape gets this tiling of the Hopper kernels")


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all the objects of the imported libraries."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and ARCHITECTURE != 90:
        pytest.skip("needs a GPU of compute capability 9.0")
    if item.get_closest_marker("mma") and ARCHITECTURE not in TABLES:
        pytest.skip("needs a GPU of compute capability 7.5, 8.x or 12.0, or a newer one and ATTNPROC_AS_CARD")
    if item.get_closest_marker("geforce") and not ON_GEFORCE:
        pytest.skip("needs a GeForce card from the RTX 30 on, or a Hopper card and ATTNPROC_AS_CARD=rtx3090")
    if item.get_closest_marker("tolerant") and ARCHITECTURE not in {90, *TABLES} - {75}:
        pytest.skip("needs a GPU of compute capability 8.x, 9.0 or 12.0")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    asks_for_either = any(x is torch.bfloat16 or getattr(x, "backend", None) == "triton" for x in parameters)
    if ARCHITECTURE == 75 and (asks_for_either or item.get_closest_marker("not_on_turing")):
        pytest.skip("needs bfloat16 or the portable kernels, which Turing lacks")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Turing has neither the portable kernels nor bfloat16, which many tests ask for by name."""
    from attnproc.dispatch import BackendRefused

    try:
        return (yield)
    except BackendRefused as refusal:
        if ARCHITECTURE == 75 and "needs compute capability 8.0 (Ampere)" in str(refusal):
            pytest.skip("needs a GPU of compute capability 8.0")
        raise


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """The interpreter patches `triton.language` at every call of a device function. Once a launch is enough.

    It also repeats each integer operation in 64 bits, for a check of overflow whose answer only its debug mode reads.
    """
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    launch = interpreter.GridExecutor.__call__

    def launch_patching_once(*arguments, **options):
        with mock.patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang)):
            return launch(*arguments, **options)

    builder = interpreter.interpreter_builder
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_patching_once),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def short_calls_in_float16():
    """On a GeForce card the tests' small shapes take the path of long calls. ATTNPROC_AS_CARD=sm86 tests the other."""
    with pytest.MonkeyPatch.context() as patch:
        if ON_GEFORCE:
            patch.setattr("attnproc_kernels.attention.mma.tuning.TOKENS_FOR_FLOAT16", 0)
        yield


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["chunked", "triton"])
def backend(request):
    """Chunked math alone would hide the faults of the fused prologue."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, for this test only. Chunked math sizes a CPU's tiles by it."""
    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def stock_of_the_card():
    from attnproc.cli.common import as_stock_would

    with as_stock_would(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        yield


@pytest.fixture
def no_emulation(monkeypatch):
    """For a test that pretends to be on another machine."""
    monkeypatch.setattr(cards, "emulated", lambda device: None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def tiling(request):
    if marker := request.node.get_closest_marker("tiling"):
        request.getfixturevalue("fresh_dispatch")
        chooser = "attnproc_kernels.attention.hopper.tuning.choose_tiling"
        request.getfixturevalue("monkeypatch").setattr(chooser, lambda *_: marker.args[0])


@pytest.fixture
def fresh_dispatch():
    """No decision, verdict or warning carries into the test, or out of it."""
    from attnproc import dispatch

    dispatch.forget()
    yield
    dispatch.forget()


@pytest.fixture
def tolerances(monkeypatch):
    """The tolerance that each of the program's attention calls may use, as a list that fills."""
    from attnproc.ops.attention import binding
    from attnproc.runtime.isolation import is_checking

    seen, forward = [], binding.forward

    def spy(*arguments):
        if not is_checking():
            seen.append(0 if arguments[-1].training else arguments[-1].settings.tolerance)
        return forward(*arguments)

    monkeypatch.setattr(binding, "forward", spy)
    return seen
