"""`attention` with a tolerance, at a video's length."""

import pytest
import torch

import attnproc
from attnproc_kernels.attention.problem import BASE_TWO_SCALE
from tests.conftest import ARCHITECTURE
from tests.ops.attention.tolerance import scenes

pytestmark = [pytest.mark.tolerant, pytest.mark.filterwarnings("error::attnproc.dispatch.FallbackWarning")]
TOKENS = 2**15 - 9
BF16, FP16 = torch.bfloat16, torch.float16


def scene(trap=scenes.nothing, tokens=TOKENS, dtype=BF16, heads=2, **options):
    inputs = scenes.scene(tokens, heads, **options)
    mask = trap(*inputs)
    return [x.to("cuda", dtype) for x in inputs], None if mask is None else mask.cuda()


def attend(inputs, mask=None, tolerance=0.05):
    """(out, what was measured)"""
    with attnproc.measure() as measured:
        out = attnproc.attention(*inputs, mask=mask, tolerance=tolerance)
    (outcome,) = measured.layers.values()
    return out, outcome


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 64), (FP16, 128)])
@pytest.mark.parametrize("trap", scenes.TRAPS)
def test_no_trap_takes_a_head_beyond_twice_the_tolerance(trap, dtype, dim):
    inputs, mask = scene(trap, dtype=dtype, dim=dim, batch=2)
    exact = scenes.exact(*inputs, mask)
    for tolerance in 0.02, 0.05, 0.1:
        out, outcome = attend(inputs, mask, tolerance)
        assert scenes.errors(out, exact).max() <= 2 * tolerance
        assert outcome.kept < 0.6 and outcome.worst_error <= tolerance


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("trap", [scenes.nothing, scenes.padded_prompt])
def test_every_kind_of_call_is_within_the_tolerance_and_estimates_its_error(trap, dim, dtype):
    inputs, mask = scene(trap, 2**14 + 1, dtype, heads=3, dim=dim, batch=2)
    out, outcome = attend(inputs, mask)
    errors = scenes.errors(out, scenes.exact(*inputs, mask))
    assert out.is_contiguous() and out.dtype == dtype
    assert errors.max() <= 0.05 and outcome.error == pytest.approx(errors.mean().item(), rel=0.2)
    assert "skips tiles" in str(attnproc.explain(*inputs, mask=mask, tolerance=0.05))


@pytest.mark.parametrize("trap", [scenes.nothing, scenes.padded_prompt])
def test_queries_that_were_scaled_beforehand(trap):
    (q, k, v), mask = scene(trap, dim=64)
    with attnproc.measure() as measured:
        out = attnproc.attention(q / 8 / BASE_TWO_SCALE, k, v, mask=mask, scale=BASE_TWO_SCALE, tolerance=0.05)
    (outcome,) = measured.layers.values()
    assert scenes.errors(out, scenes.exact(q, k, v, mask)).max() <= 0.05 and outcome.kept < 0.6


def test_packed_projections_and_grouped_heads():
    (q, k, v), _ = scene()
    packed = torch.cat([q[:, :, :1], q[:, :, :1] / 2, q[:, :, 1:], -q[:, :, 1:], k, v], 2)
    inputs = packed[:, 500:, :4], packed[:, :, 4:6], packed[:, :, 6:]
    out, outcome = attend(inputs)
    assert scenes.errors(out, scenes.exact(*inputs)).max() <= 0.05 and outcome.kept < 0.5
    assert out.equal(attend([x.contiguous() for x in inputs])[0])


@pytest.mark.parametrize("sharpness", [8, 64, 1e5])
@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 64), (FP16, 128)])
def test_sharp_scores(dtype, dim, sharpness):
    (q, k, v), _ = scene(dtype=dtype, dim=dim)
    inputs = q * sharpness**0.5, k * sharpness**0.5, v
    assert scenes.errors(attend(inputs)[0], scenes.exact(*inputs)).max() <= 0.1


@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e6, 1e20])
def test_the_size_of_the_values_does_not_matter(size):
    (q, k, v), _ = scene()
    assert scenes.errors(attend([q, k, v * size])[0].float() / size, scenes.exact(q, k, v)).max() <= 0.05


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_nan_reaches_the_output_as_in_exact_attention(which, poison, masked):
    inputs, mask = scene(scenes.padded_prompt if masked else scenes.nothing)
    inputs[which][0, -5 if masked else 1001, 0, 7] = poison
    out, outcome = attend(inputs, mask)
    exact = attnproc.attention(*inputs, mask=mask)
    assert out.isfinite().equal(exact.isfinite())
    assert scenes.errors(out.nan_to_num(0, 0, 0), exact.float().nan_to_num(0, 0, 0)).nan_to_num(0).max() <= 0.05
    assert outcome.kept < 0.8  # The other head is not affected.


def test_a_sample_that_sees_no_key_gives_zeros():
    inputs, mask = scene(scenes.padded_prompt, batch=2)
    mask[0] = False
    out, _ = attend(inputs, mask)
    assert not out[0].any() and scenes.errors(out, scenes.exact(*inputs, mask))[1].max() <= 0.05


def test_a_head_with_nothing_to_skip_has_the_exact_bits():
    inputs, _ = scene()
    for x in inputs:
        x[:, :, 0].normal_()
    out, exact = attend(inputs, tolerance=0.01)[0], attnproc.attention(*inputs)
    assert out[:, :, 0].equal(exact[:, :, 0]) and not out[:, :, 1].equal(exact[:, :, 1])


def test_below_a_hundredth_or_for_a_gradient_the_bits_are_exact():
    inputs, _ = scene(tokens=2**14)
    assert attnproc.attention(*inputs, tolerance=0.0099).equal(attnproc.attention(*inputs))
    inputs[2].requires_grad_()
    assert attnproc.attention(*inputs, tolerance=0.1).equal(attnproc.attention(*inputs))


@pytest.mark.mma
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("masked", [False, True])
def test_a_short_call_is_quantised_on_older_cards(masked, dim, dtype):
    inputs = list(torch.randn(3, 2, 4429, 3, dim, device="cuda", dtype=dtype))
    inputs[1][0, 5, 0] *= 100  # This head cannot be quantised.
    mask = torch.rand(2, 1, 1, 4429, device="cuda") > 0.01 if masked else None
    if masked:
        mask[..., 5], mask[..., 1000:] = True, True
    out, outcome = attend(inputs, mask)
    errors = scenes.errors(out, scenes.exact(*inputs, mask)).flatten()
    assert (errors[1:] > 0.005).all() and errors.max() < 0.03 and outcome.kept == 1
    assert out[0, :, 0].equal(attnproc.attention(*inputs, mask=mask)[0, :, 0])


def assert_keeps_the_bound(inputs, tolerance):
    """Also checks that `measure` knows the worst head's error, but for the output's own rounding."""
    inputs = [x.to("cuda", BF16) for x in inputs]
    out, outcome = attend(inputs, tolerance=tolerance)
    errors = scenes.errors(out, scenes.exact(*inputs))
    assert errors.max() <= 2 * tolerance and (errors <= tolerance).float().mean() >= 0.95
    assert outcome.worst_error == pytest.approx(errors.max().item(), rel=0.3, abs=0.004)


@pytest.mark.parametrize("tokens", [pytest.param(2048, marks=pytest.mark.mma), 2**14])
@pytest.mark.parametrize("tolerance", [0.02, 0.05, 0.1])
@pytest.mark.parametrize(("factor", "share"), [(20, 0.003), (10, 0.003), (40, 0.0005)])
def test_a_few_large_queries(factor, share, tolerance, tokens):
    assert_keeps_the_bound(scenes.large_queries(factor, share, tokens), tolerance)


@pytest.mark.mma
@pytest.mark.parametrize("factor", [8, 16])
def test_an_outlier_key_that_few_queries_look_at(factor):
    assert_keeps_the_bound(scenes.outlier_key(factor), 0.02)


@pytest.mark.parametrize("tolerance", [0.02, 0.05, 0.1])
@pytest.mark.parametrize("options", [{}, {"noise": 0.01}, {"dim": 128}, {"frames": 32, "noise": 0.1}], ids=str)
def test_a_few_queries_that_are_sorted_apart_from_their_keys(options, tolerance):
    heads = [scenes.repeated_tokens(8 + 2 * (seed % 12), seed, **options) for seed in range(100, 124)]
    assert_keeps_the_bound([torch.cat(x, 2) for x in zip(*heads, strict=True)], tolerance)


def test_no_call_leaves_anything_behind():
    (first, _), (second, _) = scene(), scene(scenes.scene_cut, seed=1)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    out = attend(first)[0]
    attend(second)
    torch.cuda.empty_cache()
    torch.full((2**28,), -1, dtype=torch.int8, device="cuda")  # Scratch memory then holds NaNs.
    assert attend(first)[0].equal(out)
    assert torch.get_rng_state().equal(states[0]) and torch.cuda.get_rng_state().equal(states[1])


def test_a_graph_plans_anew_for_each_input():
    (inputs, mask), (other, _) = scene(scenes.padded_prompt), scene(scenes.padded_prompt, seed=1)
    expected = attend(other, mask)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnproc.attention(*inputs, mask=mask, tolerance=0.05)
    for x, new in zip(inputs, other, strict=True):
        x.copy_(new)
    graph.replay()
    assert out.equal(expected)


@pytest.mark.parametrize("backend", ["auto", "fastest", "hopper" if ARCHITECTURE == 90 else "mma"])
def test_compiled_and_on_every_backend_that_has_it(backend):
    inputs, _ = scene()
    compiled = torch.compile(lambda *x: attnproc.attention(*x, tolerance=0.05, backend=backend) * 2, fullgraph=True)
    assert compiled(*inputs).equal(2 * attend(inputs)[0])


@pytest.mark.parametrize(
    ("queries", "keys"), [(2**14, 2**14 + 2**10), (2**15, 2**15), (2**17, 2**17), (2**20 + 3,) * 2]
)
def test_any_length_takes_at_most_four_times_q_in_extra_memory(queries, keys):
    (q, k, v), _ = scene(tokens=keys, heads=1)
    inputs = q[:, :queries], k, v
    attend(inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out, outcome = attend(inputs)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes <= 4 * inputs[0].nbytes
    some = torch.randperm(queries)[:4096]
    assert scenes.errors(out[:, some], scenes.exact(q[:, some], k, v)) <= 0.05 and outcome.kept < 0.5
