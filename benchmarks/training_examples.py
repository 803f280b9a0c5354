"""Run both training examples with attnproc and with stock attention, and compare losses, time and memory.

    python benchmarks/training_examples.py results.json            measure, on a GPU
    python benchmarks/training_examples.py results.json --tiny     the same steps on tiny models, anywhere
    python benchmarks/training_examples.py results.json --readmes  put the measured tables into the examples' READMEs

The models have random weights, real widths and few layers. Their VAEs and text encoders are small, and their results
cached, so a step is the denoiser's forward and backward pass and a LoRA update.
"""

import gc
import io
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
import traceback
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

STEPS, WARM_UP_STEPS = 8, 2
# The largest relative difference from stock at any step. With random weights the loss hardly depends on attention,
# so the norm of the adapter's gradient, which all flows through it, is compared too.
LIMITS = {"loss": 0.01, "grad_norm": 0.05}


class Case(NamedTuple):
    title: str
    model: dict[str, Any]  # For the example's own model maker.
    flags: str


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
CASES = {
    "sd": Case(
        "SD 1.5, 10 blocks, 512², batch 4",
        {"text_width": 768} | unet((320, 640, 1280, 1280), 8, (True, True, True, False)),
        "--resolution=512 --train_batch_size=4",
    ),
    "sdxl": Case(
        "SDXL, 7 blocks, 1024², batch 2",
        {"clip_widths": CLIPS, "time_width": 256} | unet((320, 640, 1280), (5, 10, 20), (False, True, True)),
        "--resolution=1024 --train_batch_size=2",
    ),
    "sd3": Case(
        "SD3.5 Medium, 4 blocks, 1024², batch 2",
        {"clip_widths": CLIPS, "t5_width": 4096, "heads": 24, "head_dim": 64, "layers": 4},
        "--resolution=1024 --train_batch_size=2",
    ),
    "flux": Case(
        "Flux.1, 1 + 2 blocks, 1024², batch 1",
        {"clip_width": 768, "t5_width": 4096, "heads": 24, "rope": (16, 56, 56)},
        "--resolution=1024 --train_batch_size=1",
    ),
    "cogvideox": Case(
        "CogVideoX-5b, 2 blocks, 49 × 480 × 720, batch 1",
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


def example_of(name: str) -> str:
    return "cogvideox_lora" if name == "cogvideox" else "dreambooth"


class Job(NamedTuple):
    name: str
    precision: str
    scratch: Path
    tiny: bool

    @property
    def folder(self) -> Path:
        return self.scratch / f"{self.name}-{self.precision}"


def prepare(job: Job) -> None:
    """Make the model and the data, and take a step, which leaves the compiled kernels in Triton's cache."""
    import torch

    from examples.common.family import DTYPES

    sample = import_module(f"examples.{example_of(job.name)}.make_sample")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        pipe = getattr(sample, job.name)(**({} if job.tiny else CASES[job.name].model))
    models = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    torch.nn.ModuleList(models).to(DTYPES[job.precision])
    pipe.save_pretrained(job.folder / "model")
    del pipe, models
    if job.name == "cogvideox":
        sample.make_videos(job.folder / "data", frames=49, colours=("red",))
    else:
        sample.make_images(job.folder / "data", colours=("red", "blue"))
    train(job, "attnproc", steps=1)


def train(job: Job, attention: str, steps: int) -> list[dict[str, float]]:
    import torch

    main = import_module(f"examples.{example_of(job.name)}.train").main
    flags = [f"--pretrained_model_name_or_path={job.folder / 'model'}", f"--output_dir={job.folder / attention}"]
    flags += [f"--attention={attention}", f"--mixed_precision={job.precision}", f"--max_train_steps={steps}"]
    flags += ["--report_to=none", *CASES[job.name].flags.split()]
    if job.name == "cogvideox":
        tiny = ["--height=32", "--width=48", "--max_num_frames=9"]
        flags += [f"--instance_data_root={job.folder / 'data'}"]
    else:
        tiny = ["--resolution=32"]
        flags += [
            f"--instance_data_dir={job.folder / 'data'}",
            "--instance_prompt=a ball",
            "--rank=16",
            "--cache_latents",
        ]

    gc.collect()  # The last run's models must not count towards this one's peak.
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return main(flags + tiny * job.tiny)


def compare(job: Job) -> dict[str, Any]:
    """A run stops by itself at a loss or gradient that is not finite, so a result means that all were."""
    from attnproc import dispatch

    dispatch.forget()
    runs = {attention: train(job, attention, STEPS) for attention in ("attnproc", "stock")}
    backends = sorted(dispatch.backends_used())
    pairs = list(zip(*runs.values(), strict=True))
    gaps = {key: max(abs(ours[key] / stock[key] - 1) for ours, stock in pairs) for key in LIMITS}
    problems = [f"{key} differs by {gap:.2%}" for key, gap in gaps.items() if not gap <= LIMITS[key]]
    if not backends or ("chunked" in backends and not job.tiny):
        problems.append(f"ran on {backends}")
    return {
        "problems": problems + dispatch.failures(),
        "backends": backends,
        "gaps": gaps,
        "step_ms": {
            who: 1e3 * statistics.median(s["seconds"] for s in run[WARM_UP_STEPS:]) for who, run in runs.items()
        },
        "peak_gib": {who: run[-1]["peak_gib"] for who, run in runs.items()},
        "steps": runs,
    }


def measure(path: Path, names: list[str], precisions: list[str], tiny: bool) -> bool:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [Job(name, precision, Path(scratch), tiny) for name in names for precision in precisions]
        with ProcessPoolExecutor(1 if tiny else len(jobs), multiprocessing.get_context("spawn")) as pool:
            prepared = [pool.submit(prepare, job) for job in jobs]
            # Imported here and not at the top, so that this process and the pool's import at the same time.
            import diffusers
            import torch

            import_module("examples.dreambooth.train")
            import_module("examples.dreambooth.make_sample")
        print(f"Prepared in {time.perf_counter() - started:.0f} s", flush=True)

        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        cases: list[dict[str, Any]] = []
        results = {"device": device, "torch": torch.__version__, "diffusers": diffusers.__version__, "tiny": tiny}
        for job, preparation in zip(jobs, prepared, strict=True):
            if error := preparation.exception():
                print(f"Preparing {job.name} in {job.precision}: {''.join(traceback.format_exception(error))[-1000:]}")
            try:
                result = compare(job)
            except Exception:
                result = {"problems": [traceback.format_exc()[-3000:]]}
            cases.append({"name": job.name, "precision": job.precision} | result)
            path.write_text(json.dumps(results | {"cases": cases}, indent=1))
            summary = row(cases[-1]) if "steps" in result else f"{job.name} {job.precision}"
            print(f"{time.perf_counter() - started:3.0f} s {summary}", *result["problems"], flush=True)
    return not any(case["problems"] for case in cases)


HEADER = """
| Model | Type | Backend | Step, stock | Step, attnproc | Peak, stock | Peak, attnproc | Loss gap | Gradient gap |
|---|---|---|--:|--:|--:|--:|--:|--:|"""


def row(case: dict[str, Any]) -> str:
    cells = [CASES[case["name"]].title, case["precision"], ", ".join(case["backends"])]
    cells += [f"{case['step_ms'][who]:.1f} ms" for who in ("stock", "attnproc")]
    cells += [f"{case['peak_gib'][who]:.2f} GiB" for who in ("stock", "attnproc")]
    cells += [f"{case['gaps'][key]:.3%}" for key in LIMITS]
    return f"| {' | '.join(cells)} |"


def write_readmes(path: Path) -> None:
    results = json.loads(path.read_text())
    if results["tiny"]:
        sys.exit(f"{path} holds a --tiny run, whose figures mean nothing.")
    for example in {example_of(case["name"]) for case in results["cases"]}:
        cases = [case for case in results["cases"] if example_of(case["name"]) == example]
        rows = [row(case) for case in cases if "steps" in case]
        failed = [f"{case['name']} in {case['precision']} failed its checks." for case in cases if case["problems"]]
        source = "Measured on an {device}, with torch {torch} and diffusers {diffusers}.".format(**results)
        table = "\n".join([HEADER, *rows, "", source, *failed, ""])
        readme = ROOT / "examples" / example / "README.md"
        text = re.sub(r"(?s)(?<=<!-- measured -->).*(?=<!-- /measured -->)", table, readme.read_text("utf-8"))
        readme.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = ArgumentParser(description="Compare the training examples with attnproc and with stock attention.")
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--precisions", nargs="+", choices=("bf16", "fp16"), default=["bf16", "fp16"])
    parser.add_argument("--tiny", action="store_true", help="tiny models and sizes, to try the script")
    parser.add_argument("--readmes", action="store_true", help="measure nothing, and fill the READMEs from the file")
    args = parser.parse_args()
    if args.readmes:
        write_readmes(args.results)
    else:
        sys.exit(0 if measure(args.results, args.cases, args.precisions, args.tiny) else 1)
