"""Tiny models and data from the examples' own makers, and a way to train on them in this process."""

import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import pytest
import torch
from diffusers import DiffusionPipeline

from examples.cogvideox_lora import make_sample as video_sample
from examples.cogvideox_lora import train as cogvideox_lora
from examples.common.messages import InputError
from examples.common.updates import Updater
from examples.dreambooth import make_sample as image_sample
from examples.dreambooth import train as dreambooth
from tests.examples.mock_hub import MockHub


class Run(NamedTuple):
    history: list
    updater: Updater
    batches: list
    output: Path

    @property
    def family(self):
        return self.updater.loss_of

    @property
    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.updater.parameters.values()])


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    """No test sees the developer's logins, or reaches a service."""
    home = tmp_path_factory.getbasetemp() / "home"
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    for name in ("HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(home / "token"))


@pytest.fixture
def hub(offline, monkeypatch):
    with MockHub() as server:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def datasets(offline, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", Path(os.environ["HF_DATASETS_CACHE"]))
    return library


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    image_sample.make_images(folder / "images")
    video_sample.make_videos(folder / "videos")
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny pipeline: sd, sdxl, sd3 or flux, or CogVideoX 2b, 5b or 1.5."""

    @functools.cache
    def make(name):
        torch.manual_seed(0)
        pipe = video_sample.cogvideox(name) if name in video_sample.VERSIONS else image_sample.PIPELINES[name]()
        pipe.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        return folder

    return make


@pytest.fixture
def flags(model, data):
    """The flags of a short run. Keywords add or replace flags: True is a switch, and None takes one out."""

    def make(name, **changes):
        if name in video_sample.VERSIONS:
            own = {"instance_data_root": data / "videos", "height": 32, "width": 48, "max_num_frames": 9, "rank": 4}
        else:
            own = {"instance_data_dir": data / "images", "instance_prompt": "a sks ball", "resolution": 32}
        common = {"max_train_steps": 2, "train_batch_size": 1, "learning_rate": 1e-3, "report_to": "none"}
        chosen = {"pretrained_model_name_or_path": model(name)} | common | own | changes
        return [f"--{k}" if value is True else f"--{k}={value}" for k, value in chosen.items() if value is not None]

    return make


@pytest.fixture
def train(flags, tmp_path, monkeypatch):
    """Run a script's main(), and keep hold of what it trained and on which batches."""
    numbers, update, seen = itertools.count(), Updater.update, []

    def watched_update(self, step, batches):
        seen.append((self, batches))
        return update(self, step, batches)

    def run(name, **changes):
        seen.clear()
        output = changes.setdefault("output_dir", tmp_path / f"output-{next(numbers)}")
        history = (cogvideox_lora if name in video_sample.VERSIONS else dreambooth).main(flags(name, **changes))
        return Run(history, seen[0][0] if seen else None, [batch for _, step in seen for batch in step], output)

    monkeypatch.setattr(Updater, "update", watched_update)
    yield run
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def refusal(train, monkeypatch):
    """The one line with which a run stops before it loads the model."""

    def run(name, **changes):
        with monkeypatch.context() as patch, pytest.raises(InputError) as refused:
            patch.setattr(DiffusionPipeline, "from_pretrained", lambda *_, **__: pytest.fail("the model was loaded"))
            train(name, **changes)
        assert "\n" not in str(refused.value)
        return str(refused.value)

    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
