"""Few queries over many keys, and a cache that grows."""

import itertools
import math

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import backends
from attnproc.runtime import choosing, selfcheck
from attnproc_kernels.attention.common import schedule
from attnproc_kernels.attention.problem import Problem
from tests.ops.attention.hard_inputs.strains import on_strained_scores
from tests.ops.attention.hard_inputs.test_backward import assert_replays_give_the_same_bits
from tests.reference import DEVICE, HALF, ON_GPU, Target, check, on, run, stock

# On Turing only "auto" leads to these kernels, and without a GPU only "triton".
BACKEND = "auto" if ON_GPU else "triton"
FLOAT16 = Target(BACKEND, torch.float16)
in_each_dtype = on(*(Target(BACKEND, dtype) for dtype in (HALF if ON_GPU else HALF[:1])))
KEYS = 3001 if ON_GPU else 300


def step(target, keys=KEYS, batch=1, queries=1, heads=4, kv_heads=1, **options):
    """As transformers' caches hold them, keys and values have heads before tokens."""
    case = target.case(batch, queries, keys, heads, kv_heads=kv_heads, grads=(), **options)
    case.k, case.v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (case.k, case.v))
    return case


@pytest.fixture
def choices(monkeypatch, fresh_dispatch):
    """The number of keys in each call that is bound, as a list that fills."""
    seen, choose = [], backends.choose
    monkeypatch.setattr(backends, "choose", lambda q, k, *rest: seen.append(k.shape[1]) or choose(q, k, *rest))
    return seen


@pytest.mark.parametrize(
    ("shape", "few"),
    [
        ((64, 32, 1, 5, 128), True),
        ((1, 16, 64, 16384, 64), True),
        ((16, 32, 32, 2048, 128), True),
        ((1, 2, 512, 16384, 64), True),
        ((16, 32, 64, 2048, 128), False),
        ((2, 8, 64, 77, 160), False),
        ((1, 1, 1, 4096, 512), False),
    ],
    ids=str,
)
def test_which_calls_have_few_queries(shape, few):
    batch, heads, queries, keys, dim = shape
    q, v = (torch.empty(batch, tokens, heads, dim, device="meta") for tokens in (queries, keys))
    assert Problem.of(q, v, None, False, 1.0, False).few_queries == few
    assert not Problem.of(q, v, None, False, 1.0, True).few_queries


@pytest.mark.gpu
def test_auto_splits_the_keys_of_a_step(fresh_dispatch):
    check(step(FLOAT16))
    assert dispatch.backends_used() == {"triton"}


@in_each_dtype
@on_strained_scores
def test_split_keys_with_strained_scores(target, strain):
    check(strain(step(target)))


@pytest.mark.parametrize("splits", [1, 2, 4, 5, 16, 17, 64, 999] if ON_GPU else [1, 5, 17])
def test_any_number_of_splits_even_if_some_get_no_keys(monkeypatch, fresh_dispatch, splits):
    check(case := step(FLOAT16, queries=3, heads=3, v_dim=40))
    monkeypatch.setattr(schedule, "count_splits", lambda *_: splits)
    choosing.remembered.clear()
    check(case)


@pytest.mark.gpu
@pytest.mark.not_on_turing
@pytest.mark.parametrize(
    ("dtype", "batch", "queries", "heads", "kv_heads", "dim"),
    [
        (torch.bfloat16, 1, 1, 32, 8, 128),
        (torch.bfloat16, 17, 1, 16, 8, 64),
        (torch.bfloat16, 2, 5, 14, 2, 64),
        (torch.bfloat16, 1, 1, 71, 1, 64),
        (torch.bfloat16, 1, 150, 3, 3, 64),
        (torch.float16, 2, 8, 8, 2, 256),
        (torch.float16, 2, 2, 6, 3, 20),
        (torch.float32, 2, 2, 6, 3, 80),
    ],
    ids=str,
)
def test_groups_of_any_size_share_their_keys(dtype, batch, queries, heads, kv_heads, dim):
    check(step(Target("triton", dtype), KEYS, batch, queries, heads, kv_heads, dim=dim))


@pytest.mark.parametrize("queries", [1, 3])
def test_left_padding_in_a_static_cache(queries):
    """Whole splits see no key, and so does the last sample."""
    case, keys = step(FLOAT16, batch=3, queries=queries), torch.arange(KEYS, device=DEVICE)
    padding = torch.tensor([0, KEYS // 2, KEYS], device=DEVICE).view(3, 1, 1, 1)
    case.mask = (padding <= keys) & (keys <= 2 * KEYS // 3 + torch.arange(queries, device=DEVICE)[:, None])
    case.k[:, 3 * KEYS // 4 :] = 1000
    assert not check(case)["out"][2].any()


def test_a_position_bias_for_each_head():
    """As T5's decoder gives it."""
    bias = FLOAT16.random(1, KEYS, 4).permute(2, 0, 1)[None]
    bias[..., : KEYS // 2] = -math.inf
    check(step(FLOAT16, batch=2, kv_heads=2, mask=bias))


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_passes_through_the_merge_to_the_outputs_that_it_should(name):
    case = step(FLOAT16, heads=4, kv_heads=2)
    getattr(case, name)[0, -1, 1, 3] = torch.nan
    assert torch.equal(run(case)["out"].isnan(), stock(case, torch.float64)["out"].isnan())


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (9, 1), (1, 4)])
def test_a_thousand_replays_of_a_step_give_the_same_bits(batch, queries):
    assert_replays_give_the_same_bits(step(FLOAT16, KEYS, batch, queries, heads=8, kv_heads=2, dim=128))


@pytest.mark.parametrize("masked", [False, True])
@on(FLOAT16, Target("chunked", torch.float32))
def test_a_growing_cache_compiles_once_and_is_bound_once_for_each_doubling(target, choices, masked):
    for keys in range(2, 600) if ON_GPU else (2, 3, 4, 127, 128, 129, 130, 256, 257):
        mask = (torch.arange(keys, device=DEVICE) > 0).view(1, 1, 1, keys) if masked else None
        case = step(target, keys, kv_heads=2, mask=mask)
        check(case) if keys % 50 == 0 or math.log2(keys) % 1 < 0.03 else run(case)
    assert choices == ([2, 3, 5, 9, 17, 33, 65, 129, 257, 513] if ON_GPU else [2, 3, 127, 129, 257])
    assert len(selfcheck._verdicts) == (target.backend != "chunked")


def test_a_steps_bits_do_not_depend_on_the_lengths_before_it(fresh_dispatch):
    case, shorter = step(FLOAT16, KEYS + 200), step(FLOAT16)
    first = run(case)["out"]
    choosing.remembered.clear()
    run(shorter)
    assert torch.equal(run(case)["out"], first)


def test_a_bound_step_is_not_taken_for_one_of_another_layout():
    case = step(FLOAT16, 40, batch=2, kv_heads=2, dim=16)
    tokens = [
        lambda x: x,
        lambda x: x.contiguous(),
        lambda x: x[:, :1].expand_as(x),
        lambda x: torch.cat([x, x[..., :1]], 3)[..., :16],
        lambda x: x.mT.contiguous().mT,
    ]
    full = torch.rand(2, 4, 1, 40, device=DEVICE) < 0.7
    masks = [full[:, :1], full[:, :1].expand_as(full), full, full[:1, :1], full[:, :1, :, :1], full[:, :1].half()]
    for layout, mask in [*itertools.product(tokens, masks[:1]), *itertools.product(tokens[:1], masks)]:
        check(case.but(k=layout(case.k), v=layout(case.v), mask=mask))


def test_a_bound_step_still_refuses_lengths_that_disagree():
    case, options = step(FLOAT16, 40, dim=16), {"backend": BACKEND}
    mask = torch.ones(1, 1, 1, 40, dtype=torch.bool, device=DEVICE)
    attnproc.attention(case.q, case.k, case.v, mask=mask, **options)
    with pytest.raises(ValueError, match="same numbers of keys"):
        attnproc.attention(case.q, case.k, case.v[:, :39], mask=mask, **options)
    with pytest.raises(ValueError, match="does not broadcast"):
        attnproc.attention(case.q, case.k[:, :39], case.v[:, :39], mask=mask, **options)
