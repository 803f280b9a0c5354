"""`attnproc bench` as a command: its arguments, the cases that they select, and its file of results."""

import subprocess
from dataclasses import replace

import pytest
import torch

from attnproc.cli import bench, main
from attnproc.cli.bench import results
from attnproc.cli.bench.plan import SECTIONS, Case, select
from attnproc.cli.bench.results import Results
from attnproc.cli.shapes import SHAPES
from attnproc.runtime import autotune
from tests.cli.conftest import beside_stock

pytestmark = beside_stock
QUICK = ["--seconds", "0.001"]


@pytest.mark.parametrize(
    ("names", "full", "measured"), [([], False, False), ([], True, True), (["flux-full"], False, True)]
)
def test_a_large_model_is_measured_only_when_asked_for(names, full, measured):
    cases = select(["step", "compiled", "lora"], names, [], [], full)
    assert sum(case.name == "flux-full" for case in cases) == 3 * measured


def test_a_record_names_its_commit_and_its_kernels(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def provenance(folder, source):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "kernel.py").write_bytes(source)
        monkeypatch.setattr(results.attnproc_kernels, "__path__", [str(tmp_path / folder)])
        return results.provenance.__wrapped__()

    monkeypatch.delenv("ATTNPROC_COMMIT", raising=False)
    git("init")
    git("commit", "--allow-empty", "--no-gpg-sign", "--message=First")
    checkout = provenance("kernels/package", b"x = 1\n")
    assert checkout.pop("commit") == git("rev-parse", "--short", "HEAD")
    assert provenance(".venv/site-packages/package", b"x = 1\r\n") == checkout  # That commit is the user's own.
    monkeypatch.setenv("ATTNPROC_COMMIT", "abc1234")
    edited = provenance("kernels/package", b"x = 2\n")
    assert edited["commit"] == "abc1234" and edited["kernels_digest"] != checkout["kernels_digest"]


def test_selection():
    assert select(["forward", "step"], ["flux", "flux-joint"], ["fp16"], ["flash", "flex"], full=False) == [
        Case("forward", "flux-joint", "fp16", "flash"),
        Case("forward", "flux-joint", "fp16", "flex"),
        Case("step", "flux", "fp16", "stock"),
    ]
    assert [case.name for case in select(["step"], ["sd35*", "wan"], [], [], False)] == ["sd35", "sd35-832x1216", "wan"]
    full = select([*SECTIONS], [], [], [], full=True)
    assert {case.section for case in full} == set(SECTIONS) - {"fastest", "fastest-both"}
    steps = [case for case in full if case.against == "stock"]
    uses = [(str(SECTIONS[case.section].workloads[case.name].config), case.dtype) for case in steps]
    builds = [use for use, previous in zip(uses, [None, *uses], strict=False) if use != previous]
    assert len(builds) == len(set(builds))


@pytest.mark.parametrize("section", ["fastest", "fastest-both"])
def test_torchs_kernel_is_not_shown_as_ours(tiny, monkeypatch, capsys, section):
    def torch_wins(candidates, device):
        return {name: 1.0 if name.startswith("torch") else 2.0 for name in candidates}

    monkeypatch.setattr(autotune, "_benchmark", torch_wins)
    assert main(["bench", section, "--only", "sdxl-cross", "--seconds", "0.001"]) == 0
    assert capsys.readouterr().out.rstrip().endswith("  torch (not ours)")


def run_cpu(path, *more):
    return main(["bench", "cpu", *QUICK, "--json", str(path), *more])


def test_a_later_run_updates_the_file(tiny, tmp_path, capsys):
    path = tmp_path / "new folder" / "résultats.json"
    assert run_cpu(path, "--only", "sdxl-cross", "flux-joint") == 0
    first = Results.read(path)
    assert first.versions["torch"] == torch.__version__
    assert "sdxl-cross" in capsys.readouterr().out

    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert run_cpu(path, "--only", "flux-joint", "vae-mid") == 0
    kept, replaced, added = Results.read(path).records.items()
    assert kept == next(iter(first.records.items()))
    assert replaced[1] != first.records[replaced[0]]
    assert added[0] == Case("cpu", "vae-mid", "fp32", "sdpa")


def test_a_failure_is_recorded_and_the_run_goes_on(tiny, tmp_path, monkeypatch):
    path, names = tmp_path / "results.json", ["--only", "sdxl-cross", "flux-joint"]
    with monkeypatch.context() as broken:
        broken.setitem(SHAPES, "sdxl-cross", replace(SHAPES["sdxl-cross"], batch=-1))
        assert run_cpu(path, *names) == 1
    failed, good = Results.read(path).records.values()
    assert "negative dimension" in failed["failed"] and good["speedup"] > 0

    assert run_cpu(path, *names, "--resume") == 0
    retried, untouched = Results.read(path).records.values()
    assert retried["speedup"] > 0 and untouched == good


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (RuntimeError, 1)])
def test_an_interrupt_or_a_dead_gpu_ends_the_run_and_loses_nothing(tiny, tmp_path, monkeypatch, error, status):
    def fail(*_):
        raise error

    path = tmp_path / "results.json"
    monkeypatch.setattr(bench, "synchronize", fail)
    monkeypatch.setitem(SHAPES, "flux-joint", replace(SHAPES["flux-joint"], batch=-1))
    assert run_cpu(path, "--only", "sdxl-cross", "flux-joint", "vae-mid") == status
    assert [case.name for case in Results.read(path).records] == ["sdxl-cross", "flux-joint"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 1, "hardware": "Another card", "versions": {}, "results": []}', "hardware Another card"),
        ('{"format": 2}', "has format 2"),
        ('{"name": "a package.json"}', "not a file of benchmark results"),
        ("[1]", "not a file of benchmark results"),
        ("notes", "not a file of benchmark results"),
    ],
)
def test_a_file_of_something_else_is_left_alone(tmp_path, capsys, content, cause):
    path = tmp_path / "results.json"
    path.write_text(content)
    with pytest.raises(SystemExit, match="2"):
        run_cpu(path)
    assert cause in capsys.readouterr().err and path.read_text() == content


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["backwards"], "choose from forward, backward"),
        (["step", "--only", "flux-joint"], "choose from sd15, sdxl"),
        (["--seconds", "0"], "above zero"),
        (["--full", "--dtype", "fp16"], "leave out --dtype"),
        (["--resume"], "needs the --json"),
        (["cpu", "--json", "."], "cannot read"),
        (["cpu", "--json", f"{__file__}/results.json"], "cannot write"),
        (["step"], "no CUDA or ROCm GPU"),
    ],
)
def test_bad_arguments_are_named(no_emulation, monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("gpu", "sections"), [(True, {"forward", "backward", "step"}), (False, {"cpu"})])
def test_the_default_suits_the_machine(no_emulation, monkeypatch, capsys, gpu, sections):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert main(["bench", "--list"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == sections


def test_a_tolerance_chooses_the_sections_that_have_one(capsys):
    assert main(["bench", "--list", "--tolerance", "0.05"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"forward", "step"}
    with pytest.raises(SystemExit):
        main(["bench", "lora", "--tolerance", "0.05"])
    assert "not for lora" in capsys.readouterr().err


@pytest.mark.parametrize("typed", ["5", "-0.1", "nan", "0,05", "100%"])
def test_a_tolerance_that_makes_no_sense_is_named(typed, capsys):
    with pytest.raises(SystemExit):
        main(["bench", f"--tolerance={typed}"])
    assert f"such as 0.05 or 5%, not {typed}" in capsys.readouterr().err


@pytest.mark.gpu
def test_no_file_mixes_tolerances(tiny, tmp_path, capsys):
    command = ["bench", "forward", "--only", "sdxl-cross", "--json", str(tmp_path / "results.json"), *QUICK]
    assert main(command) == 0
    with pytest.raises(SystemExit):
        main([*command, "--tolerance", "0.05"])
    assert "tolerance None, now 0.05" in capsys.readouterr().err
