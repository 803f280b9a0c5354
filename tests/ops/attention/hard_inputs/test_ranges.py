"""Inputs that float16 accumulation could overflow, underflow or round away. Errors are multiples of default SDPA's."""

import pytest
import torch

from tests.ops.attention.hard_inputs.test_values import lift
from tests.ops.attention.test_accuracy import assert_within_limits, error_ratios, limit_for
from tests.reference import DEVICE, Target, check, on, rms, run, stock

pytestmark = pytest.mark.geforce

FLOAT16, BFLOAT16 = Target("mma", torch.float16), Target("mma", torch.bfloat16)
in_both_dtypes = on(FLOAT16, BFLOAT16)
TOKENS, CHANNELS = 1, 3


def long_case(target, dim=64, heads=8, **options):
    return target.case(queries=1100, keys=1300, heads=heads, dim=dim, **options)


def assert_each_is_right(case, axis):
    """Each token, or each channel, against its own size. A norm of the whole would see only the largest."""
    exact, default, others = stock(case, torch.float64), stock(case, case.q.dtype, None), {0, 1, 2, 3} - {axis}
    for name, result in run(case).items():
        size = exact[name].square().mean([*others], keepdim=True).sqrt()
        # A first query that sees one key has a dQ of zero.
        ours, theirs = (((x - exact[name]) / size)[:, 1:] for x in (result, default[name]))
        assert rms(ours) <= limit_for(case) * rms(theirs), name


def assert_stayed_in_float16(case, names=("inference", "out", "dv")):
    """In bfloat16 it shows, since P and dS then have more bits than SDPA gives them."""
    ratios = error_ratios(case)
    assert all(ratios[name] < 0.85 for name in names), ratios


@on(BFLOAT16)
@pytest.mark.parametrize("dim", [40, 64, 80, 128])
@pytest.mark.parametrize("factor", [1e-25, 1, 1e25])
def test_gradients_of_any_size_stay_in_float16(target, dim, factor):
    case = long_case(target, dim, kv_heads=4)
    case.d_out *= factor
    assert_within_limits(f"{target}, dO times {factor}", [case])
    assert_stayed_in_float16(case)


@on(BFLOAT16)
@pytest.mark.parametrize(("q", "k", "v"), [(1e-15, 1e15, 1e-10), (1e12, 1e-12, 1e10)])
def test_inputs_of_any_size_stay_in_float16(target, q, k, v):
    case = long_case(target)
    case = case.but(q=case.q * q, k=case.k * k, v=case.v * v)
    assert_within_limits(f"{target}, q, k and v times {q}, {k} and {v}", [case])
    assert_stayed_in_float16(case)


@on(FLOAT16)
@pytest.mark.parametrize("sharpness", [1, 4])
@pytest.mark.parametrize("loss_scale", [2.0**-18, 2.0**-10, 2.0**6, 2.0**10])
def test_any_loss_scale(target, loss_scale, sharpness):
    case = long_case(target)
    case.q *= sharpness
    case.d_out *= loss_scale
    assert_within_limits(f"{target}, loss scale {loss_scale}", [case])


@on(FLOAT16)
@pytest.mark.parametrize("name", ["v", "d_out"])
def test_a_chain_may_overflow_where_the_result_does_not(target, name):
    case = long_case(target)
    case.q /= 8
    case.v, case.d_out = case.v / 64, case.d_out / 64
    getattr(case, name).copy_(20_000 + 2_000 * target.random(*getattr(case, name).shape))
    check(case)


@on(FLOAT16)
def test_tiny_gradients_add_up_in_a_sink(target):
    case = long_case(target)
    lift(case, 700, by=9)
    case.d_out *= 2.0**-22
    assert_within_limits(f"{target}, subnormal dO", [case])


@in_both_dtypes
def test_a_gradient_beyond_its_dtype_is_not_finite(target):
    """A loss scaler must see it."""
    case = long_case(target)
    lift(case, 700, by=20)
    case.v /= 1024
    case.d_out.fill_(torch.finfo(target.dtype).max / 256)
    dv = run(case)["dv"]
    assert not dv[:, 700].isfinite().any() and dv[:, :700].isfinite().all()


@in_both_dtypes
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_reaches_all_three(target, value):
    case = long_case(target)
    case.d_out[0, 500, 3, 5] = value
    results = run(case)
    for name in "dq", "dk", "dv":
        assert results[name].isfinite().all(1).all(-1)[0].tolist() == [head != 3 for head in range(8)], name


@in_both_dtypes
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_outlier_channels_cost_the_others_nothing(target, name):
    case, factor = long_case(target), 2.0 ** (7 if target.dtype == torch.float16 else 40)
    getattr(case, name)[..., 3::16] *= factor
    getattr(case, {"q": "k", "k": "q", "v": "d_out", "d_out": "v"}[name])[..., 3::16] /= factor
    assert_each_is_right(case, CHANNELS)
    if target.dtype == torch.bfloat16:
        assert_stayed_in_float16(case)


@in_both_dtypes
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_a_large_mean(target, name):
    case = long_case(target, heads=32)
    getattr(case, name).add_(target.random(32, 64) * (2 if name == "q" else 30))
    assert_within_limits(f"{target}, a mean in {name}", [case])


@in_both_dtypes
@pytest.mark.parametrize("mean_key", [0, 10])
def test_neighbours_that_are_alike(target, mean_key):
    """As in an image. The terms of a chain then have one sign, and its sum is as large as it can be."""
    case = long_case(target)
    for x in case.q, case.k, case.v, case.d_out:
        x.copy_(0.3 * x + x[:, ::50].repeat_interleave(50, 1))
    case.k += mean_key * target.random(8, 64)
    assert_within_limits(f"{target}, smooth, a mean of {mean_key} in k", [case])


@in_both_dtypes
@pytest.mark.parametrize("key", [0, 700])
@pytest.mark.parametrize("by", [6, 9, 12, 20])
@pytest.mark.parametrize(("value", "mean_gradient"), [(1, 0), (1, 1), (0.1, 1)])
def test_sinks(target, key, by, value, mean_gradient):
    """A sink's dK is one number a head, which outweighs all others. So it takes many heads to measure its error."""
    case = target.case(queries=1024, keys=1024, heads=96)
    lift(case, key, by)
    case.v[:, key] *= value
    case.d_out += mean_gradient * target.random(96, 64)
    assert_within_limits(f"{target}, a sink of {by} at key {key}", [case])


@on(BFLOAT16)
def test_keys_that_nothing_attends_to_keep_their_gradients(target):
    case = long_case(target)
    lift(case, slice(None), -50 * torch.rand(1300, 1, device=DEVICE).to(target.dtype))
    assert_each_is_right(case, TOKENS)
    assert_stayed_in_float16(case, ("dk", "dv"))


@on(BFLOAT16)
def test_queries_with_tiny_gradients_keep_them(target):
    case = long_case(target)
    case.d_out[:, ::3] *= 1e-20
    assert_each_is_right(case, TOKENS)
    assert_stayed_in_float16(case)


@on(BFLOAT16)
@pytest.mark.parametrize("factor", [1e-5, 1e-7, 1e-9, 1e-20])
def test_tokens_that_see_only_tiny_ones(target, factor):
    """The first queries see only the first values, and the last keys only the last gradients."""
    case = target.case(queries=1100, keys=1100, heads=8, causal=True)
    case.v[:, :200] *= factor
    case.d_out[:, -200:] *= factor
    assert_each_is_right(case, TOKENS)


@on(BFLOAT16)
@pytest.mark.parametrize("tokens", [slice(2, 3), slice(200, None)], ids=["one entry", "most of a channel"])
def test_huge_values_leave_the_rest_of_their_channel_whole(target, tokens):
    case = target.case(queries=1100, keys=1100, heads=8, causal=True)
    case.v[:, tokens, :, 5] *= 1e20
    out, exact = (x["out"][:, : tokens.start, :, 5] for x in (run(case), stock(case, torch.float64)))
    assert rms(out - exact) < 2**-8 * rms(exact)
