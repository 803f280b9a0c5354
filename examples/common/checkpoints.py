"""Checkpoints that a kill cannot spoil.

A checkpoint is written under a hidden name, flushed, and renamed. Its manifest lists its files, so a half-copied one
is recognised too, and numbers it, so that `latest` means the last one written, whatever an earlier run left behind.
"""

import json
import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from examples.common.family import Family
from examples.common.messages import InputError, say
from examples.common.updates import Updater
from examples.common.weights import load_weights, save_weights

MANIFEST, OPTIMIZER = "manifest.json", "optimizer.pt"
FIXED_FLAGS = ("rank", "lora_alpha", "lora_layers", "train_text_encoder", "use_8bit_adam")


@contextmanager
def atomically(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder. Each thing written there appears in `folder` whole, or not at all."""
    scratch = folder / ".partial"
    shutil.rmtree(scratch, ignore_errors=True)
    new, old = scratch / "new", scratch / "old"
    new.mkdir(parents=True)
    old.mkdir()
    yield new
    for path in filter(Path.is_file, new.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    # Files go last: a pipeline's index must not arrive before its models.
    for path in sorted(new.iterdir(), key=Path.is_file):
        if (folder / path.name).is_dir():
            (folder / path.name).rename(old / path.name)
        path.replace(folder / path.name)
    shutil.rmtree(scratch)


def read_manifest(checkpoint: Path) -> dict[str, Any] | None:
    """None unless the checkpoint is complete."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        whole = all((checkpoint / name).stat().st_size == size for name, size in manifest["sizes"].items())
    except (OSError, ValueError):
        return None
    return manifest if whole else None


def complete_checkpoints(output_dir: Path) -> dict[Path, int]:
    """With their serial numbers, oldest first."""
    found = [
        (manifest["serial"], path) for path in output_dir.glob("checkpoint-*") if (manifest := read_manifest(path))
    ]
    return {path: serial for serial, path in sorted(found)}


def save_checkpoint(family: Family, updater: Updater, step: int) -> None:
    args = family.args
    serial = max(complete_checkpoints(args.output_dir).values(), default=0) + 1
    with atomically(args.output_dir) as scratch:
        folder = scratch / f"checkpoint-{step}"
        save_weights(family, folder)
        torch.save(updater.state_dict(), folder / OPTIMIZER)
        sizes = {
            path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }
        flags = {name: getattr(args, name) for name in FIXED_FLAGS}
        (folder / MANIFEST).write_text(json.dumps({"step": step, "serial": serial, "flags": flags, "sizes": sizes}))
    if args.checkpoints_total_limit:
        for path in list(complete_checkpoints(args.output_dir))[: -args.checkpoints_total_limit]:
            shutil.rmtree(path)


def find_checkpoint(args: Namespace) -> tuple[Path | None, int]:
    """The checkpoint to resume from, if any, and the steps done."""
    wanted = args.resume_from_checkpoint
    if wanted is None:
        return None, 0
    if wanted == "latest":
        complete = list(complete_checkpoints(args.output_dir))
        for path in set(args.output_dir.glob("checkpoint-*")).difference(complete):
            say(f"Passing over {path}, which is not a complete checkpoint of this script.")
        if not complete:
            say(f"{args.output_dir} holds no checkpoint, so the run starts from the beginning.")
            return None, 0
        checkpoint = complete[-1]
    else:
        checkpoint = args.output_dir / wanted if (args.output_dir / wanted).is_dir() else Path(wanted).expanduser()
    manifest = read_manifest(checkpoint)
    if manifest is None:
        raise InputError(f"--resume_from_checkpoint: {checkpoint} is not a complete checkpoint of this script.")
    for name, value in manifest["flags"].items():
        if getattr(args, name) != value:
            raise InputError(f"{checkpoint} was trained with --{name} {value}, and this run has {getattr(args, name)}.")
    return checkpoint, manifest["step"]


def load_checkpoint(family: Family, updater: Updater, checkpoint: Path) -> None:
    load_weights(family, checkpoint)
    updater.load_state_dict(torch.load(checkpoint / OPTIMIZER, map_location="cpu"))
