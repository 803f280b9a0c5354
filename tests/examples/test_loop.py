"""Resuming, checkpoints, NaN and mixed precision."""

import os
import re
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

from examples.common.messages import InputError
from examples.dreambooth.families.sd import SD

exact = pytest.mark.skipif(torch.cuda.is_available(), reason="cuDNN's backward pass does not repeat bit for bit")
VALIDATION = {"validation_prompt": "a ball", "validation_steps": 2, "num_inference_steps": 2}
NOISY = {"random_flip": True, "lr_scheduler": "cosine", "lr_warmup_steps": 2}


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def saved(folder):
    return {f"{path.parent.name}.{k}": v for path in folder.glob("*/*.safetensors") for k, v in load_file(path).items()}


@exact
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd", {"gradient_accumulation_steps": 2, "use_8bit_adam": True, "train_text_encoder": True}),
        ("sdxl", {"train_batch_size": 2, "rank": 2, "lora_dropout": 0.2, "train_text_encoder": True}),
        ("sd3", {"train_batch_size": 2, "mixed_precision": "fp16", "cache_latents": True, **VALIDATION}),
        ("1.5", {"train_batch_size": 2, "video_reshape_mode": "random", "dataloader_num_workers": 1, **VALIDATION}),
        ("flux", {"optimizer": "adam", "rank": 2, "use_dora": True}),
        ("flux", {"optimizer": "adam", "use_8bit_adam": True}),
    ],
)
def test_a_run_resumed_in_the_middle_of_an_epoch_ends_on_the_same_weights(name, options, train):
    options = {"max_train_steps": 4, "checkpointing_steps": 2, **NOISY, **options}
    whole = train(name, **options)
    resumed = train(name, resume_from_checkpoint=whole.output / "checkpoint-2", **options)
    assert len(resumed.history) == 2
    assert torch.equal(resumed.weights, whole.weights)


@exact
@pytest.mark.parametrize("options", [{"rank": 2, "train_text_encoder": True}, {"mixed_precision": "fp16"}])
def test_prodigy_resumes_with_the_step_size_that_it_had_found(options, train):
    pytest.importorskip("prodigyopt")
    options = {"optimizer": "prodigy", "learning_rate": 30, "max_train_steps": 7, "checkpointing_steps": 5, **options}
    whole = train("flux", **options)
    assert torch.load(whole.output / "checkpoint-5" / "optimizer.pt")["estimates"]["d"] > 2e-6  # It starts at 1e-6.
    resumed = train("flux", resume_from_checkpoint=whole.output / "checkpoint-5", **options)
    assert len(resumed.history) == 2
    assert torch.equal(resumed.weights, whole.weights)


def test_a_resume_names_what_differs(train, data, tmp_path, capsys):
    images = shutil.copytree(data / "images", tmp_path / "images")
    options = {"rank": 2, "checkpointing_steps": 2, "output_dir": tmp_path / "out", "instance_data_dir": images}
    train("sd", **options)

    def differences(**changes):
        capsys.readouterr()
        train("sd", resume_from_checkpoint="latest", **options | changes)
        return re.findall(r"differs from that of checkpoint-2: (.*) was (.*), and is (.*)\.", capsys.readouterr().out)

    assert differences() == []
    *flags, captions = differences(instance_prompt="a cube", seed=3)
    assert flags == [("--seed", "0", "3"), ("--instance_prompt", "'a sks ball'", "'a cube'")]
    assert captions[0] == "the set of training captions"
    shutil.copy(images / "red.png", images / "blue.png")
    assert [name for name, *_ in differences()] == ["the set of training files"]


def test_a_resume_refuses_other_base_weights_wherever_they_lie(train, refusal, model, tmp_path):
    options = {"rank": 2, "checkpointing_steps": 2, "output_dir": tmp_path / "out", "resume_from_checkpoint": "latest"}
    train("sd", **options)
    assert "--optimizer adamw, and this run has adam" in refusal("sd", optimizer="adam", **options)

    pipe = DiffusionPipeline.from_pretrained(model("sd")).to(torch.float16)
    options |= {"pretrained_model_name_or_path": tmp_path / "base", "variant": "fp16", "max_train_steps": 3}
    pipe.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="50KB")
    assert len(train("sd", mixed_precision="bf16", **options).history) == 1

    pipe.unet.conv_out.weight.data[-1, -1] *= 1.01
    pipe.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="50KB")
    assert refusal("sd", **options).endswith("that has other weights in unet.")


def test_an_epoch_shows_every_sample_once_and_the_next_one_reorders_them(train, data):
    run = train("sd", rank=2, max_train_steps=None, num_train_epochs=2)
    seen = [batch.samples[0].path.name for batch in run.batches]
    assert sorted(seen[:5]) == sorted(seen[5:]) == names(data / "images") and seen[:5] != seen[5:]


def test_workers_change_no_batch(train):
    alone, ahead = (train("sd", rank=2, max_train_steps=5, dataloader_num_workers=n).batches for n in (0, 3))
    assert torch.equal(*(torch.cat([batch.moments for batch in batches]) for batches in (alone, ahead)))


@pytest.mark.parametrize("moment", ["torch.save", "os.fsync", "pathlib.Path.replace"])
def test_a_kill_while_saving_leaves_the_last_checkpoint(moment, train, monkeypatch, tmp_path):
    options = {"rank": 2, "checkpointing_steps": 1, "checkpoints_total_limit": 1, "output_dir": tmp_path / "out"}
    train("sd", max_train_steps=1, **options)

    def die(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(moment, die)
        train("sd", resume_from_checkpoint="latest", **options)
    assert names(tmp_path / "out", "checkpoint-*") == ["checkpoint-1"]
    assert len(train("sd", resume_from_checkpoint="latest", **options).history) == 1
    assert names(tmp_path / "out") == ["checkpoint-2", "pytorch_lora_weights.safetensors"]


def test_latest_is_the_last_complete_checkpoint_written(train, tmp_path, capsys):
    out = tmp_path / "out"
    options = {"rank": 2, "checkpointing_steps": 1, "output_dir": out}
    assert len(train("sd", max_train_steps=4, resume_from_checkpoint="latest", **options).history) == 4
    train("sd", max_train_steps=2, seed=1, **options)
    os.truncate(out / "checkpoint-2" / "optimizer.pt", 100)
    (out / "checkpoint-9").mkdir()
    with pytest.raises(InputError, match="checkpoint-2 is not a complete checkpoint"):
        train("sd", resume_from_checkpoint="checkpoint-2", **options)
    with pytest.raises(InputError, match="--lora_alpha 2, and this run has 4"):
        train("sd", resume_from_checkpoint="latest", lora_alpha=4, **options)
    with pytest.raises(InputError, match="was not trained from"):
        train("flux", resume_from_checkpoint="latest", **options)
    run = train("sd", resume_from_checkpoint="latest", learning_rate=0.25, **options)
    assert f"Resuming from {out / 'checkpoint-1'}" in capsys.readouterr().out
    assert [step["lr"] for step in run.history] == [0.25]
    assert train("sd", resume_from_checkpoint="latest", cache_latents=True, **options).history == []


def spoil_second_step(monkeypatch, spoil):
    losses, calls = SD.losses, []

    def spoilt(self, *args):
        calls.append(None)
        return spoil(self, losses(self, *args)) if len(calls) > 1 else losses(self, *args)

    monkeypatch.setattr(SD, "losses", spoilt)


def nan_gradient(family, losses):
    bias = family.denoiser.conv_out.bias
    return losses + (bias - bias.detach()).abs().sqrt().sum()


@pytest.mark.parametrize(
    ("spoil", "precision", "message"),
    [
        (lambda _, losses: losses * torch.nan, "no", r"loss is nan, and the gradient of unet\.conv_in\.weight"),
        (lambda _, losses: losses + torch.nan, "fp16", r"loss is nan\."),
        (nan_gradient, "no", r"gradient of unet\.conv_out\.bias"),
        (nan_gradient, "fp16", r"gradient of unet\.conv_out\.bias"),
    ],
)
def test_nan_stops_the_run_and_reaches_no_checkpoint(spoil, precision, message, train, monkeypatch, tmp_path):
    spoil_second_step(monkeypatch, spoil)
    with pytest.raises(FloatingPointError, match=rf"Step 2: .*{message}.*\.png"):
        train("sd", mixed_precision=precision, checkpointing_steps=1, output_dir=tmp_path / "out")
    assert names(tmp_path / "out") == ["checkpoint-1"]
    assert all(weight.isfinite().all() for weight in saved(tmp_path / "out" / "checkpoint-1").values())


def test_weights_that_overflow_are_not_saved(train, tmp_path):
    with pytest.raises(FloatingPointError, match="unet.* is not finite"):
        train("sd", learning_rate=1e30, adam_weight_decay=1e30, checkpointing_steps=1, output_dir=tmp_path / "out")
    assert not names(tmp_path / "out", "checkpoint-*")


def test_an_fp16_overflow_repeats_the_step_at_a_lower_scale(train, monkeypatch):
    plain = train("sd", mixed_precision="fp16")
    spoil_second_step(monkeypatch, lambda _, losses: losses * 256)
    run = train("sd", mixed_precision="fp16")
    assert run.updater.scaler.get_scale() < plain.updater.scaler.get_scale()
    assert run.history[1]["grad_norm"] == pytest.approx(256 * plain.history[1]["grad_norm"], rel=0.02)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_validates_trains_on_and_saves_frozen_parts_unrounded(precision, train, model):
    options = VALIDATION | {"validation_steps": 1, "num_validation_images": 1}
    run = train("sdxl", mixed_precision=precision, **options)
    assert run.weights.dtype == run.family.pipe.vae.dtype == torch.float32 != run.family.pipe.text_encoder.dtype
    assert names(run.output / "validation") == ["step-1", "step-2"]
    before, after = saved(model("sdxl")), saved(run.output)
    assert {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])} == {"unet"}


@pytest.mark.parametrize("options", [{"cache_latents": True}, {"train_text_encoder": True}])
def test_prior_preservation_pairs_each_image_with_its_own_caption(options, train, data, tmp_path):
    instances, classes = shutil.copytree(data / "images", tmp_path / "images"), tmp_path / "class"
    (instances / "red.txt").write_text("a red sks ball")
    classes.mkdir()
    shutil.copy(instances / "blue.png", classes / "class-0001.png")
    prior = {"class_data_dir": classes, "class_prompt": "a ball", "num_class_images": 3, "prior_loss_weight": 0.5}
    run = train(
        "sdxl",
        instance_data_dir=instances,
        with_prior_preservation=True,
        train_batch_size=3,
        num_inference_steps=1,
        **prior,
        **options,
    )
    assert names(classes) == ["class-0000.png", "class-0001.png", "class-0002.png"]
    assert (classes / "class-0001.png").read_bytes() == (instances / "blue.png").read_bytes()
    family = run.family
    for batch in run.batches:
        assert [sample.weight for sample in batch.samples] == [1, 0.5] * 3
        for n, (path, caption, _) in enumerate(batch.samples):
            assert caption == ("a ball" if path.parent == classes else f"a {'red ' * (path.stem == 'red')}sks ball")
            assert batch.geometry[n, 0] == (32 if path.stem in ("class-0000", "class-0002") else 96)
            if batch.text:
                with family.generating():
                    torch.testing.assert_close(batch.text["states"][n], family.embed([caption])["states"][0])
    family.losses = lambda latents, *_: latents.new_tensor([1, 10] * 3)
    assert family(run.batches[0]) == 1 + 0.5 * 10
