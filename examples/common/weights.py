"""Which weights are trained, and their files, in the formats that stock diffusers loads."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers.utils import convert_state_dict_to_kohya
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import nn

from examples.common.family import Family
from examples.common.messages import InputError

CLIP_LAYERS = ("q_proj", "k_proj", "v_proj", "out_proj")
LORA_FILE, KOHYA_FILE = "pytorch_lora_weights.safetensors", "pytorch_lora_weights_kohya.safetensors"
ADAPTER_KEYS = ("r", "lora_alpha", "target_modules")
# What a pipeline's save writes into a component's folder, and what a load would read in place of that.
COMPONENT_FILE = re.compile(
    r"((scheduler|tokenizer|preprocessor|processor|generation)_)?config\.json|(tokenizer|vocab|added_tokens)\.json"
    r"|special_tokens_map\.json|merges\.txt|spiece\.model"
    r"|(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


def make_trainable(family: Family) -> None:
    args = family.args
    for layer in args.lora_layers or ():
        # peft is content if any one name matches, and would pass over a misspelt one.
        matches = [module for name, module in family.denoiser.named_modules() if f".{name}".endswith(f".{layer}")]
        if not matches or not all(isinstance(module, nn.Linear | nn.Conv2d) for module in matches):
            raise InputError(f"--lora_layers: {layer} names no linear layer or convolution of the denoiser.")

    torch.manual_seed(args.seed)
    for model in family.trained.values():
        if args.rank:
            config = adapter_config(family, model)
            model.add_adapter(LoraConfig(**config, lora_dropout=args.lora_dropout, init_lora_weights="gaussian"))  # type: ignore[operator]
        else:
            model.requires_grad_(True)
    for parameter in trained_parameters(family.trained).values():
        parameter.data = parameter.data.float()

    if args.gradient_checkpointing:
        family.denoiser.enable_gradient_checkpointing()
        for name in family.clip_names if args.train_text_encoder else ():
            getattr(family.pipe, name).gradient_checkpointing_enable({"use_reentrant": False})
    family.train()


def adapter_config(family: Family, model: nn.Module) -> dict[str, object]:
    args = family.args
    layers = (args.lora_layers or family.lora_layers) if model is family.denoiser else CLIP_LAYERS
    if model is family.denoiser and args.lora_blocks:
        layers = [name for block in args.lora_blocks for name in layers_of_block(model, block, layers)]
    config = dict(zip(ADAPTER_KEYS, (args.rank, args.lora_alpha, list(layers)), strict=True))
    return config | ({"use_dora": True} if args.use_dora else {})


def layers_of_block(model: nn.Module, block: int, layers: Sequence[str]) -> list[str]:
    ends = tuple(f".{layer}" for layer in layers)
    names = [name for name, _ in model.named_modules() if name.startswith(f"transformer_blocks.{block}.")]
    if not (chosen := [name for name in names if f".{name}".endswith(ends)]):
        raise InputError(f"--lora_blocks: the denoiser has no transformer_blocks.{block} with a layer to train.")
    return chosen


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that they have in files, which leave out the adapter's name."""
    return {name.replace(".default.", "."): p for name, p in model.named_parameters() if p.requires_grad}


def check_weights(family: Family) -> None:
    """Finite gradients can still carry a weight out of range."""
    for name, parameter in trained_parameters(family.trained).items():
        if not parameter.isfinite().all():
            raise FloatingPointError(f"{name} is not finite, so nothing was saved. Lower --learning_rate.")


def save_weights(family: Family, folder: Path) -> None:
    """One LoRA file, or a folder for each trained model."""
    check_weights(family)
    if not family.args.rank:
        for name in family.trained:
            getattr(family.pipe, name).save_pretrained(folder / name)
        return
    adapters: dict[str, object] = {}
    for name, model in family.trained.items():
        adapters[f"{name}_lora_layers"] = trained_parameters(model)
        adapters[f"{name}_lora_adapter_metadata"] = adapter_config(family, model)  # Or alpha would be lost.
    family.pipe.save_lora_weights(folder, **adapters)


@torch.no_grad()
def load_weights(family: Family, folder: Path) -> None:
    if family.args.rank:
        saved = load_file(folder / LORA_FILE)
    else:
        models = {name: type(getattr(family.pipe, name)).from_pretrained(folder / name) for name in family.trained}
        saved = nn.ModuleDict(models).state_dict()
    parameters = trained_parameters(family.trained)
    if any(name not in saved or saved[name].shape != parameter.shape for name, parameter in parameters.items()):
        raise InputError(f"{folder} was not trained from {family.args.pretrained_model_name_or_path}.")
    for name, parameter in parameters.items():
        parameter.copy_(saved[name])


def save_kohya(family: Family, folder: Path) -> None:
    # Those tools know CLIP's layers by the names that they had before transformers 5.
    weights = {
        re.sub(r"^(text_encoder(_2)?)\.encoder\.", r"\1.text_model.encoder.", name): weight
        for name, weight in load_file(folder / LORA_FILE).items()
    }
    converted = convert_state_dict_to_kohya(weights)
    # diffusers writes the rank as alpha, whatever it was.
    alphas = {name: torch.tensor(float(family.args.lora_alpha)) for name in converted if name.endswith(".alpha")}
    save_file(converted | alphas, folder / KOHYA_FILE)


def save_result(family: Family, folder: Path) -> None:
    """One LoRA file, or a whole pipeline."""
    if family.args.rank:
        save_weights(family, folder)
        if family.args.output_kohya_format:
            save_kohya(family, folder)
    else:
        check_weights(family)
        # The frozen parts are read again, because mixed precision has rounded the ones in memory.
        family.load_pipeline(dtype=torch.float32, **dict(family.trained.items())).save_pretrained(folder)
