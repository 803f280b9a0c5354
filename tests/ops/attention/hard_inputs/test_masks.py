"""What masks mean, and masks that leave a row or a tile with nothing."""

import itertools
import math

import pytest
import torch

import attnproc
from attnproc.ops.attention import binding
from attnproc_kernels.attention.problem import Problem
from tests.reference import (
    DEVICE,
    KERNELS,
    KEYS,
    ON_GPU,
    QUERIES,
    TARGETS,
    assert_rounds_to,
    check,
    in_half_precision,
    on,
    on_every_backend,
    once_a_backend,
    run,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


def coins(*shape):
    return (torch.rand(shape) < 0.6).to(DEVICE)


def spelled(keep, spelling, dtype):
    """A bool mask, or the float mask that says the same."""
    if spelling == "bool":
        return keep
    excluded = {"-inf": -math.inf, "finfo.min": torch.finfo(dtype).min, "-10000": -10000}[spelling]
    return torch.zeros_like(keep, dtype=dtype).masked_fill_(~keep, excluded)


@on_every_backend
def test_a_bool_mask_excludes(target):
    keep = coins(KEYS)
    case = target.case(mask=keep)
    results = check(case)
    check(case.but(k=case.k[:, keep], v=case.v[:, keep], mask=None), {name: results[name] for name in ("out", "dq")})
    assert not results["dk"][:, ~keep].any() and not results["dv"][:, ~keep].any()


@on_every_backend
def test_a_float_mask_of_zeros_and_ones_adds(target):
    keep = coins(KEYS)
    assert check(target.case(mask=keep.to(target.dtype)))["dv"][:, ~keep].any(-1).all()


@once_a_backend
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_an_integer_mask_raises(target, dtype):
    with pytest.raises((TypeError, ValueError), match=str(dtype).removeprefix("torch.")):
        run(target.case(mask=coins(KEYS).to(dtype)))


@once_a_backend
@pytest.mark.parametrize("varies", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_a_mask_broadcasts_along_any_dimensions(target, varies):
    full = (2, 2, QUERIES, KEYS) if ON_GPU else (2, 2, 19, 77)
    mask = coins(*(size if varying else 1 for size, varying in zip(full, varies, strict=True)))
    mask[0, 0, 0, 0] = True
    check(target.case(2, *full[2:], heads=2, kv_heads=1, mask=mask))


@once_a_backend
@pytest.mark.parametrize("layout", ["a column", "expanded", "for each head, strided"])
def test_a_bias_that_is_the_same_for_all_of_a_querys_keys(target, layout):
    """It changes a query's output only by hiding every key, or by rounding the scores away."""
    queries = QUERIES if ON_GPU else 9
    biases = torch.randn(2, 2, queries, 3, device=DEVICE)
    biases[..., 2, :], biases[..., 5, :], biases[1, 0, 7] = -math.inf, -1e30, -math.inf
    column = biases[0, 0, :, :1].clone()
    mask = {"a column": column, "expanded": column.expand(queries, KEYS)}.get(layout, biases[..., 1:2])
    case = target.case(2, queries, heads=2, mask=mask)
    out = check(case)["out"]
    assert not out[:, 2].any()
    assert_rounds_to(out[:, 5], case.v.double().mean(1))


@pytest.mark.gpu
@on(*KERNELS)
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
@pytest.mark.parametrize("keys", [1, 32768], ids=["a column", "expanded"])
def test_a_mask_is_not_expanded_along_the_keys(target, spelling, keys):
    keep = coins(32768, 1)
    case = target.case(queries=32768, keys=32768, mask=spelled(keep, spelling, target.dtype).expand(-1, keys), grads=())
    unmasked = run(case.but(mask=None))["out"]
    run(case)
    torch.cuda.reset_peak_memory_stats()
    before, out = torch.cuda.memory_allocated(), run(case)["out"]
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 2**20
    assert_rounds_to(out, unmasked * keep[..., None])


@pytest.mark.parametrize("backend", ["chunked", "fastest"])
def test_neither_autocast_nor_folding_a_batch_expands_a_mask(backend, monkeypatch):
    reached, forward = [], binding.forward
    monkeypatch.setattr(binding, "forward", lambda *arguments: reached.append(arguments[3]) or forward(*arguments))
    q, k, v = torch.randn(3, 2, 3, 1, 40, 8, device=DEVICE)
    mask = spelled(coins(2, 1, 1, 40, 1), "-inf", torch.float32).expand(2, 3, 1, 40, 40)
    with torch.autocast(DEVICE.type, torch.float16):
        out = attnproc.scaled_dot_product_attention(q, k, v, mask, backend=backend)
    assert [each.untyped_storage().nbytes() for each in reached] == [2 * 3 * 40 * 2]
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.half().double() for x in (q, k, v, mask)))
    assert_rounds_to(out, exact)
    q, k, v = (x[0].transpose(1, 2) for x in (q, k, v))
    assert attnproc.explain(q, k, v, mask=mask[0], backend=backend).backend != "torch"


@once_a_backend
@pytest.mark.parametrize("layout", ["2-D", "3-D", "transposed", "expanded", "every other key", "one element in"])
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_a_mask_over_77_keys_has_any_strides(target, layout, spelling):
    def mask(*shape):
        return spelled(coins(*shape), spelling, target.dtype)

    masks = {
        "2-D": mask(21, 77),
        "3-D": mask(2, 21, 77),
        "transposed": mask(1, 77, 21, 2).permute(0, 3, 2, 1),
        "expanded": mask(2, 1, 1, 77).expand(2, 2, 21, 77),
        "every other key": mask(2, 1, 1, 154)[..., ::2],
        "one element in": mask(155)[1:].view(2, 1, 1, 77),
    }
    check(target.case(2, 21, 77, heads=2, mask=masks[layout]))


@once_a_backend
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
@pytest.mark.parametrize(
    ("start", "keys", "pitch", "in_vectors"),
    [(0, 144, 144, True), (16, 144, 176, True), (1, 144, 176, False), (0, 144, 145, False), (0, 141, 144, False)],
)
def test_a_mask_is_read_16_bytes_at_a_time_only_if_every_row_allows(target, spelling, start, keys, pitch, in_vectors):
    queries = QUERIES if ON_GPU else 9
    mask = spelled(coins(2, 2, queries, pitch), spelling, target.dtype)[..., start : start + keys]
    case = target.case(2, queries, keys, heads=2, mask=mask)
    assert (Problem.of(case.q, case.v, mask, False, 1.0, True).mask_vector > 1) == in_vectors
    check(case)


@in_half_precision
def test_a_float32_mask_keeps_its_precision_beside_half_inputs(target):
    check(target.case(mask=300 + torch.randn(QUERIES, KEYS, device=DEVICE)))


@on_every_backend
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_a_query_that_sees_no_key_gets_zeros(target, spelling):
    keep, blind = coins(QUERIES, KEYS), [0, 77, QUERIES - 1]
    keep[blind] = False
    results = check(target.case(mask=spelled(keep, spelling, target.dtype)))
    assert not results["out"][:, blind].any() and not results["dq"][:, blind].any()


@on_every_backend
def test_a_sample_with_every_key_masked_gets_zeros(target):
    keep = coins(3, 1, 1, KEYS)
    keep[1] = False
    for name, result in check(target.case(batch=3, mask=keep)).items():
        assert not result[1].any(), name


@on_every_backend
@pytest.mark.parametrize("spelling", ["bool", "-inf", "finfo.min", "-10000"])
@pytest.mark.parametrize("seen", [slice(256, 320), slice(64)], ids=["last", "first"])
def test_whole_tiles_masked(target, spelling, seen):
    keep = torch.zeros(320, dtype=torch.bool, device=DEVICE)
    keep[seen] = True
    case = target.case(queries=QUERIES if ON_GPU else 9, keys=320, mask=spelled(keep, spelling, target.dtype))
    out = check(case)["out"]
    check(case.but(k=case.k[:, seen], v=case.v[:, seen], mask=None), {"out": out})


@on_every_backend
@pytest.mark.parametrize("masked_score", [1000, -1000])
def test_key_masks_with_holes_hide_any_score(target, masked_score):
    """Each sample has another pattern. A masked key must not become the reference of the softmax."""
    keep = torch.ones(5, 1, 1, 530, dtype=torch.bool, device=DEVICE)
    keep[0, ..., 20:77] = False
    keep[1, ..., 100:400] = False
    keep[2, ..., :-1] = False
    keep[3, ..., 1:] = False
    keep[4, ..., ::2] = False
    sizes = {"queries": 1000, "heads": 8} if ON_GPU else {"queries": 5}
    case = target.case(batch=5, keys=530, mask=keep, **sizes)
    case.q[..., 0] = 8
    case.k[..., 0] = torch.where(keep, 0, masked_score)[:, 0].mT
    check(case)
    check(case.but(grads=()))


def regions(queries, keys):
    """Two samples' masks with tiles that are empty, full and partial, and whole tiles of queries that see nothing."""
    rows, columns = torch.arange(queries, device=DEVICE)[:, None], torch.arange(keys, device=DEVICE)
    blocks = (rows // 300 == columns // 300) | (columns < 140)
    padded = ((rows < 40) | (rows >= 384)) & ((columns < 40) | (columns >= 512))
    return torch.stack([blocks, padded])[:, None]


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize("spelling", ["bool", "-inf", "zeros and ones"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_mask_of_regions(target, spelling, dim):
    keep = regions(1000, 900)
    mask = keep.to(target.dtype) if spelling == "zeros and ones" else spelled(keep, spelling, target.dtype)
    case = target.case(2, 1000, 900, heads=12, kv_heads=4, dim=dim, mask=mask)
    case.k[:, 650] *= 60  # Some tiles are redone, each by its own list.
    check(case)


@pytest.mark.gpu
@once_a_backend
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
@pytest.mark.parametrize("seen", [slice(130, 300), slice(70_000, 70_001), slice(-3, None)], ids=str)
def test_a_mask_over_more_key_tiles_than_a_list_holds(target, spelling, seen):
    keep = torch.zeros(130, 140_000, dtype=torch.bool, device=DEVICE)
    keep[1:, seen] = True
    keep[:128, 1000:1200] = True
    check(target.case(queries=130, keys=140_000, mask=spelled(keep, spelling, target.dtype)))


@in_half_precision
def test_a_key_bias_that_is_repeated_for_each_head(target):
    """As diffusers gives it. Only the first tile of one sample has keys to see."""
    keep = torch.arange(300, device=DEVICE) < torch.tensor([40, 290], device=DEVICE)[:, None, None, None]
    mask = spelled(keep, "-10000", target.dtype).repeat(1, 2, 1, 1)
    mask[0, 1, 0, :20] = 3
    check(target.case(2, QUERIES if ON_GPU else 9, 300, heads=2, mask=mask))


@on(*(target for target in TARGETS if target.dtype != torch.float16))
@pytest.mark.parametrize("bias", [-1e9, "finfo.min"])
def test_a_finite_mask_over_a_whole_row_gives_the_mean(target, bias):
    bias = torch.finfo(target.dtype).min if bias == "finfo.min" else bias
    case = target.case(queries=8, keys=77, mask=torch.full((77,), bias, dtype=target.dtype, device=DEVICE))
    case.d_out.fill_(1)
    results = check(case, oracle=torch.float32)
    assert_rounds_to(results["out"], case.v.double().mean(1, keepdim=True))
    assert_rounds_to(results["dv"], 8 / 77)
