"""A library that intercepts SDPA gets the call that stock makes, and one that only observes costs no kernel."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import attnproc
from tests.common import assert_differs, assert_matches
from tests.pipelines import no_sdpa
from tests.processors.fused.models import twin_calls
from tests.processors.layers import FUSED, changed, either_order, every_layer, pair

pytestmark = pytest.mark.usefixtures("without_gradients")
SDPA = F.scaled_dot_product_attention


def with_other_keys(query, key, value, attn_mask=None, *args, **kwargs):
    """A mock of fetching another rank's keys."""
    key, value = torch.cat([key, 2 * key.flip(-2)], -2), torch.cat([value, -value], -2)
    return SDPA(query, key, value, None if attn_mask is None else torch.cat([attn_mask] * 2, -1), *args, **kwargs)


class Gathering(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (with_other_keys if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})


class Observing(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


@every_layer
def test_a_mode_gets_the_call_and_the_report_says_so(name, device):
    stock, ours = pair(name, device)
    before = stock()
    with Gathering():
        expected = stock()
        with no_sdpa():
            assert_matches(ours(), expected)
    assert_differs(expected, before)
    assert f"1 attention only: SDPA is intercepted by {__name__}.Gathering" in str(attnproc.patch(ours))

    assert_matches(ours(), before)
    assert "intercepted" not in str(attnproc.patch(ours))
    with Gathering():
        assert "intercepted" in str(attnproc.patch(ours))


@either_order
@every_layer
@pytest.mark.filterwarnings("ignore:attnproc found nothing")
def test_an_assigned_sdpa_gets_the_call_and_the_report_says_so(name, order, device):
    with pytest.MonkeyPatch.context() as patch:
        before, stock, ours = changed(
            name, order, lambda _: patch.setattr(F, "scaled_dot_product_attention", with_other_keys), device
        )
        assert_differs(stock(), before)
        assert torch.equal(ours(), stock())
        report = attnproc.patch(ours)
    assert not report.taken and f"scaled_dot_product_attention was replaced by code from {__name__}" in str(report)
    with no_sdpa():
        assert_matches(ours(), before)
    assert attnproc.patch(ours).components["Layer"].fused == (name in FUSED)


@every_layer
def test_a_mode_that_only_observes_sees_sdpa_and_costs_no_attention_kernel(name, device):
    pytest.importorskip("triton")
    stock, ours = pair(name, device, "triton")
    expected = stock()
    with no_sdpa(), torch.device(device), Observing() as outer, Observing() as inner:
        out = ours()
    assert_matches(out, expected)
    assert outer.seen.count(SDPA) == inner.seen.count(SDPA) == 1


@pytest.mark.parametrize("name", FUSED)
def test_a_default_device_keeps_the_fused_processor(name, device):
    stock, ours = pair(name, device)
    expected = stock()
    with no_sdpa(), torch.device(device), twin_calls(ours) as layers:
        assert_matches(ours(), expected)
    assert not layers


@pytest.mark.parametrize("name", ["cogvideox-5b", "twin-sdpa"])
@pytest.mark.parametrize("way", ["mode", "assignment"])
def test_a_compiled_layer_runs_the_stock_code_too(name, way, monkeypatch):
    torch.compiler.reset()
    stock, ours = (torch.compile(layer, fullgraph=True, backend="eager") for layer in pair(name))
    before = ours()
    if way == "assignment":
        monkeypatch.setattr(F, "scaled_dot_product_attention", with_other_keys)
    with Gathering() if way == "mode" else contextlib.nullcontext():
        expected, out = stock(), ours()
    assert_differs(expected, before)
    assert_matches(out, expected)


@pytest.mark.parametrize("assigned", [False, True])
def test_our_function_is_offered_to_modes_as_torchs_is(assigned, monkeypatch):
    qkv = torch.randn(3, 2, 2, 5, 8)
    expected = with_other_keys(*qkv)
    if assigned:
        monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.scaled_dot_product_attention)
    with Gathering():
        assert_matches(attnproc.scaled_dot_product_attention(*qkv), expected)


def test_a_wrapper_around_our_function_runs_once_under_a_mode(monkeypatch):
    qkv = torch.randn(3, 2, 2, 5, 8)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *qkv: 2 * attnproc.scaled_dot_product_attention(*qkv))
    with Observing():
        out = F.scaled_dot_product_attention(*qkv)
    assert_matches(out, 2 * SDPA(*qkv))


def test_a_mode_can_view_the_result_as_it_could_torchs():
    class Viewing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            return out.view(-1) if func is SDPA else out

    qkv = torch.randn(3, 2, 2, 5, 8)
    with Viewing():
        assert_matches(attnproc.scaled_dot_product_attention(*qkv), SDPA(*qkv))


class Split(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is SDPA:
            with torch._C.DisableTorchFunctionSubclass():
                return with_other_keys(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


class Tagged(torch.Tensor):
    pass


@every_layer
def test_a_tensor_subclass_gets_the_call_only_if_it_may_want_it(name, device):
    stock, ours = pair(name, device)
    before, expected = stock(), stock(stock.tokens.as_subclass(Split))
    assert_differs(expected, before)
    assert_matches(ours(ours.tokens.as_subclass(Split)), expected)
    assert f"intercepted by {__name__}.Split" in str(attnproc.patch(ours))
    with no_sdpa():
        assert_matches(ours(ours.tokens.as_subclass(Tagged)), before)
