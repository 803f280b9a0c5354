"""Programs and files from each release keep working. Its own code stores them here, on the installed libraries.

A release's archive is `git archive -9 -o tests/released/COMMIT.zip COMMIT attnproc kernels examples`. Results are
compared within a tolerance, because only equal software promises equal bits.
"""

import functools
import inspect
import json
import pickle
import shutil
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from safetensors.torch import load_file

import attnproc
from attnproc.cli import bench, main
from attnproc.settings import Settings
from attnproc_kernels.runtime import cards
from examples.dreambooth import train
from tests.common import assert_matches, is_ours, run_python, wan_vae
from tests.conftest import ARCHITECTURE
from tests.pipelines import no_sdpa, predict, sharpen
from tests.processors.fused.models import denoiser
from tests.released import store

FIRST = "29a9da7"
RELEASES = {
    FIRST: {
        "options": {},
        "backends": {"flux": "triton", "vae": "chunked", "bert": "chunked"},
        # Strict tracing reaches the prologue. The other kind gives the norms weights that only the twin reads.
        "exports": [("flux", True), ("flux", False)],
        "bench": True,
    },
    "8255b2f": {
        "options": {"tolerance": 0.05},
        "backends": dict.fromkeys(["flux", "ltx", "auraflow", "flux-bf16", "vae", "bert"], "chunked"),
        # In bfloat16 the prologue scales the queries. Strict tracing crashes in this release on torch 2.12 and 2.13.
        "exports": [("flux-bf16", False), ("ltx", False)],
        "bench": False,  # Its JSON is the first release's.
    },
}
every_release = pytest.mark.parametrize("release", RELEASES)

ON_THE_RELEASE = """
import pathlib, sys

release, folder = map(pathlib.Path, sys.argv[1:3])
sys.path[:0] = str(release), str(release / "kernels")
from tests.released.store import store

store(folder)
for name, module in sys.modules.copy().items():
    if name.partition(".")[0] in ("attnproc", "attnproc_kernels", "examples") and ".twins." not in name:
        assert pathlib.Path(module.__file__).is_relative_to(release), name
"""


def stock_call(name, backend):
    """A model and its inputs. Only the kernels need the GPU, if there is one."""
    if name == "vae":
        model, video = wan_vae()
        inputs = {"sample": video}
    elif name == "bert":
        config = transformers.BertConfig(vocab_size=9, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
        model = sharpen(transformers.BertModel(config))
        inputs = {"input_ids": torch.arange(9)[None], "attention_mask": (torch.arange(9) < 7)[None]}
    else:
        device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if name.endswith("-bf16") else torch.float32
        model, inputs = denoiser(name.removesuffix("-bf16"), batch=1, device=device, dtype=dtype)
    return model, inputs | {"return_dict": False}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A function from a release to the folder of what it stored."""
    pytest.importorskip("triton")
    if ARCHITECTURE == 75 or (ARCHITECTURE and cards.emulated(torch.device("cuda"))):
        pytest.skip("the first release runs the portable kernels of the card at hand")

    @functools.cache
    def stored(release):
        code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
        shutil.unpack_archive(Path(__file__).with_name(f"{release}.zip"), code)
        calls = {name: stock_call(name, backend) for name, backend in RELEASES[release]["backends"].items()}
        (folder / "stock.pickle").write_bytes(pickle.dumps((RELEASES[release], calls)))
        run_python(ON_THE_RELEASE, code, folder)
        return folder

    return stored


@pytest.fixture(autouse=True)
def as_when_stored(set_threads, fresh_dispatch):
    set_threads(1)


def unpickle(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def settings_of(model):
    return {processor.attnproc_settings for processor in model.attn_processors.values()}


def assert_equal_but_for_rounding(actual, expected):
    if expected.dtype == torch.bfloat16:
        assert (actual - expected).float().norm() <= 2**-7 * expected.float().norm()
    else:
        assert_matches(actual, expected)


@every_release
@pytest.mark.slow
def test_the_interface_has_only_grown(release, stored):
    then, now = unpickle(stored(release), "interface"), store.interface()
    for name, old in then["parameters"].items():
        new = now["parameters"][name]
        assert new[: len(old)] == old, name
        assert all(default is not inspect.Parameter.empty for _, _, default in new[len(old) :]), name
    assert now["results"] == then["results"]
    assert all(now["flags"][command] >= flags > {"--help"} for command, flags in then["flags"].items())
    assert now["implementations"] >= then["implementations"] > {"attnproc"}


@pytest.mark.parametrize(("release", "name"), [(key, name) for key in RELEASES for name in RELEASES[key]["backends"]])
def test_a_pickled_model_keeps_its_settings_and_can_be_unpatched(release, name, stored, tolerances, without_gradients):
    model, inputs, expected = unpickle(stored(release), name)
    for copy in (model, pickle.loads(pickle.dumps(model))):
        with no_sdpa():
            assert_equal_but_for_rounding(copy(**inputs)[0], expected)
    assert attnproc.dispatch.backends_used() == {RELEASES[release]["backends"][name]}
    assert set(tolerances) == {RELEASES[release]["options"].get("tolerance", 0)}

    attnproc.unpatch(model)
    attnproc.dispatch.forget()
    assert_equal_but_for_rounding(model(**inputs)[0], expected)
    assert not attnproc.dispatch.backends_used()


@every_release
def test_a_pickled_layer_stays_patched_until_it_is_unpatched(release, stored):
    model, _, _ = unpickle(stored(release), "flux")
    model.set_attn_processor(FluxAttnProcessor())
    assert settings_of(model) == {Settings(RELEASES[release]["backends"]["flux"], **RELEASES[release]["options"])}
    attnproc.unpatch(model)
    model.set_attn_processor(FluxAttnProcessor())
    assert not any(map(is_ours, model.attn_processors.values()))


@every_release
def test_a_pickled_processor_keeps_its_settings(release, stored):
    model, inputs = denoiser("flux")
    expected = predict(model, inputs)
    model.set_attn_processor(unpickle(stored(release), "processor"))
    assert settings_of(model) == {Settings("chunked", **RELEASES[release]["options"])}
    with no_sdpa():
        assert_matches(predict(model, inputs), expected)


def test_an_exported_program_needs_only_the_import(stored, tmp_path):
    code = """
import pathlib, sys, torch, attnproc

torch.set_num_threads(1)
for folder in map(pathlib.Path, sys.argv[2:]):
    results, operators = [], set()
    for path in folder.glob("*.pt2"):
        program, (inputs, expected) = torch.export.load(path), torch.load(path.with_suffix(".pt"))
        with torch.no_grad():
            results.append((program.module()(**inputs)[0], expected))
        operators |= {str(node.target) for node in program.graph.nodes if "attnproc" in str(node.target)}
    torch.save((results, sorted(operators)), pathlib.Path(sys.argv[1], folder.name))
"""
    run_python(code, tmp_path, *map(stored, RELEASES))
    for release in RELEASES:
        results, operators = torch.load(tmp_path / stored(release).name)
        assert operators == ["attnproc.attention.default", "attnproc.prologue.default"]
        assert len(results) == len(RELEASES[release]["exports"])
        for actual, expected in results:
            assert_equal_but_for_rounding(actual, expected)


def test_a_benchmark_resumes(stored, tmp_path, monkeypatch):
    path = shutil.copy(stored(FIRST) / "bench.json", tmp_path)
    then = json.loads(Path(path).read_bytes())
    monkeypatch.setattr(bench, "measure", lambda *_: pytest.fail("a stored result was measured again"))
    assert main([*store.BENCH, "--json", path, "--resume"]) == 0
    assert then["results"] and json.loads(Path(path).read_bytes()) == then


def trained_weights(folder):
    (path,) = [*folder.glob("*.safetensors"), *folder.glob("unet/*.safetensors")]
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


@every_release
@pytest.mark.parametrize("run", store.TRAINING_RUNS)
def test_training_resumes_in_its_folder_and_takes_the_same_last_step(run, release, stored, tmp_path, capsys):
    then = stored(release) / run
    now = shutil.copytree(then, tmp_path / run)
    shutil.rmtree(now / "checkpoint-2")
    assert "digests" not in json.loads((now / "checkpoint-1" / "manifest.json").read_bytes())
    assert len(train.main([*store.training_flags(stored(release), run, now), "--resume_from_checkpoint=latest"])) == 1
    assert "differs" not in "".join(capsys.readouterr())

    # Medians, because Adam makes a whole step of a gradient that is zero but for rounding.
    last_step = (trained_weights(then) - trained_weights(then / "checkpoint-1")).abs().median()
    for result in (now, now / "checkpoint-2"):
        assert (trained_weights(result) - trained_weights(then)).abs().median() < 0.01 * last_step
    # The first release kept no record of a pipeline's files, so they may be someone else's, and are moved aside.
    assert (now / "previous").exists() == (release == FIRST and run == "pipeline")


def test_the_version_is_the_distributions():
    try:
        installed = metadata.version("attnproc")
    except metadata.PackageNotFoundError:
        pytest.skip("attnproc is not installed")
    assert attnproc.__version__ == installed
