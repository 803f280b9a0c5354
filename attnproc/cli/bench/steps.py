"""Measurements of a whole step of a model, patched beside stock."""

import copy
import gc
import itertools
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnproc import dispatch
from attnproc.cli.bench.timing import Call, Stopwatch
from attnproc.cli.language_models import LanguageModel, train
from attnproc.cli.models import Denoiser
from attnproc.cli.shapes import relative_error
from attnproc.patching import patch

LORA_RANK = 16
LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]

# The last model built, which the next measurement usually wants too. Only one, so that large ones do not add up.
_built: dict[str, Any] = {}


def measure_eager(
    denoiser: Denoiser, dtype: torch.dtype, against: str, watch: Stopwatch, tolerance: float = 0.0
) -> dict[str, Any]:
    stock, inputs = _load(denoiser, dtype, watch.device)
    return _compare(partial(_denoise, inputs=inputs), stock, _patched_copy(stock, tolerance), watch)


def measure_graphed(denoiser: Denoiser, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    stock, inputs = _load(denoiser, dtype, watch.device)
    return _compare(partial(_denoise, inputs=inputs), stock, _patched_copy(stock), watch, graphed=True)


def measure_compiled(
    denoiser: Denoiser, dtype: torch.dtype, against: str, watch: Stopwatch, tolerance: float = 0.0
) -> dict[str, Any]:
    stock, inputs = _load(denoiser, dtype, watch.device)
    patched = _patched_copy(stock, tolerance)
    torch.compiler.reset()
    for module in itertools.chain(stock.modules(), patched.modules()):
        if type(module).__name__.endswith(("TransformerBlock", "CogVideoXBlock")):
            module.compile(fullgraph=True, dynamic=False)
    # The limit counts compilations of one function, and here every kind of block is compiled for two models.
    with torch.compiler.config.patch(recompile_limit=64):  # type: ignore[attr-defined]
        return _compare(partial(_denoise, inputs=inputs), stock, patched, watch)


def measure_lora(denoiser: Denoiser, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    stock, inputs = _load(denoiser, dtype, watch.device)
    step = _lora_step(stock, inputs)
    patched = _patched_copy(stock)
    _pack_gradients(stock)
    return _compare(step, stock, patched, watch)


def _lora_step(stock: Any, inputs: dict[str, Any]) -> Callable[[Any], Tensor]:
    """Give the model an adapter. The step takes that model, or a copy that shares its weights."""
    from peft import LoraConfig  # optional: nothing else here needs it

    stock.add_adapter(LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=LORA_TARGETS))
    stock.train().enable_gradient_checkpointing()
    # The default eps is zero in float16.
    optimizer = torch.optim.AdamW([p for p in stock.parameters() if p.requires_grad], lr=1e-6, eps=1e-4, fused=True)

    def step(model: Any) -> Tensor:
        prediction = model(**inputs, return_dict=False)[0]
        prediction.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return prediction.detach()

    return step


def _pack_gradients(stock: Any) -> None:
    """Let stock Flux train. Its two kinds of block give one shape of dO two layouts, and cuDNN then reads astray."""

    def hook(layer: Any, inputs: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(Tensor.contiguous)

    for block in getattr(stock, "single_transformer_blocks", ()):
        block.attn.register_forward_hook(hook)


def measure_language(workload: LanguageModel, dtype: torch.dtype, against: str, watch: Stopwatch) -> dict[str, Any]:
    stock, inputs = _load(workload, dtype, watch.device)
    patched = _patched_copy(stock)
    steps = {model: workload.prepare(model, inputs["tokens"]) for model in (stock, patched)}
    difference = _difference(steps[patched], steps[stock])  # in eval mode, or each would draw a dropout of its own
    if not dispatch.backends_used():
        raise RuntimeError(f"the patched model runs stock attention:\n{patch(patched)}")
    for model in steps:
        model.train(workload.prepare is train)
    return _compare(lambda model: steps[model](), stock, patched, watch) | {"difference": difference}


def measure_cold(
    denoiser: Denoiser, dtype: torch.dtype, against: str, watch: Stopwatch, lora: bool = False
) -> dict[str, Any]:
    """A patched model's first step beside its second, in a new process with an empty Triton cache."""
    release_model()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as process:
        return process.submit(_first_steps, denoiser, dtype, watch, cache, lora).result()


def release_model() -> None:
    _built.clear()
    gc.collect()
    torch.cuda.empty_cache()


def _first_steps(denoiser: Denoiser, dtype: torch.dtype, watch: Stopwatch, cache: str, lora: bool) -> dict[str, Any]:
    os.environ["TRITON_CACHE_DIR"] = cache
    model, inputs = _load(denoiser, dtype, watch.device)
    step = partial(_lora_step(model, inputs), model) if lora else partial(_denoise, model, inputs)
    if lora:
        _pack_gradients(model)
    step()  # cuBLAS and cuDNN start up here, as they would without us
    patch(model)
    first, second = (watch.seconds_per_call(step, 1) for _ in range(2))
    return {
        "theirs": {"seconds": second},
        "ours": {"seconds": first},
        "kernels_compiled": len(list(Path(cache).rglob("*.ttgir"))),
        "threads": os.cpu_count(),
        "backends": sorted(dispatch.backends_used()),
    }


def _load(workload: Denoiser | LanguageModel, dtype: torch.dtype, device: torch.device) -> tuple[Any, dict[str, Any]]:
    """A stock model that the caller may change, all but its weights, and inputs for it."""
    key = repr((workload.model_class, workload.config, dtype, device))
    if key not in _built:
        release_model()
        _built[key] = workload.build(device, dtype)
    model = _copy_sharing_weights(_built[key])
    return model, workload.inputs(model, device, dtype)


def _copy_sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, memo={id(x): x for x in itertools.chain(model.parameters(), model.buffers())})


def _patched_copy(stock: Any, tolerance: float = 0.0) -> Any:
    model = _copy_sharing_weights(stock)
    patch(model, tolerance=tolerance)
    return model


@torch.no_grad()
def _denoise(model: Any, inputs: dict[str, Any]) -> Tensor:
    return model(**inputs, return_dict=False)[0]


def _compare(
    step: Callable[[Any], Tensor], stock: Any, patched: Any, watch: Stopwatch, graphed: bool = False
) -> dict[str, Any]:
    theirs: Call = partial(step, stock)
    ours: Call = partial(step, patched)
    difference = _difference(ours, theirs)  # which warms both up
    memory = watch.peak_memory(theirs), watch.peak_memory(ours)  # before any capture, for a replay allocates nothing
    if graphed:
        theirs, ours = _replayed(theirs, watch), _replayed(ours, watch)
        difference = _difference(ours, theirs)
    result = watch.compare(theirs, ours)
    result["theirs"]["memory"], result["ours"]["memory"] = memory
    return result | {"difference": difference}


def _difference(ours: Call, theirs: Call) -> float:
    difference = relative_error(ours(), theirs())
    if not math.isfinite(difference):
        raise ArithmeticError("the stock or the patched model's output is not finite")
    return difference


def _replayed(step: Call, watch: Stopwatch) -> Call:
    """A warm step as the replay of a CUDA graph, which returns the output that the graph writes to."""
    captured: dict[str, Tensor] = {}
    replay = watch.graphed(lambda: captured.update(output=step()))

    def replayed() -> Tensor:
        replay()
        return captured["output"]

    return replayed
