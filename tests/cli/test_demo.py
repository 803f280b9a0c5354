import re
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from attnproc import dispatch
from attnproc.cli import demo, main
from tests.pipelines import pipeline


@pytest.fixture(autouse=True)
def in_an_empty_folder_without_tf32(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dispatch.forget()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def unconditional(tmp_path_factory):
    unet = diffusers.UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(32,),
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",),
    )
    folder = tmp_path_factory.mktemp("a grey modèle")
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return str(folder)


def halves(path):
    pixels = np.asarray(Image.open(path), dtype=int)[demo.CAPTION_HEIGHT :]
    width = (pixels.shape[1] - demo.GAP) // 2
    return pixels[:, :width], pixels[:, -width:]


def assert_same_pictures(printed, path):
    assert float(re.search(r"largest difference +(\S+),", printed)[1]) < 1e-3
    assert bool(re.search(r"stock +[\d.]+ s\nattnproc +[\d.]+ s", printed)) != demo.cards.is_slowed(demo.best_device())
    assert re.search(r"backend +(chunked|triton)", printed)
    stock, patched = halves(path)
    assert stock.std() > 1 and np.abs(stock - patched).max() <= 1


@pytest.mark.download
def test_the_trained_default(capsys):
    assert main(["demo", "--steps", "3", "--dtype", "fp32"]) == 0
    assert_same_pictures(capsys.readouterr().out, "attnproc-demo.png")


def test_the_seed_decides_the_picture(unconditional, capsys):
    for seed in "01":
        arguments = ["--model", unconditional, "--steps", "2", "--dtype", "fp32", "--seed", seed]
        assert main(["demo", *arguments, "--output", f"new folder/{seed}.PNG"]) == 0
        assert_same_pictures(capsys.readouterr().out, f"new folder/{seed}.PNG")
    assert not np.array_equal(halves("new folder/0.PNG"), halves("new folder/1.PNG"))


@pytest.mark.parametrize("name", ["sd", "cogvideox-5b"])
def test_pictures_and_clips_from_a_prompt(name, capsys):
    pipeline(name)[0].save_pretrained("model")
    arguments = ["demo", "--model", "model", "--steps", "2", "--dtype", "fp32"]
    assert main([*arguments, "--prompt", "a red fox", "--output", "fox.png"]) == 0
    assert_same_pictures(capsys.readouterr().out, "fox.png")
    assert main(arguments) == 0
    assert not np.array_equal(halves("fox.png"), halves("attnproc-demo.png"))


def test_the_right_half_is_the_patched_pipelines(unconditional, monkeypatch, capsys):
    monkeypatch.setattr(demo, "patch", lambda pipe, **_: pipe.unet.conv_out.bias.data.add_(0.5))
    main(["demo", "--model", unconditional, "--steps", "2"])
    stock, patched = halves("attnproc-demo.png")
    printed = float(re.search(r"largest difference +(\S+),", capsys.readouterr().out)[1])
    assert printed == pytest.approx(np.abs(stock - patched).max() / 255, rel=0.1) and patched.mean() < stock.mean()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt", "a fox"], "takes no prompt"),
        (["--steps", "0"], "above zero"),
        (["--steps", "5000"], "the stock pipeline fails"),
        (["--seed", "-1"], "--seed must be"),
        (["--output", "picture.txt"], "must name a picture"),
        (["--output", f"{__file__}/picture.png"], "cannot write"),
        (["--model", "."], "cannot load the pipeline '.'"),
    ],
)
def test_bad_arguments_are_named(unconditional, capsys, tmp_path, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--model", unconditional, *arguments])
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_slowed_card_shows_no_times(unconditional, monkeypatch, capsys):
    monkeypatch.setattr(demo, "cards", SimpleNamespace(is_slowed=lambda device: True))
    assert main(["demo", "--model", unconditional, "--steps", "2"]) == 0
    printed = capsys.readouterr().out
    assert "left out: only attnproc's kernels are slowed" in printed and not re.search(r"\d s$", printed, re.MULTILINE)


def test_a_tolerance_is_reported(unconditional, capsys, tolerances):
    assert main(["demo", "--model", unconditional, "--steps", "2", "--tolerance", "5%"]) == 0
    assert set(tolerances) == {0.05}
    assert "Every call ran exactly" in capsys.readouterr().out
