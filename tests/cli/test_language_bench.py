"""The sections of `attnproc bench` on language models, at tiny sizes."""

import json
from dataclasses import replace

import pytest
import torch

from attnproc.cli import bench
from attnproc.cli.bench import kernels, steps, timing
from attnproc.cli.bench.plan import SECTIONS, Case
from attnproc.cli.bench.results import row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.language_models import LANGUAGE_MODELS
from attnproc.cli.shapes import LANGUAGE_SHAPES, Shape
from attnproc.ops.attention import binding
from tests.cli.conftest import beside_stock
from tests.cli.test_bench import DTYPE, TOLERANCE

pytestmark = beside_stock


@pytest.fixture
def measure(monkeypatch, device):
    for name, shape in LANGUAGE_SHAPES.items():
        sizes = {"batch": 2, "heads": 4, "queries": min(shape.queries, 70), "keys": 70}
        monkeypatch.setitem(LANGUAGE_SHAPES, name, replace(shape, kv_heads=shape.kv_heads and 2, **sizes))
    for name, model in LANGUAGE_MODELS.items():
        monkeypatch.setitem(LANGUAGE_MODELS, name, model.miniature())
    monkeypatch.setattr(timing, "ROUNDS", 3)

    def measure(section, name):
        case = Case(section, name, DTYPE, SECTIONS[section].rivals[0])
        record = bench.measure(case, Stopwatch(device, 1e-6))
        assert name in row(case, record)
        return json.loads(json.dumps(record, allow_nan=False))

    return measure


@pytest.mark.parametrize(
    ("section", "name"), [(each, name) for each in ("lm-forward", "lm-backward") for name in SECTIONS[each].usual]
)
def test_every_call_is_timed_and_checked(measure, section, name):
    record = measure(section, name)
    assert record["speedup"] > 0 and record["backends"]
    assert all(0 < record[side]["error"] < TOLERANCE for side in ("theirs", "ours"))


def test_gradients_of_another_dropout_mask_show_as_error(measure, monkeypatch):
    def attention(*qkv, draw=kernels.attention, **options):
        first, second = (draw(*qkv, **options) for _ in range(2))
        return first.detach() + (second - second.detach())

    monkeypatch.setattr(kernels, "attention", attention)
    assert measure("lm-backward", "dropout")["ours"]["error"] > 0.1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("causal-4096", (4, 2, {"is_causal": True, "enable_gqa": True})),
        ("causal-padded", (4, 4, {"attn_mask": (2, 1, 70, 70)})),
        ("decode-padded", (2, 2, {"attn_mask": (2, 1, 1, 70)})),
        ("dropout", (4, 4, {"dropout_p": 0.1})),
    ],
)
def test_stock_gets_the_arguments_that_transformers_passes(measure, monkeypatch, name, expected):
    seen = []

    def sdpa(q, k, v, stock=kernels.scaled_dot_product_attention, **options):
        shown = {key: getattr(value, "shape", value) for key, value in options.items()}
        seen.append((q.shape[1], k.shape[1], {key: value for key, value in shown.items() if value}))
        return stock(q, k, v, **options)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", sdpa)
    measure("lm-forward", name)
    assert seen and all(call == expected for call in seen)


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 7), (7, 3)])
def test_flops_leave_out_what_causality_hides(queries, keys):
    seen = int(torch.ones(queries, keys).tril().sum())
    assert Shape(1, 1, queries, keys, 8, causal=True).flops(backward=False) == 2 * seen * (8 + 8)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_steps_make_the_calls_that_their_names_say(measure, monkeypatch, name):
    calls = []

    def spy(q, k, *rest, forward=binding.forward):
        calls.append((q.shape[1], k.shape[1], rest[-1].training, rest[-1].dropout_p))
        return forward(q, k, *rest)

    monkeypatch.setattr(binding, "forward", spy)
    record = measure("lm-step", name)
    assert record["speedup"] > 0 and record["difference"] < TOLERANCE
    decoded = [keys for queries, keys, *_ in calls if queries == 1][::2]  # The first of two layers.
    if name == "qwen3-generate":
        assert decoded[-32:] == 2 * [*range(21, 37)]
    elif name == "qwen3-new-lengths":
        assert decoded[-20:] == [*range(decoded[-1] - 19, decoded[-1] + 1)]
    else:
        assert calls[-1] == (20, 20, "train" in name, 0.1 * ("bert" in name))


def test_a_model_that_stays_stock_gets_no_time(measure, monkeypatch):
    monkeypatch.setattr(steps, "patch", lambda *_, **__: None)
    assert "runs stock attention" in measure("lm-step", "t5-xxl")["failed"]
