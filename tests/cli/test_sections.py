"""The sections that `python -m benchmarks` adds, on tiny workloads."""

import contextlib
import json
import runpy
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import attnproc
from attnproc.cli import bench
from attnproc.cli.bench import plan, timing
from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.models import MODELS
from attnproc.cli.shapes import SHAPES, Shape
from benchmarks import profiles, real_inputs, small_wan, tolerance, training_examples
from benchmarks.clips import Clip
from benchmarks.denoisers.masks import Mask
from benchmarks.sections import SECTIONS
from tests.cli.conftest import beside_stock

CPU = torch.device("cpu")
TINY = Shape(1, 2, 70, 70, 16)
TINY_WAN = small_wan.Size(frames=2, pixels=16, layers=1, heads=1, videos=2, training_steps=60, sampling_steps=5)


@pytest.fixture
def measure(monkeypatch):
    """The record of one section, with this workload for its own."""
    monkeypatch.setattr(timing, "ROUNDS", 3)
    monkeypatch.setattr(Clip, "layers", lambda self, device: [torch.randn(3, 1, 70, 1, 16).unbind()] * 2)

    def measure(section, workload, dtype="fp32", device=CPU):
        monkeypatch.setitem(plan.SECTIONS, section, replace(SECTIONS[section], workloads={"tiny": workload}))
        case = Case(section, "tiny", dtype, SECTIONS[section].rivals[0])
        record = bench.measure(case, Stopwatch(device, 1e-6))
        assert "failed" not in record, record["failed"]
        assert "tiny" in row(case, record)
        return json.loads(json.dumps(record, allow_nan=False))

    yield measure
    real_inputs.layers_as_heads.cache_clear()


@beside_stock
def test_the_command_is_bench_with_more_sections(monkeypatch, capsys):
    assert plan.SECTIONS.keys().isdisjoint(SECTIONS)
    for name in SECTIONS:
        monkeypatch.setitem(plan.SECTIONS, name, None)  # So that each is removed again.
    monkeypatch.setattr(sys, "argv", ["benchmarks", "host", *SECTIONS, "--list"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("benchmarks", run_name="__main__")
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"host", *SECTIONS}


@pytest.mark.parametrize(
    ("section", "name"), [("inputs", name) for name in real_inputs.INPUTS] + [("inputs-both", "regions-flux")]
)
def test_every_input_is_timed_and_checked(measure, monkeypatch, section, name):
    monkeypatch.setattr(real_inputs, "REGION_TOKENS", 20)
    shape = replace(real_inputs.INPUTS[name], batch=1, heads=2, queries=70, keys=701 if "sink" in name else 70, dim=16)
    record = measure(section, shape, "bf16")
    assert record["backends"] == ["chunked"] and record["speedup"] > 0
    assert 0 <= record["ours"]["error"] < 2e-2 and record["theirs"]["error"] < 2e-2


def test_the_inputs_are_what_their_names_say():
    inputs = Shape(1, 1, 2500, 2500, 16).draw(CPU, torch.float32)

    def scores(change):
        changed = change(inputs)
        return changed.q[0, :, 0] @ changed.k[0, :, 0].T / 4

    assert real_inputs.regions(inputs).mask[0, 0, [0, 1200, 2499]].sum(1).tolist() == [1200, 2400, 1300]
    assert real_inputs.key_bias(inputs).mask.flatten().nonzero().flatten().tolist() == [*range(60, 300)]
    assert (scores(real_inputs.sink).argmax(1) == 700).all()
    assert (scores(real_inputs.few_rows).std(1) > 10).nonzero().flatten().tolist() == [0, 997, 1994]
    assert scores(real_inputs.offset).max() < -1000


@pytest.mark.not_on_turing
@pytest.mark.parametrize("section", ["portable", "portable-both"])
def test_the_portable_sections_run_on_the_portable_kernels(measure, monkeypatch, device, section):
    pytest.importorskip("triton")
    monkeypatch.setattr(Stopwatch, "compare", lambda *_: timing.summarise([1], [1]))  # The interpreter is slow.
    record = measure(section, replace(TINY, heads=1), "fp16", device)
    assert record["backends"] == ["triton"] and record["ours"]["error"] < 1e-3


@pytest.mark.parametrize("more", [{"kv_heads": 1, "causal": True}, {"change": Mask("bfloat16", (2, 4, 1, 70), "bhk")}])
def test_a_denoisers_call_is_timed_and_checked(measure, more):
    record = measure("denoisers", replace(TINY, **more))
    assert record["speedup"] > 0 and max(record[side]["error"] for side in ("theirs", "ours")) < 1e-5


def test_a_profile_sorts_the_kernels_by_kind(measure, monkeypatch):
    monkeypatch.setitem(SHAPES, "flux-joint", TINY)
    monkeypatch.setattr(profiles, "SECONDS", 1e-6)
    monkeypatch.setattr(profiles, "seconds_by_kernel", lambda *_: {"copy": 1, "hopper_forward": 4, "nvjet_a": 2})
    for name, value in {"clock_rate": 1650, "power_draw": 690_000, "synchronize": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    ours = measure("profile", profiles.CASES["forward-flux-joint"])["ours"]
    assert (ours["megahertz"], ours["watts"]) == (1650, 690) and ours["seconds"] > 0 and ours["spread"] >= 0
    assert ours["kinds"] == {"attention": 4, "prologue": 0, "products": 2, "other": 1}
    assert [*ours["longest"]] == ["hopper_forward", "nvjet_a", "copy"]


@pytest.mark.not_on_turing
def test_each_self_check_is_timed(measure, monkeypatch, device):
    pytest.importorskip("triton")
    monkeypatch.setattr(attnproc, "explain", partial(attnproc.explain, backend="triton"))  # A CPU's "auto" checks none.
    checks = measure("selfcheck", TINY, "fp16", device)["checks"]
    assert ["training" in check["variant"] for check in checks] == [False, True]
    assert all(check["seconds"] > 0 and check["cause"] is None for check in checks)


@pytest.mark.parametrize("workload", [TINY, MODELS["wan"].miniature()], ids=["shape", "model"])
def test_noise_gets_its_tolerance(measure, monkeypatch, tolerances, workload):
    monkeypatch.setattr(tolerance, "seconds_by_kernel", lambda call: {"rank_tiles": 1, "void a<>": 2, "void b<>": 3})
    record = measure("noise", tolerance.Noise(workload, 0.05))
    assert record["speedup"] > 0 and set(tolerances) == {record["tolerance"]} == {0.05}
    assert record.get("kernels") == ({"rank_tiles": 1, "sort": 5} if workload is TINY else None)


def test_a_clip_gets_figures_only_where_its_tolerance_takes_effect(measure, monkeypatch):
    monkeypatch.setattr(tolerance, "_layers", Clip.layers)
    monkeypatch.setattr(tolerance, "seconds_by_kernel", lambda call: {})
    clip = tolerance.CLIPS["astronaut-plain-0.05"]
    assert "takes no effect" in measure("clips", clip)["refused"]

    planned = SimpleNamespace(layers={"": SimpleNamespace(kept=0.25, error=0.04)})
    monkeypatch.setattr(attnproc, "measure", lambda: contextlib.nullcontext(planned))
    monkeypatch.setattr(attnproc, "attention", lambda *qkv, tolerance, exact=attnproc.attention: 1.1 * exact(*qkv))
    record = measure("clips", clip)
    assert (record["kept"], record["estimated_error"], record["heads_over"]) == (0.25, 0.04, record["heads"])
    assert record["mean_error"] == pytest.approx(0.1, abs=1e-5) and record["speedup"] > 0


def test_scenes_move():
    videos = small_wan.scenes(2, TINY_WAN, torch.Generator().manual_seed(0))
    assert videos.shape == (2, 3, 2, 16, 16) and videos.abs().max() <= 1
    assert (videos[:, :, 0] - videos[:, :, 1]).abs().mean() > 0.05


def test_the_small_wan_learns_and_reports_every_run(measure, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    record = measure("video", TINY_WAN)
    assert record["training"]["losses"][-1] < 0.8 * record["training"]["losses"][0]
    other_seed, stock, *ours = record["runs"]
    assert other_seed["mean_psnr"] < 30 and stock["worst_psnr"] > 80
    assert [run["worst_psnr"] for run in ours] == [100] * 7  # So short a call is exact.
    with Image.open(small_wan.PICTURE) as picture:
        assert picture.size == (2 * 2 * 16, 8 * 16)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the example would train on the GPU")
def test_an_example_trains_alike_on_both_sides(measure, monkeypatch):
    monkeypatch.setattr(training_examples, "STEPS", 3)
    monkeypatch.setattr(training_examples, "PAIRS", 3)
    record = measure("examples", training_examples.Example("Tiny", "flux", {}, "--resolution=32 --train_batch_size=1"))
    assert record["speedup"] > 0 and len(record["ours"]["steps"]) == 3 and max(record["gaps"].values()) < 1e-3
