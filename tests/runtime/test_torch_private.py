"""The check of torch's private names: it passes on this torch, and where it fails the results are the same."""

import contextlib
import importlib
from operator import attrgetter

import pytest
import torch
from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnproc
from attnproc.processors.fused import FUSED, eligibility
from attnproc.runtime import torch_private, torch_public
from tests.common import assert_matches, run_python
from tests.pipelines import denoiser, no_sdpa, predict

PUBLIC = torch_public.__name__


def start_anew():
    importlib.reload(torch_private)
    for fused in FUSED.values():
        eligibility.ineligibility(fused).state = None


@pytest.fixture
def starting(fresh_dispatch):
    """attnproc starts on a torch that the test has changed. That is then undone, since torch needs its own names."""

    @contextlib.contextmanager
    def starting():
        with pytest.MonkeyPatch.context() as patch:
            yield patch
            start_anew()

    yield starting
    start_anew()


@pytest.fixture
def fail_the_check(starting):
    def fail():
        with starting() as patch:
            patch.delattr(torch, "_fused_sdp_choice")

    return fail


def public_answers_in_use():
    names = (name for name, value in vars(torch_public).items() if getattr(value, "__module__", "") == PUBLIC)
    return {vars(torch_private).get(name) is vars(torch_public)[name] for name in names if name != "_perhaps"}


def test_this_torch_passes():
    assert torch_private.obstacle is None
    assert public_answers_in_use() == {False}


@pytest.mark.parametrize("path", torch_private.NAMES)
def test_any_missing_name_fails_it(path, starting):
    owner, _, name = path.rpartition(".")
    with starting() as patch:
        patch.delattr(attrgetter(owner)(torch) if owner else torch, name)
    assert name in torch_private.obstacle
    assert public_answers_in_use() == {True}


@pytest.mark.parametrize("table", torch_private.HOOK_TABLES)
def test_a_module_without_a_table_of_hooks_fails_it(table, starting):
    norm, build = torch.nn.RMSNorm(8), torch.nn.Module.__init__
    assert not torch_private.may_have_hooks(norm)
    with starting() as patch:
        patch.setattr(torch.nn.Module, "__init__", lambda module: build(module) or delattr(module, table))
    assert table in torch_private.obstacle and torch_private.may_have_hooks(norm)


def test_other_parameters_fail_it(starting):
    with starting() as patch:
        patch.setattr(torch._library.autograd, "make_autograd_impl", lambda op, info, more: None)
    assert "'more'" in torch_private.obstacle


def output_and_gradient(model, inputs):
    out = predict(model, inputs)
    return out, torch.autograd.grad(out.square().mean(), model.x_embedder.weight)[0]


def test_a_patched_model_still_trains_and_the_report_says_why_it_is_not_fused(fail_the_check, backend, device):
    model, inputs = denoiser("flux", batch=1, device=device)
    expected = output_and_gradient(model, inputs)
    fail_the_check()
    assert "2 attention only: attnproc does not know the internals of torch" in str(attnproc.patch(model, backend))
    with no_sdpa():
        assert_matches(output_and_gradient(model, inputs), expected)
    assert attnproc.dispatch.backends_used() == {backend}


def test_a_call_goes_through_its_operator(fail_the_check):
    def operators():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            attnproc.attention(*torch.randn(3, 1, 4, 2, 8))
        return {event.name for event in profile.events()}

    assert "attnproc::attention" not in operators()
    fail_the_check()
    assert "attnproc::attention" in operators()


def test_inference_keeps_its_tolerance(fail_the_check, tolerances, without_gradients):
    fail_the_check()
    attnproc.attention(*torch.randn(3, 1, 4, 2, 8), tolerance=0.05)
    assert tolerances == [0.05]


def test_autocast_is_still_followed(fail_the_check, device):
    fail_the_check()
    qkv = torch.randn(3, 1, 4, 2, 8, device=device)
    assert attnproc.attention(*qkv).dtype == torch.float32
    with torch.autocast(device.type, torch.bfloat16):
        assert attnproc.attention(*qkv).dtype == torch.bfloat16


def test_a_mode_that_intercepts_sdpa_still_gets_the_call(fail_the_check):
    fail_the_check()
    query, key, value = torch.randn(3, 1, 2, 4, 8)
    with AttentionScoreSkipFunctionMode():
        assert torch.equal(attnproc.scaled_dot_product_attention(query, key, value), value)


def test_a_tangent_is_still_carried(fail_the_check):
    fail_the_check()
    q, k, v = torch.randn(3, 1, 4, 2, 8)
    expected = attnproc.attention(q, k, v)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(attnproc.attention(q, k, forward_ad.make_dual(v, v))).tangent
    assert_matches(tangent, expected)  # The output is linear in v.


def test_transforms_and_a_compiler_still_work(fail_the_check):
    def loss(q):
        return attnproc.attention(q, k, v).square().sum()

    def results():
        torch.compiler.reset()
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        return torch.func.hessian(loss)(q), torch.vmap(torch.func.grad(loss))(q[None]), compiled(q)

    q, k, v = torch.randn(3, 1, 3, 1, 4)
    expected = results()
    fail_the_check()
    assert_matches(results(), expected)


@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])  # Emulating Turing turns off the CPU's kernel too.
def test_the_benchmark_does_not_guess_sdpas_kernel(fail_the_check):
    qkv = torch.randn(3, 1, 2, 4, 8)
    assert torch_private.default_sdpa_kernel(*qkv, None) == "flash"
    fail_the_check()
    assert torch_private.default_sdpa_kernel(*qkv, None) == "unknown"


@pytest.mark.gpu
@pytest.mark.not_on_turing
def test_kernels_still_run_on_the_current_stream():
    """A launch on any other stream would be left out of the graph."""
    code = """
import pytest, torch

with pytest.MonkeyPatch.context() as patch:
    patch.delattr(torch._C, "_cuda_getCurrentRawStream")
    import attnproc

qkv = torch.randn(3, 1, 200, 2, 64, device="cuda", dtype=torch.float16)
attnproc.attention(*qkv, backend="triton")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = attnproc.attention(*qkv, backend="triton")
qkv.normal_()
graph.replay()
print(torch.equal(out, attnproc.attention(*qkv, backend="triton")))
"""
    assert run_python(code).splitlines()[-1] == "True"
