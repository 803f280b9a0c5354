"""The scripts as users start them."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from diffusers import StableDiffusionPipeline

EXAMPLES = Path(__file__).parents[2] / "examples"
FROM_A_BUG_REPORT = """--instance_data_dir=./dog --output_dir=./dbout --instance_prompt="a photo of sks dog"
    --resolution=512 --train_batch_size=1 --gradient_accumulation_steps=2 --gradient_checkpointing --use_8bit_adam
    --learning_rate=5e-6 --lr_scheduler=constant --lr_warmup_steps=0 --max_train_steps=800"""


def launch(*arguments, cwd, **environment):
    command = [sys.executable, "-m", "accelerate.commands.launch", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_command_written_for_diffusers_runs(model, data, tmp_path):
    shutil.copytree(data / "images", tmp_path / "dog")
    shortened = shlex.split(FROM_A_BUG_REPORT.replace("=800", "=2"))
    launch(EXAMPLES / "dreambooth/train.py", f"--pretrained_model_name_or_path={model('sd')}", *shortened, cwd=tmp_path)
    before, after = (StableDiffusionPipeline.from_pretrained(path).unet for path in (model("sd"), tmp_path / "dbout"))
    assert 0 < (after.conv_in.weight - before.conv_in.weight).abs().max() < 2e-5


def first_gradient(output):
    """After one step, Adam's first moment is a tenth of the gradient."""
    moments = torch.load(output / "checkpoint-1" / "optimizer.pt")["moments"]
    return torch.cat([10 * state["exp_avg"].flatten() for state in moments.values()])


PRIOR = {"with_prior_preservation": True, "class_data_dir": "class", "class_prompt": "a ball", "num_class_images": 3}


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="runs on Linux's loopback and CPUs")
@pytest.mark.parametrize(
    ("script", "name", "options"),
    [("dreambooth", "sdxl", {"train_text_encoder": True, **PRIOR}), ("cogvideox_lora", "5b", {})],
)
@pytest.mark.slow
def test_two_processes_share_the_data_and_average_their_gradients(
    script, name, options, flags, train, tmp_path, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # accelerate starts several processes only under --multi_gpu. With no GPU in sight they talk through gloo.
    launcher = "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"
    common = {"rank": 4, "gradient_accumulation_steps": 2, "gradient_checkpointing": True, "checkpointing_steps": 1}
    common["max_grad_norm"] = 1e6
    validation = {"validation_prompt": "a ball", "validation_steps": 1, "num_inference_steps": 1}
    arguments = flags(name, output_dir="out", **common, **validation, **options)
    log = launch(*launcher, EXAMPLES / script / "train.py", *arguments, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")

    assert log.count("2 steps, 2 an epoch") == 1  # Five samples, four a step.
    assert (tmp_path / "out" / "pytorch_lora_weights.safetensors").is_file()
    assert len(list(tmp_path.glob("class/*"))) == options.get("num_class_images", 0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Accelerator, "num_processes", 2)
    alone = []
    for index in range(2):
        monkeypatch.setattr(Accelerator, "process_index", index)
        alone.append(train(name, max_train_steps=1, **common, **options))
    assert len({batch.samples[0].path for run in alone for batch in run.batches}) == 4
    mean = (first_gradient(alone[0].output) + first_gradient(alone[1].output)) / 2
    assert (first_gradient(tmp_path / "out") - mean).norm() < 1e-4 * mean.norm()
