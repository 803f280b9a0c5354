"""A first call compiles its model's kernels side by side, and says so."""

import os
import subprocess
import sys

import pytest
import torch

import attnproc
from attnproc.cli.models import MODELS
from attnproc.ops.attention import backends, binding, foresight
from attnproc.ops.attention.arguments import Call
from attnproc.runtime import choosing
from attnproc.runtime.choosing import Choice
from attnproc_kernels.attention.problem import Problem
from tests.common import ROOT

META = torch.device("meta")


@pytest.fixture
def calls(monkeypatch):
    """Those on meta tensors. No other test's model is expected."""
    made, real = [], binding.forward

    def forward(q, k, v, mask, seed, options):
        if not q.is_meta:  # as in the fused processor's self-check
            return real(q, k, v, mask, seed, options)
        made.append(Call(Problem.of(q, v, mask, False, options.scale, options.training), q.device, q.shape, v.shape))
        return torch.empty_like(q), None, binding.Binding(Choice(None, None), q, k, v, mask, options)

    monkeypatch.setattr(foresight, "_models", type(foresight._models)())
    monkeypatch.setattr(binding, "forward", forward)
    return made


@pytest.mark.parametrize("name", ["sd15", "sdxl-832x1216"])
def test_a_unets_first_call_foretells_all_the_others(calls, name):
    unet = MODELS[name].build(META, torch.float16)
    attnproc.patch(torch.nn.ModuleList([unet]), "triton")
    unet(**MODELS[name].inputs(unet, META, torch.float16))
    assert len(set(calls)) >= 4
    assert set(foresight.after(calls[0])) == {(call, "triton") for call in calls}
    assert not list(foresight.after(calls[1]))
    attnproc.unpatch(unet)
    assert not list(foresight.after(calls[0]))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.not_on_turing
def test_all_that_a_model_needs_is_compiled_at_its_first_call(device, monkeypatch, training):
    pytest.importorskip("triton")
    model, batches = torch.nn.Identity(), []
    foresight.expect(
        model, [foresight.Layer(3, 16, 0), foresight.Layer(3, 32, 1), foresight.Layer(3, 16, 0, 7)], "triton"
    )
    monkeypatch.setattr(backends, "compile_ahead", lambda builders, device, what: batches.append((builders, what)))
    monkeypatch.setattr(backends.probe, "check", lambda kernels, call: None)
    choosing.forget()
    x = torch.zeros(1, 640, 3, 16, device=device, requires_grad=training)
    for _ in range(2):
        attnproc.explain(x, x, x, backend="triton")
    choosing.forget()
    ((builders, what),) = batches
    assert what == "float32 attention at head dims 16 and 32" + ", forward and backward" * training
    problems = {builder.args[0] for builder in builders}
    assert {(x.dim, x.few_keys, x.training) for x in problems} == {
        (*kind, training) for kind in [(16, False), (32, False), (16, True)]
    }


COMPILING = """
import sys, threading, types, warnings, torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from attnproc.runtime import compiling
from attnproc_kernels import swiglu
from attnproc_kernels.runtime import compiler, launch

launch.Card.of = lambda device: launch.Card(GPUTarget("cuda", 86, 32), 99 << 10, 82)
compiler.os.cpu_count = lambda: 2
filters = list(warnings.filters)

def compile_ahead(what, terminal, *dtypes):
    def build(card):
        return types.SimpleNamespace(variants={x: launch.first_that_fits([swiglu.variant(x)], card) for x in dtypes})

    sys.stderr.isatty = lambda: terminal
    launch._compile.cache_clear()
    compiling.compile_ahead([build], torch.device("cuda"), what)
    assert not [thread for thread in threading.enumerate() if "attnproc" in thread.name]
    return launch._compile.cache_info().currsize

assert compile_ahead("a log file", False, torch.float32) == 1
assert compile_ahead("what is on disk", True, torch.float32) == 1
# Neither gets past here until the other has come too.
both, make_ptx = threading.Barrier(2, timeout=60), CUDABackend.make_ptx
CUDABackend.make_ptx = lambda *arguments: (both.wait(), make_ptx(*arguments))[1]
assert compile_ahead("two types", True, torch.float16, torch.complex64, torch.bfloat16) == 2
assert warnings.filters == filters
"""


def test_kernels_compile_side_by_side_and_a_terminal_hears_of_it_once(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", COMPILING], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [line for line in run.stderr.splitlines() if line.startswith("attnproc")] == [
        "attnproc: compiling kernels for two types. This happens once: they are kept on disk."
    ]
