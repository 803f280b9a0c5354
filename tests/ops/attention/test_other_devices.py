"""What "fastest" may try on Apple's and Intel's GPUs, which the tests only pretend to have."""

import pytest
import torch
from torch.torch_version import TorchVersion

from attnproc import dispatch
from attnproc.ops.attention import binding, fastest, sdpa_private, serving, torch_kernels
from attnproc.ops.attention.arguments import Call
from attnproc.runtime.choosing import Choice, Explanation
from attnproc.settings import Settings
from attnproc_kernels.attention.problem import Problem

CHUNKED = Choice(Explanation("chunked", {"triton": ("needs another device",)}), None)


def call(device, dim=64, queries=4096, v_dim=None):
    shapes = torch.Size([1, queries, 8, dim]), torch.Size([1, 4096, 8, v_dim or dim])
    return Call(Problem(torch.float16, dim, v_dim or dim), torch.device(device), *shapes)


@pytest.fixture
def apple(monkeypatch):
    """The meta device, with the kernels of an Apple GPU and a torch that tiles them."""
    monkeypatch.setitem(sdpa_private.KERNELS, "meta", sdpa_private.KERNELS["mps"])
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    monkeypatch.delenv("PYTORCH_MPS_DISABLE_PREFILL_ATTENTION", raising=False)


def is_tried(call):
    (metal,) = torch_kernels.backends(call.device)
    return not [*metal.refusals(call)]


def test_apples_kernel_is_tried_only_where_it_is_tiled(apple):
    assert [dim for dim in range(8, 513, 8) if is_tried(call("meta", dim))] == [32, 64, 72, 80, 96, 128, 256]
    assert not is_tried(call("meta", 64, v_dim=128))
    choice = fastest.choose(call("meta", 40), CHUNKED)
    assert choice.kernels is None and "not torch metal: would hold the whole score matrix" in str(choice.explanation)


def test_a_torch_without_the_tiled_kernel_gets_only_a_few_queries(apple, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.1"))
    assert [queries for queries in (1, 8, 9, 4096) if is_tried(call("meta", queries=queries))] == [1, 8]


def test_the_tiled_kernel_can_be_turned_off(apple, monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_DISABLE_PREFILL_ATTENTION", "1")
    assert not is_tried(call("meta"))


def test_an_intel_gpu_is_told_that_there_is_nothing_to_try():
    reason = "has no kernel that attnproc can try on xpu"
    choice = fastest.choose(call("xpu"), CHUNKED)
    assert choice.kernels is None and f"not torch: {reason}" in str(choice.explanation)
    with pytest.raises(dispatch.BackendRefused, match=reason):
        fastest.choose(call("xpu"), None)


def test_the_report_does_not_advise_autotuning_with_one_candidate():
    line = serving.describe(torch.device("xpu"), Settings())
    assert "slower than stock" in line and "fastest" not in line


@pytest.mark.parametrize(("device", "is_advised"), [("mps", True), ("xpu", False)])
def test_the_warning_advises_fastest_only_where_that_has_a_kernel_to_try(device, is_advised, fresh_dispatch):
    with pytest.warns(dispatch.FallbackWarning, match="attnproc.unpatch") as caught:
        binding._warn_of_chunked_math(CHUNKED.explanation, torch.device(device), Settings())
    assert ("fastest" in str(caught[0].message)) == is_advised
