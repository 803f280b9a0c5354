"""What goes wrong around a run ends it with one line that names the cause."""

import errno
import io
import json
import os
import shutil
import signal
import sys
from contextlib import contextmanager

import pytest

from examples.common import loop
from examples.common.messages import run_script, say
from examples.dreambooth import make_sample
from tests.examples.conftest import contents


@pytest.fixture
def last_line(train):
    def run(name, **changes):
        with pytest.raises(SystemExit) as end:
            run_script(lambda: train(name, **changes))
        assert end.value.code.startswith("error: ") and "\n" not in end.value.code
        return end.value.code

    return run


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("unet/diffusion_pytorch_model.safetensors", None, "unet lacks its weights file"),
        ("text_encoder/model.safetensors", None, "text_encoder lacks its weights file"),
        ("vae/diffusion_pytorch_model.safetensors", b"version https://git-lfs", "without having git-lfs"),
        ("unet/config.json", None, "config.json"),
    ],
)
@pytest.mark.parametrize("checkpointing_steps", [1, 500])
def test_a_broken_model(name, content, message, checkpointing_steps, last_line, model, tmp_path):
    base = shutil.copytree(model("sd"), tmp_path / "model")
    (base / name).unlink()
    if content:
        (base / name).write_bytes(content)
    assert message in last_line("sd", pretrained_model_name_or_path=base, checkpointing_steps=checkpointing_steps)


def test_a_broken_part_that_only_the_save_needs_is_found_before_training(last_line, model, tmp_path, monkeypatch):
    base = shutil.copytree(model("sd"), tmp_path / "model")
    index = json.loads((base / "model_index.json").read_text())
    checker = {"safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"]}
    (base / "model_index.json").write_text(json.dumps(index | checker))
    (base / "safety_checker").mkdir()
    (base / "safety_checker" / "config.json").write_text("{}")
    (base / "safety_checker" / "model.safetensors").write_bytes(b"cut short")
    monkeypatch.setattr(loop, "feed", lambda *_: pytest.fail("training began"))
    assert f"Cannot load {base}" in last_line("sd", pretrained_model_name_or_path=base)


def test_a_wrong_variant_or_vae(refusal, model, tmp_path):
    assert "has no weights files for --variant fp61" in refusal("sd", variant="fp61")
    for path in (tmp_path / "absent", model("sd"), model("sd") / "unet", "test-org/absent"):
        line = refusal("sd", pretrained_vae_model_name_or_path=path)
        assert line.startswith(f"Cannot load --pretrained_vae_model_name_or_path {path}: ")
    assert "No such file" in refusal("sd", pretrained_vae_model_name_or_path=tmp_path / "absent")
    make_sample.vae(latent_channels=16).save_pretrained(tmp_path / "vae")
    assert "has 16 latent channels" in refusal("sd", pretrained_vae_model_name_or_path=tmp_path / "vae")


@pytest.mark.parametrize("flag", ["output_dir", "class_data_dir"])
@pytest.mark.parametrize("obstacle", ["a file", "read-only"])
def test_a_folder_that_cannot_be_written(flag, obstacle, refusal, tmp_path):
    parent = tmp_path / "parent"
    if obstacle == "a file":
        parent.touch()
    else:
        parent.mkdir(0o500)
        if os.access(parent, os.W_OK):
            pytest.skip("this user may write anywhere")
    prior = {"with_prior_preservation": True, "class_prompt": "a ball", "class_data_dir": tmp_path / "class"}
    assert f"Cannot write to {parent / 'new'}: " in refusal("sd", **prior | {flag: parent / "new"})


@pytest.mark.parametrize(
    ("name", "flag"),
    [("sd", "instance_prompt"), ("sd", "validation_prompt"), ("sd", "output_dir"), ("2b", "id_token")],
)
def test_a_flag_that_is_not_utf8_is_named(name, flag, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refusal(name, **{flag: "caf\udce9"}) == f"--{flag} is not UTF-8 text: 'caf\\udce9'."


@contextmanager
def files_of_at_most(size):
    """A simulated full disk: the system fails each library's own write, with EFBIG in place of ENOSPC."""
    resource = pytest.importorskip("resource")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("room", "options"),
    [(0.001, {}), (0.5, {}), (1.5, {"checkpointing_steps": 1})],
    ids=["cache", "weights", "optimizer"],
)
def test_a_disk_that_fills_up_keeps_the_last_result(room, options, train, last_line, capsys):
    """capsys keeps the log in memory, where the limit does not reach it."""
    before = contents(out := train("sd", max_train_steps=1).output)
    with files_of_at_most(int(room * max(map(len, before.values())))):
        line = last_line("sd", output_dir=out, **options)
    assert line == f"error: Cannot write to {out}: {os.strerror(errno.EFBIG)}."
    assert contents(out) == before


def test_a_disk_with_no_room_for_the_result_is_found_before_training(train, last_line, monkeypatch, capsys):
    size = 4 * train("sd", rank=2).weights.numel()
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * size))
    train("sd", rank=2, checkpointing_steps=2)
    assert "See --checkpoints_total_limit" in capsys.readouterr().out
    monkeypatch.setattr(loop, "feed", lambda *_: pytest.fail("training began"))
    assert "No space for the result" in last_line("sd", rank=5)


def test_a_notice_that_the_log_cannot_encode_stops_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(log := io.BytesIO(), "ascii", write_through=True))
    run_script(lambda: say("un café"))
    assert log.getvalue().strip() == b"un caf\\xe9"
