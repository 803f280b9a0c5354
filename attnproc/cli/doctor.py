"""Check this machine: versions, each backend's verdict, both passes of every model family, and speed."""

import argparse
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from attnproc import dispatch
from attnproc.cli.bench.kernels import measure_passes
from attnproc.cli.bench.shares import measure_peak
from attnproc.cli.bench.timing import Peak, Stopwatch
from attnproc.cli.common import DTYPES, as_stock_would, half_dtype, hardware, one_line, versions
from attnproc.cli.models import MODELS
from attnproc.cli.shapes import SHAPES, Inputs, Shape, exact_head, head_error, relative_error
from attnproc.ops.attention.function import attention, explain
from attnproc.ops.attention.serving import best_device, describe, served_by
from attnproc.patching import patch
from attnproc.runtime.installation import wrong_torch
from attnproc.settings import BACKEND_NAMES, Settings
from attnproc_kernels.runtime import cards

Finding = dict[str, Any]

CHECKED_SHAPES = (
    "sd15-self-d40",
    "sd15-self-d80",
    "sd15-self-d160",
    "sdxl-self-1024",
    "sdxl-cross",
    "sd3-joint",
    "flux-joint",
    "flux-joint-padded",
    "cogvideox-5b",
    "wan-1.3b",
    "vae-mid",
)
CHECKED_MODELS = ("sdxl", "sd35", "flux", "cogvideox", "wan", "qwen-image", "flux2")
TIMED_ON_A_GPU, TIMED_ELSEWHERE = ("sdxl-self-4096", "flux-joint"), ("sd15-self-d80",)
CHOOSERS = ("auto", "fastest")
# Two or three times what rounding gives in half precision, and less than one lost key in 5,000 would.
TOLERANCES = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-16}
# As float16 training has one. A fused kernel rounds the scores' gradients, which would be subnormal without it.
LOSS_SCALE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, help="default: what each family is usually run in on this machine")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dispatch.FallbackWarning)  # the report says it all, once
        report = examine(best_device(), DTYPES.get(args.dtype))
    print(json.dumps(report, indent=1) if args.json else _text(report))
    return 0 if report["ok"] else 1


def examine(device: torch.device, dtype: torch.dtype | None) -> dict[str, Any]:
    def dtype_of(name: str) -> torch.dtype:
        return dtype or half_dtype(device, torch.float16 if name.startswith(("sd15", "sdxl")) else torch.bfloat16)

    def findings(check: Callable[..., Finding], names: tuple[str, ...], label: str) -> list[Finding]:
        progress = tqdm(names, label, leave=False, disable=None)
        return [_finding(check, name, device, dtype_of(name)) for name in progress]

    time = _time_slowed if cards.is_slowed(device) else _time_attention
    report: dict[str, Any] = {
        "hardware": hardware(device),
        "versions": versions(),
        "serving": describe(device, Settings()),
        "right_torch": not wrong_torch(device),
        "refusals": {name: _refusals(name, device, dtype_of("flux")) for name in BACKEND_NAMES if name not in CHOOSERS},
        "attention": findings(_check_attention, CHECKED_SHAPES, "attention"),
        "models": findings(_check_model, CHECKED_MODELS, "models"),
        "speed": findings(time, TIMED_ON_A_GPU if device.type == "cuda" else TIMED_ELSEWHERE, "speed"),
        "set_aside": dispatch.failures(),
    }
    all_right = all(finding["verdict"] == "ok" for key in ("attention", "models", "speed") for finding in report[key])
    return report | {"ok": all_right and not report["set_aside"]}


def _refusals(backend: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Why a backend would refuse a typical training call."""
    try:
        x = torch.zeros(1, 1024, 2, 128, device=device, dtype=dtype, requires_grad=True)
        explain(x, x, x, backend=backend)
    except dispatch.BackendRefused as refusal:
        return [reason.strip() for reason in str(refusal).splitlines()[1:]]
    except Exception as error:
        return [one_line(error)]
    return []


def _finding(check: Callable[..., Finding], name: str, device: torch.device, dtype: torch.dtype) -> Finding:
    """A check that crashes is one line of the report, and the others still run."""
    label = {"name": name, "dtype": str(dtype).removeprefix("torch.")}
    try:
        return label | check(name, device, dtype)
    except Exception as error:
        return label | {"verdict": f"CRASHED ({one_line(error)})"}


def _judged(errors: list[float], limits: list[float]) -> Finding:
    right = all(error <= limit for error, limit in zip(errors, limits, strict=True))
    output, gradients = (error if math.isfinite(error) else None for error in errors)
    return {"output_error": output, "gradient_error": gradients, "verdict": "ok" if right else "WRONG"}


def _check_attention(name: str, device: torch.device, dtype: torch.dtype) -> Finding:
    """Against float64. Inference and training get different kernels, so both run."""
    inputs = _affordable(SHAPES[name], device).draw(device, dtype)
    attend = partial(attention, mask=inputs.mask)
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    passes = [[attend(*inputs[:3])], torch.autograd.grad(attend(*leaves), leaves, inputs.d_out)]

    def error(head: int, backward: bool) -> float:
        q, k, v, d_out, *results = (x[:, :, head : head + 1] for x in (*inputs[:4], *passes[backward]))
        return head_error(results, exact_head(Inputs(q, k, v, d_out, inputs.mask), backward))

    errors = [math.hypot(error(0, backward), error(1, backward)) / math.sqrt(2) for backward in (False, True)]
    inference, training = (explain(*qkv, mask=inputs.mask) for qkv in (inputs[:3], leaves))
    accumulation = {"inference": inference.accumulation, "training": training.accumulation}
    return {"backend": training.backend, "accumulation": accumulation} | _judged(errors, [TOLERANCES[dtype]] * 2)


def _affordable(shape: Shape, device: torch.device) -> Shape:
    """Two heads, and no more tokens than float64 gets through in a moment. A prime, so that no tile divides it."""
    tokens = 4999 if device.type == "cuda" else 601
    return replace(shape, batch=1, heads=2, queries=min(shape.queries, tokens), keys=min(shape.keys, tokens))


def _time_attention(name: str, device: torch.device, dtype: torch.dtype) -> Finding:
    """Briefly, so `bench` is the more precise."""
    shape, timings = SHAPES[name], []
    for backward, backend in itertools.product((False, True), CHOOSERS):
        with as_stock_would(device):
            speedup = measure_passes(shape, dtype, "sdpa", Stopwatch(device, 0.02), backward, backend)["speedup"]
            timings.append(_served(shape, device, dtype, backward, backend) | {"speedup": speedup})
    return {"timings": timings, "verdict": "ok"}


def _time_slowed(name: str, device: torch.device, dtype: torch.dtype) -> Finding:
    """As shares of the peak. That is shown and not judged, since a busy GPU lowers it through no fault of ours."""
    shape, timings, peak = SHAPES[name], [], measure_peak(Stopwatch(device, 0.02))
    for backward, passes in (False, "forward"), (True, "both"):
        with as_stock_would(device):
            figures = measure_passes(shape, dtype, "sdpa", Stopwatch(device, 0.02, peak), backward)
            share = figures["shares"][passes] if "shares" in figures else None  # Not every backend is slowed.
            timings.append(_served(shape, device, dtype, backward, "auto") | {"share": share})
    return {"peak": peak._asdict(), "timings": timings, "verdict": "ok"}


def _served(shape: Shape, device: torch.device, dtype: torch.dtype, backward: bool, backend: str) -> Finding:
    q, k, v = (x.requires_grad_(backward) for x in shape.draw(device, dtype)[:3])
    served = explain(q, k, v, backend=backend)
    return {"backward": backward, "backend": backend, "served_by": served.backend, "accumulation": served.accumulation}


def _check_model(name: str, device: torch.device, dtype: torch.dtype) -> Finding:
    """A patched miniature against stock, which also runs the fused norms and rotary embeddings."""
    denoiser = MODELS[name].miniature()

    def passes(dtype: torch.dtype, patched: bool) -> list[Tensor]:
        model = denoiser.build(device, dtype).requires_grad_()
        if patched:
            patch(model)
        inputs = denoiser.inputs(model, device, dtype)
        with torch.no_grad():
            output = model(**inputs, return_dict=False)[0]
        # Neither a sum nor a mean, whose gradients could leave float16's range at either end.
        loss = model(**inputs, return_dict=False)[0].float().norm() * LOSS_SCALE
        weights = [weight for key, weight in model.named_parameters() if ".attn" in key]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return [output.cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()]

    # Convolutions would round float32 to TF32, and turn a difference in the last bit into one in the tenth.
    # MATH, because cuDNN's attention is no oracle: in torch 2.11 it gives stock Flux gradients that are not finite.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), sdpa_kernel(SDPBackend.MATH):
        exact = passes(torch.float32, patched=False)
        stock_errors, errors = ([*map(relative_error, passes(dtype, patched), exact)] for patched in (False, True))
    return _judged(errors, [2 * error + TOLERANCES[dtype] for error in stock_errors])


def _text(report: dict[str, Any]) -> str:
    lines = [report["hardware"], ", ".join(f"{name} {version}" for name, version in report["versions"].items()), ""]
    for backend, reasons in report["refusals"].items():
        lines.append(f"{backend:8} {'refuses: ' + '; '.join(reasons) if reasons else 'available'}")
    for key, title in (("attention", "error against float64"), ("models", "patched, against stock")):
        lines += ["", f"{title:37} {'accumulation' * (key == 'attention'):15} {'output':>8} {'gradients':>9}"]
        for finding in report[key]:
            output, gradients = (_figure(finding.get(error)) for error in ("output_error", "gradient_error"))
            accumulation = "/".join(dict.fromkeys(finding.get("accumulation", {}).values()))
            label = f"{finding['name']:19} {finding['dtype']:9} {finding.get('backend', ''):7} {accumulation:15}"
            lines.append(f"{label} {output:>8} {gradients:>9}  {finding['verdict']}")
    lines += ["", *_speed_lines(report["speed"]), "", report["serving"]]
    lines += [*(f"SET ASIDE: {failure}" for failure in report["set_aside"])]
    advice = "Please paste this into a bug report." if report["right_torch"] else "Install that torch first."
    lines.append("All checks passed." if report["ok"] else f"Not all is well. {advice}")
    return "\n".join(lines)


def _speed_lines(findings: list[Finding]) -> Iterator[str]:
    if peaks := [Peak(**finding["peak"]) for finding in findings if "peak" in finding]:
        yield f"speed, as a share of the slowed float32 peak ({peaks[0]})"
    else:
        yield "{:42}{:36}{}".format("speed, as a multiple of stock's", *CHOOSERS)
    for finding in findings:
        label = f"{finding['name']:19} {finding['dtype']:9}"
        if "timings" not in finding:
            yield f"{label} {finding['verdict']}"
            continue
        for backward, passes in enumerate(("forward", "both passes")):
            timings = (timing for timing in finding["timings"] if timing["backward"] == backward)
            yield f"{label} {passes:12}{''.join(f'{_speed(timing):36}' for timing in timings)}".rstrip()


def _speed(timing: Finding) -> str:
    served = served_by([timing["served_by"]]) + ", float16 accumulation" * (timing["accumulation"] == "float16")
    if "speedup" in timing:
        return f"{timing['speedup']:.2f}x {served}"
    return f"{served} is not slowed" if timing["share"] is None else f"{timing['share']:.2f} {served}"


def _figure(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"
