"""The five reported failures of other attention kernels that this project exists to end."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnproc
from attnproc import dispatch
from tests.reference import (
    DEVICE,
    ON_GPU,
    Target,
    assert_same_bits,
    check,
    in_half_precision,
    on,
    on_every_backend,
    once_a_backend,
    run,
    served,
)

ORDERS = list(itertools.permutations(range(4)))


def stored_as(tensor, order):
    """The same values, with the dimensions in this order in memory."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


@once_a_backend
@pytest.mark.parametrize("batch", [1, 2])
def test_diffusers_1261_backward_pass_takes_heads_in_every_dimension_order(target, batch):
    case = target.case(batch, 64, 64, heads=8, dim=40)
    expected = check(case)
    # The interpreter gets every order in which the kernels read q in place, and one that has to be copied.
    slow = target.backend == "triton" and not ON_GPU
    for order in [order for order in ORDERS if order[3] == 3] + ORDERS[-1:] if slow else ORDERS:
        views = {name: stored_as(getattr(case, name), order) for name in "qkv"}
        assert_same_bits(run(case.but(**views)), expected)


@on_every_backend
@pytest.mark.parametrize("batch", [1, 2])
def test_diffusers_1261_packed_qkv_under_checkpointing(target, batch):
    packed = target.random(batch, 64, 3 * 320).requires_grad_()
    case = target.case(batch, 64, 64, heads=8, dim=40)
    case.q, case.k, case.v = packed.unflatten(2, (3, 8, 40)).unbind(2)
    with served(case):  # A refusal inside `checkpoint` would leave its hooks installed.
        attnproc.explain(case.q, case.k, case.v, backend=case.backend)
    out = checkpoint(case.attend, case.q, case.k, case.v, use_reentrant=batch == 1)
    out.backward(case.d_out)
    dq, dk, dv = packed.grad.unflatten(2, (3, 8, 40)).unbind(2)
    check(case, {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv})


@on(Target("triton", torch.float32), Target("chunked", torch.float32))
@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (128, 128), (32, 264)])
def test_xformers_517_float32_gradients_above_dim_64_are_not_zero(target, dim, v_dim):
    check(target.case(dim=dim, v_dim=v_dim))


@pytest.mark.gpu
@pytest.mark.parametrize("kilobytes", [99, 64])
@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (128, 128), (32, 264)])
@pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")
def test_xformers_517_on_a_card_with_little_shared_memory(monkeypatch, request, kilobytes, dim, v_dim):
    from attnproc_kernels.runtime.launch import Card

    case = Target("auto", torch.float32).case(dim=dim, v_dim=v_dim)
    card = Card.of(case.q.device)
    card = dataclasses.replace(card, shared_memory=min(card.shared_memory, 1024 * kilobytes))
    monkeypatch.setattr(Card, "of", lambda device: card)
    dispatch.forget()
    request.addfinalizer(dispatch.forget)
    check(case)


@in_half_precision
@pytest.mark.parametrize("dim", [80, 160])
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_xformers_631_half_precision_gradients_above_dim_64_are_not_nan(target, dim):
    with torch.autograd.detect_anomaly():
        check(target.case(queries=1024, keys=77, dim=dim))


@in_half_precision
def test_xformers_631_a_step_under_grad_scaler_moves_the_weights(target):
    case = target.case(queries=1024, keys=77, dim=80)
    layers = torch.nn.ModuleList(torch.nn.Linear(80, 80, bias=False) for _ in "qkv").to(DEVICE)
    before = [weight.detach().clone() for weight in layers.parameters()]
    optimizer, scaler = torch.optim.SGD(layers.parameters(), lr=1.0), torch.amp.GradScaler(DEVICE.type)
    with served(case), torch.autocast(DEVICE.type, target.dtype):
        out = case.attend(*(layer(x) for layer, x in zip(layers, (case.q, case.k, case.v), strict=True)))
    scaler.scale((out.float() - case.d_out).square().mean()).backward()
    scaler.step(optimizer)
    for weight, old in zip(layers.parameters(), before, strict=True):
        assert weight.isfinite().all() and (weight != old).float().mean() > 0.99


@on_every_backend
def test_pytorch_132004_dim_512_does_not_return_stale_memory(target):
    case = target.case(queries=256, keys=256, dim=512)
    for grads in (), ("q", "k", "v"):
        freed = [torch.full_like(case.q, torch.nan) for _ in range(16)]
        del freed
        check(case.but(grads=grads))


@on_every_backend
@pytest.mark.parametrize("layout", ["transposed", "dim first", "sliced", "all strides 0"])
def test_diffusers_9768_incoming_gradient_has_any_strides(target, layout):
    case = target.case(2, 70, 70, heads=2) if not ON_GPU else target.case(2, heads=2)
    batch, queries, heads, dim = case.q.shape
    case.d_out = {
        "transposed": target.random(batch, heads, queries, dim).transpose(1, 2),
        "dim first": stored_as(case.d_out, (3, 0, 1, 2)),
        "sliced": target.random(batch, queries + 9, heads + 1, 2 * dim)[:, 9:, 1:, :dim],
        "all strides 0": target.random().expand(case.q.shape),
    }[layout]
    check(case)
