"""Generate with a trained model, stock and patched from one seed, and put the two pictures side by side."""

import argparse
import inspect
import time
import warnings
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image, ImageDraw

from attnproc import dispatch
from attnproc.cli.bench.shares import NO_COMPARISON
from attnproc.cli.common import DTYPES, UsageError, half_dtype, hardware, one_line, positive, tolerance
from attnproc.measuring import measure
from attnproc.ops.attention.serving import best_device
from attnproc.patching import patch
from attnproc_kernels.runtime import cards

DEFAULT_MODEL = "google/ddpm-cifar10-32"
DEFAULT_PROMPT = "a lighthouse on a cliff at sunrise"
DDIM_STEPS = 25
SHOWN_HEIGHT = 256
CAPTION_HEIGHT = 28
GAP = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model", default=DEFAULT_MODEL, help=f"a pipeline's name on the Hub, or its folder (default: {DEFAULT_MODEL})"
    )
    add("--prompt", help="for a pipeline that takes one")
    add("--steps", type=positive(int), help="denoising steps (default: the pipeline's own)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--dtype", choices=DTYPES, help="default: on a GPU, fp16 for a UNet and bf16 for a transformer; otherwise fp32")
    add("--tolerance", type=tolerance, default=0.0, help="patch with it, and show what it did (default: 0, exact)")
    add("--offload", action="store_true", help="keep only the component at work on the GPU")
    add("--output", type=Path, default=Path("attnproc-demo.png"), help="default: attnproc-demo.png")


def run(args: argparse.Namespace) -> int:
    device = best_device()
    if args.offload and device.type == "cpu":
        raise UsageError("--offload needs a GPU")
    if not 0 <= args.seed < 2**64:
        raise UsageError("--seed must be from 0 to 2**64 - 1")
    _prepare_output(args.output)
    pipe = _load(args.model, args.dtype, device)
    options = _call_options(pipe, args.prompt, args.steps)
    if args.offload:
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)

    try:
        stock, stock_seconds = _generate(pipe, options, args.seed, "stock")
    except Exception as error:
        raise UsageError(f"the stock pipeline fails, before any patching ({one_line(error)})") from error
    print(patch(pipe, tolerance=args.tolerance))
    with measure(pipe if args.tolerance else None) as measured:
        patched, patched_seconds = _generate(pipe, options, args.seed, "attnproc")
    if args.tolerance:
        print(f"\n{measured}")

    difference = np.abs(stock - patched).max()
    print(f"\ndevice              {hardware(device)}, {str(pipe.dtype).removeprefix('torch.')}")
    if cards.is_slowed(device):
        print(f"times               left out: {NO_COMPARISON}")
    else:
        print(f"stock               {stock_seconds:.2f} s")
        print(f"attnproc            {patched_seconds:.2f} s")
    print(f"largest difference  {difference:.1e}, where black to white is 1")
    print(f"backend             {', '.join(sorted(dispatch.backends_used())) or 'none: no layer was patched'}")
    try:
        _side_by_side({"stock": _first_picture(stock), "attnproc": _first_picture(patched)}).save(args.output)
    except OSError as error:
        raise UsageError(f"cannot write {args.output}: {error}") from error
    print(f"pictures            {args.output}")
    if args.model == DEFAULT_MODEL:
        print("\nThis small model spends little time in attention. For speed, see `attnproc bench` or try --model.")
    return 0 if np.isfinite(difference) else 1


def _prepare_output(path: Path) -> None:
    """Find out now, and not after minutes of generating, that the picture has nowhere to go."""
    if path.is_dir() or Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise UsageError(f"--output must name a picture, such as demo.png, not {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _load(model: str, dtype_name: str | None, device: torch.device) -> Any:
    try:
        components = diffusers.DiffusionPipeline.load_config(model)
        if dtype_name:
            dtype = DTYPES[dtype_name]
        else:
            dtype = half_dtype(device, torch.bfloat16 if "transformer" in components else torch.float16)
        with warnings.catch_warnings():
            # Older releases of diffusers would ignore its successor, `dtype`.
            warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")
            pipe = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=dtype)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the pipeline {model!r}: {error}") from error
    # DDPM needs a thousand steps. DDIM samples the same weights in a few dozen.
    return diffusers.DDIMPipeline(**pipe.components) if isinstance(pipe, diffusers.DDPMPipeline) else pipe


def _call_options(pipe: Any, prompt: str | None, steps: int | None) -> dict[str, Any]:
    options: dict[str, Any] = {"output_type": "np"}
    if "prompt" in inspect.signature(pipe.__call__).parameters:
        options["prompt"] = DEFAULT_PROMPT if prompt is None else prompt
    elif prompt is not None:
        raise UsageError("this pipeline takes no prompt; name a text-to-image or text-to-video one with --model")
    if steps or isinstance(pipe, diffusers.DDIMPipeline):
        options["num_inference_steps"] = steps or DDIM_STEPS
    return options


def _generate(pipe: Any, options: dict[str, Any], seed: int, label: str) -> tuple[np.ndarray, float]:
    """The pipeline's pictures or clips, with values from 0 to 1, and the seconds that they took."""
    pipe.set_progress_bar_config(desc=f"{label}, warming up", leave=False)
    pipe(**options | {"num_inference_steps": 2})  # kernels compile and load here, outside the timing
    pipe.set_progress_bar_config(desc=label, leave=False)
    torch.manual_seed(seed)  # some schedulers ignore the generator
    start = time.perf_counter()
    output = pipe(**options, generator=torch.Generator().manual_seed(seed))
    seconds = time.perf_counter() - start
    for kind in ("images", "frames"):
        if kind in output:
            return np.asarray(output[kind], dtype=np.float32), seconds
    raise ValueError("it makes neither pictures nor clips")


def _first_picture(batch: np.ndarray) -> Image.Image:
    """Of a clip, the middle frame. A small picture is enlarged by a whole factor, so that every pixel shows."""
    pixels = batch[0, batch.shape[1] // 2] if batch.ndim == 5 else batch[0]
    levels = (np.nan_to_num(pixels[..., :3]).clip(0, 1) * 255).round().astype(np.uint8)
    picture = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    zoom = max(1, SHOWN_HEIGHT // picture.height)
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


def _side_by_side(pictures: dict[str, Image.Image]) -> Image.Image:
    width, height = next(iter(pictures.values())).size
    sheet = Image.new("RGB", (len(pictures) * (width + GAP) - GAP, CAPTION_HEIGHT + height), "white")
    for column, (caption, picture) in enumerate(pictures.items()):
        left = column * (width + GAP)
        sheet.paste(picture, (left, CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((left + width / 2, CAPTION_HEIGHT / 2), caption, "black", anchor="mm", font_size=16)
    return sheet
