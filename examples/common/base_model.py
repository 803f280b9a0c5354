"""What the base model's index and files tell, before any of it is loaded."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from examples.common.messages import InputError, explained

WITHOUT_WEIGHTS = ("scheduler", "tokenizer", "feature_extractor")


def source(args: Namespace) -> dict[str, Any]:
    """Arguments that every read of the model takes."""
    return {"revision": args.revision, "cache_dir": args.cache_dir}


def require_if_path(name: str) -> None:
    """diffusers would look for a missing folder on the Hub, and blame the connection."""
    if os.path.isabs(name) or name.startswith("."):
        os.stat(name)


def read_index(args: Namespace) -> dict[str, Any]:
    name = args.pretrained_model_name_or_path
    with explained(f"{name} is neither a pipeline's folder nor its name on the Hub"):
        require_if_path(name)
        return DiffusionPipeline.load_config(name, **source(args))


def components_of(index: dict[str, Any]) -> list[str]:
    return [name for name, entry in index.items() if name[0] != "_" and isinstance(entry, list) and entry[0]]


def find_weights(args: Namespace, components: list[str], unused: list[str]) -> dict[str, list[Path]]:
    """The files of each component that has weights, which are downloaded if need be."""
    name = args.pretrained_model_name_or_path
    folder = Path(name)
    if not folder.is_dir():
        with explained(f"Cannot download {name}"):
            options = source(args) | dict.fromkeys(unused)
            folder = Path(DiffusionPipeline.download(name, variant=args.variant, **options))
    models = [part for part in components if part not in unused and not part.startswith(WITHOUT_WEIGHTS)]
    if absent := [part for part in models if not (folder / part).is_dir()]:
        raise InputError(f"{name} lacks the folder {absent[0]}, which its index lists.")
    found = {part: weight_files(folder / part, args.variant) or weight_files(folder / part) for part in models}
    if args.variant and not any(weight_files(folder / part, args.variant) for part in models):
        raise InputError(f"{name} has no weights files for --variant {args.variant}.")
    for part, files in found.items():
        if not files:
            held = ", ".join(sorted(path.name for path in (folder / part).iterdir()))
            raise InputError(f"{folder / part} lacks its weights file, or needs another --variant. It holds {held}.")
    return found


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    tag, shard = re.escape(f".{variant}" if variant else ""), r"(-\d+-of-\d+)?"
    for suffix in ("safetensors", "bin"):
        pattern = rf"(diffusion_pytorch_|pytorch_)?model{shard}{tag}{shard}\.{suffix}"
        if files := [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]:
            return files
    return []
