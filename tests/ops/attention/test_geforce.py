"""Who gets float16 accumulation, the self-check of its rounding, and the emulation of a GeForce card."""

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import backends, probe, reference
from attnproc.ops.attention.arguments import Call, Options
from attnproc.runtime.selfcheck import Disagreement
from attnproc_kernels.attention.mma import tuning
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards, slowing
from attnproc_kernels.runtime.launch import Variant
from tests.reference import Target, check

GPU = torch.device("cuda", 0)
BF16 = torch.bfloat16
TOKENS_FOR_FLOAT16 = tuning.TOKENS_FOR_FLOAT16  # before any fixture lowers it


@pytest.fixture
def passes_of(monkeypatch):
    """The first kernels that "auto" would try."""

    def passes_of(problem, queries=4096, keys=4096):
        call = Call(problem, GPU, *(torch.Size([1, length, 8, problem.dim]) for length in (queries, keys)))
        first = next(backend for backend in backends._automatic(call) if not any(backend.refusals(call)))
        return first.accumulation, [part for part in first.variant(call)[2:] if part[0] == "mma"]

    monkeypatch.setattr(tuning, "TOKENS_FOR_FLOAT16", TOKENS_FOR_FLOAT16)
    return passes_of


@pytest.mark.parametrize(
    ("architecture", "name", "as_card", "accumulation"),
    [
        (86, "NVIDIA GeForce RTX 3060 Laptop GPU", "", "float16"),
        (89, "NVIDIA GeForce RTX 4090", "", "float16"),
        (120, "NVIDIA GeForce RTX 5080", "", "float16"),
        (90, "NVIDIA H200", "RTX 3090", "float16"),
        (75, "NVIDIA GeForce RTX 2080 Ti", "", "float32"),
        (80, "NVIDIA A100-SXM4-80GB", "", "float32"),
        (86, "NVIDIA A10", "", "float32"),
        (86, "NVIDIA RTX A6000", "", "float32"),
        (89, "NVIDIA L4", "", "float32"),
        (90, "NVIDIA H200", "sm86", "float32"),
    ],
)
def test_only_cards_that_gain_accumulate_in_float16(pretend, passes_of, architecture, name, as_card, accumulation):
    pretend(architecture, as_card, name)
    assert passes_of(Problem(torch.float16, 64, 64, training=True))[0] == accumulation
    assert cards.is_slowed(GPU) == (as_card == "RTX 3090")


@pytest.mark.parametrize(
    ("problem", "queries", "keys", "expected"),
    [
        (Problem(BF16, 128, 128, training=True), 1024, 1024, ("float16", [("mma", "float16")] * 2)),
        (Problem(BF16, 64, 64, BF16, prescaled=True, training=True), 4096, 4096, ("float16", [("mma", "float16")])),
        (Problem(BF16, 64, 64, BF16, prescaled=True), 4096, 4096, ("float32", [])),
        (Problem(BF16, 64, 64), 1, 4096, ("float32", [("mma",)])),
        (Problem(BF16, 64, 64), 4096, 512, ("float32", [("mma",)])),
        (Problem(BF16, 256, 256), 4096, 4096, ("float32", [("mma",)])),
        (Problem(BF16, 64, 64, causal=True), 4096, 4096, ("float16", [("mma", "float16")])),
        (Problem(torch.float16, 64, 64, causal=True), 4096, 4096, ("float32", [("mma",)])),
        (Problem(torch.float16, 64, 64, causal=True, training=True), 4096, 4096, ("float32", [("mma",)] * 2)),
    ],
    ids=str,
)
def test_only_calls_that_gain_accumulate_in_float16(pretend, passes_of, problem, queries, keys, expected):
    pretend(86, name="NVIDIA GeForce RTX 3090")
    assert passes_of(problem, queries, keys) == expected


class TensorCores:
    """A forward pass that sums 16 keys at a time in float16, with this way of rounding."""

    def __init__(self, rounded):
        self.rounded = rounded

    def bind_forward(self, q, k, v, mask, scale, dropout_p):
        p = (torch.einsum("bqhd,bkd->bqhk", q.float(), k[:, :, 0].float()) * scale).softmax(-1)
        chains = [
            self.rounded(torch.einsum("bqhk,bkd->bqhd", (1024 * some).half().float(), values.float())) / 1024
            for some, values in zip(p.split(16, -1), v[:, :, 0].split(16, 1), strict=True)
        ]
        stats = reference.forward(q, k, v, None, None, Options(False, scale))[1]
        return lambda *_: (sum(chains).half(), stats)


def test_the_self_check_tells_rounding_from_truncation():
    def truncated(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    call = Call(Problem(torch.float16, 64, 64), torch.device("cpu"), *[torch.Size([1, 4096, 8, 64])] * 2)
    probe.check_rounding(TensorCores(lambda x: x.half().float()), call)
    with pytest.raises(Disagreement, match=r"output has more than 1\.5 times the error"):
        probe.check_rounding(TensorCores(truncated), call)


@pytest.mark.geforce
@pytest.mark.parametrize("backend", ["auto", "mma"])
def test_a_card_that_rounds_otherwise_gets_float32_accumulation(monkeypatch, fresh_dispatch, recwarn, backend):
    def bind(self, *arguments, stock=Variant.bind):
        launch = stock(self, *arguments)
        if self.kernel.__name__ != "mma_forward" or not self.config.float16_accumulation:
            return launch
        return lambda *tensors: launch(*tensors) or tensors[3].view(torch.int16).bitwise_and_(-2)

    case = Target(backend, torch.float16).case(queries=1100, keys=1100, grads=())
    assert "mma with float16 accumulation" in str(attnproc.explain(case.q, case.k, case.v, backend=backend))
    dispatch.forget()
    monkeypatch.setattr(Variant, "bind", bind)
    check(case)
    explanation = attnproc.explain(case.q, case.k, case.v, backend=backend)
    assert (explanation.backend, explanation.accumulation) == ("mma", "float32")
    assert "more than 1.5 times the error" in explanation.refusals["mma with float16 accumulation"][0]
    assert any(each.category is dispatch.FallbackWarning for each in recwarn) == (backend == "auto")


def test_slowed_products_take_five_times_as_long_in_float32_and_half_of_that_otherwise():
    kinds = {"k16.row.col.f32.bf16.bf16.f32": 20, "k16.row.col.f16.f16.f16.f16": 10, "k32.row.col.s32.s8.s8.s32": 10}
    products = "".join(f"mma.sync.aligned.m16n8{kind} {{d}}, {{a}}, {{b}}, {{c}};\n" * 4 for kind in kinds)
    slowed = slowing.slowed(f".entry kernel(.param .u64 x)\n.reqntid 128\n{{\n{products}}}")
    assert {kind: slowed.count(kind) for kind in kinds} == kinds
    assert slowed.count("{d}, {a}, {b}, {c};") == 12 and slowed.count("{d}, {a}, {zero0, zero1}, {d};") == 28
    assert slowed.index("{") < slowed.index(".reg .b32 zero0") < slowed.index("mma")


@pytest.mark.parametrize(("kilobytes", "blocks"), [(99, 1), (50, 1), (49, 2), (33, 2), (32, 3), (24, 4), (8, 11)])
def test_a_slowed_multiprocessor_holds_as_many_blocks_as_a_geforce_one(kilobytes, blocks):
    asked = slowing.crowded(1024 * kilobytes)
    assert 228 * 1024 // (asked + 1024) == blocks and 1024 * kilobytes <= asked <= 227 * 1024
