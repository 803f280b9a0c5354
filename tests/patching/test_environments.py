"""Fresh processes: what importing costs and adds, and machines that lack Triton or a C compiler."""

import pytest
import torch

from tests.common import run_python

PATCHED_PIPELINES = """
import torch, attnproc
from tests.common import assert_matches
from tests.pipelines import FAMILIES, generate, no_sdpa, pipeline

torch.backends.cudnn.allow_tf32 = False
for name in FAMILIES:
    pipe, arguments = pipeline(name, device="cuda" if torch.cuda.is_available() else "cpu")
    expected = generate(pipe, arguments)
    attnproc.patch(pipe)
    with no_sdpa():
        assert_matches(generate(pipe, arguments), expected)
print(*sorted(attnproc.dispatch.backends_used()))
"""


def test_without_triton():
    hidden = "import sys; sys.modules['triton'] = None"  # Python's way of saying that a module is not to be found.
    assert run_python(hidden + PATCHED_PIPELINES).splitlines()[-1] == "chunked"


def run_without_a_c_compiler(code, folder):
    """With an empty cache, since Triton keeps there what a C compiler has built for it."""
    hidden = "import os; os.environ.pop('CC', None); os.environ.pop('TRITON_INTERPRET', None)"
    return run_python(hidden + code, PATH=str(folder), TRITON_CACHE_DIR=str(folder)).splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.not_on_turing
def test_without_a_c_compiler(tmp_path):
    """On NVIDIA cards the kernels start through the driver. On ROCm they need Triton's launcher, which needs one."""
    assert run_without_a_c_compiler(PATCHED_PIPELINES, tmp_path) == ("chunked" if torch.version.hip else "triton")


def test_a_kernel_compiles_and_reaches_a_mock_driver_without_a_c_compiler(tmp_path):
    pytest.importorskip("triton")
    code = """
import torch
from triton.backends.compiler import GPUTarget

from attnproc.ops.attention.arguments import Call
from attnproc.ops.attention.backends import BACKENDS
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards, cuda_driver
from attnproc_kernels.runtime.launch import Card

calls = []

class Driver:
    def __getattr__(self, name):
        return lambda *_: calls.append(name) or 0

cuda_driver.library, cuda_driver.current_stream, cards.emulated = Driver, lambda device: 0, lambda device: None
Card.of = lambda device: Card(GPUTarget("cuda", 80, 32), 163 * 1024, 108)

q = torch.zeros(1, 16, 1, 16, dtype=torch.float16)
portable, call = BACKENDS["triton"], Call(Problem.of(q, q, None, False, 0.25, False), q.device, q.shape, q.shape)
portable.kernels(*portable.variant(call)).bind_forward(q, q, q, None, 0.25)(q, q, q, None)
print(calls.count("cuModuleLoadData"), calls.count("cuLaunchKernelEx"))
"""
    assert run_without_a_c_compiler(code, tmp_path) == "1 1"


def test_the_libraries_are_extended_when_the_program_imports_them():
    code = """
import sys, torch, attnproc

attnproc.attention(*torch.randn(3, 1, 4, 2, 8))
print([name for name in ("diffusers", "transformers") if name in sys.modules])

import diffusers, transformers

config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=4, intermediate_size=4)
print(transformers.AutoModel.from_config(config, attn_implementation="attnproc").config._attn_implementation)
classes = diffusers.DiffusionPipeline, diffusers.ModularPipeline, diffusers.UNet2DModel
print(all(hasattr(cls, "set_attn_processor") for cls in classes))
"""
    assert run_python(code).splitlines()[-3:] == ["[]", "attnproc", "True"]
