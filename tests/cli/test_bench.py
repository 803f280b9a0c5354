import gc
import json
import subprocess
import time
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from attnproc.cli import bench, main
from attnproc.cli.bench import kernels, results, steps, timing
from attnproc.cli.bench.plan import SECTIONS, Case, select
from attnproc.cli.bench.results import Results, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.models import MODELS
from attnproc.cli.shapes import SHAPES, Shape, exact_head, head_error
from attnproc.runtime import autotune
from tests.conftest import ARCHITECTURE

ON_GPU = torch.cuda.is_available()
DTYPE, TOLERANCE = ("fp16" if ARCHITECTURE == 75 else "bf16", 3e-2) if ON_GPU else ("fp32", 1e-5)
QUICK = ["--seconds", "0.001"]


@pytest.fixture
def tiny(monkeypatch):
    for name, shape in SHAPES.items():
        small = replace(shape, heads=2, queries=40, keys=50, padding=shape.padding and range(5, 20))
        monkeypatch.setitem(SHAPES, name, small)
    for name, denoiser in MODELS.items():
        monkeypatch.setitem(MODELS, name, denoiser.miniature())
    monkeypatch.setattr(timing, "ROUNDS", 3)
    monkeypatch.setattr(timing, "BURST", 2)
    # Tracing is what could break. Generating code for it takes a minute, and is torch's business.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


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
    + [("step", name) for name in ("chroma", "auraflow", "pixart", "ltx")]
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


@pytest.mark.parametrize(
    ("names", "full", "measured"), [([], False, False), ([], True, True), (["flux-full"], False, True)]
)
def test_a_large_model_is_measured_only_when_asked_for(names, full, measured):
    cases = select(["step", "compiled", "lora"], names, [], [], full)
    assert sum(case.name == "flux-full" for case in cases) == 3 * measured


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
    for backward in False, True:  # The output, and then dq.
        theirs = kernels._torchs_passes("sdpa", shape, inputs, backward)()
        assert head_error(theirs[:1], exact_head(inputs, backward, shape.causal)[:1]) < 1e-14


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


def test_what_is_asked_of_cuda():
    watch, call = Stopwatch(torch.device("cuda"), 1), mock.Mock()
    names = ("CUDAGraph", "graph", "reset_peak_memory_stats", "memory_stats")
    with mock.patch.multiple(torch.cuda, autospec=True, **dict.fromkeys(names, mock.DEFAULT)) as cuda:
        cuda["memory_stats"].return_value = {"requested_bytes.all.current": 100, "requested_bytes.all.peak": 130}
        assert watch.peak_memory(call) == 30
        assert watch.graphed(call) is cuda["CUDAGraph"].return_value.replay
    cuda["graph"].assert_called_once_with(cuda["CUDAGraph"].return_value)
    assert call.call_count == 2


def test_selection():
    assert select(["forward", "step"], ["flux", "flux-joint"], ["fp16"], ["flash", "flex"], full=False) == [
        Case("forward", "flux-joint", "fp16", "flash"),
        Case("forward", "flux-joint", "fp16", "flex"),
        Case("step", "flux", "fp16", "stock"),
    ]
    assert [case.name for case in select(["step"], ["sd35*", "wan"], [], [], False)] == ["sd35", "sd35-832x1216", "wan"]
    full = select([*SECTIONS], [], [], [], full=True)
    assert {case.section for case in full} == set(SECTIONS) - {"fastest", "fastest-both"}
    uses = [(str(MODELS[case.name].config), case.dtype) for case in full if case.against == "stock"]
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
