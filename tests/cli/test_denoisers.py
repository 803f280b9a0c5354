import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnproc.cli.bench import timing as rounds
from attnproc.cli.bench.timing import Stopwatch
from benchmarks.denoisers import kinds, timing
from benchmarks.denoisers.__main__ import main
from benchmarks.denoisers.kinds import Kind
from benchmarks.denoisers.masks import Mask
from benchmarks.denoisers.recorder import Recorder
from tests.common import ROOT

CPU = torch.device("cpu")
CALLS = ROOT / "benchmarks/denoiser-calls.json"
PLACES = torch.arange(30)
REAL = (PLACES < 5) | (PLACES >= 12)
MASKS = {
    "padding": torch.where(REAL, 0, -torch.inf).repeat(2, 3, 1, 1),
    "padded-pairs": (REAL[:, None] & REAL).bfloat16()[None, None],
    "segments": (REAL[:, None] == REAL).expand(2, 3, 30, 30),
    "causal": ((PLACES[:, None] >= PLACES) & REAL)[None, None],
    "window": ((PLACES[:, None] - PLACES).abs() <= 4)[None, None],
}


@pytest.mark.parametrize("pattern", MASKS)
def test_a_saved_kind_gives_back_its_mask(pattern):
    x, mask = torch.empty(2, 3, 30, 8), MASKS[pattern]
    kind = Kind.of(x, x, x, mask, False)
    assert Kind.from_json(json.loads(json.dumps(kind.as_json(), allow_nan=False))) == kind
    stand_in = kind.draw(CPU).mask
    assert kind.mask.pattern == pattern and Mask.of(stand_in) == kind.mask
    torch.testing.assert_close(stand_in, mask, rtol=0, atol=0)


def test_masks_keep_their_values_beside_activations_that_have_none():
    x = torch.empty(1, 2, 30, 8, device="meta")
    with Recorder() as recorder:
        mask = torch.cat([torch.ones(10, dtype=torch.bool, device=x.device), REAL[:20].to(x.device)])
        scaled_dot_product_attention(x, x, x * torch.ones(8), mask)
        scaled_dot_product_attention(x, x[:, :, mask], x[:, :, : mask.sum()], is_causal=True)
    masked, cut = recorder.calls
    assert masked.mask == Mask("bool", (1, 1, 1, 30), "k", "padding", ((15, 22),))
    assert cut == Kind(1, 2, 2, 30, 23, 8, 8, "float32", causal=True)


def test_the_committed_calls_are_what_recording_gives(tmp_path):
    saved = json.loads(CALLS.read_bytes())
    if pytest.importorskip("diffusers").__version__ != saved["diffusers"]:
        pytest.skip("the calls were recorded with another release of diffusers")
    assert main(["record", str(tmp_path / "calls.json"), "--only", "PRX", "UNet1D"]) == 0
    ((kind, models),) = kinds.read_calls(tmp_path / "calls.json").items()
    committed = kinds.read_calls(CALLS)
    assert (kind.queries, kind.keys, kind.mask.padding) == (1024, 1280, ((40, 256),)) and committed[kind] == models
    assert [*json.loads((tmp_path / "calls.json").read_bytes())["left_out"]] == ["UNet1DModel"]

    from benchmarks.denoisers.recording import exported_denoisers

    assert {name for models in committed.values() for name in models} | {*saved["left_out"]} == {*exported_denoisers()}


def test_only_huge_calls_are_cut_and_they_still_fill_a_card():
    calls = kinds.read_calls(CALLS)
    cut = {kind: timing.affordable(kind) for kind in calls if timing.affordable(kind) != kind}
    assert cut
    for kind, timed in cut.items():
        assert kind.flops > timing.MOST_FLOPS and timed.batch * timed.heads * timed.queries >= timing.FEWEST_QUERIES
        assert timed.heads * kind.kv_heads == kind.heads * timed.kv_heads
        assert replace(timed, batch=kind.batch, heads=kind.heads, kv_heads=kind.kv_heads) == kind
    dealt = [kind for share in timing.shares(calls, 16) for kind in share]
    assert len(dealt) == len(calls) and set(dealt) == set(calls)


def test_timing_survives_a_lack_of_memory_and_a_dead_process(tmp_path, monkeypatch):
    plain = Kind(2, 4, 2, 30, 30, 8, 8, "float32")
    too_large, fatal = replace(plain, batch=1, keys=31), replace(plain, batch=1, keys=32)
    biased = replace(plain, queries=60, mask=Mask("float32", (2, 4, 1, 30), "bhk"))
    draw, measure = Kind.draw, timing.measure

    def draw_unless_too_large(kind, device):
        if kind == too_large:
            raise torch.OutOfMemoryError("no room")
        return draw(kind, device)

    def measure_unless_fatal(kind, watch):
        if kind == fatal:
            raise RuntimeError("illegal memory access")
        return measure(kind, watch)

    monkeypatch.setattr(Kind, "draw", draw_unless_too_large)
    monkeypatch.setattr(timing, "measure", measure_unless_fatal)
    monkeypatch.setattr(timing, "ProcessPoolExecutor", lambda workers, context: ThreadPoolExecutor(workers))
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(timing, "MOST_FLOPS", biased.flops // 2)
    monkeypatch.setattr(timing, "FEWEST_QUERIES", 1)
    monkeypatch.setattr(rounds, "ROUNDS", 3)
    calls = {kind: {"Model": 1} for kind in (too_large, fatal, plain, biased)}
    assert timing.time_all(calls, Stopwatch(CPU, 1e-6), 1, tmp_path / "times.json") == 1
    records = json.loads((tmp_path / "times.json").read_bytes())["kinds"]
    assert [record.get("failed") for record in records] == [
        *("OutOfMemoryError: no room", "RuntimeError: illegal memory access", None, None)
    ]
    assert [record.get("timed_as") for record in records[2:]] == [None, {"batch": 1, "heads": 4}]
    assert all(record["speedup"] > 0 and record["ours"]["error"] < 1e-5 for record in records[2:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.json", "out.json"], "No such file"),
        ([str(ROOT / "benchmarks/cpu.json"), "out.json"], "not a file of recorded calls"),
        ([str(CALLS), "out.json", "--only", "Nothing"], "no denoiser's name begins with 'Nothing'"),
    ],
)
def test_bad_arguments_are_named(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["time", *arguments])
    assert cause in capsys.readouterr().err
