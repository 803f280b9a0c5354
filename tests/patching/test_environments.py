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


@pytest.mark.not_on_turing
def test_without_a_c_compiler(tmp_path):
    """On NVIDIA cards the kernels start through the driver. On ROCm they need Triton's launcher, which needs one."""
    hidden = "import os; os.environ.pop('CC', None); os.environ.pop('TRITON_INTERPRET', None)"
    printed = run_python(hidden + PATCHED_PIPELINES, PATH=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path))
    on_nvidia = torch.cuda.is_available() and not torch.version.hip
    assert printed.splitlines()[-1] == ("triton" if on_nvidia else "chunked")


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
