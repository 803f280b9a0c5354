"""Which calls run exactly, what `explain` says of them, and that a tolerance survives every way to the operator."""

import pytest
import torch

import attnproc
from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.tolerance import choice
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards


def reasons(backend="hopper", tolerance=0.05, queries=2**15, keys=None, dim=128, v_dim=None, **options):
    shapes = (torch.Size([1, tokens, 12, dim]) for tokens in (queries, keys or queries))
    call = Call(Problem(torch.bfloat16, dim, v_dim or dim, **options), torch.device("cpu"), *shapes)
    return "; ".join(choice.refusals(call, backend, tolerance))


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"tolerance": 0.01},
        {"mask_dtype": torch.bool},
        {"dim": 64},
        {"backend": "mma", "queries": 4608},
        {"queries": 17550, "keys": 17776},
    ],
    ids=str,
)
def test_these_can_gain(call):
    assert not reasons(**call)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"tolerance": 0.0099}, "below 0.01"),
        ({"training": True}, "needs a gradient"),
        ({"causal": True}, "no mask but"),
        ({"mask_dtype": torch.float32, "prescaled": True}, "no mask but"),
        ({"mask_dtype": torch.bool, "mask_by_query": True}, "no mask but"),
        ({"dim": 80}, "head dim of 64 or 128"),
        ({"v_dim": 64}, "head dim of 64 or 128"),
        ({"queries": 4608}, "too short"),
        ({"keys": 512}, "too short"),
        ({"backend": "mma", "queries": 1024}, "too short"),
        ({"keys": 2**17}, "memory"),
        ({"backend": "triton"}, '"triton" serves this call'),
    ],
    ids=str,
)
def test_these_cannot(call, reason):
    assert reason in reasons(**call)


def test_turing_cannot(monkeypatch):
    monkeypatch.setattr(cards, "architecture", lambda device: 75)
    assert "Turing" in reasons("mma")


@pytest.mark.filterwarnings("error::attnproc.dispatch.FallbackWarning")
@pytest.mark.parametrize("backend", ["auto", "fastest", "chunked"])
def test_a_call_that_cannot_gain_gives_the_exact_bits_and_says_why(backend, device):
    q, k, v = torch.randn(3, 1, 200, 2, 64, device=device, dtype=torch.float16)
    exact = attnproc.attention(q, k, v, backend=backend)
    assert attnproc.attention(q, k, v, backend=backend, tolerance=0.5).equal(exact)
    explanation = attnproc.explain(q, k, v, backend=backend, tolerance=0.5)
    assert explanation.tolerance is None
    assert "exact, with no use of the tolerance: the call is too short to gain" in str(explanation)
    assert "tolerance" not in str(attnproc.explain(q, k, v, backend=backend))


def test_an_empty_call_takes_a_tolerance():
    q = torch.zeros(0, 2**15, 2, 64)
    assert attnproc.attention(q, q, q, tolerance=0.05).shape == q.shape


class Attend(torch.nn.Module):
    def forward(self, x):
        return attnproc.attention(x, x, x, tolerance=0.05)


WAYS = {
    "eager": lambda x: Attend()(x),
    "sdpa": lambda x: attnproc.scaled_dot_product_attention(x, x, x, tolerance=0.05),
    "compiled": lambda x: torch.compile(Attend(), fullgraph=True, backend="aot_eager")(x),
    "exported": lambda x: torch.export.export(Attend(), (x,)).module()(x),
    "vmap": lambda x: torch.vmap(Attend())(x[None]),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_tolerance_arrives(way, tolerances):
    WAYS[way](torch.randn(1, 4, 4, 8))
    assert tolerances == [0.05]


@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_needs_a_gradient_is_exact(way, tolerances):
    x = torch.randn(1, 4, 4, 8, requires_grad=True)
    WAYS[way](x).sum().backward()
    assert set(tolerances) == {0} and x.grad.isfinite().all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_follows_its_argument(dynamic, tolerances):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=dynamic)
    def attend(x, tolerance):
        return attnproc.attention(x, x, x, tolerance=tolerance)

    for tolerance in 0.05, 0, 0.1:
        attend(torch.randn(1, 4, 4, 8), tolerance)
    assert tolerances == [0.05, 0, 0.1]


def test_func_grad_is_exact(tolerances):
    torch.func.grad(lambda x: Attend()(x).sum())(torch.randn(1, 4, 4, 8))
    assert set(tolerances) == {0}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_trace_is_exact(tolerances):
    x = torch.randn(1, 4, 4, 8)
    torch.jit.trace(Attend(), x, check_trace=False)(x)
    assert set(tolerances) == {0}
