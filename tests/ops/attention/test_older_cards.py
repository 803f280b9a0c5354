"""The mma kernels, and the emulation that runs them on a newer card."""

import itertools

import pytest
import torch
from torch.nn.attention import sdpa_kernel

import attnproc
from attnproc import dispatch
from attnproc.cli import common, main
from attnproc.ops.attention import backends, serving, torch_kernels
from attnproc.ops.attention.arguments import Call
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards
from attnproc_kernels.runtime.launch import Card, Variant
from tests.ops.attention.hard_inputs.test_values import lift
from tests.reference import DEVICE, HALF, Target, check, on

GPU = torch.device("cuda", 0)
in_both_dtypes = on(*(Target("mma", dtype) for dtype in HALF))


def first_willing(problem):
    shape = torch.Size([1, 200, 2, problem.dim])
    call = Call(problem, GPU, shape, shape)
    reasons = {
        name: [*each.refusals(call), *backends.passed_over(each, call)] for name, each in backends.BACKENDS.items()
    }
    return next((name for name in reasons if not reasons[name]), "chunked")


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize(
    ("problem", "on_turing", "on_ampere"),
    [
        (Problem(torch.float16, 40, 40, training=True), "mma", "mma"),
        (Problem(torch.float16, 160, 160, torch.bool, few_keys=True), "mma", "mma"),
        (Problem(torch.bfloat16, 128, 128), "chunked", "mma"),
        (Problem(torch.float32, 64, 64), "chunked", "triton"),
        (Problem(torch.float16, 256, 256, training=True), "chunked", "mma"),
        (Problem(torch.float16, 512, 512), "chunked", "triton"),
        (Problem(torch.float16, 64, 64, causal=True, training=True), "mma", "mma"),
        (Problem(torch.float16, 64, 64, causal=True), "mma", "mma"),
        (Problem(torch.float16, 64, 64, dropout=True, training=True), "mma", "mma"),
        (Problem(torch.float16, 64, 64, few_queries=True), "mma", "triton"),
        (Problem(torch.float16, 64, 64, torch.float16, prescaled=True), "chunked", "triton"),
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", [75, 80, 86, 89])
def test_each_card_gets_its_kernels(pretend, architecture, problem, on_turing, on_ampere, emulated):
    pretend(90, f"sm{architecture}") if emulated else pretend(architecture)
    assert first_willing(problem) == (on_turing if architecture == 75 else on_ampere)


@pytest.mark.parametrize(
    ("architecture", "backend", "tuned"),
    [(70, "chunked", False), (75, "mma", True), (90, "hopper", True), (100, "triton", False), (120, "mma", False)],
)
def test_the_report_names_the_backend_and_where_it_is_untuned_the_way_out(pretend, architecture, backend, tuned):
    pretend(architecture)
    line = serving.describe(GPU, Settings())
    assert line.startswith(f"backend on cuda: {backend}")
    assert ('backend="fastest"' in line and "attnproc doctor" in line) != tuned


@pytest.mark.parametrize("typed", ["sm75", " SM_75\r"])
def test_an_emulation_compiles_for_the_older_card_and_says_so(pretend, typed):
    pretend(90, typed)
    card = Card.of.__wrapped__(GPU)
    assert (card.target.arch, card.shared_memory, card.multiprocessors) == (75, 65536, 7)
    assert common.hardware(GPU) == "A card (sm90, 1 GiB) as a stand-in for sm75"
    assert serving.describe(GPU, Settings()) == "backend on cuda, emulating sm75: mma"
    assert common.half_dtype(GPU, torch.bfloat16) == torch.float16


@pytest.mark.parametrize(
    ("as_card", "kernels"),
    [("", ["flash", "efficient", "cudnn"]), ("sm86", ["flash", "efficient"]), ("sm75", ["efficient"])],
)
def test_stock_has_only_the_older_cards_kernels(pretend, as_card, kernels):
    pretend(90, as_card)
    assert torch_kernels.stock_kernels(GPU) == kernels
    switches = torch.backends.cuda
    with sdpa_kernel(list(common.SDPA_BACKENDS.values())), common.as_stock_would(GPU):
        enabled = switches.flash_sdp_enabled(), switches.mem_efficient_sdp_enabled(), switches.cudnn_sdp_enabled()
    assert list(itertools.compress(["flash", "efficient", "cudnn"], enabled)) == kernels


def test_a_card_does_not_emulate_itself(pretend):
    pretend(86, "sm86")
    assert cards.emulated(GPU) is None


@pytest.mark.parametrize(
    ("architecture", "as_card", "message"),
    [
        (90, "3090", "one of sm75, sm80, sm86, sm89, rtx3090, not '3090'"),
        (90, "sm90", "one of sm75"),
        (80, "sm86", "needs that card or a newer one.*is sm80"),
        (89, "rtx3090", "needs an H100 or an H200 to slow down, and A card is sm89"),
        (89, "sm80", "163 KB of shared memory or more, and A card is sm89 with 99 KB"),
    ],
)
def test_a_card_that_cannot_emulate_the_other_raises(pretend, architecture, as_card, message):
    pretend(architecture, as_card)
    with pytest.raises(ValueError, match=message):
        first_willing(Problem(torch.float16, 64, 64))


def test_an_amd_card_emulates_none(pretend, monkeypatch):
    pretend(90, "sm86")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        first_willing(Problem(torch.float16, 64, 64))


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_a_command_stops_at_a_wrong_card_in_one_line(pretend, capsys, command):
    pretend(90, "t4")
    with pytest.raises(SystemExit, match="2"):
        main([command])
    (line,) = capsys.readouterr().err.splitlines()
    assert "ATTNPROC_AS_CARD must be one of" in line


@in_both_dtypes
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("keys", [77, 333])
@pytest.mark.parametrize("dim", [40, 64, 80, 128, 160, 256])
def test_every_entry_of_the_table_is_right(target, dim, keys, masked):
    case = target.case(2, keys=keys, heads=4, kv_heads=2, dim=dim)
    lift(case, keys - 30, by=14, queries=slice(50, 60))
    if masked:
        case.mask = torch.ones(2, 1, 1, keys, dtype=torch.bool, device=DEVICE)
        case.mask[0, ..., 45:70], case.mask[1, ..., :40] = False, False
    check(case)


@on(Target("mma", torch.float16))
@pytest.mark.parametrize(("dim", "v_dim"), [(16, 16), (56, 56), (96, 96), (112, 112), (136, 136), (152, 24), (8, 160)])
def test_head_dims_between_the_entries(target, dim, v_dim):
    check(target.case(heads=2, dim=dim, v_dim=v_dim))


@in_both_dtypes
@pytest.mark.parametrize("dim", [40, 64, 128])
def test_each_warp_rescales_at_other_tiles(target, dim):
    """Every query has a key of its own that overflows float16's P, so warps part and meet again all the way."""
    case = target.case(2, 2000, 2000, heads=8, dim=dim)
    case.q = (case.k[:, torch.randperm(2000)] * torch.rand(2, 2000, 8, 1, device=DEVICE) * 24 / dim**0.5).to(case.k)
    case.q *= torch.rand(2, 2000, 8, 1, device=DEVICE) < 0.1
    check(case)


@pytest.mark.mma
@pytest.mark.parametrize("name", ["mma_forward", "mma_dq", "mma_backward"])
def test_a_kernel_that_writes_nothing_is_set_aside(monkeypatch, fresh_dispatch, name):
    def bind(self, *arguments, stock=Variant.bind):
        return (lambda *_: None) if self.kernel.__name__ == name else stock(self, *arguments)

    monkeypatch.setattr(Variant, "bind", bind)
    with pytest.warns(dispatch.FallbackWarning, match="the mma kernel.*set aside"):
        check(Target("auto", torch.float16).case())
    assert "mma" not in dispatch.backends_used()


@pytest.mark.mma
@pytest.mark.not_on_turing
def test_the_mma_backward_kernel_serves_a_bias_and_gives_way_if_it_is_wrong(monkeypatch, fresh_dispatch):
    def bind(self, *arguments, stock=Variant.bind):
        return (lambda *_: None) if self.kernel.__name__ == "mma_backward" else stock(self, *arguments)

    monkeypatch.setattr(Variant, "bind", bind)
    target = Target("auto", torch.float16)
    with pytest.warns(dispatch.FallbackWarning, match="set aside"):
        check(target.case(mask=target.random(333)))
    assert dispatch.backends_used() == {"triton"}


@pytest.mark.mma
@pytest.mark.parametrize("keys", [77, 333])
def test_auto_runs_the_mma_kernels(keys):
    case = Target("auto", torch.float16).case(keys=keys)
    assert attnproc.explain(case.q, case.k, case.v).backend == "mma"
