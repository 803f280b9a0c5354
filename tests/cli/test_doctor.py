import json
import re
from dataclasses import replace

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc.cli import doctor, main
from tests.cli.conftest import beside_stock


@pytest.fixture(autouse=True)
def no_earlier_verdicts():
    dispatch.forget()


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(doctor, "CHECKED_SHAPES", ("sdxl-cross", "sd15-self-d160"))
    for name in "CHECKED_MODELS", "TIMED_ON_A_GPU", "TIMED_ELSEWHERE":
        monkeypatch.setattr(doctor, name, ())


@beside_stock
def test_a_healthy_machine_passes_with_a_short_report(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "TIMED_ELSEWHERE", ("sd15-self-d160",))  # the quickest to time
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 45 and f"torch {torch.__version__}" in lines[1]
    assert "chunked  available" in lines
    assert [line.split()[0] for line in lines if line.endswith("  ok")] == [
        *doctor.CHECKED_SHAPES,
        *doctor.CHECKED_MODELS,
    ]
    speed = r" +\d+\.\d\dx \w+(, float16 accumulation)?"
    speeds = [line for line in lines if re.search(f"(forward|both passes){speed * 2}", line)]
    assert len(speeds) == (4 if torch.cuda.is_available() else 2)
    assert all(line.endswith("torch (not ours)") for line in speeds if "torch" in line)
    assert lines[-2].startswith(f"backend on {doctor.best_device().type}")


@pytest.mark.gpu
def test_small_gradients_in_float16_are_not_called_wrong(brief, monkeypatch):
    monkeypatch.setattr(doctor, "CHECKED_MODELS", ("flux", "flux2"))
    assert main(["doctor", "--dtype", "fp16"]) == 0


def test_json_gives_each_backends_reasons(brief, capsys):
    assert main(["doctor", "--json", "--dtype", "fp32"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "needs float16 or bfloat16, not torch.float32" in report["refusals"]["hopper"]
    assert report["refusals"]["chunked"] == []
    assert 0 < report["attention"][0]["gradient_error"] < 1e-5


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_rounding_is_not_taken_for_a_fault(brief, monkeypatch, dtype):
    monkeypatch.setattr(doctor, "CHECKED_MODELS", ("cogvideox",))
    assert main(["doctor", "--dtype", dtype]) == 0


@pytest.mark.parametrize(("error", "status"), [(4.5e-4, 0), (1.1e-3, 1)])
def test_float16_accumulation_has_room_within_the_limit(brief, monkeypatch, error, status):
    def attention(q, k, v, mask):
        return attnproc.attention(q.float(), k.float(), v.float()) * (1 + error)

    monkeypatch.setattr(doctor, "attention", attention)
    assert main(["doctor", "--dtype", "fp16"]) == status


@beside_stock
def test_the_accumulation_is_named(tiny, brief, monkeypatch, capsys):
    def explain(q, *others, **options):
        accumulation = "float16" if q.shape[-1] == 64 and not q.requires_grad else "float32"
        return replace(attnproc.explain(q, *others, **options), accumulation=accumulation)

    monkeypatch.setattr(doctor, "explain", explain)
    for name in "TIMED_ON_A_GPU", "TIMED_ELSEWHERE":
        monkeypatch.setattr(doctor, name, ("sdxl-cross",))
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[3] for line in lines if line.endswith("  ok")] == ["float16/float32", "float32"]
    assert [line.split()[2] for line in lines if "float16 accumulation" in line] == ["forward"]
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["attention"][0]["accumulation"] == {"inference": "float16", "training": "float32"}
    assert [timing["accumulation"] for timing in report["speed"][0]["timings"]] == ["float16"] * 2 + ["float32"] * 2


def loses_a_key(q, k, v, mask):
    return attnproc.attention(q, k[:, :-1], v[:, :-1])


def gives_k_no_gradient(q, k, v, mask):
    return attnproc.attention(q, k.detach() + 0 * k, v)


def spoils_the_first_head(q, k, v, mask):
    return attnproc.attention(q, k, v) * torch.tensor([[torch.nan], [1]]).to(q)


def crashes(q, k, v, mask):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (loses_a_key, "WRONG"),
        (gives_k_no_gradient, "WRONG"),
        (spoils_the_first_head, "WRONG"),
        (crashes, "CRASHED (RuntimeError: no kernel image)"),
    ],
)
def test_wrong_attention_fails(brief, monkeypatch, capsys, fault, verdict):
    monkeypatch.setattr(doctor, "attention", fault)
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.count(verdict) == 2
    assert main(["doctor", "--json"]) == 1
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["ok"] is False


def test_a_wrong_layer_fails(brief, monkeypatch, capsys):
    def drop_the_norm(model):
        model.transformer_blocks[0].attn1.norm_q.forward = lambda x: x

    monkeypatch.setattr(doctor, "CHECKED_MODELS", ("cogvideox",))
    monkeypatch.setattr(doctor, "patch", drop_the_norm)
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1


def test_a_kernel_that_was_set_aside_fails_though_results_are_right(brief, monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "failures", lambda: ["the triton kernel failed its self-check"])
    assert main(["doctor"]) == 1
    assert "SET ASIDE: the triton kernel failed its self-check" in capsys.readouterr().out
