"""`attnproc bench --against fa3 sage`, with small packages of the peers' names in their place."""

import importlib
import sys

import pytest
import torch

from attnproc.cli import bench, main
from attnproc.cli.bench import timing
from attnproc.cli.bench.peers import PEERS
from attnproc.cli.bench.plan import Case, select
from attnproc.cli.bench.results import Results, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.shapes import SHAPES, Shape
from attnproc_kernels.runtime import cards

pytestmark = pytest.mark.usefixtures("no_emulation")

WATCH = Stopwatch(torch.device("cpu"), 0.001)
SOURCES = {
    "fa3": """
from torch.nn.functional import scaled_dot_product_attention

calls = set()

def flash_attn_func(q, k, v, *, deterministic=False):
    calls.add((q.shape, all(x.is_contiguous() for x in (q, k, v)), deterministic))
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
""",
    "sage": """
from torch.nn.functional import scaled_dot_product_attention

calls = set()

def sageattn(q, k, v, *, tensor_layout):
    assert q.shape[-1] <= 128, "head dim too large"
    calls.add((q.shape, all(x.is_contiguous() for x in (q, k, v)), tensor_layout))
    return scaled_dot_product_attention(q, k, v) * 1.04
""",
}


@pytest.fixture(autouse=True)
def tiny_and_without_peers(monkeypatch):
    monkeypatch.setitem(SHAPES, "plain", Shape(1, 2, 40, 50, 16))
    monkeypatch.setitem(SHAPES, "masked", Shape(1, 2, 40, 50, 16, padding=range(5, 20)))
    monkeypatch.setitem(SHAPES, "wide", Shape(1, 2, 40, 50, 256))
    monkeypatch.setattr(timing, "ROUNDS", 3)
    for peer in PEERS.values():
        monkeypatch.setitem(sys.modules, peer.module, None)  # which hides a real one


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(name, source=None):
        peer = PEERS[name]
        (tmp_path / f"{peer.module}.py").write_text(source or SOURCES[name])
        (info := tmp_path / f"{peer.distribution}-1.2.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {peer.distribution}\nVersion: 1.2\n")
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules[peer.module]

    return install


def measure(section, against, name="plain"):
    return bench.measure(Case(section, name, "fp32", against), WATCH)


def calls_of(name):
    return importlib.import_module(PEERS[name].module).calls


@pytest.mark.parametrize(
    ("section", "against", "deterministic"),
    [("forward", "fa3", False), ("backward", "fa3", False), ("backward", "fa3-deterministic", True)],
)
def test_flash_attention_gets_its_layout_and_the_same_problem(install, section, against, deterministic):
    install("fa3")
    record = measure(section, against)
    assert record["speedup"] > 0 and "graphed" not in record
    assert 0 < record["theirs"]["error"] < 1e-5 and record["theirs"]["version"] == "1.2"
    assert calls_of("fa3") == {((1, 40, 2, 16), True, deterministic)}


def test_sage_gets_its_layout_and_no_cuda_graph(install, monkeypatch):
    install("sage")
    monkeypatch.delattr(Stopwatch, "graphed")
    record = measure("forward", "sage")
    assert record["speedup"] > 0 and record["graphed"] is False
    assert record["theirs"]["error"] == pytest.approx(0.04, abs=1e-4) and record["ours"]["error"] < 1e-5
    assert calls_of("sage") == {((1, 2, 40, 16), True, "HND")}


@pytest.mark.parametrize(
    ("section", "against", "name", "cause"),
    [
        ("backward", "sage", "plain", "SageAttention has no backward pass"),
        ("forward", "sage", "masked", "SageAttention takes no mask"),
        ("backward", "fa3", "masked", "FlashAttention-3 takes no mask"),
        ("forward", "sage", "wide", "AssertionError: head dim too large"),
    ],
)
def test_a_row_that_a_peer_cannot_serve_says_why(install, section, against, name, cause):
    install(against)
    record = measure(section, against, name)
    assert row(Case(section, name, "fp32", against), record).endswith(f"refused: {cause}") and "absent" not in record


def test_no_peer_is_set_against_an_older_cards_kernels(monkeypatch):
    monkeypatch.setattr(cards, "emulated", lambda device: cards.GENERATIONS["sm86"])
    assert "not those of sm86" in PEERS["fa3"].refusal(SHAPES["plain"].draw(WATCH.device, torch.float32), False)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import its_extension", "ModuleNotFoundError: No module named 'its_extension'"),
        ("raise OSError('undefined symbol')", "OSError: undefined symbol"),
    ],
)
def test_a_broken_installation_is_told_from_none(install, source, cause):
    install("fa3", source)
    record = measure("forward", "fa3")
    assert record["refused"] == f"FlashAttention-3 does not load ({cause})" and record["absent"]


def test_an_absent_peer_is_named_is_tried_again_and_erases_nothing(install, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(bench, "ON_ANY_DEVICE", ("forward",))
    path = tmp_path / "results.json"

    def run(*more):
        chosen = ["forward", "--only", "plain", "--dtype", "fp32", "--against", "sage"]
        assert main(["bench", *chosen, "--seconds", "0.001", "--json", str(path), *more]) == 0
        (record,) = Results.read(path).records.values()
        return record, "refused: SageAttention is not installed" in capsys.readouterr().out

    record, said_so = run()
    assert record["absent"] and said_so

    install("sage")
    measured, said_so = run("--resume")
    assert measured["speedup"] > 0 and not said_so

    sys.modules["sageattention"] = None
    assert run() == (measured, True)


def test_both_of_flash_attentions_backward_passes_are_measured():
    cases = select(["forward", "backward"], ["plain"], ["bf16"], ["fa3", "sage"], full=False)
    assert [(case.section, case.against) for case in cases] == [
        ("forward", "fa3"),
        ("forward", "sage"),
        ("backward", "fa3"),
        ("backward", "sage"),
        ("backward", "fa3-deterministic"),
    ]
