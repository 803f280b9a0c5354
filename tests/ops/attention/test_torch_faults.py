"""Faults that users have met in torch's and xformers' kernels, planted in the kernel that "fastest" would choose."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attnproc import dispatch
from attnproc.ops.attention import sdpa_private
from tests.ops.attention.torch_backend import FASTEST, SOME_KERNEL, explain, only
from tests.reference import DEVICE, Target, check
from tests.test_five_failures import ORDERS, stored_as

pytestmark = pytest.mark.usefixtures("fresh_dispatch")


@pytest.fixture
def plant(monkeypatch, autotuner):
    """Leave torch one kernel, which is always the fastest: a mock that runs a real one through a fault."""
    real = sdpa_private.KERNELS[DEVICE.type][SOME_KERNEL]

    def plant(forward=lambda real, *given: real(*given), backward=lambda real, *given: real(*given)):
        passes = {"forward": lambda *x: forward(real.forward, *x), "backward": lambda *x: backward(real.backward, *x)}
        only(monkeypatch, SOME_KERNEL, real._replace(**passes))

    return plant


def assert_still_torchs(*cases):
    for case in cases:
        check(case)
    assert dispatch.backends_used() == {"torch"} and not dispatch.failures()


def assert_set_aside(case):
    with pytest.warns(dispatch.FallbackWarning, match="the torch .*failed its self-check"):
        check(case)
    assert "torch" not in dispatch.backends_used()


def is_stored_by_token(x):
    _, heads, tokens, dim = x.shape
    return x.stride() == (tokens * heads * dim, dim, heads * dim, 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_diffusers_1261_a_backward_pass_that_crashes_on_other_strides(plant, batch):
    def backward(real, d_out, x, *saved):
        if not all(map(is_stored_by_token, x[:3])):
            raise RuntimeError("query is not contiguous")
        return real(d_out, x, *saved)

    plant(backward=backward)
    case = FASTEST.case(batch, 64, 64, heads=8, dim=40)
    packed = FASTEST.random(batch, 64, 3, 8, 40).requires_grad_()
    views = [{name: stored_as(getattr(case, name), order) for name in "qkv"} for order in ORDERS]
    assert_still_torchs(*(case.but(**view) for view in views))
    case.q, case.k, case.v = packed.unbind(2)
    checkpoint(case.attend, case.q, case.k, case.v, use_reentrant=batch == 1).backward(case.d_out)
    check(case, {"out": case.attend(case.q, case.k, case.v).detach(), "dq": packed.grad[:, :, 0]})


def test_xformers_517_float32_gradients_that_are_zero_above_dim_64(plant):
    plant(backward=lambda real, d_out, *rest: [x * (d_out.shape[3] <= 64) for x in real(d_out, *rest)[:3]])
    assert_set_aside(Target("fastest", torch.float32).case(dim=80))
    assert explain(Target("fastest", torch.float32).case(dim=64)).backend == "torch"


def test_xformers_631_gradients_that_are_nan_only_at_a_real_size(plant):
    def backward(real, d_out, *rest):
        dq, dk, dv = real(d_out, *rest)[:3]
        return dq, dk * (math.nan if d_out.shape[2] >= 1024 and d_out.shape[3] > 64 else 1), dv

    plant(backward=backward)
    assert explain(FASTEST.case(queries=256, keys=77, dim=80)).backend == "torch"
    assert_set_aside(FASTEST.case(queries=1024, keys=77, dim=80))


@pytest.mark.parametrize("grads", [(), ("q", "k", "v")])
def test_pytorch_132004_stale_memory_at_dim_512(plant, grads):
    """The worst stale memory is the right answer to the call before."""
    memory = {}

    def forward(real, x, training):
        out, lse = real(x, training)[:2]
        return memory.setdefault(out.shape, out) if x.q.shape[3] == 512 else out, lse

    plant(forward=forward)
    case = FASTEST.case(queries=256, keys=256, dim=512, grads=grads)
    explain(case)
    dispatch.forget()
    assert_set_aside(case)


def incoming_gradients(case):
    batch, queries, heads, dim = case.q.shape
    sliced = FASTEST.random(batch, queries + 9, heads + 1, 2 * dim)[:, 9:, 1:, :dim]
    layouts = [case.d_out, stored_as(case.d_out, (0, 2, 1, 3)), sliced, FASTEST.random().expand(case.q.shape)]
    return [case.but(d_out=d_out) for d_out in layouts]


def misread(x, strides):
    """x, as a kernel sees it that takes it to have these strides."""
    memory = x.as_strided([x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()], [1])
    return torch.nn.functional.pad(memory, (0, 4 * x.numel())).as_strided(x.shape, strides)


def test_diffusers_9768_a_backward_pass_that_takes_d_out_to_lie_as_out_does(plant):
    plant(backward=lambda real, d_out, x, out, lse: real(misread(d_out, out.stride()), x, out, lse))
    assert_still_torchs(*incoming_gradients(FASTEST.case(2, heads=2)))


def test_cudnn_keeps_the_strides_of_the_first_d_out_of_each_shape(plant):
    plans = {}
    plant(
        backward=lambda real, d_out, *rest: real(misread(d_out, plans.setdefault(d_out.shape, d_out.stride())), *rest)
    )
    assert_still_torchs(*incoming_gradients(FASTEST.case(2, heads=2)))
