"""The plan's kernels against the reference, at sizes that are small enough for Triton's interpreter."""

import pytest
import torch

from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.tolerance import probe, reference
from attnproc.runtime.selfcheck import Disagreement, compare
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance import probes, variants
from attnproc_kernels.attention.tolerance.routes import EXACT, QUANTISED
from attnproc_kernels.attention.tolerance.rules import Rules
from tests.conftest import ARCHITECTURE
from tests.ops.attention.tolerance import families, scenes

pytestmark = [pytest.mark.filterwarnings("ignore:All-NaN"), *[pytest.mark.tolerant] * torch.cuda.is_available()]
WAYS = {"skipping": (True, False), "both": (True, True), "quantising": (False, True)}
if ARCHITECTURE:  # A card has only some of them.
    WAYS = {name: way for name, way in WAYS.items() if way[1] == (ARCHITECTURE != 90)}
every_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(autouse=True)
def fewer_probes(monkeypatch):
    for table in variants._SKIPPING, variants._ON_MMA:
        monkeypatch.setitem(table, probes.probe_tiles, [variants.Tiles(64, 8, 4, 1)] * 2)


def planned(inputs, mask, device, way, tolerance=0.05, **rules):
    """(the inputs as float16 holds them, out, the plan, the rules)"""
    dim = inputs[0].shape[3]
    problem = Problem(torch.float16, dim, dim, None if mask is None else torch.bool)
    kernels = families.kernels(problem, device, *WAYS[way], Rules(dim, **scenes.QUICK | rules))
    there = (*(x.to(device, torch.float16) for x in inputs), None if mask is None else mask.to(device))
    out, plan = kernels.bind(*there, dim**-0.5, tolerance)(*there)
    return [x.half().float() for x in inputs], out.cpu(), plan, kernels.rules


def assert_follows(inputs, mask, out, plan, rules):
    followed, exact = probe.follow(plan, *inputs, mask, rules.dim**-0.5, rules)
    compare("output", out, followed, torch.float16)
    assert (scenes.errors(out, exact) <= 0.05).all()


@every_way
@pytest.mark.parametrize(("dim", "trap"), [(64, scenes.nothing), (128, scenes.padded_prompt)])
def test_the_kernels_plan_as_the_reference_does(dim, trap, way, device):
    inputs = scenes.scene(1900, dim=dim)
    mask = trap(*inputs)
    inputs, out, plan, rules = planned(inputs, mask, device, way)
    assert_follows(inputs, mask, out, plan, rules)

    (head,), (skips, quantises), levels = reference.heads(*inputs, mask, dim**-0.5, rules), WAYS[way], None
    if skips:
        head.sort()
        _, own = head.attend(head.levels(), 0.05, quantises)
        orders = probe.orders(plan, 0, *inputs[:2])
        for found, expected, outliers in zip(
            orders, (head.query_order, head.key_order), (head.outlier_queries, head.outlier_keys), strict=True
        ):
            assert len(set(found[outliers].tolist()) ^ set(expected[outliers].tolist())) <= 4
        assert plan.chosen.outcome[0, 0, 0].item() == pytest.approx(own.kept, abs=0.1)
        # From here on each step is given the kernels' own result of the step before.
        head.put_in_order(*orders)
        levels = plan.ranking.levels[0].cpu().long()
        assert ((head.levels() - levels).abs() <= 1).all()
    _, expected = head.attend(levels, 0.05, quantises)
    assert plan.chosen.routes.tolist() == [expected.route] != [EXACT]
    assert plan.chosen.outcome.flatten().tolist() == pytest.approx([expected.kept, expected.error], rel=0.05, abs=5e-4)


@pytest.mark.parametrize("way", [*WAYS][:1])
def test_the_audit_finds_the_queries_that_the_probes_miss(way, device):
    inputs = scenes.repeated_tokens(22, 5, frames=4, tokens=256, noise=0.1)
    inputs, out, plan, _ = planned(inputs, None, device, way, tolerance=0.02, max_kept=1.0)
    assert scenes.errors(out, scenes.exact(*inputs)) <= 0.02
    if device.type == "cpu":  # A card's rounding sorts other queries apart, or none.
        assert plan.chosen.cuts == 0 and plan.chosen.routes == EXACT
        assert plan.chosen.outcome.flatten().tolist() == [1, 0]


@pytest.mark.parametrize("way", [way for way in WAYS if way == "quantising"])
def test_quantisation_is_judged_by_every_query_and_key(way, device):
    heads = [scenes.large_queries(factor, tokens=1024, heads=1) for factor in (8, 60)] + [
        scenes.outlier_key(8, 1024, 1)
    ]
    inputs, out, plan, _ = planned([torch.cat(x, 2) for x in zip(*heads, strict=True)], None, device, way)
    error = scenes.errors(out, scenes.exact(*inputs))[0, 0].item()
    assert plan.chosen.routes.tolist() == [QUANTISED, EXACT, EXACT]
    assert error > 0.01 and plan.chosen.outcome[0, 0, 1].item() == pytest.approx(error, rel=0.15)


@pytest.mark.parametrize("way", [*WAYS][:1])
def test_low_variance_outliers_are_sorted_apart(way, device):
    inputs = scenes.scene(1500)
    for x in inputs[:2]:
        x *= torch.logspace(0, -2, 64)  # The last channels hardly vary.
        x[0, [77, 1234], 0, -1] = 1  # Far less than the distance to a centroid.
    query_order, key_order = probe.orders(planned(inputs, None, device, way)[2], 0, *inputs[:2])
    assert {77, 1234} <= set(query_order[:32].tolist()) & set(key_order[-32:].tolist())


@pytest.mark.parametrize("way", [*WAYS][:1])
def test_many_keys_are_kept_or_skipped_in_spans(way, device):
    q, k, v = scenes.scene(4200)
    inputs, out, plan, rules = planned([q[:, :300], k, v], None, device, way, max_spans=32)
    assert plan.ranking.levels.shape == (1, 3, 17) and plan.chosen.outcome[0, 0, 0] < 0.85
    assert_follows(inputs, None, out, plan, rules)


@pytest.mark.parametrize("way", [*WAYS][-2:])
def test_samples_masks_strides_and_grouped_heads(way, device):
    q, k, v = scenes.scene(900, batch=2)
    q = torch.cat([q, 0.7 * q], 2)[:, :260].transpose(1, 2).contiguous().transpose(1, 2)
    mask = scenes.padded_prompt(q, k, v)
    inputs, out, plan, rules = planned([q, k, v], mask, device, way)
    assert (plan.chosen.routes != EXACT).all()
    assert_follows(inputs, mask, out, plan, rules)


@pytest.mark.parametrize("way", [*WAYS][-2:])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_nan_reaches_the_output_as_in_exact_attention(which, way, device):
    inputs = scenes.scene(700)
    inputs[which][0, 301, 0, 7] = torch.nan
    inputs, out, _, _ = planned(inputs, None, device, way)
    assert out.isnan().equal(scenes.exact(*inputs).isnan())


@pytest.mark.parametrize("way", [*WAYS][-2:])
def test_the_self_check_passes_and_can_fail(way, device):
    problem = Problem(torch.float16, 64, 64, torch.bool)
    kernels = families.kernels(problem, device, *WAYS[way], Rules(64, **scenes.QUICK))
    call, bind, results = Call(problem, torch.empty(0, device=device).device, None, None), kernels.bind, []
    kernels.bind = lambda *binding: lambda *inputs: results.append(bind(*binding)(*inputs)) or results[0]
    probe.check(kernels, call)

    kernels.bind = lambda *_: lambda *_: results[0]  # As recycled memory would.
    with pytest.raises(Disagreement, match="output"):
        probe.check(kernels, call)
    results[0][1].chosen.routes.fill_(QUANTISED)
    with pytest.raises(Disagreement, match="plan differs"):
        probe.check(kernels, call)
