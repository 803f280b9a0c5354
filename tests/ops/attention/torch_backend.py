"""What the tests of the backends "fastest" and "torch" share."""

import torch

import attnproc
from attnproc.ops.attention import sdpa_private, torch_kernels
from tests.reference import DEVICE, ON_GPU, Target

FASTEST = Target("fastest", torch.float16)
SOME_KERNEL = "efficient" if ON_GPU else "flash"  # The one that takes the most calls.


def only(monkeypatch, name, fused):
    monkeypatch.setitem(sdpa_private.KERNELS[DEVICE.type], name, fused)
    monkeypatch.setattr(torch_kernels, "stock_kernels", lambda device: [name])


def coins(*shape):
    return (torch.rand(shape) < 0.7).to(DEVICE)


def explain(case):
    q = case.q.detach().requires_grad_(bool(case.grads))
    return attnproc.explain(q, case.k, case.v, mask=case.mask, causal=case.causal, backend=case.backend)
