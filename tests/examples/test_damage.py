"""A checkpoint whose files have their sizes, and other contents."""

import json
import shutil

import pytest

from examples.common.checkpoints import changed_files, delete_old_checkpoints, find_latest
from examples.dreambooth import train as dreambooth
from tests.examples.conftest import contents

LORA, OPTIMIZER, UNET = "pytorch_lora_weights.safetensors", "optimizer.pt", "unet/diffusion_pytorch_model.safetensors"
RUN = {"rank": 2, "checkpointing_steps": 1}


@pytest.fixture
def out(flags, tmp_path, tmp_path_factory):
    """An output folder with two checkpoints. The tests share one training run."""
    if not (trained := tmp_path_factory.getbasetemp() / "two-checkpoints").exists():
        dreambooth.main(flags("sd", output_dir=trained, **RUN))
    return shutil.copytree(trained, tmp_path / "out")


def zero(path, start=0.5, end=1.0):
    content = bytearray(path.read_bytes())
    first, last = int(start * len(content)), int(end * len(content))
    content[first:last] = bytes(last - first)
    path.write_bytes(content)
    return bytes(content)


@pytest.mark.parametrize("name", [LORA, OPTIMIZER])
def test_a_damaged_checkpoint_is_refused_by_name_and_latest_takes_the_one_before(name, out, train, refusal, capsys):
    damaged = zero(path := out / "checkpoint-2" / name)
    assert f"{path} is damaged" in refusal("sd", output_dir=out, resume_from_checkpoint="checkpoint-2", **RUN)

    assert len(train("sd", output_dir=out, resume_from_checkpoint="latest", **RUN).history) == 1
    log = capsys.readouterr().out
    assert f"Passing over {path.parent}, whose {name} is damaged" in log
    assert f"Resuming from {out / 'checkpoint-1'}" in log
    assert contents(out / "previous") == {f"checkpoint-2/{name}": damaged}
    assert find_latest(out) == path.parent


def test_every_file_of_a_full_fine_tune_is_checked(train):
    checkpoint = train("sd", max_train_steps=1, checkpointing_steps=1).output / "checkpoint-1"
    assert changed_files(checkpoint) == []
    for name in (names := [OPTIMIZER, "unet/config.json", UNET]):
        zero(checkpoint / name)
    assert changed_files(checkpoint) == names
    assert find_latest(checkpoint.parent) is None


@pytest.mark.parametrize(("name", "start", "end"), [(OPTIMIZER, 0.5, 1), (OPTIMIZER, 0.5, 0.6), (LORA, 0, 0.5)])
def test_a_checkpoint_with_no_digests_is_checked_as_far_as_its_formats_allow(name, start, end, out):
    manifest = json.loads((path := out / "checkpoint-2" / "manifest.json").read_bytes())
    del manifest["digests"]
    path.write_text(json.dumps(manifest))
    assert find_latest(out) == out / "checkpoint-2"
    zero(out / "checkpoint-2" / name, start, end)
    assert find_latest(out) == out / "checkpoint-1"


def test_the_limit_spares_a_checkpoint_that_was_changed(out):
    zero(out / "checkpoint-1" / LORA)
    before = contents(out)
    delete_old_checkpoints(out, 1)
    assert contents(out) == before
