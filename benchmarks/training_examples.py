"""Run both training examples with attnproc and with stock attention, and compare losses, time and memory.

The models have random weights, real widths and few layers. Their VAEs and text encoders are small, and their results
cached, so a step is the denoiser's forward and backward pass and a LoRA update. A peak counts all that the process
holds on the card, so run this section by itself.

Losses and peaks come from a run on each attention. The host's speed drifts by more than the sides differ, so times come
from the rest of the stock run, in which they take turns.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import attnproc
from attnproc import dispatch
from attnproc.cli.bench.results import Record
from attnproc.cli.bench.steps import release_model
from attnproc.cli.bench.timing import Stopwatch, summarise

STEPS = 8
# Pairs of steps, one on each side. Those that warm up are not counted.
PAIRS, WARM_UP_PAIRS = 17, 2
# The largest relative difference from stock at any step. With random weights the loss hardly depends on attention,
# so the norm of the adapter's gradient, which all flows through it, is compared too.
LIMITS = {"loss": 0.01, "grad_norm": 0.05}
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "no"}


class Example(NamedTuple):
    title: str
    maker: str  # In the example's `make_sample`.
    model: dict[str, Any]  # The maker's arguments.
    flags: str

    @property
    def package(self) -> str:
        return "cogvideox_lora" if self.maker == "cogvideox" else "dreambooth"

    def __str__(self) -> str:
        return self.title


def unet(widths: tuple[int, ...], heads: int | tuple[int, ...], attends: tuple[bool, ...]) -> dict[str, Any]:
    kinds = ["CrossAttn" if attention else "" for attention in attends]
    return {
        "block_out_channels": widths,
        "attention_head_dim": heads,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "norm_num_groups": 32,
    }


CLIPS = (768, 1280)
EXAMPLES = {
    "sd": Example(
        "SD 1.5, 10 blocks, 512², batch 4",
        "sd",
        {"text_width": 768} | unet((320, 640, 1280, 1280), 8, (True, True, True, False)),
        "--resolution=512 --train_batch_size=4",
    ),
    "sdxl": Example(
        "SDXL, 7 blocks, 1024², batch 2",
        "sdxl",
        {"clip_widths": CLIPS, "time_width": 256} | unet((320, 640, 1280), (5, 10, 20), (False, True, True)),
        "--resolution=1024 --train_batch_size=2",
    ),
    "sd3": Example(
        "SD3.5 Medium, 4 blocks, 1024², batch 2",
        "sd3",
        {"clip_widths": CLIPS, "t5_width": 4096, "heads": 24, "head_dim": 64, "layers": 4},
        "--resolution=1024 --train_batch_size=2",
    ),
    "flux": Example(
        "Flux.1, 1 + 2 blocks, 1024², batch 1",
        "flux",
        {"clip_width": 768, "t5_width": 4096, "heads": 24, "rope": (16, 56, 56)},
        "--resolution=1024 --train_batch_size=1",
    ),
    "cogvideox": Example(
        "CogVideoX-5b, 2 blocks, 49 × 480 × 720, batch 1",
        "cogvideox",
        {
            "t5_width": 4096,
            "num_attention_heads": 48,
            "attention_head_dim": 64,
            "time_embed_dim": 512,
            "max_text_seq_length": 226,
        },
        "--train_batch_size=1",
    ),
}


def prepare(example: Example, dtype: torch.dtype, device: torch.device, folder: Path) -> list[str]:
    """Make the model and the data. Gives the flags that name them."""
    sample = import_module(f"examples.{example.package}.make_sample")
    torch.manual_seed(0)
    with device:
        pipe = getattr(sample, example.maker)(**example.model)
    torch.nn.ModuleList(part for part in pipe.components.values() if isinstance(part, torch.nn.Module)).to(dtype)
    pipe.save_pretrained(folder / "model")
    flags = [f"--pretrained_model_name_or_path={folder / 'model'}", f"--mixed_precision={PRECISIONS[dtype]}"]
    if example.package == "cogvideox_lora":
        sample.make_videos(folder / "data", frames=49, colours=("red",))
        return [*flags, f"--instance_data_root={folder / 'data'}"]
    sample.make_images(folder / "data", colours=("red", "blue"))
    return [
        *flags,
        f"--instance_data_dir={folder / 'data'}",
        "--instance_prompt=a ball",
        "--rank=16",
        "--cache_latents",
    ]


def train(example: Example, flags: list[str], steps: int) -> list[dict[str, float]]:
    release_model()  # No earlier run's models may count towards this one's peak.
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    main = import_module(f"examples.{example.package}.train").main
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return main([*flags, *example.flags.split(), f"--max_train_steps={steps}", "--report_to=none"])[:STEPS]


@contextmanager
def taking_turns(watch: Stopwatch) -> Iterator[tuple[list[float], list[float]]]:
    """Past `STEPS`, patch every other update of a stock run. Gives the seconds of the stock and of the patched ones."""
    updater = import_module("examples.common.updates").Updater
    update, seconds = updater.update, (list[float](), list[float]())

    def timed(self: Any, step: int, batches: Any) -> dict[str, float]:
        if step <= STEPS:
            return update(self, step, batches)
        side, figures = (step - STEPS) % 2, dict[str, float]()
        (attnproc.patch if side else attnproc.unpatch)(self.loss_of.denoiser)
        seconds[side].append(watch.seconds_per_call(lambda: figures.update(update(self, step, batches)), 1))
        return figures

    with mock.patch.object(updater, "update", timed):
        yield seconds


def measure(example: Example, dtype: torch.dtype, against: str, watch: Stopwatch) -> Record:
    """A run stops by itself at a loss or gradient that is not finite, so a result means that all were."""
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare(example, dtype, watch.device, Path(folder))
        ours = train(example, [*flags, "--attention=attnproc", f"--output_dir={folder}/attnproc"], STEPS)
        with taking_turns(watch) as seconds:
            theirs = train(example, [*flags, "--attention=stock", f"--output_dir={folder}/stock"], STEPS + 2 * PAIRS)
    record = summarise(*(side[WARM_UP_PAIRS:] for side in seconds))
    for side, run in ("theirs", theirs), ("ours", ours):
        record[side] |= {"memory": round(run[-1]["peak_gib"] * 2**30), "steps": run}
    gaps = {key: max(abs(our[key] / their[key] - 1) for our, their in zip(ours, theirs, strict=True)) for key in LIMITS}
    problems = [f"{key} differs by {gap:.2%}" for key, gap in gaps.items() if not gap <= LIMITS[key]]
    backends = sorted(dispatch.backends_used())
    if not backends or ("chunked" in backends and watch.device.type == "cuda"):
        problems.append(f"ran on {backends}")
    problems += dispatch.failures()
    return record | {"gaps": gaps} | ({"failed": "; ".join(problems)} if problems else {})
