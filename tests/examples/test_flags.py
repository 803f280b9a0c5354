"""Every flag has an effect, or is refused by name."""

import av
import pytest
import torch
from diffusers import DiffusionPipeline
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.common.messages import InputError
from examples.dreambooth import make_sample

CHANGES = {
    "sd": {
        "seed": 1,
        "mixed_precision": "bf16",
        "resolution": 40,
        "instance_prompt": "a cube",
        "train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 2e-3,
        "max_grad_norm": 1e-3,
        "adam_beta1": 0.5,
        "adam_beta2": 0.5,
        "adam_epsilon": 1e-3,
        "adam_weight_decay": 1,
        "lora_alpha": 8,
        "lora_dropout": 0.5,
        "center_crop": True,
        "random_flip": True,
        "offset_noise": True,
    },
    "sd3": {
        "weighting_scheme": "cosmap",
        "logit_mean": 1,
        "logit_std": 2,
        "precondition_outputs": 0,
        "max_sequence_length": 8,
    },
    "flux": {"guidance_scale": 1, "precondition_outputs": 1},
    "2b": {"id_token": "sks", "random_flip": True, "video_reshape_mode": "random"},
}


@pytest.mark.parametrize("name", CHANGES)
def test_flags_change_the_weights(name, train):
    options = {"rank": 2, "max_train_steps": 3}
    plain = train(name, **options).weights
    changed = {flag: train(name, **options, **{flag: value}).weights for flag, value in CHANGES[name].items()}
    assert [flag for flag, weights in changed.items() if torch.equal(weights, plain)] == []


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"scale_lr": True, "train_batch_size": 2, "gradient_accumulation_steps": 2}, [4, 4, 4, 4]),
        ({"lr_scheduler": "linear", "lr_warmup_steps": 2}, [0, 0.5, 1, 0.5]),
        ({"lr_scheduler": "cosine_with_restarts", "lr_warmup_steps": 0, "lr_num_cycles": 2}, [1, 0.5, 1, 0.5]),
    ],
)
def test_learning_rates(options, rates, train):
    run = train("sd", rank=2, max_train_steps=4, **options)
    assert [step["lr"] * 1000 for step in run.history] == pytest.approx(rates)


def test_flags_that_set_up_dreambooth(train, tmp_path, capsys):
    make_sample.sd().save_pretrained(tmp_path / "model", variant="fp16")
    make_sample.vae(scaling_factor=0.5).save_pretrained(tmp_path / "vae")
    switches = "allow_tf32 gradient_checkpointing use_8bit_adam train_text_encoder cache_latents"
    run = train(
        "sd",
        pretrained_model_name_or_path=tmp_path / "model",
        variant="fp16",
        pretrained_vae_model_name_or_path=tmp_path / "vae",
        text_encoder_lr=0.002,
        report_to="tensorboard",
        enable_xformers_memory_efficient_attention=True,
        train_batch_size=5,
        validation_prompt="a ball",
        validation_epochs=1,
        num_validation_images=2,
        num_inference_steps=1,
        **dict.fromkeys(switches.split(), True),
    )
    pipe, optimizer = run.family.pipe, run.updater.optimizer
    assert torch.backends.cuda.matmul.allow_tf32
    assert pipe.unet.is_gradient_checkpointing and pipe.text_encoder.is_gradient_checkpointing
    assert type(optimizer).__name__ == "AdamW8bit" and [group["lr"] for group in optimizer.param_groups] == [1e-3, 2e-3]
    assert run.family.parked == [pipe.vae]
    assert DiffusionPipeline.from_pretrained(run.output).vae.config.scaling_factor == 0.5
    assert "--enable_xformers_memory_efficient_attention is ignored" in capsys.readouterr().out
    pictures = sorted(path.relative_to(run.output / "validation").as_posix() for path in run.output.rglob("*.png"))
    assert pictures == ["step-1/0.png", "step-1/1.png", "step-2/0.png", "step-2/1.png"]
    logged = EventAccumulator(str(run.output / "logs")).Reload().Scalars("loss")
    assert [event.value for event in logged] == [step["loss"] for step in run.history]


def test_revision_reaches_every_load(train, monkeypatch):
    revisions, load = [], DiffusionPipeline.from_pretrained

    def watched_load(*args, **options):
        revisions.append(options["revision"])
        return load(*args, **options)

    monkeypatch.setattr(DiffusionPipeline, "from_pretrained", watched_load)
    train("sd", revision="v2", max_train_steps=1)
    assert revisions == ["v2", "v2"]


def test_flags_that_set_up_cogvideox(train):
    run = train(
        "1.5",
        rank=None,
        id_token="sks",
        fps=4,
        enable_tiling=True,
        enable_slicing=True,
        validation_prompt="a ball | a cube |",
        validation_prompt_separator="|",
        num_validation_videos=2,
        num_inference_steps=1,
    )
    vae, adapter = run.family.pipe.vae, run.family.denoiser.peft_config["default"]
    assert vae.use_tiling and vae.use_slicing and adapter.r == adapter.lora_alpha == 128
    assert run.batches[0].samples[0].caption.startswith("sks the ")
    clips = sorted((run.output / "validation" / "step-2").iterdir())
    assert [clip.name for clip in clips] == ["0.mp4", "1.mp4", "2.mp4", "3.mp4"]
    with av.open(str(clips[0])) as clip:
        stream = clip.streams.video[0]
        assert (stream.frames, stream.height, stream.width, stream.average_rate) == (9, 32, 48, 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd", {"lora_alpha": 4}),
        ("sd", {"lora_layers": "to_q,to_qq", "rank": 2}),
        ("sd", {"lora_layers": "to_out", "rank": 2}),
        ("sd", {"num_train_epochs": 2}),
        ("sd", {"lr_warmup_steps": 10}),
        ("sd", {"lr_num_cycles": 2}),
        ("sd", {"validation_steps": 2}),
        ("sd", {"validation_epochs": 2, "validation_steps": 2, "validation_prompt": "a"}),
        ("sd", {"num_validation_images": 2}),
        ("sd", {"class_prompt": "a ball"}),
        ("sd", {"with_prior_preservation": True}),
        ("sd", {"text_encoder_lr": 1e-3}),
        ("sd", {"weighting_scheme": "none"}),
        ("sd", {"resume_from_checkpoint": "checkpoint-7"}),
        ("sd", {"instance_prompt": None}),
        ("sd3", {"snr_gamma": 5}),
        ("sd3", {"guidance_scale": 1}),
        ("sd3", {"resolution": 40}),
        ("flux", {"offset_noise": True}),
        ("flux", {"logit_mean": 1}),
        ("5b", {"validation_prompt_separator": "|"}),
    ],
)
def test_a_flag_that_cannot_work_is_refused_by_name(name, options, train):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        train(name, **options)


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("sd", "push_to_hub", True),
        ("sd", "res", 64),
        ("sd", "rank", 0),
        ("5b", "max_num_frames", 13),
        ("5b", "height", 40),
    ],
)
def test_an_unknown_flag_or_a_bad_value_is_refused_by_name(name, flag, value, train, capsys):
    with pytest.raises(SystemExit):
        train(name, **{flag: value})
    assert f"--{flag}" in capsys.readouterr().err.splitlines()[-1]


def test_another_kind_of_model_is_refused(train, model, tmp_path):
    with pytest.raises(InputError, match="is a CogVideoXPipeline"):
        train("sd", pretrained_model_name_or_path=model("5b"))
    with pytest.raises(InputError, match="neither a pipeline's folder"):
        train("sd", pretrained_model_name_or_path=tmp_path)
