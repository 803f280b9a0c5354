"""Nothing of the user's is lost, whatever the output folder holds and whenever a run is stopped."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

from examples.common.checkpoints import delete_old_checkpoints
from examples.common.folder import atomically, claim
from examples.common.updates import Updater
from tests.common import ROOT
from tests.examples.conftest import contents

LORA, UNET = "pytorch_lora_weights.safetensors", "unet/diffusion_pytorch_model.safetensors"


class Killed(BaseException):
    pass


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return files


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my [out]"


def test_the_users_files_outlive_one_result_after_another(train, model, out):
    names = "vae/mine.safetensors", "unet/notes/a.txt", "README.md", "validation/step-1/0.png", "checkpoint-1/a.txt"
    mine = write(out, dict.fromkeys(names, b"mine"))
    options = {"output_dir": out, "max_train_steps": 1, "num_validation_images": 1, "num_inference_steps": 1}
    train("sdxl", validation_prompt="a ball", checkpointing_steps=1, **options)
    assert (out / "validation" / "step-1.2" / "0.png").is_file()
    train("sd", rank=2, checkpointing_steps=1, **options)
    train("sd", **options)
    after = contents(out)
    assert after.items() >= mine.items()
    rest = {name for name in after.keys() - mine.keys() if not name.startswith(("validation", ".written"))}
    checkpoint = {f"checkpoint-1/{name}" for name in (LORA, "manifest.json", "optimizer.pt")}
    assert rest == {LORA, *checkpoint, *contents(model("sd"))}
    assert type(DiffusionPipeline.from_pretrained(out)).__name__ == "StableDiffusionPipeline"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (UNET, {}),
        (f"{UNET}.index.json", {}),  # It would be loaded in place of the result.
        ("model_index.json", {}),
        ("tokenizer/tokenizer_config.json", {}),
        ("vae", {}),
        (LORA, {"rank": 2}),
        (f"checkpoint-2/{LORA}", {"rank": 2, "checkpointing_steps": 2}),
        (f"checkpoint-2/{UNET}", {"checkpointing_steps": 1}),
        ("checkpoint-2", {"checkpointing_steps": 2}),
        ("validation", {"validation_prompt": "a ball"}),
    ],
)
def test_a_file_in_the_way_is_refused_before_the_model_loads(name, options, refusal, out):
    mine = write(out, {name: b"mine"})
    assert str(out / name) in refusal("sd", output_dir=out, **options)
    assert contents(out) == mine


def test_the_base_model_is_not_written_over(refusal, model, tmp_path, out):
    base = shutil.copytree(model("sd"), tmp_path / "base")
    assert "is in the way" in refusal("sd", pretrained_model_name_or_path=base, output_dir=base)
    out.mkdir()
    (out / "vae").symlink_to(base / "vae")
    assert "vae is in the way" in refusal("sd", pretrained_model_name_or_path=base, output_dir=out)
    assert contents(base) == contents(model("sd"))


@pytest.mark.parametrize(("name", "rank"), [(UNET, None), (LORA, 2)])
def test_a_result_that_another_program_rewrote_is_the_users(name, rank, train, refusal, out):
    train("sd", output_dir=out, rank=rank, max_train_steps=1)
    merged = {key: 2 * weight for key, weight in load_file(out / name).items()}
    save_file(merged, out / name, {"format": "pt"})
    assert f"{out / name} is in the way" in refusal("sd", output_dir=out, rank=rank)


def test_a_file_that_comes_in_the_way_during_training_is_moved_aside(train, out, monkeypatch, capsys):
    update = Updater.update
    monkeypatch.setattr(Updater, "update", lambda *step: write(out, {LORA: b"mine"}) and update(*step))
    train("sd", rank=2, output_dir=out)
    assert load_file(out / LORA) and (out / "previous" / LORA).read_bytes() == b"mine"
    assert f"are now in {out / 'previous'}" in capsys.readouterr().out


def test_a_folder_as_the_first_release_left_it_is_trained_on(train, out, capsys):
    options = {"output_dir": out, "checkpointing_steps": 1, "resume_from_checkpoint": "latest"}
    train("sd", max_train_steps=1, **options)
    (out / ".written.json").unlink()
    manifest = json.loads((path := out / "checkpoint-1" / "manifest.json").read_text())
    del manifest["base"], manifest["run"], manifest["digests"]
    for flag in ("optimizer", "lora_blocks", "use_dora"):
        del manifest["flags"][flag]
    path.write_text(json.dumps(manifest))
    earlier = {name: content for name, content in contents(out).items() if not name.startswith("checkpoint")}

    assert len(train("sd", checkpoints_total_limit=1, **options).history) == 1
    assert contents(out / "previous") == earlier and (out / UNET).read_bytes() != earlier[UNET]
    assert not (out / "checkpoint-1").exists()
    assert "does not record its base model" in capsys.readouterr().out


def test_the_limit_spares_copies_of_checkpoints_and_notes_in_them(train, out):
    options = {"rank": 2, "output_dir": out, "checkpointing_steps": 1, "resume_from_checkpoint": "latest"}
    train("sd", max_train_steps=1, **options)
    original = contents(out / "checkpoint-1")
    copies = [shutil.copytree(out / "checkpoint-1", out / f"checkpoint-{end}") for end in ("1-best", "01", "100")]
    notes = write(out / "checkpoint-1", {"notes.txt": b"good"})
    write(out, {"checkpoint-list/manifest.json": b'["of another program"]'})
    train("sd", max_train_steps=4, checkpoints_total_limit=2, **options)
    assert [contents(copy) for copy in copies] == [original] * 3 and contents(out / "checkpoint-1") == notes
    assert [(out / f"checkpoint-{step}").exists() for step in (2, 3, 4)] == [False, True, True]


def test_a_file_that_was_changed_in_a_checkpoint_is_moved_aside(train, out):
    options = {"rank": 2, "output_dir": out, "checkpointing_steps": 1, "max_train_steps": 1}
    train("sd", **options)
    mine = write(out, {f"checkpoint-1/{LORA}": b"mine"})
    train("sd", **options)
    assert contents(out / "previous") == mine and load_file(out / "checkpoint-1" / LORA)


def kill_at(patch, moment, when=lambda: True, operations=("rename", "replace", "unlink")):
    """Make that rename or deletion, counted from 0, and all later ones, fail as if the process were gone."""
    count = itertools.count()

    def mortal(operation):
        def call(*arguments, **options):
            if when() and next(count) >= moment:
                raise Killed
            return operation(*arguments, **options)

        return call

    for name in operations:
        patch.setattr(Path, name, mortal(getattr(Path, name)))


def test_a_kill_in_the_final_save_never_mixes_two_results(train, out, monkeypatch, capsys):
    options = {"train_text_encoder": True, "output_dir": out, "max_train_steps": 1}
    train("sd", **options)
    old, encoder = contents(out), "text_encoder/model.safetensors"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 0, when=lambda: (out / encoder).read_bytes() != old[encoder])
        train("sd", seed=1, **options)
    assert (out / UNET).read_bytes() == old[UNET]
    with pytest.raises(OSError, match="model_index.json"):
        DiffusionPipeline.from_pretrained(out)

    new = contents(out / ".partial" / "new")
    assert {UNET, "model_index.json"} <= new.keys()
    train("sd", pretrained_model_name_or_path=out, rank=2, **options)
    assert "Finished a save" in capsys.readouterr().out
    assert contents(out).items() >= new.items() and not (out / "previous").exists()


def test_a_save_can_be_killed_at_every_moment(tmp_path, monkeypatch):
    old = dict.fromkeys(["a/weights", "b/weights", "b/stale", "index"], b"old")
    new = dict.fromkeys(["a/weights", "b/weights", "c/weights", "index"], b"newer")
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        write(folder, old | {"a/mine": b"mine", "c/weights": b"theirs"})
        try:
            with monkeypatch.context() as patch:
                kill_at(patch, moment)
                with atomically(folder, old, index="index") as scratch:
                    write(scratch, new)
            break
        except Killed:
            left = contents(folder).items()
            assert not (folder / "index").exists() or left >= old.items() or left >= new.items()
        with claim(folder):
            pass
        after = contents(folder)
        assert after.pop("a/mine") == b"mine"
        assert after == (new | {"previous/c/weights": b"theirs"} if moment else old | {"c/weights": b"theirs"})
    assert moment > len(new)


def test_the_next_run_finishes_the_deletion_of_an_old_checkpoint(train, out, monkeypatch, capsys):
    options = {"rank": 2, "output_dir": out, "checkpointing_steps": 1, "checkpoints_total_limit": 1}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 1, when=(out / "checkpoint-2").exists, operations=["unlink"])
        train("sd", **options)
    assert len(contents(out / "checkpoint-1")) == 2
    assert train("sd", resume_from_checkpoint="latest", **options).history == []
    assert sorted(path.name for path in out.iterdir()) == ["checkpoint-2", LORA]
    assert "Finished a deletion" in capsys.readouterr().out


def test_a_deletion_can_be_killed_at_every_moment(tmp_path, monkeypatch):
    for moment in itertools.count():
        folder, sizes = tmp_path / str(moment), {"text_encoder/config.json": 2, "unet/config.json": 2}
        for step in (1, 2, 3):
            manifest = json.dumps({"step": step, "serial": step, "flags": {}, "sizes": sizes}).encode()
            write(folder / f"checkpoint-{step}", dict.fromkeys(sizes, b"{}") | {"manifest.json": manifest})
        before = contents(folder)
        try:
            with monkeypatch.context() as patch:
                kill_at(patch, moment, operations=["rename", "unlink", "rmdir"])
                delete_old_checkpoints(folder, 1)
            break
        except Killed:
            with claim(folder):
                pass
        assert [path.name for path in folder.iterdir()] == ["checkpoint-3"] if moment else contents(folder) == before
        assert len(contents(folder / "checkpoint-3")) == 3
    assert moment > 12


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *itertools.product([".partial/plan.json", ".written.json"], [b"", b"[]", b"null", bytes(9), b'{"ours": {']),
        (".partial/plan.json", b"{}"),
        (".partial/plan.json", b'{"ours": [], "others": [], "index": null, "arriving": [], "aside": "previous"}'),
    ],
)
def test_a_damaged_record_is_named_and_nothing_is_deleted(name, content, refusal, out):
    unsaved = {f".partial/new/{UNET}": b"new"} if "plan" in name else {}
    files = write(out, {name: content, UNET: b"old", **unsaved})
    assert refusal("sd", output_dir=out).startswith(f"{out / name} is damaged")
    assert contents(out) == files


def test_a_record_that_is_damaged_during_training_does_not_cost_the_result(train, out, monkeypatch):
    update = Updater.update
    monkeypatch.setattr(Updater, "update", lambda *step: write(out, {".written.json": b"[1]"}) and update(*step))
    train("sd", output_dir=out, max_train_steps=1)
    assert load_file(out / UNET) and contents(out / "previous") == {".written.json": b"[1]"}


def test_json_of_another_shape_is_another_programs(refusal, out):
    write(out, {"checkpoint-2/manifest.json": b'{"step": 2, "serial": 1, "flags": {}, "sizes": []}'})
    assert "manifest.json is in the way" in refusal("sd", output_dir=out, checkpointing_steps=2)
    write(out, {"model_index.json": b"[]"})
    assert "model_index.json is in the way" in refusal("sd", output_dir=out)


def test_a_second_run_is_refused_and_the_first_goes_on(train, refusal, out, monkeypatch):
    fsync, lines = os.fsync, []

    def start_another(file):
        if not lines:
            lines.append(refusal("sd", output_dir=out))
        fsync(file)

    monkeypatch.setattr(os, "fsync", start_another)
    train("sd", rank=2, output_dir=out)
    assert f"Another run is using {out}" in lines[0]
    assert list(contents(out)) == [LORA] and load_file(out / LORA)


def test_a_killed_run_leaves_no_lock(train, refusal, out):
    hold = """
import pathlib, sys
from examples.common.folder import claim

with claim(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, out], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        assert "Another run" in refusal("sd", output_dir=out)
        other.kill()
    train("sd", rank=2, max_train_steps=1, output_dir=out)
    assert [path.name for path in out.iterdir()] == [LORA]
