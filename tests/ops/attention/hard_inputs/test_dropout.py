"""Dropout: one generator for every backend and both passes."""

import math

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import dropout
from tests.ops.attention.hard_inputs.strains import on_strained_scores
from tests.ops.attention.hard_inputs.test_backward import with_mask
from tests.reference import (
    DEVICE,
    KERNELS,
    ON_GPU,
    SEED,
    Target,
    assert_same_bits,
    both_passes,
    check,
    in_half_precision,
    on,
    once_a_backend,
    run,
)

SIZES = {"batch": 2, "heads": 4, "kv_heads": 2} if ON_GPU else {"queries": 130, "keys": 70, "heads": 2, "kv_heads": 1}


def drawn_by(attend, case):
    """The weights that `attend(case)` keeps. With equal scores and the identity for v, its output shows them."""
    (_, keys, _, width), blank = case.v.shape, case.but(q=torch.zeros_like(case.q))
    identity = torch.eye(keys, keys + width, dtype=case.v.dtype, device=DEVICE)[:, None]
    parts = (identity[..., start : start + width].expand_as(case.v).contiguous() for start in range(0, keys, width))
    return torch.cat([attend(blank.but(v=v))["out"] for v in parts], 3)[..., :keys].transpose(1, 2) != 0


def freely(case):
    """Both passes, with a seed from torch's generator."""
    options = {"dropout_p": case.dropout_p, "backend": case.backend}
    return both_passes(case, lambda q, k, v: attnproc.attention(q, k, v, **options))


def assert_independent(kept, in_another_call, p):
    """Of its rate, and of its neighbours in every direction. Each mean is that of independent terms of variance 1."""
    noise, another = ((x.double() - (1 - p)) / math.sqrt(p * (1 - p)) for x in (kept, in_another_call))
    lags = [(1, 0), (1, 1), *((lag, axis) for lag in (1, 2, 8, 16, 32) for axis in (2, 3))]
    products = [noise, noise * another, *(noise * noise.roll(lag, axis) for lag, axis in lags)]
    products += [noise * noise.roll(1, 2) * noise.roll(lag, 3) * noise.roll((1, lag), (2, 3)) for lag in (1, 16)]
    products += [noise * noise.roll((1, 1), (2, 3)), noise * noise.roll(1, 3) * noise.roll(2, 3)]
    for product in products:
        assert product.mean().abs() < 6 / math.sqrt(noise.numel())
    for axis in 2, 3:  # No query and no key has a rate of its own.
        variance = noise.sum(axis).square().mean() / noise.shape[axis]
        assert abs(variance - 1) < 6 * math.sqrt(2.5 * noise.shape[axis] / noise.numel())


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5, 0.9])
def test_the_generator_has_its_rate_and_no_pattern(p):
    rows, keys = torch.arange(3 * 4 * 250, device=DEVICE).view(3, 4, 250), torch.arange(300, device=DEVICE)
    assert_independent(*(dropout.is_kept(dropout.draw_seed(DEVICE), rows, keys, 250, p) for _ in range(2)), p)


def test_any_two_weights_of_a_block_are_independent():
    """Their words have the same ratio in every block, so a poor multiplier would tie them together everywhere."""
    rows, keys = torch.arange(1024, device=DEVICE), torch.arange(1024, device=DEVICE)
    blocks = dropout.is_kept(SEED, rows, keys, 1024, 0.5).view(64, 16, 64, 16).transpose(1, 2).reshape(4096, 256)
    assert (blocks.double().T.corrcoef() - torch.eye(256, device=DEVICE)).abs().max() < 6 / math.sqrt(4096)


@pytest.mark.gpu
@once_a_backend
def test_heads_samples_and_calls_drop_independently(target):
    case = target.case(3, 250, 64, heads=4, kv_heads=2, dropout_p=0.3)
    assert_independent(drawn_by(freely, case), drawn_by(freely, case), 0.3)


@once_a_backend
def test_every_backend_drops_the_weights_that_the_generator_says(target):
    case = target.case(**SIZES, dropout_p=0.3, grads=())
    assert torch.equal(drawn_by(run, case), case.kept())


@once_a_backend
def test_gradients_are_those_of_the_mask_that_the_forward_pass_drew(target):
    def seeded(case):
        torch.manual_seed(5)
        return freely(case)

    case = target.case(**SIZES, dropout_p=0.3) if ON_GPU else target.case(1, 20, 40, dropout_p=0.3)
    kept, results = drawn_by(seeded, case), seeded(case)
    assert_same_bits(seeded(case), results)
    assert not torch.equal(freely(case)["out"], results["out"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(case), "kept", lambda _: kept)
        check(case, results)


@pytest.mark.gpu
@on(*KERNELS, Target("triton", torch.float32))
@pytest.mark.parametrize(
    ("dim", "kind"),
    [(64, "causal key mask"), (128, "causal"), (64, "regions"), (40, "key bias"), (64, "learned"), (256, "plain")],
)
def test_dropout_beside_each_kind_of_mask(target, dim, kind):
    check(with_mask(target.case(2, 700, 600, heads=4, kv_heads=2, dim=dim), f"{kind} dropout"))


@pytest.mark.gpu
@in_half_precision
@on_strained_scores
def test_dropout_with_strained_scores(target, strain):
    check(strain(target.case(keys=700, dropout_p=0.1)))


@pytest.mark.gpu
@on(*KERNELS)
def test_dropout_over_a_prompts_keys_and_more_tiles_than_multiprocessors(target):
    check(target.case(2, 3000, 77, heads=8, dropout_p=0.5))


@once_a_backend
def test_dropping_every_weight_gives_zeros(target):
    case = target.case(dropout_p=1.0) if ON_GPU else target.case(1, 20, 40, dropout_p=1.0)
    for name, result in run(case).items():
        assert not result.any(), name


@pytest.mark.gpu
@once_a_backend
def test_each_replay_of_a_graph_drops_other_weights_and_the_same_in_both_passes(target):
    case, graph, outs = target.case(dropout_p=0.5), torch.cuda.CUDAGraph(), []
    case.v, case.d_out = case.v.abs(), case.d_out.abs()
    freely(case)
    with torch.cuda.graph(graph):
        results = freely(case)
    for _ in range(2):
        graph.replay()
        outs.append(results["out"].clone())
        # The output is linear in v, so these are one sum. For each channel, another mask would move it by 0.4%.
        by_query, by_key = (case.d_out.double() * outs[-1]).sum(1), (results["dv"].double() * case.v).sum(1)
        torch.testing.assert_close(by_query, by_key, rtol=1e-3, atol=0)
    assert not torch.equal(*outs)


@pytest.mark.parametrize("seed", [None, SEED.int(), SEED[None], *[SEED.cpu()] * ON_GPU], ids=str)
def test_the_operator_refuses_a_seed_that_a_kernel_could_not_read(seed):
    q = torch.zeros(1, 2, 1, 8, device=DEVICE)
    with pytest.raises(ValueError, match="dropout's seed"):
        torch.ops.attnproc.attention(q, q, q, None, False, 1.0, 0.5, seed, "auto", False, False)


@pytest.mark.gpu
def test_auto_gives_dropout_to_the_kernels(fresh_dispatch):
    check(Target("auto", torch.float16).case(dropout_p=0.1))
    assert "chunked" not in dispatch.backends_used()


@pytest.mark.not_on_turing
def test_the_self_check_sets_aside_a_kernel_that_drops_other_weights(fresh_dispatch, monkeypatch):
    monkeypatch.setattr(dropout, "GENERATOR", dropout.GENERATOR._replace(key_step=5))
    case = Target("triton", torch.float16).case(1, 20, 40, dropout_p=0.1, grads=())
    with pytest.raises(dispatch.BackendRefused, match="failed its self-check"):
        case.attend(case.q, case.k, case.v)
