"""What only chunked math does: any cut into tiles, the row statistics that all backends share, and dropout."""

import math

import pytest
import torch

import attnproc
from attnproc.ops.attention import reference
from attnproc.ops.attention.arguments import Options
from tests.reference import DEVICE, Target, assert_same_bits, check, run

FLOAT32 = Target("chunked", torch.float32)


def cut_into(monkeypatch, tile):
    for name in "CPU_TILE", "GPU_TILE":
        monkeypatch.setattr(reference, name, tile)


def on_the_cpu(case):
    return case.but(**{name: getattr(case, name).cpu() for name in ("q", "k", "v", "d_out")})


def weights_after_dropout(p, batch=2, queries=200, keys=128, heads=4):
    """With equal scores and v the identity, the output shows each weight's fate."""
    q, k = (torch.zeros(batch, length, count, 8, device=DEVICE) for length, count in [(queries, heads), (keys, 2)])
    v = torch.eye(keys, device=DEVICE)[:, None].expand(batch, keys, 2, keys)
    return keys * attnproc.attention(q, k, v, dropout_p=p, backend="chunked")


@pytest.mark.parametrize("heads_a_tile", [0, 2, 3, 6, 12])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask_shape", [(3, 6, 9, 11), (3, 1, 1, 11), (1, 6, 9, 11)], ids=str)
def test_any_cut_into_tiles_is_right(monkeypatch, heads_a_tile, causal, mask_shape):
    cut_into(monkeypatch, (4, 5, 20 * heads_a_tile))
    options = {"mask": FLOAT32.random(*mask_shape), "causal": causal, "grads": ("q", "k", "v", "mask")}
    check(FLOAT32.case(3, 9, 11, heads=6, kv_heads=2, dim=4, v_dim=3, **options))


@pytest.mark.parametrize("key_sum", [1, 200])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout_p", [0, 0.3])
@pytest.mark.parametrize(("queries", "keys"), [(9, 23), (23, 20), (9, 0)])
def test_gradients_keep_their_bits_when_keys_are_summed_in_spans(
    monkeypatch, key_sum, causal, dropout_p, queries, keys
):
    cut_into(monkeypatch, (4, 5, 240))
    case = FLOAT32.case(3, queries, keys, heads=6, kv_heads=2, dim=4, v_dim=3)
    inputs = [tensor.requires_grad_() for tensor in (case.q, case.k, case.v, FLOAT32.random(3, 1, queries, keys))]
    out = attnproc.attention(*inputs[:3], mask=inputs[3], causal=causal, dropout_p=dropout_p, backend="chunked")
    at_once = torch.autograd.grad(out, inputs, case.d_out, retain_graph=True)
    monkeypatch.setattr(reference, "KEY_SUM", key_sum)
    assert all(map(torch.equal, torch.autograd.grad(out, inputs, case.d_out), at_once))


@pytest.mark.parametrize("float_mask", [False, True])
def test_statistics_give_the_lse(float_mask):
    case = FLOAT32.case(2, 9, 11, heads=3)
    keep = torch.rand(2, 1, 9, 11, device=DEVICE) < 0.8
    keep[:, :, 4] = False
    bias = keep.float().log()
    options = Options(causal=False, scale=0.3, training=True)
    _, stats = reference.forward(case.q, case.k, case.v, bias if float_mask else keep, None, options)
    expected = (0.3 * torch.einsum("bqhd,bkhd->bhqk", case.q, case.k) + bias).logsumexp(-1)
    seen = expected.isfinite()
    torch.testing.assert_close((stats[0] * (1 if float_mask else 0.3) + stats[1] * math.log(2))[seen], expected[seen])
    assert (stats[0][~seen] == 0).all() and (stats[1][~seen] == math.inf).all()


def test_dropout_depends_on_the_seed_and_not_on_the_tiles(monkeypatch):
    torch.manual_seed(1)
    whole = weights_after_dropout(0.5)
    cut_into(monkeypatch, (70, 50, 1))
    torch.manual_seed(1)
    assert torch.equal(weights_after_dropout(0.5) == 0, whole == 0)


def test_the_backward_pass_sees_the_forward_pass_dropout(monkeypatch):
    cut_into(monkeypatch, (3, 4, 30))
    float64 = Target("chunked", torch.float64)
    case = float64.case(1, 5, 6, heads=2, kv_heads=1, dim=3, mask=float64.random(5, 6))

    def attend(q, k, v, mask):
        torch.manual_seed(1)
        return attnproc.attention(q, k, v, mask=mask, dropout_p=0.4, backend="chunked")

    inputs = [tensor.requires_grad_() for tensor in (case.q, case.k, case.v, case.mask)]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_a_call_without_dropout_leaves_the_generator_alone():
    case = FLOAT32.case(queries=5, keys=7)
    generator = torch.cuda if DEVICE.type == "cuda" else torch
    state = generator.get_rng_state()
    assert_same_bits(run(case), run(case))
    assert torch.equal(generator.get_rng_state(), state)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("grads", [(), ("q", "k", "v")], ids=["inference", "training"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"scale": -0.2}], ids=str)
def test_any_number_of_threads_shares_out_the_heads(set_threads, threads, grads, options):
    set_threads(threads)
    check(on_the_cpu(FLOAT32.case(2, 1040, 600, heads=4, kv_heads=2, dim=8, v_dim=16, grads=grads, **options)))


@pytest.mark.parametrize("heads_a_tile", [0, 1, 2, 3, 6, 12])
def test_ordinary_inference_on_a_cpu_needs_no_maximum_in_any_cut(monkeypatch, set_threads, heads_a_tile):
    set_threads(1)
    cut_into(monkeypatch, (4, 5, 20 * heads_a_tile))
    monkeypatch.delattr(reference, "_online_softmax")
    check(on_the_cpu(FLOAT32.case(3, 9, 11, heads=6, kv_heads=2, dim=4, v_dim=3, grads=())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [2.0**-100, 1, 2.0**100])
@pytest.mark.parametrize("row", [0, 8])
def test_inference_on_a_cpu_is_right_at_either_end_of_the_exponent_range(monkeypatch, dtype, size, row):
    """One row's scores are moved, through where weights, sums and products leave the range. Its output must stay."""
    cut_into(monkeypatch, (4, 5, 20))
    q, k, v = torch.zeros(1, 9, 1, 2, dtype=dtype), torch.ones(1, 11, 1, 2, dtype=dtype), torch.rand(1, 11, 1, 3) + 1
    q[..., 0], k[0, :, 0, 0] = 1, torch.arange(11) / 4
    expected = k[0, :, 0, 0].double().softmax(0) @ v[0, :, 0].double()
    for shift in *range(-760, -700, 3), *range(-110, 100), *range(700, 715):
        q[0, row, 0, 1] = shift
        out = attnproc.attention(q, k, v.to(dtype) * size, scale=1.0, backend="chunked")
        error = (out[0, :, 0].double() / size / expected - 1).abs().max()
        assert error < (8 + abs(shift)) * torch.finfo(dtype).eps, shift


@pytest.mark.parametrize(("keys", "dim"), [(4096, 8), (4096, 512), (4097, 8), (16_384, 8), (16_385, 8)])
def test_inference_on_one_thread_takes_long_rows_and_wide_heads(set_threads, keys, dim):
    set_threads(1)
    check(on_the_cpu(FLOAT32.case(1, 260, keys, dim=dim, grads=())))


@pytest.mark.parametrize("keys", [1, 14, 15, 16, 30, 31])
@pytest.mark.parametrize("heads_a_tile", [1, 2, 6])
@pytest.mark.parametrize("v_dim", [3, 4])
def test_inference_on_a_cpu_is_right_where_a_span_of_keys_ends(monkeypatch, set_threads, keys, heads_a_tile, v_dim):
    set_threads(1)
    cut_into(monkeypatch, (12, 5, 60 * heads_a_tile))  # With a head to a group, a span is 15 keys.
    monkeypatch.delattr(reference, "_online_softmax")
    check(on_the_cpu(FLOAT32.case(2, 29, keys, heads=4, kv_heads=2, dim=4, v_dim=v_dim, grads=())))


@pytest.mark.parametrize(("keys", "copies"), [(15, 1), (30, 3)])
def test_inference_on_a_cpu_copies_keys_once_if_they_fit_in_a_span(monkeypatch, set_threads, keys, copies):
    set_threads(1)
    cut_into(monkeypatch, (12, 5, 60))
    case = on_the_cpu(FLOAT32.case(2, 29, keys, heads=2, dim=4, grads=()))
    load, copied = reference._Tiles.load, []

    def counting(tiles, tensor, index):
        tile = load(tiles, tensor, index)
        copied.append(tile.numel())
        return tile

    monkeypatch.setattr(reference._Tiles, "load", counting)
    attnproc.attention(case.q, case.k, case.v, backend="chunked")
    assert sum(copied) == case.q.numel() + copies * (case.k.numel() + case.v.numel())
