"""What `patch`, its report and `attnproc doctor` tell the owners of machines that we do not have."""

import ctypes
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from diffusers.models.attention_processor import Attention

import attnproc
from attnproc.cli import common, doctor, main
from attnproc.ops.attention import serving
from attnproc.runtime import installation, triton_support
from attnproc.settings import Settings
from attnproc_kernels.runtime import cards
from tests.common import run_python

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
pytestmark = pytest.mark.usefixtures("no_emulation")


def management_library(architectures):
    """NVML's functions, which fill in their last arguments and return a status. A card of None cannot be opened."""

    def fill(*pairs):
        for reference, value in pairs:
            reference._obj.value = value
        return 0

    return SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlShutdown=lambda: 0,
        nvmlDeviceGetCount_v2=lambda count: fill((count, len(architectures))),
        nvmlDeviceGetHandleByIndex_v2=lambda i, card: fill((card, architectures[i])) if architectures[i] else 4,
        nvmlDeviceGetCudaComputeCapability=lambda card, *out: fill(*zip(out, divmod(card.value, 10), strict=True)),
    )


@pytest.fixture
def machine(monkeypatch):
    """Describe NVIDIA cards, and a build of torch for these targets. Starting CUDA fails the test."""
    attnproc.patch(layer())  # Whatever a first patch imports must see the real machine.

    def machine(*architectures, started=True, targets=CUDA_13):
        def capability(device):
            assert started, "CUDA was started"
            return divmod(architectures[getattr(device, "index", device)], 10)

        nvml = SimpleNamespace(CDLL=lambda name: management_library(architectures))
        monkeypatch.setattr(installation, "ctypes", nvml)
        monkeypatch.setattr(installation, "_ask_nvml", installation._ask_nvml.__wrapped__)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: bool(targets))
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(architectures))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
        monkeypatch.setattr(triton_support, "interpreting", lambda: False)
        for name in ("CUDA_VISIBLE_DEVICES", cards.VARIABLE):
            monkeypatch.delenv(name, raising=False)

    return machine


def layer():
    return Attention(16, heads=2, dim_head=8)


def warnings_of_patch(backend="auto"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attnproc.patch(layer(), backend)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("architecture", [100, 103, 110, 121])
def test_patch_warns_on_a_b200_and_its_relatives(machine, architecture, started):
    machine(architecture, architecture, started=started)
    (warning,) = warnings_of_patch()
    assert f"sm{architecture}" in warning and 'backend="fastest"' in warning
    with pytest.warns(UserWarning, match="slower than stock"):
        layer().set_processor(attnproc.EffAttnProcessor())


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("architectures", [(), (70,), (86,), (90,), (120,), (90, 100)], ids=str)
def test_patch_is_quiet_on_other_machines(machine, architectures, started):
    machine(*architectures, started=started)
    assert warnings_of_patch() == []


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("backend", ["fastest", "torch", "triton", "chunked"])
def test_patch_is_quiet_on_a_b200_if_the_user_has_chosen(machine, backend, started):
    machine(100, started=started)
    assert warnings_of_patch(backend) == []


@pytest.mark.parametrize(("name", "value"), [("CUDA_VISIBLE_DEVICES", ""), (cards.VARIABLE, "sm86")])
def test_patch_is_quiet_on_a_b200_that_is_hidden_or_runs_as_another_card(machine, monkeypatch, name, value):
    machine(100, started=False)
    monkeypatch.setenv(name, value)
    assert warnings_of_patch() == []


def test_a_backend_that_the_card_cannot_run_is_warned_of_once_cuda_has_started(machine):
    machine(100)
    (warning,) = warnings_of_patch("hopper")
    assert "this card has 10.0" in warning


def test_a_card_that_cannot_be_opened_is_left_out(machine):
    machine(None, 100, started=False)
    assert installation.architectures() == (100,)


def test_a_machine_with_no_driver_has_no_cards(machine, monkeypatch, tmp_path):
    machine(100, started=False)
    monkeypatch.setattr(installation.ctypes, "CDLL", lambda name: ctypes.CDLL(str(tmp_path / name)))
    assert installation.architectures() == ()


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
def test_a_real_card_is_known_before_cuda_starts():
    code = """
import torch, attnproc
from attnproc.runtime import installation

before = installation.architectures()
assert not torch.cuda.is_initialized()

from diffusers.models.attention_processor import Attention

started = torch.cuda.is_initialized()  # bitsandbytes, for one, starts it when diffusers imports that.
for backend in ("auto", "triton"):
    attnproc.patch(Attention(16, heads=2, dim_head=8), backend)
assert torch.cuda.is_initialized() == started
torch.cuda.init()
print(set(before) >= set(installation.architectures()) > set())
"""
    assert run_python(code).splitlines()[-1] == "True"


@pytest.mark.parametrize(
    ("architecture", "targets", "lacks"),
    [(70, CUDA_13, True), (61, CUDA_13, True), (70, CUDA_12_6, False), (61, CUDA_12_6, False), (89, CUDA_13, False)],
)
def test_the_report_says_if_torch_has_no_kernels_for_the_card(machine, architecture, targets, lacks):
    machine(architecture, targets=targets)
    _, *more = serving.describe(GPU, Settings()).splitlines()
    assert [f"no kernels for this card, which is sm{architecture}" in line for line in more] == [True] * lacks


@pytest.mark.parametrize("architectures", [(), (86,)], ids=str)
def test_the_report_says_if_torch_has_no_cuda_for_the_card(machine, architectures):
    machine(*architectures, started=False, targets=[])
    assert ("has no CUDA" in serving.describe(CPU, Settings())) == bool(architectures)


@pytest.fixture
def without_triton(monkeypatch):
    def without_triton(platform):
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.setattr(triton_support, "absence", triton_support.absence.__wrapped__)
        monkeypatch.setattr(triton_support, "sys", SimpleNamespace(platform=platform))

    return without_triton


@pytest.mark.parametrize(("architecture", "would_help"), [(86, True), (61, False)])
def test_the_report_names_the_triton_for_windows(machine, without_triton, architecture, would_help):
    machine(architecture, targets=CUDA_12_6)
    without_triton("win32")
    description = serving.describe(GPU, Settings())
    assert description.startswith("backend on cuda: chunked")
    assert ("install the `triton-windows`" in description) == would_help


def test_nobody_is_told_to_install_triton_on_macos(without_triton):
    without_triton("darwin")
    assert "install" not in " ".join(triton_support.refusals(torch.device("mps"), torch.float16))


def test_doctor_asks_for_another_torch_and_not_for_a_bug_report(machine, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("not for this card")

    machine(70)
    with monkeypatch.context() as on_the_card:
        on_the_card.setattr(torch.cuda, "is_available", lambda: True)
        on_the_card.setattr(torch.backends.cudnn.m, "version", fail)
        assert common.versions()["cudnn"] == "unusable"
    monkeypatch.setattr(doctor, "best_device", lambda: GPU)
    monkeypatch.setattr(doctor, "hardware", lambda device: "Tesla V100")
    monkeypatch.setattr(doctor, "_refusals", lambda *_: [])
    for check in ("_check_attention", "_check_model", "_time_attention"):
        monkeypatch.setattr(doctor, check, fail)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "has no kernels for this card" in printed and "bug report" not in printed
