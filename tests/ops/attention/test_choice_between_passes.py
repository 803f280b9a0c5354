"""Gradients are right when a backward pass would choose another backend than its forward pass did."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attnproc import dispatch
from attnproc.ops.attention import sdpa_private
from tests.ops.attention.torch_backend import FASTEST, SOME_KERNEL, coins, only
from tests.reference import DEVICE, ON_GPU, Target, both_passes, check

pytestmark = pytest.mark.usefixtures("fresh_dispatch")


@pytest.fixture
def switchable(monkeypatch):
    """Leave torch one kernel, which `sdpa_kernel(MATH)` turns off on a CPU as it does on a GPU. Gives its passes."""
    real = sdpa_private.KERNELS[DEVICE.type][SOME_KERNEL]
    passes = {"forward": mock.Mock(wraps=real.forward), "backward": mock.Mock(wraps=real.backward)}
    takes = real.takes if ON_GPU else lambda x: torch.backends.cuda.flash_sdp_enabled()
    only(monkeypatch, SOME_KERNEL, real._replace(takes=takes, **passes))
    return passes


def only_math():
    return sdpa_kernel(SDPBackend.MATH)


def through_the_operator(attend):
    def watched(*inputs, **named):
        with FlopCounterMode(display=False):
            return attend(*inputs, **named)

    return watched


either_way = pytest.mark.parametrize("way", [lambda attend: attend, through_the_operator], ids=["eager", "operator"])


@either_way
def test_a_forward_pass_under_math_and_a_backward_pass_outside(autotuner, switchable, way):
    case = FASTEST.case(2, 150, 150, heads=2, causal=True)
    check(case, both_passes(case, way(only_math()(case.attend))))
    assert not autotuner and not switchable["backward"].called


def test_a_recomputation_may_have_another_backend_than_its_forward_pass(autotuner, switchable):
    case = FASTEST.case(2, 150, 150, heads=2, causal=True)
    out = checkpoint(case.attend, case.q.requires_grad_(), case.k, case.v, use_reentrant=False)
    dispatch.forget()
    switchable["backward"].reset_mock()
    with only_math():
        (dq,) = torch.autograd.grad(out, case.q, case.d_out)
    check(case, {"out": out.detach(), "dq": dq})
    assert "torch" not in dispatch.backends_used() and switchable["backward"].call_count == 1


@pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")
def test_a_gradient_that_torchs_kernel_lacks_and_that_the_forward_pass_did_not_foresee():
    case = Target("torch", torch.float32).case(queries=40, keys=77, grads=("q", "mask"))
    case.mask = torch.randn(1, 1, 40, 77, device=DEVICE)

    def exported(q, k, v, mask):
        return torch.ops.attnproc.attention(q, k, v, mask, False, 0.125, 0.0, None, "torch", False, False)[0]

    check(case, both_passes(case, exported))


@either_way
@pytest.mark.parametrize("backend", ["fastest", "torch"])
def test_a_backward_pass_under_math(autotuner, switchable, way, backend):
    case = Target(backend, torch.float16).case(2, 150, 150, heads=2, causal=True)
    inputs = [x.requires_grad_() for x in (case.q, case.k, case.v)]
    out = way(case.attend)(*inputs)
    dispatch.forget()
    switchable["backward"].reset_mock()
    with only_math():
        dq, dk, dv = torch.autograd.grad(out, inputs, case.d_out)
    check(case, {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv})
    assert switchable["backward"].call_count == (way is not through_the_operator)


def offloading():
    """With pinned memory, `save_on_cpu` gives every tensor back dense. A CPU has none."""
    if ON_GPU:
        return torch.autograd.graph.save_on_cpu(pin_memory=True)
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x)


@either_way
@pytest.mark.parametrize("winner", ["torch", "ours"])
@pytest.mark.not_on_turing
def test_an_expanded_mask_that_comes_back_dense(autotuner, switchable, way, winner):
    case = Target("fastest", torch.bfloat16).case(2, 64, 64, 2, 32, mask=coins(2, 1, 1, 64).expand(2, 2, 64, 64))

    def attend(**inputs):
        autotuner.winner = winner
        with offloading():
            out = way(case.attend)(**inputs)
        autotuner.winner = "ours" if winner == "torch" else "torch"  # If the backward pass autotunes.
        return out

    check(case, both_passes(case, attend))
    assert len(autotuner) == len(dispatch.backends_used()) == (2 if way is through_the_operator else 1)
