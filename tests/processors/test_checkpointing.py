"""A recomputation goes through a layer the way that its forward pass went, whoever observes either of them."""

import gc
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import attention_backend
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnproc
from attnproc.runtime import checkpointing, torch_private, torch_public
from tests.pipelines import no_sdpa
from tests.processors.fused.models import assert_same, twin_calls
from tests.processors.layers import every_layer, pair
from tests.processors.test_interception import SDPA, Observing, Tagged

either_pass = pytest.mark.parametrize("observed", ["forward", "recomputation"])


@contextmanager
def hooks_on_every_part(layer):
    with ExitStack() as stack:
        for module in layer.modules():
            stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


@contextmanager
def global_hook(layer):
    with register_module_forward_hook(lambda *_: None):
        yield


OBSERVERS = {
    "flop counter": lambda layer: FlopCounterMode(display=False),
    "function mode": lambda layer: Observing(),
    "hooks": hooks_on_every_part,
    "global hook": global_hook,
}


def only_in(observed, observer):
    """The two contexts of a checkpoint."""
    return (observer(), nullcontext()) if observed == "forward" else (nullcontext(), observer())


def gradients(layer, outputs, tokens):
    weights = dict(layer.named_parameters(), tokens=tokens)
    loss = sum(out.float().sin().sum() for out in outputs)
    found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(weights, found, strict=True) if gradient is not None}


def checkpointed(layer, observed, *observers):
    """The gradients after a forward pass for each observer."""
    tokens = layer.tokens.clone().requires_grad_()
    contexts = [partial(only_in, observed, partial(observer, layer)) for observer in observers]
    outputs = [checkpoint(layer, tokens * 0.9**i, use_reentrant=False, context_fn=c) for i, c in enumerate(contexts)]
    return gradients(layer, outputs, tokens)


@either_pass
@every_layer
def test_several_passes_with_an_observer_each_give_the_gradients_of_stock(name, observed, device):
    stock, ours = pair(name, device)
    observers = nullcontext, *OBSERVERS.values(), nullcontext
    assert_same(
        checkpointed(ours, observed, *observers), checkpointed(stock, observed, *[nullcontext] * len(observers))
    )


@either_pass
@pytest.mark.parametrize("observer", ["function mode", "hooks"])
@pytest.mark.parametrize("name", ["flux", "ltx"])
@pytest.mark.not_on_turing
def test_scaled_queries_meet_the_scale_that_they_were_made_for(name, observer, observed, device):
    """In bfloat16 only a fused processor scales its queries, which no check of shapes would notice."""
    layer = pair(name, device)[1]
    tokens = layer.tokens.clone().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        with OBSERVERS[observer](layer) if observed == "forward" else nullcontext():
            out = layer(tokens.clone())  # Autocast would cast a leaf only once.
        found = checkpointed(layer, observed, OBSERVERS[observer])
    assert_same(found, gradients(layer, [out], tokens), tolerance=0)


def test_one_checkpoint_may_call_a_layer_both_ways_and_be_recomputed_twice(device):
    def twice(layer, tokens, observer):
        with next(observer, nullcontext()):
            first = layer(tokens)
        return first * layer(0.5 * tokens) * checkpoint(layer, -tokens, use_reentrant=False)

    def run(layer):
        tokens = layer.tokens.clone().requires_grad_()
        out = checkpoint(twice, layer, tokens, iter([Observing()]), use_reentrant=False)
        out.sum().backward(retain_graph=True)
        return gradients(layer, [out], tokens)

    assert_same(*map(run, reversed(pair("flux", device))))


@pytest.mark.parametrize("name", ["sd", "flux", "twin-dispatcher"])
@either_pass
def test_a_wrapper_around_sdpa_in_one_pass_alone(name, observed, device):
    def wrapper(layer):
        return mock.patch.object(F, "scaled_dot_product_attention", lambda *args, **kwargs: SDPA(*args, **kwargs))

    stock, ours = pair(name, device)
    assert_same(checkpointed(ours, observed, wrapper), checkpointed(stock, observed, wrapper))


@either_pass
def test_another_backend_of_diffusers_in_one_pass_alone(observed):
    stock, ours = pair("flux")
    found = checkpointed(ours, observed, lambda layer: attention_backend("_native_flash"))
    assert_same(found, checkpointed(stock, observed, nullcontext))


@either_pass
@pytest.mark.parametrize("observer", ["flop counter", "function mode"])
@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_the_drop_in(kind, observer, observed, device):
    x = torch.randn(2, 3, 5, 8, device=device, requires_grad=True)
    contexts = partial(only_in, observed, partial(OBSERVERS[observer], None))
    with no_sdpa():
        arguments = [x.as_subclass(kind)] * 3
        out = checkpoint(attnproc.scaled_dot_product_attention, *arguments, use_reentrant=False, context_fn=contexts)
        (found,) = torch.autograd.grad(out.sin().sum(), x)
    assert_same({"x": found}, {"x": torch.autograd.grad(SDPA(x, x, x).sin().sum(), x)[0]})


def test_an_unobserved_layer_stays_fused_and_leaves_no_record(device):
    layer = pair("flux", device)[1]
    gc.collect()
    before = len(checkpointing._recorded), len(checkpointing._left_to_repeat)
    with twin_calls(layer) as calls:
        checkpointed(layer, "forward", nullcontext)
    assert not calls
    assert (len(checkpointing._recorded), len(checkpointing._left_to_repeat)) == before


def test_a_torch_that_does_not_name_its_checkpoint_still_trains(monkeypatch):
    monkeypatch.setattr(torch_private, "current_checkpoint", torch_public.current_checkpoint)
    assert_same(*(checkpointed(layer, "forward", nullcontext) for layer in reversed(pair("flux"))))
