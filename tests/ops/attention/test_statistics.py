"""Every backward pass is right on the statistics of every forward pass."""

import itertools
import math

import pytest
import torch

from attnproc.ops.attention import backends, probe, reference, statistics, torch_kernels
from attnproc.ops.attention.arguments import Call, Options
from attnproc.ops.attention.binding import Binding
from attnproc.runtime import choosing
from attnproc.runtime.choosing import Choice
from attnproc_kernels.attention.mma.tuning import TABLES
from attnproc_kernels.attention.problem import BASE_TWO_SCALE, LOG2_E, Problem, score_unit
from tests.conftest import ARCHITECTURE
from tests.reference import DEVICE, ON_GPU, Target, check, out_of_scope

QUERIES, KEYS = (411, 334) if ON_GPU else (19, 34)
# Hopper's fixed_max softmax leaves row_ref this many octaves from a row's maximum.
FAR = 180


def coins(*shape):
    return (torch.rand(shape) < 0.7).to(DEVICE)


CALLS = {
    "plain": lambda target: {},
    "few keys": lambda target: {"keys": 77 if ON_GPU else 3},
    "wide": lambda target: {"dim": 192 if ON_GPU else 136},
    "causal": lambda target: {"keys": QUERIES, "causal": True},
    "negative scale": lambda target: {"scale": -0.2},
    "no scale": lambda target: {"scale": 0.0},
    "base two": lambda target: {"scale": BASE_TWO_SCALE},
    "a blind sample": lambda target: {
        "mask": coins(2, 1, 1, KEYS) & (torch.arange(2) == 0).view(2, 1, 1, 1).to(DEVICE)
    },
    "blind queries": lambda target: {"mask": coins(1, 1, QUERIES, KEYS) & coins(QUERIES, 1)},
    "a bias": lambda target: {"mask": target.random(1, 1, QUERIES, KEYS).where(coins(QUERIES, 1), -math.inf)},
}


def new_case(dtype, call):
    target = Target("auto", dtype)
    options = {"queries": QUERIES, "keys": KEYS, "scale": 0.125} | CALLS[call](target)
    case = target.case(2 if ON_GPU or call == "a blind sample" else 1, heads=2 if ON_GPU else 1, kv_heads=1, **options)
    return case.but(q=case.q / 4) if call == "base two" else case


def bindings(case):
    """Every backend that takes the case, by name."""
    inputs = case.q, case.k, case.v, case.mask
    problem = Problem.of(case.q, case.v, case.mask, case.causal, case.scale, True)
    call, found = Call(problem, case.q.device, case.q.shape, case.v.shape), {"chunked": None}
    for backend in backends._automatic(call):
        if not [*backend.refusals(call)]:
            variant = backend.variant(call)
            is_mixed = variant != backends.BACKENDS[backend.name].variant(call)
            found[f"{backend.name}{', mixed' * is_mixed}"] = backend.kernels(*variant)
    for backend in torch_kernels.backends(call.device):
        if kernels := choosing.first_able([backend], call, probe.check_at_size).kernels:
            found[backend.name] = kernels

    ours = ["hopper"] * (ARCHITECTURE == 90) + ["mma"] * (ARCHITECTURE in TABLES) + ["triton"] * (ARCHITECTURE != 75)
    ours = ["triton"] if case.q.dtype == torch.float32 else ours
    assert {name for name in ours if not out_of_scope(case.but(backend=name))} <= found.keys()
    assert problem.biased or ("torch efficient" if ON_GPU else "torch flash") in found
    options = Options(case.causal, case.scale, training=True)
    return {name: Binding(Choice(None, kernels), *inputs, options) for name, kernels in found.items()}


def forward(bound, case):
    inputs = case.q, case.k, case.v, case.mask
    if bound.forward:
        return bound.forward(*inputs)
    return reference.forward(*inputs, None, bound.options)


def backward(bound, case, out, stats):
    return bound.backward(case.d_out, case.q, case.k, case.v, case.mask, out, stats, None)[:3]


def wrong(case, out, gradients):
    try:
        check(case, {"out": out} | dict(zip(("dq", "dk", "dv"), gradients, strict=True)))
    except AssertionError as error:
        return str(error).splitlines()[0]


def with_far_references(stats, unit):
    octaves = FAR * (2 * torch.rand_like(stats[0]) - 1).where(stats[1].isfinite(), 0)
    return torch.stack([stats[0] + octaves / (unit * LOG2_E), stats[1] - octaves])


@pytest.mark.parametrize(
    ("call", "dtype"),
    [(call, torch.float16) for call in CALLS] + [(call, torch.bfloat16) for call in ("plain", "base two")],
    ids=str,
)
def test_all_pairs(call, dtype):
    case = new_case(dtype, call)
    served = bindings(case)
    passes = {name: forward(bound, case) for name, bound in served.items()}
    out, stats = passes["chunked"]
    passes["far references"] = out, with_far_references(stats, score_unit(case.scale, case.mask))
    faults = {
        (first, second): wrong(case, passes[first][0], backward(served[second], case, *passes[first]))
        for first, second in itertools.product(passes, served)
    }
    assert {pair: fault for pair, fault in faults.items() if fault} == {}


@pytest.mark.parametrize(
    ("call", "dtype"),
    [("plain", torch.float16), ("base two", torch.bfloat16)]
    + [("wide", torch.float16), ("plain", torch.float32)] * (ON_GPU and ARCHITECTURE != 75),
    ids=str,
)
def test_all_pairs_on_statistics_that_a_ring_has_merged(call, dtype):
    case = new_case(dtype, call)
    halves = [
        case.but(k=k.contiguous(), v=v.contiguous())
        for k, v in zip(case.k.chunk(2, 1), case.v.chunk(2, 1), strict=True)
    ]
    served, faults = bindings(halves[0]), {}
    for first, second in itertools.product(served, repeat=2):
        outs, stats = zip(*(forward(served[first], half) for half in halves), strict=True)
        lses = torch.stack([statistics.to_lse(each, case.scale) for each in stats])
        out = (torch.stack(outs) * lses.softmax(0).mT[..., None]).sum(0).to(dtype).contiguous()
        merged = statistics.from_lse(lses.logsumexp(0), case.scale)
        dqs, dks, dvs = zip(*(backward(served[second], half, out, merged) for half in halves), strict=True)
        faults[first, second] = wrong(case, out, (sum(dqs), torch.cat(dks, 1), torch.cat(dvs, 1)))
    assert {pair: fault for pair, fault in faults.items() if fault} == {}


@pytest.mark.parametrize("unit", [1.0, 40**-0.5, BASE_TWO_SCALE, 1e4, 1e-38])
def test_an_lse_comes_back_to_the_last_bit(unit):
    """Beside a score of a billion, that bit is a factor of e⁶⁴ in a weight."""
    lse = torch.randn(1001, device=DEVICE) * torch.logspace(-2, 9, 1001, device=DEVICE)
    restored = statistics.to_lse(statistics.from_lse(lse, unit), unit)
    torch.testing.assert_close(restored, lse, atol=0, rtol=0 if unit > 1e-20 else 2**-22)
