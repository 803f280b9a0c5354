"""What `attnproc bench` measures, and how."""

import gc
import json
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch

from attnproc.cli import bench
from attnproc.cli.bench import kernels, results, steps, timing
from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.models import MODELS
from attnproc.cli.shapes import SHAPES, Shape, exact_head, head_error
from tests.conftest import ARCHITECTURE

ON_GPU = torch.cuda.is_available()
DTYPE, TOLERANCE = ("fp16" if ARCHITECTURE == 75 else "bf16", 3e-2) if ON_GPU else ("fp32", 1e-5)


@pytest.fixture
def measure(tiny, device):
    def measure(section, name, against):
        case = Case(section, name, DTYPE, against)
        record = bench.measure(case, Stopwatch(device, 0.001))
        assert "failed" not in record, record["failed"]
        assert name in row(case, record)
        json.dumps(record, allow_nan=False)
        return record

    return measure


@pytest.mark.parametrize("section", ["forward", "backward"])
@pytest.mark.parametrize("name", ["sdxl-cross", "flux-joint-padded"])
def test_kernels_are_timed_and_checked(measure, section, name):
    record = measure(section, name, "sdpa")
    assert record["speedup"] > 0 and record["backends"] and record["spread"] >= 0
    assert record.items() >= results.provenance().items()
    for side in ("theirs", "ours"):
        assert 0 < record[side]["error"] < TOLERANCE
        assert record[side]["memory"] > 0 if ON_GPU else record[side]["memory"] is None


@pytest.mark.parametrize(("against", "name"), [("flash", "sdxl-cross"), ("flex", "flux-joint-padded")])
def test_other_kernels_get_the_same_problem(measure, monkeypatch, against, name):
    # These tests trace FlexAttention without generating its kernel, and its reference code cannot be captured.
    monkeypatch.setattr(Stopwatch, "graphed", lambda self, call: call)
    assert measure("forward", name, against)["theirs"]["error"] < TOLERANCE


def test_a_rival_that_cannot_serve_is_no_failure(measure):
    assert "RuntimeError" in measure("forward", "vae-mid", "cudnn")["refused"]


def test_a_result_that_is_not_finite_gets_no_time(tiny, monkeypatch, device):
    monkeypatch.setattr(kernels, "attention", lambda q, k, v, **_: q * torch.nan)
    record = bench.measure(Case("forward", "sdxl-cross", DTYPE, "sdpa"), Stopwatch(device, 0.001))
    assert "not finite" in record["failed"] and "speedup" not in record


@pytest.mark.parametrize(("section", "against"), [("mask", "unmasked"), ("host", "sdpa")])
def test_mask_cost_and_host_time(measure, section, against):
    record = measure(section, "flux-joint", against)
    assert record["speedup"] == pytest.approx(record["theirs"]["seconds"] / record["ours"]["seconds"])


@pytest.mark.parametrize(
    ("section", "name"),
    [("step", name) for name in ("sd15", "sdxl", "sd35", "flux", "cogvideox", "wan", "qwen-image", "flux2")]
    + [("step", name) for name in ("chroma", "auraflow", "pixart", "ltx", "z-image", "ltx2", "krea2")]
    + [("step", "hunyuan-video-1.5")]
    + [("lora", name) for name in ("sdxl", "flux", "cogvideox")]
    + [("compiled", "cogvideox"), ("compiled", "wan"), ("graphed", "sdxl")],
)
def test_steps_run_patched_and_agree_with_stock(measure, section, name):
    record = measure(section, name, "stock")
    assert record["backends"] and record["speedup"] > 0
    assert record["difference"] < (1e-3 if section == "lora" and not ON_GPU else TOLERANCE)


def test_both_sides_are_captured_warm_and_only_replayed_after(measure, monkeypatch):
    events = []

    def denoise(model, inputs):
        patched = any(type(p).__module__.startswith("attnproc") for p in model.attn_processors.values())
        events.append("ours" if patched else "theirs")
        return torch.ones(1)

    def graphed(watch, call):
        events.append("capture")
        call()
        return lambda: None

    monkeypatch.setattr(steps, "_denoise", denoise)
    monkeypatch.setattr(Stopwatch, "graphed", graphed)
    assert measure("graphed", "sdxl", "stock")["difference"] == 0
    assert set(events[:-4]) == {"theirs", "ours"} and events[-4:] == ["capture", "theirs", "capture", "ours"]


@pytest.mark.slow
def test_first_step_is_timed_in_a_new_process(measure):
    record = measure("cold", "flux", "warm")
    assert record["backends"] and record["ours"]["seconds"] > 0
    assert (record["kernels_compiled"] > 0) == ON_GPU


def test_one_model_serves_every_measurement_and_stays_stock(measure, device):
    def load():
        return steps._load(MODELS["cogvideox"], bench.DTYPES[DTYPE], device)[0]

    before = load()
    measure("lora", "cogvideox", "stock")
    after = load()
    assert all(old is new for old, new in zip(before.parameters(), after.parameters(), strict=True))
    assert {type(p).__module__ for p in after.attn_processors.values()} == {"diffusers.models.attention_processor"}
    assert not after.gradient_checkpointing


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sd15", "sd15-self-d40"),
        ("sdxl", "sdxl-self-4096"),
        ("sd35", "sd3-joint"),
        ("flux", "flux-joint"),
        ("flux-768", "flux-joint-768"),
        ("cogvideox", "cogvideox-5b"),
        ("wan", "wan-1.3b"),
        ("qwen-image", Shape(1, 24, 4224, 4224, 128)),
        ("flux2", Shape(1, 48, 4608, 4608, 128)),
        ("chroma", "flux-joint"),
        ("auraflow", Shape(2, 12, 4360, 4360, 256)),
        ("pixart", "pixart-self-d72"),
        ("ltx", Shape(2, 32, 7392, 7392, 64)),
    ],
)
def test_models_have_their_real_size(monkeypatch, name, shape):
    seen = []
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, **options):
        seen.append(Shape(*query.shape[:3], *key.shape[2:]))
        return sdpa(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    meta = torch.device("meta")
    model = MODELS[name].build(meta, torch.bfloat16)
    assert steps._denoise(model, MODELS[name].inputs(model, meta, torch.bfloat16)).dtype == torch.bfloat16
    assert seen[0] == SHAPES.get(shape, shape)


def test_the_whole_of_flux_is_never_held_in_float32():
    drawn = set()
    with torch.nn.modules.module.register_module_parameter_registration_hook(lambda _, __, x: drawn.add(x.dtype)):
        model = MODELS["flux-full"].build(torch.device("meta"), torch.bfloat16)
    assert drawn == {torch.bfloat16} and torch.get_default_dtype() == torch.float32
    assert len(model.attn_processors) == 57
    assert round(sum(x.nbytes for x in model.parameters()) / 2**30) == 22


def test_the_exact_head_is_torchs_in_float64():
    inputs = Shape(2, 2, 2100, 9, 8, padding=range(2, 4)).draw(torch.device("cpu"), torch.float64)
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    views = [x.transpose(1, 2) for x in leaves]
    out = torch.nn.functional.scaled_dot_product_attention(*views, inputs.mask).transpose(1, 2)
    assert head_error([out], exact_head(inputs, backward=False)) < 1e-14
    dq, dk, dv = torch.autograd.grad(out, leaves, inputs.d_out)
    assert head_error([dq, dk, dv], exact_head(inputs, backward=True)) < 1e-14
    assert head_error([dq, dk * 1.5, dv], exact_head(inputs, backward=True)) == pytest.approx(0.5)
    assert not head_error([dq, dk, dv * torch.nan], exact_head(inputs, backward=True)) < 1


@pytest.mark.parametrize("kind", ["causal", "bool", "bias"])
def test_the_exact_head_takes_grouped_heads_and_any_mask(kind):
    shape = Shape(2, 4, 90, 90, 8, kv_heads=2, v_dim=4, causal=kind == "causal")
    seen = (torch.rand(2, 1, 90, 90) < 0.5) & (torch.arange(90) < 89)[:, None]  # The last query sees no key.
    mask = {"bool": seen, "bias": torch.randn(1, 4, 1, 90, dtype=torch.float64)}.get(kind)
    inputs = shape.draw(torch.device("cpu"), torch.float64)._replace(mask=mask)
    for backward in False, True:
        theirs = kernels.passes(kernels._torchs_kernel("sdpa", shape, inputs), inputs, backward)()
        assert head_error(theirs, exact_head(inputs, backward, shape.causal)) < 1e-14


@pytest.mark.parametrize("host", [False, True])
def test_sides_alternate_and_the_heating_rounds_do_not_count(monkeypatch, host):
    now, turns = [0.0], []

    def side(name, seconds):
        if turns[-1:] != [name]:
            turns.append(name)
        cold = turns.count(name) <= 3  # counting the calls, then two rounds
        now[0] += 0.01 if cold else seconds

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    watch = Stopwatch(torch.device("cpu"), 0.15)
    result = watch.compare(partial(side, "theirs", 0.003), partial(side, "ours", 0.002), host=host)
    assert turns == ["theirs", "ours"] * 8
    assert result["speedup"] == pytest.approx(1.5) and result["ours"]["seconds"] == pytest.approx(0.002)


def test_the_spread_is_the_range_of_the_repeats_over_their_median():
    record = timing.summarise([4, 6, 4], [2, 2, 4])
    assert (record["speedup"], record["spread"]) == (2, 1)
    assert (record["theirs"], record["ours"]) == ({"seconds": 4, "spread": 0.5}, {"seconds": 2, "spread": 1})


def test_what_is_asked_of_cuda():
    watch, call = Stopwatch(torch.device("cuda"), 1), mock.Mock()
    names = ("CUDAGraph", "graph", "reset_peak_memory_stats", "memory_stats")
    with mock.patch.multiple(torch.cuda, autospec=True, **dict.fromkeys(names, mock.DEFAULT)) as cuda:
        cuda["memory_stats"].return_value = {"requested_bytes.all.current": 100, "requested_bytes.all.peak": 130}
        assert watch.peak_memory(call) == 30
        assert watch.graphed(call) is cuda["CUDAGraph"].return_value.replay
    cuda["graph"].assert_called_once_with(cuda["CUDAGraph"].return_value)
    assert call.call_count == 2


def test_garbage_freed_during_a_call_does_not_lower_its_peak(monkeypatch):
    cycle = mock.Mock()
    cycle.itself, garbage = cycle, weakref.ref(cycle)

    def memory_stats():
        held = 1000 if garbage() else 0
        return {"requested_bytes.all.current": held, "requested_bytes.all.peak": held + 64}

    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_stats", memory_stats)
    del cycle
    assert Stopwatch(torch.device("cuda"), 1).peak_memory(gc.collect) == 64


@pytest.mark.parametrize(("section", "name", "against"), [("forward", "sdxl-cross", "sdpa"), ("step", "wan", "stock")])
def test_a_tolerance_reaches_the_calls(section, name, against, tiny, device, tolerances):
    record = bench.measure(Case(section, name, DTYPE, against), Stopwatch(device, 0.001), 0.05)
    assert record["speedup"] > 0 and set(tolerances) == {0.05}
