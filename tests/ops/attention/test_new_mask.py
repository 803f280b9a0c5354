"""The change that CONTRIBUTING.md shows, made to a copy of the kernels, gives every family a sliding window."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from attnproc.ops.attention import backends
from attnproc.ops.attention.arguments import Call
from attnproc_kernels.attention.problem import Problem
from tests.common import ROOT
from tests.conftest import ARCHITECTURE
from tests.reference import DEVICE, ON_GPU, Target, check

# It leaves tiles on each edge of the band, tiles inside it, and tiles of either side that see nothing.
WINDOW, LONG, SHORT = 170, 600, 300


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("hopper", marks=pytest.mark.hopper),
        pytest.param("mma", marks=pytest.mark.mma),
        pytest.param("triton", marks=pytest.mark.not_on_turing),
    ],
)
def test_one_file_adds_a_kind_of_mask(backend, tmp_path):
    shutil.copytree(ROOT / "kernels" / "attnproc_kernels", tmp_path / "attnproc_kernels")
    file = tmp_path / "attnproc_kernels" / "attention" / "common" / "mask.py"
    source = file.read_text(encoding="utf-8")
    (diff,) = re.findall(r"```diff\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"), re.DOTALL)
    for hunk in diff.split("@@\n"):
        before, after = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    file.write_text(source, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *sys.path])}
    subprocess.run([sys.executable, "-m", __name__, backend], env=environment, check=True)


def check_window(target, queries, keys, padded):
    """On the kernels themselves, since the self-check's reference knows no window."""
    case, scale = target.case(queries=queries, keys=keys, heads=2 if ON_GPU else 1, kv_heads=1), 0.125
    key_mask = (torch.arange(keys, device=DEVICE) % 150 < 140).view(1, 1, 1, keys) if padded else None
    inputs = case.q, case.k, case.v, key_mask
    call = Call(Problem.of(case.q, case.v, key_mask, False, scale, True), case.q.device, case.q.shape, case.v.shape)
    backend = backends.BACKENDS[target.backend]
    kernels = backend.kernels(*backend.variant(call))
    out, stats = kernels.bind_forward(*inputs, scale)(*inputs)
    *gradients, _ = kernels.bind_backward(case.d_out, *inputs, scale)(case.d_out, *inputs, out, stats)
    window = (torch.arange(queries, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)).abs() <= WINDOW
    results = dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True))
    check(case.but(mask=window & key_mask if padded else window), results)


if __name__ == "__main__":
    torch.manual_seed(0)
    Problem.window = WINDOW
    has_bfloat16 = ON_GPU and ARCHITECTURE != 75
    check_window(Target(sys.argv[1], torch.float16), LONG, SHORT, padded=True)
    check_window(Target(sys.argv[1], torch.bfloat16 if has_bfloat16 else torch.float16), SHORT, LONG, padded=False)
