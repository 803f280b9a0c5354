"""The plan, as the reference makes it. The kernels are held to that in test_plan.py, and to these traps on a GPU."""

import dataclasses

import pytest
import torch

from attnproc.ops.attention.tolerance import reference
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.attention.tolerance.rules import Rules
from benchmarks.clips import Clip
from tests.ops.attention.tolerance import scenes

TOKENS = 4096 + 77


def attend(q, k, v, mask=None, tolerance=0.05, **options):
    """(each head's true error, its choice)"""
    out, choices = reference.attention(q, k, v, mask, q.shape[3] ** -0.5, tolerance, **options)
    return scenes.errors(out, scenes.exact(q, k, v, mask)).flatten(), choices


@pytest.mark.parametrize("quantises", [False, True])
@pytest.mark.parametrize("tolerance", [0.02, 0.1])
@pytest.mark.parametrize("trap", scenes.TRAPS)
def test_no_trap_takes_a_head_beyond_twice_the_tolerance(trap, tolerance, quantises):
    q, k, v = scenes.scene(TOKENS)
    (error,), (choice,) = attend(q, k, v, trap(q, k, v), tolerance, quantises=quantises)
    assert error <= 2 * tolerance
    assert choice.route != EXACT and choice.kept < 0.7


def test_far_keys_are_caught_as_outliers():
    q, k, v = scenes.scene(2 * TOKENS)
    scenes.far_keys(q, k, v)
    no_outliers = dataclasses.replace(Rules(64), outlier_ratio=1e9, outlier_deviations=1e9)
    assert attend(q, k, v, tolerance=0.02, rules=no_outliers)[1][0].route == EXACT  # It fails its audit.
    (error,), (choice,) = attend(q, k, v, tolerance=0.02)
    assert error <= 0.02 and choice.route == LISTED


def test_a_looser_tolerance_keeps_less_and_the_estimate_is_the_error():
    q, k, v = scenes.scene(TOKENS, dim=128)
    errors, choices = zip(*(attend(q, k, v, tolerance=tolerance) for tolerance in (0.01, 0.04, 0.16)), strict=True)
    assert choices[0][0].kept > choices[1][0].kept > choices[2][0].kept
    for error, (choice,) in zip(errors, choices, strict=True):
        assert choice.error == pytest.approx(error.item(), rel=0.25)


def test_noise_has_nothing_to_skip_but_can_be_quantised():
    q, k, v = torch.randn(3, 1, 2048, 1, 64)
    (error,), (choice,) = attend(q, k, v)
    assert choice.route == EXACT and error < 1e-5
    (error,), (choice,) = attend(q, k, v, quantises=True)
    assert (choice.route, choice.kept) == (QUANTISED, 1) and 0.005 < error < 0.03
    assert attend(q, k, v, tolerance=0.01, quantises=True, skips=False)[1][0].route == EXACT


def test_quantisation_is_refused_where_it_makes_a_score_too_noisy():
    q, k, v = torch.randn(3, 1, 4096, 4, 64)
    scenes.torn_queries(q, k, v)
    unguarded = dataclasses.replace(Rules(64), max_score_noise=1e9)
    assert attend(q, k, v, tolerance=0.02, quantises=True, skips=False, rules=unguarded)[0].max() > 0.04
    assert attend(q, k, v, tolerance=0.02, quantises=True, skips=False)[0].max() < 1e-4


@pytest.mark.parametrize(("factor", "tolerance", "some_are_quantised"), [(20, 0.02, False), (10, 0.05, True)])
def test_quantisation_is_judged_by_every_query(factor, tolerance, some_are_quantised):
    errors, choices = attend(*scenes.large_queries(factor, heads=4), tolerance=tolerance, quantises=True, skips=False)
    assert errors.max() <= tolerance and any(choice.route == QUANTISED for choice in choices) == some_are_quantised
    assert [choice.error for choice in choices] == pytest.approx(errors.tolist(), rel=0.15, abs=1e-5)


def test_quantisation_is_refused_sooner_beside_an_outlier_key():
    inputs, options = scenes.outlier_key(8, 1024), {"tolerance": 0.02, "quantises": True, "skips": False}
    assert attend(*inputs, **options, rules=dataclasses.replace(Rules(64), typical_radius=1e9))[0].max() > 0.025
    assert attend(*inputs, **options)[0].max() <= 0.02


def test_the_audit_finds_the_queries_that_the_probes_miss():
    inputs, rules = scenes.repeated_tokens(30, 5, frames=4, tokens=512), Rules(64, **scenes.QUICK)
    (error,), (loose,) = attend(*inputs, tolerance=0.1, rules=rules)
    assert loose.route == LISTED and error > 0.04 and loose.error == pytest.approx(error.item(), rel=0.1)
    (error,), (tight,) = attend(*inputs, tolerance=0.02, rules=rules)
    assert tight.route == EXACT and error < 1e-5


def test_quantisation_and_skipping_share_one_tolerance():
    q, k, v = scenes.scene(TOKENS)
    v.normal_()  # Nothing averages out.
    (quant_error,), _ = attend(q, k, v, quantises=True, skips=False, tolerance=0.9)
    tolerance = 3 * quant_error.item()
    (error,), (both,) = attend(q, k, v, quantises=True, tolerance=tolerance)
    assert both.route == QUANTISED and quant_error < error <= tolerance
    assert both.error == pytest.approx(error.item(), rel=0.15)
    assert attend(q, k, v, quantises=True, tolerance=quant_error.item())[1][0].route != QUANTISED


@pytest.mark.parametrize("quantises", [False, True])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_nan_reaches_the_output_as_in_exact_attention(which, quantises):
    inputs = scenes.scene(2048, heads=2)
    inputs[which][0, 1001, 0, 7] = torch.nan
    out, choices = reference.attention(*inputs, None, 0.125, 0.05, quantises=quantises)
    assert out.isnan().equal(scenes.exact(*inputs).isnan())
    assert choices[1].route == (QUANTISED if quantises else LISTED)


def test_a_sample_that_sees_no_key_gives_zeros():
    q, k, v = scenes.scene(1024)
    out, (choice,) = reference.attention(
        q, k, v, torch.zeros(1, 1, 1, 1024, dtype=torch.bool), 0.125, 0.05, quantises=True
    )
    assert choice.route == EXACT and not out.any()


@pytest.mark.download
@pytest.mark.slow
def test_far_keys_in_a_widely_spread_head_are_caught_as_low_variance_outliers(monkeypatch):
    # The audit also finds them, but only if it draws the right query, which the model's last bits decide.
    monkeypatch.setattr(reference.Head, "_audit", lambda *_: 0.0)
    q, k, v = (x[:, :, 1, None].clone() for x in Clip(frames=16, side=32).layers(torch.device("cpu"))[3])
    scenes.quiet_far_keys(q, k, v)
    assert attend(q, k, v, rules=dataclasses.replace(Rules(64), low_variance_margin=1e9))[0] > 0.1
    assert attend(q, k, v)[0] <= 0.05


@pytest.mark.download
@pytest.mark.parametrize("form", ["plain", "rotated"])
@pytest.mark.slow
def test_trained_attention_is_within_the_tolerance(form):
    clip = Clip(frames=20, side=16)
    layers = [getattr(clip, form)(layer) for layer in clip.layers(torch.device("cpu"))]
    heads = [[x[:, :, index % 6, None] for x in layer] for index, layer in enumerate(layers)]
    errors, choices = zip(*(attend(*head) for head in heads), strict=True)
    assert max(errors) <= 0.05
    assert sum(choice.kept for (choice,) in choices) / len(choices) < 0.7
