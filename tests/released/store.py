"""What a user of a release could have stored, and relied on. `store` runs on that release's code."""

import contextlib
import inspect
import io
import pickle
import re
from operator import attrgetter

import torch
import transformers

import attnproc
from attnproc.cli import main
from examples.dreambooth import make_sample, train
from tests.common import wan_vae
from tests.pipelines import denoiser, sharpen

DISPATCH_NAMES = ("BackendRefused", "Explanation", "FallbackWarning", "backends_used", "failures", "forget")
BENCH = ["bench", "cpu", "--only", "sdxl-cross", "--seconds", "0.001"]


def store(folder, device):
    torch.set_num_threads(1)
    with torch.no_grad():
        store_models(folder, device)
    (folder / "processor.pickle").write_bytes(pickle.dumps(attnproc.EffAttnProcessor("chunked")))
    (folder / "interface.pickle").write_bytes(pickle.dumps(interface()))
    assert main([*BENCH, "--json", str(folder / "bench.json")]) == 0
    make_sample.sd().save_pretrained(folder / "model")
    make_sample.make_images(folder / "images")
    train.main(training_flags(folder, folder / "trained"))


def store_models(folder, device):
    """Each patched model, with a call and its result. Flux is also exported."""
    flux, flux_inputs = denoiser("flux", batch=1, device=device)
    vae, video = wan_vae()
    config = transformers.BertConfig(vocab_size=9, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    bert = sharpen(transformers.BertModel(config))
    tokens = {"input_ids": torch.arange(9)[None], "attention_mask": (torch.arange(9) < 7)[None]}
    calls = {"flux": (flux, "triton", flux_inputs), "vae": (vae, "chunked", {"sample": video})}
    for name, (model, backend, inputs) in (calls | {"bert": (bert, "chunked", tokens)}).items():
        attnproc.patch(model, backend)
        inputs["return_dict"] = False
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((model, inputs, model(**inputs)[0])))
    # Strict tracing reaches the prologue. The other kind gives the norms weights that only the twin reads.
    programs = {
        f"flux-{strict=}.pt2": torch.export.export(flux, (), flux_inputs, strict=strict) for strict in (True, False)
    }
    for name, program in programs.items():
        torch.export.save(program, folder / name)
    results = {name: program.module()(**flux_inputs)[0] for name, program in programs.items()}
    torch.save((flux_inputs, results), folder / "exported.pt")


def training_flags(folder, output):
    """Two steps of a LoRA, with a checkpoint after each."""
    paths = {"pretrained_model_name_or_path": folder / "model", "instance_data_dir": folder / "images"}
    run = {"output_dir": output, "max_train_steps": 2, "checkpointing_steps": 1, "report_to": "none"}
    lora = {"instance_prompt": "a ball", "resolution": 32, "train_batch_size": 1, "rank": 2, "learning_rate": 1e-3}
    return [f"--{name}={value}" for name, value in (paths | run | lora).items()]


def interface():
    """The parameters of each public name and operator, as (name, kind or type, default), and each command's flags."""
    names = [name for name in attnproc.__all__ if name != "dispatch"] + [f"dispatch.{name}" for name in DISPATCH_NAMES]
    operators = ("attention", "attention_backward", "prologue", "prologue_backward")
    schemas = {name: getattr(torch.ops.attnproc, name).default._schema for name in operators}
    return {
        "parameters": {name: parameters(attrgetter(name)(attnproc)) for name in names}
        | {f"attnproc::{name}": arguments(schema) for name, schema in schemas.items()},
        "results": {name: [str(result.type) for result in schema.returns] for name, schema in schemas.items()},
        "flags": {command: flags(command) for command in ("bench", "demo", "doctor")},
        "implementations": {name for name in transformers.AttentionInterface() if name.startswith("attnproc")},
    }


def parameters(public):
    if isinstance(public, type) and issubclass(public, Exception):
        return [(public.__base__.__name__, "base", None)]
    return [(p.name, p.kind, p.default) for p in inspect.signature(public).parameters.values()]


def arguments(schema):
    required = inspect.Parameter.empty
    return [(a.name, str(a.type), a.default_value if a.has_default_value() else required) for a in schema.arguments]


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"--[\w-]+", printed.getvalue()))
