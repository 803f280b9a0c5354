from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnproc import dispatch
from attnproc.cli.bench import timing
from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import Results
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import UsageError
from attnproc.cli.shapes import Shape
from benchmarks import beside_sdpa, real_inputs
from benchmarks.clips import Clip

CPU = torch.device("cpu")


@pytest.fixture
def tiny(monkeypatch):
    for name, workload in real_inputs.WORKLOADS.items():
        keys = 70 if workload.change is not real_inputs.sink else 701
        shape = replace(workload.shape, batch=1, heads=2, queries=70, keys=keys, dim=16)
        monkeypatch.setitem(real_inputs.WORKLOADS, name, workload._replace(shape=shape))
    monkeypatch.setattr(real_inputs, "REGION_TOKENS", 20)
    monkeypatch.setattr(Clip, "layers", lambda self, device: [torch.randn(3, 1, 70, 1, 16).unbind()] * 2)
    monkeypatch.setattr(timing, "ROUNDS", 3)
    yield
    real_inputs.layers_as_heads.cache_clear()


def test_every_input_is_timed_checked_and_saved(tiny, tmp_path):
    by_default = [name for name, workload in real_inputs.WORKLOADS.items() if workload.backend == "auto"]
    cases = [*real_inputs.select(by_default, False), *real_inputs.select(["regions-flux", "trained-fp16"], True)]
    assert real_inputs.measure_all(cases, Stopwatch(CPU, 1e-6), tmp_path / "results.json") == 0
    records = Results.read(tmp_path / "results.json").records
    assert set(records) == set(cases) and len(records) == 20
    for record in records.values():
        assert record["backends"] == ["chunked"] and record["speedup"] > 0
        assert 0 <= record["ours"]["error"] < 2e-2 and record["theirs"]["error"] < 2e-2


@pytest.mark.not_on_turing
def test_the_portable_rows_run_on_the_portable_kernels(tiny, device, fresh_dispatch):
    pytest.importorskip("triton")
    record = real_inputs.measure(Case("forward", "portable-flux", "fp16", "sdpa"), Stopwatch(device, 1e-6))
    assert record["backends"] == ["triton"] and dispatch.backends_used() == {"triton"}
    assert record["ours"]["error"] < 1e-3


def test_a_failure_is_saved_and_the_run_goes_on(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Clip, "layers", lambda self, device: open(tmp_path / "no-such-model"))  # noqa: SIM115
    cases = list(real_inputs.select(["trained-bf16", "offset-flux"], False))
    assert real_inputs.measure_all(cases, Stopwatch(CPU, 1e-6), tmp_path / "results.json") == 1
    failed, measured = Results.read(tmp_path / "results.json").records.values()
    assert "no-such-model" in failed["failed"] and "speedup" in measured


def test_selection():
    assert list(real_inputs.select(["fp16-f*"], True)) == [
        Case(section, "fp16-flux", "fp16", "sdpa") for section in ("forward", "backward")
    ]
    with pytest.raises(UsageError, match="no input is called 'flux'"):
        list(real_inputs.select(["flux"], False))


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


@pytest.mark.parametrize(("backward", "causal"), [(False, True), (True, False)])
def test_the_exact_rows_are_torchs_in_float64(backward, causal):
    inputs = Shape(2, 4, 90, 90, 8).draw(CPU, torch.float64)
    mask = None if causal else (torch.rand(2, 1, 90, 90) < 0.5) & (torch.arange(90) < 89)[:, None]
    inputs = inputs._replace(k=inputs.k[:, :, :2], v=inputs.v[:, :, :2], mask=mask)
    q = inputs.q.clone().requires_grad_()
    heads_first = (x.transpose(1, 2) for x in (q, inputs.k, inputs.v))
    out = scaled_dot_product_attention(*heads_first, mask, is_causal=causal, enable_gqa=True).transpose(1, 2)
    expected = torch.autograd.grad(out, q, inputs.d_out)[0] if backward else out
    rows = beside_sdpa.sampled_queries(inputs)
    torch.testing.assert_close(beside_sdpa.exact_rows(inputs, rows, backward, causal), expected[:, rows])
