"""What five products bring to the backward pass: panels, splits, turns, a workspace and a bias's gradient."""

import dataclasses
import itertools

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc_kernels.attention.common import panel_sizes
from attnproc_kernels.attention.common.params import Inputs, Params
from attnproc_kernels.attention.hopper import tuning as hopper_tuning
from attnproc_kernels.attention.problem import WORKSPACE, Problem
from attnproc_kernels.runtime.launch import Card
from tests.conftest import ARCHITECTURE
from tests.ops.attention.hard_inputs.test_masks import regions
from tests.ops.attention.hard_inputs.test_runtime import peak_memory
from tests.reference import DEVICE, KERNELS, ON_GPU, Target, assert_same_bits, both_passes, check, on, run

HOPPER, MMA, PORTABLE = KERNELS
FLOAT32 = Target("triton", torch.float32)
WITH_BIAS = ("q", "k", "v", "mask")


def with_mask(case, kind):
    (batch, queries, heads, _), keys = case.q.shape, case.k.shape[1]
    keep = torch.arange(keys, device=DEVICE) // 100 % 4 < torch.arange(1, batch + 1, device=DEVICE).view(-1, 1, 1, 1)
    if "key mask" in kind:
        case.mask = keep
    elif "key bias" in kind:
        case.mask = torch.randn(batch, heads, 1, keys).to(case.q).where(keep, -torch.inf)
    elif "regions" in kind:
        case.mask = regions(queries, keys)[:batch]
    elif "learned" in kind:
        case.mask, case.grads = torch.randn(1, heads, queries, keys).to(case.q), WITH_BIAS
    case.causal, case.dropout_p = "causal" in kind, 0.2 * ("dropout" in kind)
    return case


@pytest.mark.gpu
@on(MMA, PORTABLE, FLOAT32)
@pytest.mark.parametrize("panel", [(1, 128, 128), (3, 256, 384), (4, 999, 256), (3, 384, 999)], ids=str)
@pytest.mark.parametrize(
    ("dim", "kind"),
    [(64, "plain"), (64, "causal key mask"), (64, "causal learned dropout"), (200, "causal key mask dropout")],
)
def test_sums_carry_over_between_panels(panels_of, target, panel, dim, kind):
    panels_of(panel)
    check(with_mask(target.case(2, 700, 600, heads=4, kv_heads=2, dim=dim), kind))


@pytest.mark.gpu
@on(MMA, Target("mma", torch.bfloat16), PORTABLE)
@pytest.mark.parametrize(("panel", "splits"), [((3, 256, 384), 1), ((4, 384, 128), 1), ((4, 9999, 256), 3)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(900, 900), (300, 900), (900, 300)])
def test_causal_tiles_skip_the_panels_that_they_do_not_reach(panels_of, target, panel, splits, queries, keys):
    panels_of(panel, splits)
    check(target.case(2, queries, keys, heads=4, kv_heads=2, causal=True))


@pytest.mark.skipif(ON_GPU, reason="a GPU runs the larger test above")
@pytest.mark.parametrize(("dim", "kind"), [(16, "causal key mask"), (136, "causal dropout")])
def test_sums_carry_over_between_panels_in_the_interpreter(panels_of, dim, kind):
    panels_of((1, 128, 128))
    check(with_mask(PORTABLE.case(1, 140, 135, heads=2, kv_heads=1, dim=dim, v_dim=16), kind))


@on(MMA, PORTABLE)
@pytest.mark.parametrize(("queries_a_panel", "splits"), [(999, 3), (256, 7)] if ON_GPU else [(128, 3)])
def test_splits_may_start_within_a_strip_or_have_no_queries(panels_of, target, queries_a_panel, splits):
    panels_of((999, 999, queries_a_panel), splits)
    check(target.case(2, 700, 77, heads=2, kv_heads=1) if ON_GPU else target.case(1, 200, 20, dim=16))


@pytest.mark.parametrize(
    ("varies", "panel"),
    [
        *itertools.product(
            itertools.product([0, 1], repeat=4), [(999, 999, 999), (3, 128, 256), (2, 128, 128), (4, 256, 128)]
        )
    ]
    if ON_GPU
    else [((0, 1, 1, 1), (3, 999, 999)), ((1, 0, 0, 1), (3, 999, 999)), ((0, 0, 1, 0), (9, 999, 999))],
    ids=str,
)
@pytest.mark.not_on_turing
def test_a_bias_has_its_gradient_summed_where_it_broadcasts(panels_of, varies, panel):
    panels_of(panel)
    full = (2, 4, 300, 333) if ON_GPU else (2, 2, 5, 7)
    bias = PORTABLE.random(*(size if varying else 1 for size, varying in zip(full, varies, strict=True)))
    check(PORTABLE.case(2, *full[2:], heads=full[1], kv_heads=2, dim=16, mask=bias, grads=WITH_BIAS))


@on(PORTABLE, *[FLOAT32] * ON_GPU)
def test_an_expanded_bias_gets_a_gradient_for_each_entry(target):
    bias = torch.randn(1, 1, 1, 7, device=DEVICE).expand(2, 2, 5, 7)
    assert check(target.case(2, 5, 7, heads=2, dim=16, mask=bias, grads=WITH_BIAS))["dmask"].shape == bias.shape


@pytest.mark.gpu
@pytest.mark.not_on_turing
@pytest.mark.parametrize("dim", [64, 256])
def test_auto_gives_a_learned_bias_to_the_kernels(fresh_dispatch, dim):
    check(with_mask(Target("auto", torch.bfloat16).case(2, heads=2, dim=dim), "learned"))
    assert dispatch.backends_used() and "chunked" not in dispatch.backends_used()


@pytest.mark.gpu
@on(HOPPER)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", ["plain", "causal key mask", "key bias", "causal regions", "causal dropout"])
def test_any_number_of_blocks_gives_the_same_gradients(monkeypatch, target, dim, kind):
    """One block must never wait for a later tile, and of a thousand most are not resident."""
    case = with_mask(target.case(2, 1000, 1300, heads=6, kv_heads=2, dim=dim), kind)
    expected, card = check(case), Card.of(case.q.device)
    for blocks in 1, 3, 1000:
        monkeypatch.setattr(Card, "of", lambda _, blocks=blocks: dataclasses.replace(card, multiprocessors=blocks))
        dispatch.forget()
        assert_same_bits(run(case), expected)


@pytest.mark.gpu
@on(HOPPER)
@pytest.mark.parametrize("interleaved", [1, 2, 4])
@pytest.mark.parametrize("kind", ["plain", "causal regions"])
def test_any_number_of_heads_may_be_interleaved(monkeypatch, target, interleaved, kind):
    """Of the six key heads, four leave a smaller last panel."""
    monkeypatch.setattr(hopper_tuning, "interleaved_heads", lambda *_: interleaved)
    check(with_mask(target.case(2, 1000, 3300, heads=6, kv_heads=3), kind))


@pytest.mark.parametrize(
    ("kv_heads", "tokens", "causal", "interleaved"),
    [(40, 1024, False, 40), (48, 4480, False, 24), (96, 17792, False, 2), (96, 17792, True, 12), (1, 2**20, False, 1)],
)
def test_longer_heads_are_interleaved_in_fewer(kv_heads, tokens, causal, interleaved):
    problem = Problem(torch.bfloat16, 64, 64, causal=causal)
    assert hopper_tuning.interleaved_heads(problem, kv_heads, tokens, tokens) == interleaved


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "dim", "keys", "kind"),
    [
        (torch.float16, 64, 1300, "plain"),
        (torch.float16, 128, 1300, "causal key mask"),
        (torch.float16, 64, 77, "plain"),
        (torch.float16, 64, 1000, "causal"),
        (torch.float16, 64, 1300, "dropout"),
        *[
            (torch.bfloat16, 128, 1300, "regions"),
            (torch.bfloat16, 64, 1300, "key bias"),
            (torch.bfloat16, 64, 1300, "learned"),
            (torch.bfloat16, 256, 1300, "plain"),
            (torch.float32, 40, 1300, "plain"),
        ]
        * (ARCHITECTURE != 75),
    ],
    ids=str,
)
def test_a_thousand_replays_on_a_busy_card_give_the_same_bits(dtype, dim, keys, kind):
    """Another stream's long kernels take multiprocessors away, at other moments in every replay."""
    case = with_mask(Target("auto", dtype).case(2, 1000, keys, heads=12, kv_heads=4, dim=dim), kind)
    assert attnproc.explain(case.q.requires_grad_(), case.k, case.v, mask=case.mask).backend != "chunked"
    case.q.requires_grad_(False)
    assert_replays_give_the_same_bits(case)


def assert_replays_give_the_same_bits(case):
    expected, differs = check(case), torch.zeros((), dtype=torch.bool, device=DEVICE)
    graph, other, large = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.ones(2048, 2048, device=DEVICE)
    with torch.cuda.graph(graph):
        for name, result in both_passes(case, case.attend).items():
            differs |= (result != expected[name]).any()
    for replay in range(1000):
        if replay % 4 == 0:
            with torch.cuda.stream(other):
                large[: 128 + replay] @ large
                torch.cuda._sleep(500_000)
        graph.replay()
    assert not differs


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("way", [{}, {"stores_p": True}, {"float16_accumulation": True}], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 24, 24, 4608, 4608, 128),
        (2, 48, 48, 17776, 17776, 64),
        (1, 1, 1, 2**24, 2**24, 8),
        (1, 64, 1, 2**19, 2**19, 128),
        (1, 8, 8, 1, 2**24, 64),
        (1, 8, 8, 2**24, 77, 40),
        (2**16, 8, 8, 16, 16, 64),
    ],
    ids=str,
)
def test_the_panels_of_any_call_fit_the_workspace(shape, way, causal):
    batch, heads, kv_heads, queries, keys, dim = shape
    q, k = (torch.empty(batch, *sizes, dim, device="meta") for sizes in ((queries, heads), (keys, kv_heads)))
    if "float16_accumulation" in way:
        q, k = q.bfloat16(), k.bfloat16()  # which have copies
    problem, grid = Problem.of(q, k, None, causal, 1.0, True), panel_sizes.Grid(32, 128, 164, 82, **way)
    params = panel_sizes.choose(Params.of(Inputs(q, k, k, None, 1.0), 32, 128), problem, grid, WORKSPACE)
    taken, deltas = panel_sizes.Workspace.of(params, problem, grid).bytes(problem, grid), 4 * batch * heads * queries
    assert WORKSPACE // 16 < taken + deltas <= WORKSPACE + 4 * q.numel()


def workspace_beside_a_bias(bias_shape, batch, heads, tokens, dim=64):
    """The bytes beyond a float32 dQ."""
    q, bias = torch.empty(batch, tokens, heads, dim, device="meta"), torch.empty(bias_shape, device="meta")
    problem, grid = Problem.of(q.half(), q, bias, False, 1.0, True, True), panel_sizes.Grid(32, 64, 164, 82)
    params = panel_sizes.choose(Params.of(Inputs(q, q, q, bias, 1.0), 32, 64), problem, grid, WORKSPACE)
    return panel_sizes.Workspace.of(params, problem, grid).bytes(problem, grid) + 4 * q[..., 0].numel() - 4 * q.numel()


@pytest.mark.parametrize("varies", [*itertools.product([0, 1], repeat=3)], ids=str)
@pytest.mark.parametrize("shape", [(4, 64, 4096), (2, 12, 2**15), (32, 16, 8192), (2**12, 8, 49)], ids=str)
def test_the_sums_of_a_broadcast_bias_fit_the_workspace(shape, varies):
    bias_shape = [size if varying else 1 for size, varying in zip(shape, varies, strict=True)]
    assert workspace_beside_a_bias((*bias_shape, shape[2]), *shape) <= WORKSPACE


def test_a_huge_bias_for_thousands_of_heads_takes_memory_by_the_head_and_not_by_the_entry():
    assert workspace_beside_a_bias((1, 16, 4096, 4096), 256, 16, 4096) <= 256 * 16 * (96 * 1024 + 4 * 4096)


@pytest.mark.gpu
@pytest.mark.not_on_turing
def test_a_large_broadcast_bias_gets_its_gradient_with_no_float32_copy():
    case = with_mask(PORTABLE.case(2, 6000, 6000, heads=4), "learned")
    check(case)
    results = 4 * case.q.nbytes + case.mask.nbytes + 8 * case.q[..., 0].numel()
    assert peak_memory(lambda: run(case)) <= results + 4 * case.q.numel() + WORKSPACE


@pytest.mark.gpu
@on(*KERNELS)
@pytest.mark.parametrize(
    "shape", [(1, 30_000, 30_000, 2, 72), (1, 300, 400_000, 2, 128), (4, 40_000, 77, 8, 40), (1, 9000, 9000, 4, 256)]
)
def test_memory_is_a_float32_dq_and_the_workspace_at_most(target, shape):
    case = target.case(*shape)
    run(case)
    results = 2 * case.q.nbytes + 2 * case.k.nbytes + 8 * case.q[..., 0].numel()
    assert peak_memory(lambda: run(case)) <= results + 4 * case.q.numel() + WORKSPACE
