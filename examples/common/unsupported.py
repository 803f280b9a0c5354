"""What diffusers' examples train and these do not, each known by its flags or its model, and refused by name."""

import os
from typing import Any

from examples.common.messages import InputError

IF, KONTEXT, EDM, I2V = "DeepFloyd IF", "Flux Kontext", "Playground's EDM training", "Image-to-video training"
BUCKETS = "Training at several aspect ratios"
FLAGS = {
    "--class_labels_conditioning": IF,
    "--skip_save_text_encoder": IF,
    "--text_encoder_use_attention_mask": IF,
    "--tokenizer_max_length": IF,
    "--cond_image_column": KONTEXT,
    "--vae_encode_mode": KONTEXT,
    "--aspect_ratio_buckets": BUCKETS,
    "--use_aspect_ratio_buckets": BUCKETS,
    "--do_edm_style_training": EDM,
    "--noised_image_dropout": I2V,
    "--validation_images": f"{I2V}, like the second stage of {IF},",
}
CLASS_PREFIXES = {"Flax": "Flax", "IF": IF, "FluxKontext": KONTEXT, "EDM": EDM, "CogVideoXImageToVideo": I2V}
LAUNCHERS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}


def refuse_flags(unknown: list[str]) -> None:
    for flag, feature in FLAGS.items():
        if flag in unknown:
            raise InputError(f"{feature} is not supported, and {flag} belongs to it.")


def refuse_model(name: str, index: dict[str, Any]) -> None:
    classes = [index.get("_class_name"), *(entry[-1] for entry in index.values() if isinstance(entry, list) and entry)]
    for found in classes:
        for prefix, feature in CLASS_PREFIXES.items():
            if str(found).startswith(prefix):
                raise InputError(f"{feature} is not supported, and {name} needs it for its {found}.")


def refuse_launcher() -> None:
    """Read from the environment, because accelerate drops these without a word where there is no GPU."""
    for variable, feature in LAUNCHERS.items():
        if os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() == "true":
            raise InputError(f"{feature} is not supported. Launch with plain data parallelism.")
