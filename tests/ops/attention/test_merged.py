"""A call on merged heads gives what `attention` gives on their views, whether it is the first or a warm one."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

import attnproc
from attnproc.ops.attention import merged
from attnproc.processors.fused.operations import attend_merged
from attnproc.settings import Settings

pytestmark = [pytest.mark.usefixtures("fresh_dispatch"), pytest.mark.not_on_turing]

DIM = 16


@pytest.fixture
def ways(device, backend):
    """(on merged heads, on views)"""
    name = "auto" if backend == "triton" and device.type == "cuda" else backend

    def on_merged(q, k, v):
        return attend_merged(q, k, v, q.shape[2] // DIM, Settings(name), None)

    def on_views(*tensors):
        return attnproc.attention(*(x.unflatten(2, (-1, DIM)) for x in tensors), backend=name).flatten(2)

    return on_merged, on_views


def projections(device, batch=2, queries=40, keys=24, heads=2, dtype=torch.float16):
    lengths = queries, keys, keys
    return [torch.randn(batch, n, heads * DIM, device=device, dtype=dtype, requires_grad=True) for n in lengths]


def both_passes(attend, inputs, loss=lambda out: out.sin().sum()):
    out = attend(*inputs)
    return out, torch.autograd.grad(loss(out), inputs)


def assert_same(ways, run):
    on_merged, on_views = ways
    expected = run(on_views)
    for _ in ("first", "warm"):
        torch.testing.assert_close(run(on_merged), expected, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(2, 40, 24, 2), (1, 40, 40, 1), (1, 1, 1, 2), (0, 40, 24, 2)], ids=str)
def test_both_passes(ways, device, sizes):
    inputs = projections(device, *sizes)
    assert_same(ways, lambda attend: both_passes(attend, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [77, 1024])
def test_a_unets_sizes(device, keys):
    inputs = [torch.randn(2, n, 1280, device=device).half().requires_grad_() for n in (1024, keys, keys)]
    ways = (
        lambda *tensors: attend_merged(*tensors, 20, Settings(), None),
        lambda *tensors: attnproc.attention(*merged.split(20, *tensors)).flatten(2),
    )
    assert_same(ways, lambda attend: both_passes(attend, inputs))


@pytest.mark.parametrize("queries", [1, 40])
@torch.no_grad()
def test_inference_with_one_length_after_another(ways, device, queries):
    calls = [projections(device, queries=queries, keys=keys) for keys in (24, 25)]
    assert_same(ways, lambda attend: [attend(*inputs) for inputs in calls])


LAYOUTS = {
    "a slice of a wider projection": lambda x: torch.cat([x, x], 2)[..., : x.shape[2]],
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_in_another_layout(ways, device, layout):
    inputs = projections(device)
    both_passes(ways[0], inputs)
    assert_same(ways, lambda attend: both_passes(lambda *x: attend(*map(LAYOUTS[layout], x)), inputs))


def test_a_gradient_that_is_expanded(ways, device):
    inputs = projections(device)
    assert_same(ways, lambda attend: both_passes(attend, inputs, torch.sum))


@pytest.mark.parametrize("layout", ["transposed", "misaligned"])
def test_saved_tensors_that_come_back_in_another_layout(ways, device, layout):
    inputs = projections(device)

    def run(attend):
        with saved_tensors_hooks(torch.Tensor.detach, lambda x: LAYOUTS[layout](x) if x.dim() else x):
            return both_passes(attend, inputs)

    assert_same(ways, run)


def test_autocast(ways, device):
    inputs = projections(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.float16):
        assert_same(ways, lambda attend: both_passes(attend, inputs))
        assert ways[0](*inputs).dtype == torch.float16


def second_derivative(attend, inputs):
    first = torch.autograd.grad(attend(*inputs).sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def batched_gradients(attend, inputs):
    out = attend(*inputs)
    return torch.autograd.grad(out, inputs, torch.stack([out.detach(), out.detach().cos()]), is_grads_batched=True)


def tangent(attend, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(inputs[0], inputs[0].cos()), *inputs[1:])).tangent


def mapped(attend, inputs):
    return torch.func.vmap(attend)(*(x[:, None] for x in inputs))


@pytest.mark.parametrize("transform", [second_derivative, batched_gradients, tangent, mapped])
def test_transforms_after_a_warm_call(ways, device, transform):
    inputs = projections(device)
    both_passes(ways[0], inputs)
    assert_same(ways, lambda attend: transform(attend, inputs))


def test_a_mode_sees_both_passes_after_a_warm_call(ways, device):
    inputs, counts = projections(device), []
    for attend in ways:
        both_passes(attend, inputs)
        with FlopCounterMode(display=False) as counter:
            both_passes(attend, inputs)
        counts.append(counter.get_flop_counts()["Global"])
    assert counts[0] == counts[1] and len(counts[0]) == 2


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad])
def test_a_warm_call_makes_no_view(ways, device, monkeypatch, context):
    pytest.importorskip("triton")
    inputs = projections(device)
    with context():
        ways[0](*inputs)
        monkeypatch.delattr(merged, "split")
        out = ways[0](*inputs)
    assert out.shape == inputs[0].shape and out._base is None
    if out.requires_grad:
        assert [x.shape for x in torch.autograd.grad(out, inputs, out.detach())] == [x.shape for x in inputs]
