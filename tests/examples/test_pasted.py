"""Commands as users paste them from diffusers' READMEs. Flags that are added at the end only make them short."""

import json
import shlex
import sys

import pytest
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

from examples.cogvideox_lora import train as cogvideox_lora
from examples.dreambooth import train, train_lora
from tests.examples.conftest import contents
from tests.examples.mock_hub import TOKEN, USER

DOG = '--instance_data_dir={images} --instance_prompt="a photo of sks dog" --train_batch_size=1'
CONSTANT = '--lr_scheduler="constant" --lr_warmup_steps=0 --push_to_hub'
WATCHED = '--report_to="wandb" --validation_prompt="A photo of sks dog in a bucket" --validation_epochs=25 --seed="0"'
SHORT = "--resolution=32 --max_train_steps=2 --num_inference_steps=1"

# By README: the script, the model, the command, and the rank that it trains.
COMMANDS = {
    "dreambooth/README.md": (
        train,
        "sd",
        f"""{DOG} --class_data_dir=class --with_prior_preservation --prior_loss_weight=1.0
        --class_prompt="a photo of dog" --resolution=512 --gradient_accumulation_steps=1 --gradient_checkpointing
        --use_8bit_adam --enable_xformers_memory_efficient_attention --set_grads_to_none --learning_rate=2e-6
        --num_class_images=200 --max_train_steps=800 {CONSTANT} {SHORT} --num_class_images=2""",
        None,
    ),
    "dreambooth/README_sdxl.md": (
        train_lora,
        "sdxl",
        f"""{DOG} --pretrained_vae_model_name_or_path={{model}}/vae --mixed_precision="fp16" --resolution=1024
        --gradient_accumulation_steps=4 --learning_rate=1e-4 --max_train_steps=500 {WATCHED} {CONSTANT} {SHORT}""",
        4,
    ),
    "dreambooth/README_sd3.md": (
        train_lora,
        "sd3",
        f"""--dataset_name={{images}} --instance_prompt="a photo of TOK yarn art dog" --resolution=1024
        --train_batch_size=1 --train_text_encoder --gradient_accumulation_steps=1 --optimizer="prodigy"
        --learning_rate=1.0 --text_encoder_lr=1.0 --report_to="wandb" --max_train_steps=1500 --rank=32 --seed="0"
        {CONSTANT} {SHORT}""",
        32,
    ),
    "dreambooth/README_flux.md": (
        train_lora,
        "flux",
        f"""{DOG} --mixed_precision="bf16" --resolution=512 --guidance_scale=1 --gradient_accumulation_steps=4
        --optimizer="prodigy" --learning_rate=1. --max_train_steps=500 {WATCHED} {CONSTANT} {SHORT}""",
        4,
    ),
    "cogvideo/README.md": (
        cogvideox_lora,
        "2b",
        """--cache_dir cache --instance_data_root {videos} --dataset_name table --caption_column words
        --video_column clip --id_token TOK --validation_prompt "TOK a ball rolls:::A ball stops"
        --validation_prompt_separator ::: --num_validation_videos 1 --validation_epochs 10 --seed 42 --rank 64
        --lora_alpha 64 --mixed_precision fp16 --height 480 --width 720 --fps 8 --max_num_frames 49
        --skip_frames_start 0 --skip_frames_end 0 --train_batch_size 1 --num_train_epochs 30 --checkpointing_steps 1000
        --gradient_accumulation_steps 1 --learning_rate 1e-3 --lr_scheduler cosine_with_restarts --lr_warmup_steps 200
        --lr_num_cycles 1 --enable_slicing --enable_tiling --optimizer Adam --adam_beta1 0.9 --adam_beta2 0.95
        --max_grad_norm 1.0 --report_to wandb
        --height 32 --width 48 --max_num_frames 9 --num_train_epochs 2 --num_inference_steps 1""",
        64,
    ),
}


@pytest.mark.parametrize("readme", COMMANDS)
def test_a_pasted_command_runs_to_its_end(readme, hub, model, data, tmp_path, monkeypatch, request, capfd):
    script, name, command, rank = COMMANDS[readme]
    if "prodigy" in command:
        pytest.importorskip("prodigyopt")
    if "--dataset_name" in command:
        request.getfixturevalue("datasets")
    if "wandb" in command:
        request.addfinalizer(pytest.importorskip("wandb").teardown)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table").mkdir()
    (tmp_path / "table" / "metadata.csv").write_text("words,clip\na red ball,red.mp4\n")
    places = {"model": model(name), "images": data / "images", "videos": data / "videos"}
    words = ["--pretrained_model_name_or_path={model}", "--output_dir=out", *shlex.split(command), "--hub_token", TOKEN]
    monkeypatch.setattr(sys, "argv", [script.__file__, *(word.format(**places) for word in words)])

    assert len(script.main()) == 2
    if rank:
        DiffusionPipeline.from_pretrained(model(name)).load_lora_weights("out")
        lora = load_file("out/pytorch_lora_weights.safetensors")
        assert {len(weight) for key, weight in lora.items() if "lora_A" in key} == {rank}
        assert any(weight.any() for key, weight in lora.items() if "lora_B" in key)
    else:
        DiffusionPipeline.from_pretrained("out")
    if "--push_to_hub" in command:
        assert contents(tmp_path / "out").items() >= hub.repositories[f"{USER}/out"].items()
        assert len(hub.repositories[f"{USER}/out"]) > 1
    if "wandb" in command:
        (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert b"grad_norm" in log.read_bytes() and b"--output_dir=out" in log.read_bytes()
        assert any(log.parent.glob("files/media/*/validation*")) == ("--validation_prompt" in command)
    assert TOKEN not in "".join(capfd.readouterr())
    assert not [path for path, content in contents(tmp_path).items() if TOKEN.encode() in content]


@pytest.mark.parametrize(
    ("name", "options", "index", "feature"),
    [
        ("sd", {}, {"unet": ["diffusers", "FlaxUNet2DConditionModel"]}, "Flax"),
        ("sd", {}, {"_class_name": "IFPipeline"}, "DeepFloyd IF"),
        ("sd", {"pre_compute_text_embeddings": True, "tokenizer_max_length": 77}, {}, "DeepFloyd IF"),
        ("flux", {}, {"_class_name": "FluxKontextPipeline"}, "Flux Kontext"),
        ("flux", {"cond_image_column": "file_name"}, {}, "Flux Kontext"),
        ("sdxl", {}, {"scheduler": ["diffusers", "EDMDPMSolverMultistepScheduler"]}, "Playground's EDM training"),
        ("sdxl", {"do_edm_style_training": True}, {}, "Playground's EDM training"),
        ("5b", {}, {"_class_name": "CogVideoXImageToVideoPipeline"}, "Image-to-video"),
        ("5b", {"validation_images": "first.png"}, {}, "Image-to-video"),
    ],
)
def test_what_stays_out_is_refused_by_name(name, options, index, feature, refusal, model, tmp_path):
    own = json.loads((model(name) / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(own | index))
    line = refusal(name, pretrained_model_name_or_path=tmp_path, **options)
    assert line.startswith(feature) and "is not supported" in line


@pytest.mark.parametrize(
    ("flag", "value"), [("aspect_ratio_buckets", "32,48;48,32"), ("use_aspect_ratio_buckets", True)]
)
def test_buckets_are_refused_as_what_they_are(flag, value, refusal):
    line = refusal("flux", **{flag: value})
    assert line == f"Training at several aspect ratios is not supported, and --{flag} belongs to it."


def test_deepspeed_is_refused_by_name(refusal, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert refusal("sd").startswith("DeepSpeed is not supported")
