"""A recomputation saves what its forward pass saved, and a policy can spare attention the recomputation."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnproc
from attnproc.ops.attention import binding
from attnproc.ops.prologue.function import prologue
from attnproc.ops.swiglu.function import join_swiglu
from attnproc.processors.fused.operations import attend_merged
from attnproc.settings import Settings
from attnproc_kernels.prologue import Norm, Rope, Stream

pytestmark = pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")


def attend(q, k, v, mask=None, **options):
    return attnproc.attention(q, k, v, mask=mask, **options)


def norm_and_rotate(text, image, weight, table):
    norm, table = Norm("rms", 1e-6, weight=weight), table.detach()
    return prologue(Stream(text, norm), Stream(image, norm, Rope(table.cos(), table.sin())), settings=Settings())


QUERIES, PROMPT = (2, 64, 2, 16), (2, 4, 2, 16)
OPERATIONS = {
    "self-attention": (attend, [QUERIES] * 3),
    "cross-attention": (attend, [QUERIES, PROMPT, PROMPT]),
    "a bias and dropout": (functools.partial(attend, dropout_p=0.5), [QUERIES, PROMPT, PROMPT, (64, 4)]),
    "merged heads": (functools.partial(attend_merged, heads=2, settings=Settings(), mask=None), [(2, 64, 32)] * 3),
    "prologue": (norm_and_rotate, [PROMPT, QUERIES, (16,), (64, 16)]),
    "swiglu": (functools.partial(join_swiglu, settings=Settings()), [(2, 5, 16), (2, 5, 32)]),
}
OBSERVERS = {"counter": functools.partial(FlopCounterMode, display=False), "dual level": forward_ad.dual_level}


def gradients(function, inputs, around_forward=contextlib.nullcontext, around_backward=contextlib.nullcontext):
    torch.manual_seed(1)
    with around_forward():
        loss = function(*inputs).sin().sum()
    with around_backward():
        return torch.autograd.grad(loss, inputs, materialize_grads=True)


@pytest.mark.parametrize("observed", ["around_forward", "around_backward"])
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_one_pass_alone_is_observed(name, observer, observed, device):
    operation, shapes = OPERATIONS[name]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    checkpointed = functools.partial(checkpoint, operation, use_reentrant=False)
    results = gradients(checkpointed, inputs, **{observed: OBSERVERS[observer]})
    torch.testing.assert_close(results, gradients(operation, inputs))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("kept", "forward_passes"),
    [(torch.ops.attnproc.attention.default, 1), (torch.ops.aten._scaled_dot_product_flash_attention.default, 2)],
    ids=["ours", "aten's"],
)
def test_a_policy_that_lists_our_operator_keeps_its_results(kept, forward_passes, compiled, device):
    def block(x):
        return attend(x.sin(), x.cos(), x)

    policy = functools.partial(create_selective_checkpoint_contexts, [kept])

    def checkpointed(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=policy)

    torch.compiler.reset()
    function = torch.compile(checkpointed, fullgraph=True, backend="aot_eager") if compiled else checkpointed
    inputs = [torch.randn(QUERIES, device=device, requires_grad=True)]
    expected = gradients(block, inputs)
    with mock.patch.object(binding, "forward", wraps=binding.forward) as forward:
        torch.testing.assert_close(gradients(function, inputs), expected)
    assert forward.call_count == forward_passes
