"""Every flag has an effect, gets a notice, or is refused by name."""

import re

import av
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.cogvideox_lora import train as cogvideox_lora
from examples.cogvideox_lora.cogvideox import CogVideoX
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
        "optimizer": "ADAM",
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


def test_prodigy_takes_its_flags(train, refusal):
    prodigyopt = pytest.importorskip("prodigyopt")
    options = {"optimizer": "Prodigy", "learning_rate": None, "rank": 2, "max_train_steps": 1, "use_8bit_adam": True}
    settings = "lr", "beta3", "decouple", "use_bias_correction", "safeguard_warmup"
    for name, chosen, expected in [
        ("sd", {"prodigy_beta3": 0.5, "prodigy_use_bias_correction": "False"}, [1, 0.5, True, False, True]),
        ("2b", {"prodigy_decouple": True}, [1, None, True, False, False]),
    ]:
        optimizer = train(name, **options, **chosen).updater.optimizer
        assert type(optimizer) is prodigyopt.Prodigy
        assert [optimizer.param_groups[0][setting] for setting in settings] == expected
    assert "--text_encoder_lr must equal" in refusal("sd", train_text_encoder=True, text_encoder_lr=1e-5, **options)


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_class_images_are_the_same_in_batches(name, train, tmp_path, monkeypatch):
    prior = {"with_prior_preservation": True, "class_prompt": "a ball", "num_class_images": 3, "num_inference_steps": 1}
    family = train(name, rank=2, max_train_steps=1, class_data_dir=tmp_path / "1", **prior).family
    call, sizes = type(family.pipe).__call__, []

    def watched_call(self, prompts, **options):
        sizes.append(len(prompts))
        return call(self, prompts, **options)

    monkeypatch.setattr(type(family.pipe), "__call__", watched_call)
    train(name, rank=2, max_train_steps=1, class_data_dir=tmp_path / "2", sample_batch_size=2, **prior)
    assert sizes == [2, 1]
    alone, batched = (np.array([*map(Image.open, sorted((tmp_path / size).iterdir()))], int) for size in "12")
    assert np.abs(alone - batched).max() <= 1 < np.abs(alone[0] - alone[1]).max()


def test_lora_blocks_choose_the_blocks(train):
    run = train("sd3", rank=2, max_train_steps=1, lora_blocks="1", lora_layers="attn.to_k,attn.to_out.0")
    adapted = {name.partition(".lora_")[0] for name in run.updater.parameters}
    assert adapted == {f"transformer.transformer_blocks.1.attn.{layer}" for layer in ("to_k", "to_out.0")}


def test_the_kohya_file_holds_the_same_lora(train):
    options = {"rank": 2, "lora_alpha": 6, "train_text_encoder": True, "max_train_steps": 1}
    output = train("sdxl", output_kohya_format=True, **options).output
    ours, kohya = (load_file(output / f"pytorch_lora_weights{end}.safetensors") for end in ("", "_kohya"))
    assert len(kohya) == 1.5 * len(ours)
    assert {value.item() for name, value in kohya.items() if name.endswith(".alpha")} == {6}
    attention = "mid_block.attentions.0.transformer_blocks.0.attn1.to_out.0"
    for theirs, start, end in [
        (f"lora_unet_{attention.replace('.', '_')}", "unet.", attention),
        ("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", "text_encoder.", "layers.0.self_attn.q_proj"),
        ("lora_te2_text_model_encoder_layers_0_self_attn_q_proj", "text_encoder_2.", "layers.0.self_attn.q_proj"),
    ]:
        (name,) = (name for name in ours if name.startswith(start) and name.endswith(f"{end}.lora_B.weight"))
        assert torch.equal(kohya[f"{theirs}.lora_up.weight"], ours[name])
    train("sdxl", output_dir=output, **options)
    assert [path.name for path in output.iterdir()] == ["pytorch_lora_weights.safetensors"]


@pytest.mark.parametrize(("name", "noticed"), [("1.5", True), ("5b", False)])
def test_cogvideox_1_5_is_told_its_size(name, noticed, flags, capsys):
    args = cogvideox_lora.parse_flags(flags(name, height=None, width=None, max_num_frames=None))
    CogVideoX(args, torch.device("cpu"))
    assert (args.height, args.width, args.max_num_frames) == (480, 720, 49)
    assert ("--height=768 --width=1360 --max_num_frames=81" in capsys.readouterr().out) == noticed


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


IDLE = {
    "sd": {
        "num_train_epochs": 2,
        "lr_warmup_steps": 100,
        "lr_num_cycles": 2,
        "validation_steps": 1,
        "num_validation_images": 2,
        "class_prompt": "a ball",
        "sample_batch_size": 2,
        "text_encoder_lr": 1,
        "weighting_scheme": "none",
        "max_sequence_length": 8,
        "guidance_scale": 1,
        "set_grads_to_none": True,
        "upcast_before_saving": True,
        "prodigy_decouple": True,
        "caption_column": "text",
        "dataset_config_name": "small",
        "hub_model_id": "dog",
    },
    "flux": {"logit_mean": 1},
    "5b": {"validation_prompt_separator": "|", "num_inference_steps": 1},
}


@pytest.mark.parametrize("name", IDLE)
def test_a_flag_that_does_nothing_gets_a_notice(name, train, capsys):
    plain = train(name, rank=2).weights
    assert " is ignored" not in capsys.readouterr().out
    torch.testing.assert_close(train(name, rank=2, **IDLE[name]).weights, plain)
    assert sorted(re.findall(r"--(\w+) is ignored", capsys.readouterr().out)) == sorted(IDLE[name])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd", {"lora_alpha": 4}),
        ("sd", {"lora_layers": "to_q,to_qq", "rank": 2}),
        ("sd", {"lora_layers": "to_out", "rank": 2}),
        ("sd", {"use_dora": True}),
        ("sd", {"lora_blocks": "0", "rank": 2}),
        ("sd", {"output_kohya_format": True, "rank": 2}),
        ("sd", {"with_prior_preservation": True}),
        ("sd", {"weighting_scheme": "cosmap"}),
        ("sd", {"resume_from_checkpoint": "checkpoint-7"}),
        ("sd", {"instance_prompt": None}),
        ("sd3", {"snr_gamma": 5}),
        ("sd3", {"resolution": 40}),
        ("sd3", {"lora_blocks": "1,2", "rank": 2}),
        ("flux", {"offset_noise": True}),
    ],
)
def test_a_flag_that_cannot_work_is_refused_by_name(name, options, train):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        train(name, **options)


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("sd", "optimizer", "sgd"),
        ("sd", "prodigy_decouple", "maybe"),
        ("flux", "lora_blocks", "attn.to_k"),
        ("sd", "instance_data_dir", None),
        ("5b", "instance_data_root", None),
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
