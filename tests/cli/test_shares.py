"""`attnproc bench` and `attnproc doctor` on a card that is slowed to a GeForce card's tensor rate."""

import json
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import attnproc
from attnproc.cli import bench, doctor, main
from attnproc.cli.bench import kernels, plan, shares
from attnproc.cli.bench.results import Results
from attnproc.cli.bench.timing import Peak, Stopwatch
from attnproc.dispatch import Explanation
from benchmarks import sections

CPU = torch.device("cpu")
PRODUCT = 2 * 2 * 40 * 50 * 128  # the FLOP of one, in the tiny flux-joint
PEAK = Peak(flops_a_second=PRODUCT * 1000, flops_a_clock=500)  # so a product takes 1 ms
FLUX = ["--only", "flux-joint", "--dtype", "fp32", "--seconds", "0.001"]


@pytest.fixture
def wait(monkeypatch):
    """The clock stands still, but for calls of this."""
    waits = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(waits))
    return waits.append


@pytest.fixture
def slowed(tiny, no_emulation, wait, monkeypatch):
    """The CPU as such a card. Inference takes 1.6 ms, or 1 ms with a tolerance, and training 2.5 and then 10 ms."""

    def attention(q, k, v, **options):
        out = attnproc.attention(q, k, v, **options)
        wait(2.5e-3 if q.requires_grad else 1e-3 if options.get("tolerance") else 1.6e-3)
        if q.requires_grad:
            out.register_hook(lambda _: wait(10e-3))
        return out

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(bench, "ON_ANY_DEVICE", ("forward", "backward"))
    monkeypatch.setattr(kernels, "attention", attention)
    monkeypatch.setattr(doctor, "best_device", lambda: CPU)
    for module in bench, doctor:
        monkeypatch.setattr(module, "cards", SimpleNamespace(is_slowed=lambda device: True))
    for module in shares, doctor:
        monkeypatch.setattr(module, "measure_peak", lambda watch: PEAK)
    for module in kernels, doctor:
        monkeypatch.setattr(module, "explain", lambda *_, **__: Explanation("mma", {}, accumulation="float16"))


def measure(path, *arguments):
    assert main(["bench", *arguments, *FLUX, "--json", str(path)]) == 0
    return [*Results.read(path).records.values()]


def test_each_pass_gets_its_share_and_stock_no_time(slowed, tmp_path, capsys):
    forward, backward = measure(tmp_path / "results.json", "forward", "backward")
    assert forward["shares"] == pytest.approx({"forward": 2 / 1.6})
    assert backward["shares"] == pytest.approx({"forward": 2 / 2.5, "backward": 5 / 10, "both": 7 / 12.5})
    assert backward["ours"]["seconds"] == pytest.approx(12.5e-3)
    for record in forward, backward:
        assert Peak(**record["peak"]) == PEAK and record["accumulation"] == "float16"
        assert "speedup" not in record and set(record["theirs"]) == {"memory", "error", "kernel"}
        assert 0 < record["theirs"]["error"] < 1e-5 and 0 < record["ours"]["error"] < 1e-5
    _, peak, _, header, first, second = capsys.readouterr().out.splitlines()
    assert "500 FLOP a clock" in peak and header.split()[4:7] == ["forward", "backward", "both"]
    assert first.split()[4:8] == ["1.25", "0.0%", "1.6", "ms"] and " float16 " in first
    assert second.split()[4:10] == ["0.80", "0.50", "0.56", "0.0%", "12.5", "ms"]


def test_a_tolerance_counts_two_products(slowed, tmp_path):
    (record,) = measure(tmp_path / "results.json", "--tolerance", "0.05")
    assert record["shares"] == pytest.approx({"forward": 2})


def test_a_backend_that_is_not_slowed_gets_no_share(slowed, monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "explain", attnproc.explain)
    (record,) = measure(tmp_path / "results.json", "forward")
    assert record["refused"] == "the chunked backend serves this call, and is not slowed" and "shares" not in record


@pytest.mark.parametrize(("rate", "passes"), [(460, False), (461, True), (563, True), (564, False)])
def test_the_peak_must_be_within_a_tenth_of_a_geforce_cards(slowed, monkeypatch, tmp_path, capsys, rate, passes):
    monkeypatch.setattr(shares, "measure_peak", lambda watch: PEAK._replace(flops_a_clock=rate))
    if passes:
        assert measure(tmp_path / "results.json", "forward")[0]["peak"]["flops_a_clock"] == rate
        return
    with pytest.raises(SystemExit, match="2"):
        measure(tmp_path / "results.json", "forward", "backward")
    assert f"{rate} FLOP a clock and multiprocessor, and not within 10% of" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_default_is_the_two_sections_of_kernels(slowed, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main(["bench", "--list", "--dtype", "fp16"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"forward", "backward"}


def test_a_full_run_leaves_out_what_has_no_meaning(slowed, monkeypatch, capsys):
    for name, section in sections.SECTIONS.items():
        monkeypatch.setitem(plan.SECTIONS, name, section)
    assert main(["bench", "--full", "--list"]) == 0
    cases = [line.split() for line in capsys.readouterr().out.splitlines()]
    added = {"inputs", "inputs-both", "portable", "portable-both", "denoisers"}
    assert {case[0] for case in cases} == {"forward", "backward", *added} and {case[3] for case in cases} == {"sdpa"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["forward", "step", "fastest"], "are for forward, backward, and not for step, fastest."),
        (["--against", "sdpa", "flash"], "Leave out --against."),
    ],
)
def test_a_comparison_is_refused_with_the_reason(slowed, capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert f"{cause}\n" in (printed := capsys.readouterr().err) and "only attnproc's kernels are slowed" in printed


def test_the_doctor_shows_shares_and_no_ratio(slowed, monkeypatch, capsys):
    for name, value in {"CHECKED_SHAPES": (), "CHECKED_MODELS": (), "TIMED_ELSEWHERE": ("flux-joint",)}.items():
        monkeypatch.setattr(doctor, name, value)
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "share of the slowed float32 peak" in printed and not re.search(r"\d\.\d\dx", printed)
    assert re.findall(r"(\S+) mma, float16 accumulation", printed) == ["1.25", "0.56"]
    assert main(["doctor", "--json"]) == 0
    (speed,) = json.loads(printed := capsys.readouterr().out)["speed"]
    assert [x["share"] for x in speed["timings"]] == pytest.approx([1.25, 0.56]) and "speedup" not in printed

    for module in kernels, doctor:
        monkeypatch.setattr(module, "explain", attnproc.explain)
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("chunked is not slowed") == 2


def test_the_peak_comes_from_the_blocks_cycles_and_the_wall_time(wait, monkeypatch):
    peak = pytest.importorskip("attnproc_kernels.runtime.peak")

    def bind(device, blocks, params):
        def launch(a, b, out, cycles):
            flops = 2 * a.numel() * b.shape[1] * params.steps
            cycles.copy_(flops // torch.tensor([256, 512, 1024]))
            wait(blocks * flops / 3e12)

        return launch

    monkeypatch.setattr(peak, "VARIANT", SimpleNamespace(bind=bind))
    monkeypatch.setattr(peak, "Card", SimpleNamespace(of=lambda device: SimpleNamespace(multiprocessors=3)))
    assert shares.measure_peak(Stopwatch(CPU, 0.01)) == pytest.approx(Peak(3e12, 512))


def test_the_clock_is_read_around_as_many_products_as_are_counted():
    peak = pytest.importorskip("attnproc_kernels.runtime.peak")
    program = (
        "from triton.backends.compiler import GPUTarget; from attnproc_kernels.runtime.peak import VARIANT;"
        "print(VARIANT.compile(GPUTarget('cuda', 86, 32)).asm['ptx'])"
    )
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    ptx = subprocess.run([sys.executable, "-c", program], env=compiling, capture_output=True, text=True, check=True)
    before, timed, after = ptx.stdout.split("%clock64")
    products = timed.count("mma.sync.aligned.m16n8k16.row.col.f32")
    assert products * (2 * 16 * 8 * 16) * peak.VARIANT.warps * peak.STEPS == peak.BLOCK_FLOPS
    assert "mma.sync" not in before + after and not re.search(r"ld\.(global|shared)|ldmatrix", timed)
