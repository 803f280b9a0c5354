"""Root-mean-square error against float64, as a multiple of default SDPA's. `pytest -rP` shows the ratios."""

import pytest
import torch

import attnproc
from attnproc_kernels.attention.problem import BASE_TWO_SCALE
from tests.captures import captures
from tests.conftest import ON_GEFORCE
from tests.ops.attention.hard_inputs.test_dropout import drawn_by
from tests.ops.attention.hard_inputs.test_values import lift
from tests.reference import DEVICE, ON_GPU, Target, in_half_precision, is_key_mask, on, rms, run, stock

LIMIT = 1.25
LIMIT_OF_FLOAT16_IN_FLOAT16 = 1.5  # Each tile's sum is rounded once more, to the precision of the result.


def limit_for(case):
    if case.q.dtype != torch.float16 or case.causal or case.dropout_p or not ON_GEFORCE or case.backend != "mma":
        return LIMIT
    backend = "mma" if is_key_mask(case.mask) else "auto"  # as in `Case.attend`
    q = case.q.detach().requires_grad_()
    accumulation = attnproc.explain(q, case.k, case.v, mask=case.mask, backend=backend).accumulation
    return LIMIT_OF_FLOAT16_IN_FLOAT16 if accumulation == "float16" else LIMIT


def error_ratios(case):
    ours = run(case) | {"inference": run(case.but(grads=()))["out"]}
    exact = theirs_exactly = stock(case, torch.float64)

    def stock_of(case):
        torch.manual_seed(1)
        return stock(case, case.q.dtype, backend=None)

    default = stock_of(case)
    if case.dropout_p:  # Each side is judged under the mask that it drew.
        theirs_exactly = stock(case, torch.float64, kept=drawn_by(stock_of, case))
    for results in exact, theirs_exactly, default:
        results["inference"] = results["out"]
    return {name: rms(ours[name] - exact[name]) / rms(default[name] - theirs_exactly[name]) for name in ours}


def assert_within_limits(label, cases):
    """Judge the worst ratio among the cases."""
    ratios = [error_ratios(case) for case in cases]
    worst = {name: torch.tensor([ratio[name] for ratio in ratios]).max().item() for name in ratios[0]}
    print(f"error ratios, {label}:", ", ".join(f"{name} {ratio:.2f}" for name, ratio in worst.items()))
    assert all(ratio <= limit_for(cases[0]) for ratio in worst.values()), ratios


@in_half_precision
@pytest.mark.parametrize(
    ("keys", "dim"),
    [(2048, 64), (2048, 72), (2048, 128), (2048, 256), (2048, 512), (77, 64)] if ON_GPU else [(150, 64)],
)
@pytest.mark.parametrize("sharpness", [0.1, 1, 4, 16, 64])
def test_random_inputs_from_flat_to_very_sharp(target, keys, dim, sharpness):
    case = target.case(queries=2048, keys=keys, heads=4, dim=dim) if ON_GPU else target.case(keys=keys, dim=dim)
    case.q *= sharpness
    assert_within_limits(f"{target}, {keys} keys, dim {dim}, scores of deviation {sharpness}", [case])


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize("kind", ["key bias", "regions", "biases"])
@pytest.mark.parametrize("sharpness", [1, 16])
def test_masked_inputs(target, kind, sharpness):
    case, token = target.case(queries=2048, keys=2048, heads=4, dim=128), torch.arange(2048, device=DEVICE)
    case.q *= sharpness
    case.mask = {
        "key bias": (-10000 * ((token >= 60) & (token < 300))).to(target.dtype),
        "regions": (token[:, None] // 600 == token // 600) | (token < 600),
        "biases": target.random(2048, 2048),
    }[kind]
    assert_within_limits(f"{target}, {kind}, scores of deviation {sharpness}", [case])


@pytest.mark.gpu
@on(Target("triton", torch.float16), Target("triton", torch.bfloat16), Target("triton", torch.float32))
@pytest.mark.parametrize("sharpness", [1, 16])
def test_a_learned_bias(target, sharpness):
    case = target.case(4, 512, 512, heads=8, mask=target.random(1, 8, 512, 512), grads=("q", "k", "v", "mask"))
    case.q *= sharpness
    assert_within_limits(f"{target}, learned bias, scores of deviation {sharpness}", [case])


@pytest.mark.gpu
@on(Target("triton", torch.float32))
@pytest.mark.parametrize("dim", [40, 128])
@pytest.mark.parametrize("sharpness", [1, 16])
def test_float32(target, dim, sharpness):
    case = target.case(queries=2048, keys=2048, heads=4, dim=dim)
    case.q *= sharpness
    assert_within_limits(f"{target}, dim {dim}, scores of deviation {sharpness}", [case])


@pytest.mark.gpu
@on(Target("hopper", torch.bfloat16))
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("sharpness", [0.1, 1, 4, 16])
def test_scores_in_base_two(target, dim, sharpness):
    case = target.case(queries=2048, keys=2048, heads=4, dim=dim, scale=BASE_TWO_SCALE)
    case.q *= sharpness * dim**-0.5 / BASE_TWO_SCALE
    assert_within_limits(f"{target}, base two, dim {dim}, scores of deviation {sharpness}", [case])


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize("sharpness", [1, 4])
def test_scores_with_a_large_common_offset(target, sharpness):
    case = target.case(queries=2048, keys=2048, heads=4)
    case.q *= sharpness
    case.q[..., 0], case.k[..., 0] = 32, -80
    assert_within_limits(f"{target}, offset, scores of deviation {sharpness}", [case])


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", ["square", "more keys", "more queries", "key mask"])
def test_causal_calls(target, dim, kind):
    queries, keys = {"more keys": (1100, 2048), "more queries": (2048, 1100)}.get(kind, (2048, 2048))
    mask = (torch.arange(keys, device=DEVICE) % 700 < 600) if kind == "key mask" else None
    case = target.case(1, queries, keys, heads=4, kv_heads=2, dim=dim, causal=True, mask=mask)
    assert_within_limits(f"{target}, causal, {kind}, dim {dim}", [case.but(q=case.q * each) for each in (1, 4, 16)])


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True)])
def test_dropout(target, dim, causal):
    case = target.case(2, 512, 512, heads=4, dim=dim, causal=causal, dropout_p=0.1)
    assert_within_limits(f"{target}, dropout, dim {dim}", [case.but(q=case.q * each) for each in (1, 4, 16)])


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"causal": True, "dim": 128}, {"causal": True, "dim": 256}, {"dropout_p": 0.1}],
    ids=str,
)
def test_a_sink_with_no_value(target, options):
    """Nearly all of dK's error lies in one number a head, so it takes many heads to measure it."""
    cases = [target.case(8, 300, 300, heads=32, **options) for _ in range(3)]
    for case, by in zip(cases, (4, 6.5, 9), strict=True):
        lift(case, 0, by)
        case.v[:, 0] = 0
    assert_within_limits(f"{target}, sink, {options}", cases)


@pytest.mark.gpu
@on(Target("auto", torch.float16), Target("auto", torch.bfloat16))
@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 8192, 128), (1, 200, 128), (64, 5000, 64)])
def test_few_queries(target, queries, keys, dim):
    case = target.case(1, queries, keys, heads=16, kv_heads=4, dim=dim, grads=())
    assert_within_limits(f"{target}, {queries} x {keys}", [case.but(q=case.q * each) for each in (1, 4)])


def cases_of(target, layers, **options):
    qkvs = [[x.to(DEVICE, target.dtype) for x in layer] for layer in layers]
    return [target.case(*q.shape[:2], k.shape[1], *q.shape[2:], **options).but(q=q, k=k, v=v) for q, k, v in qkvs]


@pytest.mark.download
@in_half_precision
def test_a_trained_model_looking_at_a_photo(target):
    layers = captures("dinov2")
    assert len(layers) == 12
    layers = layers if ON_GPU else [[x[:, :, :1] for x in layers[number]] for number in (0, 8)]
    assert_within_limits(f"{target}, DINOv2", cases_of(target, layers))


@pytest.mark.gpu
@pytest.mark.download
@in_half_precision
@pytest.mark.parametrize("dropout_p", [0, 0.1])
def test_a_trained_model_reading(target, dropout_p):
    cases = cases_of(target, captures("smollm2"), causal=True, dropout_p=dropout_p)
    assert_within_limits(f"{target}, SmolLM2, dropout {dropout_p}", cases)


@pytest.mark.gpu
@pytest.mark.download
@on(Target("auto", torch.float16), Target("auto", torch.bfloat16))
def test_a_trained_model_decoding(target):
    """Each of the last 64 tokens is a sample, which sees the keys before them all."""
    steps = [[q[0, -64:, None], *(x[:, :-64].repeat(64, 1, 1, 1) for x in kv)] for q, *kv in captures("smollm2")]
    layers = [[x[:count] for x in layer] for layer in steps for count in (8, 64)]  # with and without splits
    assert_within_limits(f"{target}, SmolLM2 decoding", cases_of(target, layers, grads=()))
