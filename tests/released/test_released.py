"""Programs and files from the first release keep working. Its own code stores them here, on the installed libraries.

The archive is `git archive -9 -o tests/released/29a9da7.zip 29a9da7 attnproc kernels examples`.
"""

import inspect
import json
import pickle
import shutil
from importlib import metadata
from pathlib import Path

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from safetensors.torch import load_file

import attnproc
from attnproc.cli import bench, main
from attnproc_kernels.runtime import cards
from examples.dreambooth import train
from tests.common import assert_matches, is_ours, run_python
from tests.conftest import ARCHITECTURE
from tests.pipelines import denoiser, no_sdpa, predict
from tests.released import store

ON_THE_RELEASE = """
import pathlib, sys

release, folder = map(pathlib.Path, sys.argv[1:3])
sys.path[:0] = str(release), str(release / "kernels")
from tests.released.store import store

store(folder, sys.argv[3])
for name, module in sys.modules.copy().items():
    if name.partition(".")[0] in ("attnproc", "attnproc_kernels", "examples") and ".twins." not in name:
        assert pathlib.Path(module.__file__).is_relative_to(release), name
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    pytest.importorskip("triton")
    if ARCHITECTURE == 75 or (ARCHITECTURE and cards.stand_in(torch.device("cuda"))):
        pytest.skip("the release runs the portable kernels of the card at hand")
    release, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).with_name("29a9da7.zip"), release)
    run_python(ON_THE_RELEASE, release, folder, "cuda" if torch.cuda.is_available() else "cpu")
    return folder


@pytest.fixture(autouse=True)
def as_when_stored(set_threads, fresh_dispatch):
    set_threads(1)


def unpickle(stored, name):
    return pickle.loads((stored / f"{name}.pickle").read_bytes())


def test_the_interface_has_only_grown(stored):
    then, now = unpickle(stored, "interface"), store.interface()
    for name, old in then["parameters"].items():
        new = now["parameters"][name]
        assert new[: len(old)] == old, name
        assert all(default is not inspect.Parameter.empty for _, _, default in new[len(old) :]), name
    assert now["results"] == then["results"]
    assert all(now["flags"][command] >= flags > {"--help"} for command, flags in then["flags"].items())
    assert now["implementations"] >= then["implementations"] > {"attnproc"}


@pytest.mark.parametrize(("name", "backend"), [("flux", "triton"), ("vae", "chunked"), ("bert", "chunked")])
def test_a_pickled_model_gives_the_same_bits_and_can_be_unpatched(name, backend, stored, without_gradients):
    model, inputs, expected = unpickle(stored, name)
    for copy in (model, pickle.loads(pickle.dumps(model))):
        with no_sdpa():
            assert torch.equal(copy(**inputs)[0], expected)
    assert attnproc.dispatch.backends_used() == {backend}

    attnproc.unpatch(model)
    attnproc.dispatch.forget()
    assert_matches(model(**inputs)[0], expected)
    assert not attnproc.dispatch.backends_used()


def test_a_pickled_layer_stays_patched_until_it_is_unpatched(stored):
    model, _, _ = unpickle(stored, "flux")
    model.set_attn_processor(FluxAttnProcessor())
    assert {processor.attnproc_settings.backend for processor in model.attn_processors.values()} == {"triton"}
    attnproc.unpatch(model)
    model.set_attn_processor(FluxAttnProcessor())
    assert not any(map(is_ours, model.attn_processors.values()))


def test_a_pickled_processor_keeps_its_backend(stored):
    model, inputs = denoiser("flux")
    expected = predict(model, inputs)
    model.set_attn_processor(unpickle(stored, "processor"))
    assert {processor.attnproc_settings.backend for processor in model.attn_processors.values()} == {"chunked"}
    with no_sdpa():
        assert_matches(predict(model, inputs), expected)


def test_an_exported_program_needs_only_the_import(stored):
    code = """
import pathlib, sys, torch, attnproc

torch.set_num_threads(1)
folder = pathlib.Path(sys.argv[1])
inputs, results = torch.load(folder / "exported.pt")
operators = set()
for name, expected in results.items():
    program = torch.export.load(folder / name)
    with torch.no_grad():
        assert torch.equal(program.module()(**inputs)[0], expected)
    operators |= {str(node.target) for node in program.graph.nodes}
print(*sorted(name for name in operators if "attnproc" in name))
"""
    assert run_python(code, stored).splitlines()[-1] == "attnproc.attention.default attnproc.prologue.default"


def test_a_benchmark_resumes(stored, tmp_path, monkeypatch):
    path = shutil.copy(stored / "bench.json", tmp_path)
    then = json.loads(Path(path).read_bytes())
    monkeypatch.setattr(bench, "measure", lambda *_: pytest.fail("a stored result was measured again"))
    assert main([*store.BENCH, "--json", path, "--resume"]) == 0
    assert then["results"] and json.loads(Path(path).read_bytes()) == then


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuDNN's backward pass does not repeat bit for bit")
def test_training_resumes_and_ends_on_the_same_lora(stored, tmp_path):
    resume = f"--resume_from_checkpoint={stored / 'trained' / 'checkpoint-1'}"
    assert len(train.main([*store.training_flags(stored, tmp_path), resume])) == 1
    now, then = (load_file(folder / "pytorch_lora_weights.safetensors") for folder in (tmp_path, stored / "trained"))
    assert then
    torch.testing.assert_close(now, then, rtol=0, atol=0)


def test_the_version_is_the_distributions():
    try:
        installed = metadata.version("attnproc")
    except metadata.PackageNotFoundError:
        pytest.skip("attnproc is not installed")
    assert attnproc.__version__ == installed
