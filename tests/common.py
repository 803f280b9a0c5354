import os
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

from tests.pipelines import cast, sharpen

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """TF32 would turn a difference in the last bit into one in the tenth. A folder's conftest.py imports this."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_matches(actual, expected):
    """Equal but for float32 rounding, on values of order one."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def assert_differs(actual, other):
    assert (actual - other).abs().max() > 2e-3


def denoiser_of(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def is_ours(processor_or_module):
    return type(processor_or_module).__module__.startswith("attnproc.")


def wan_vae(device="cpu"):
    """A model whose attention blocks have no processor, and a video for it."""
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(
        base_dim=8, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False]
    )
    return cast(sharpen(vae), device, torch.float32), torch.randn(1, 3, 1, 8, 8, device=device)


def run_python(code, *arguments, **environment):
    """Run `code` in a fresh interpreter that can import the tests, and return what it printed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | environment
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
