"""Checkpoints that a kill cannot spoil.

A checkpoint is written under a hidden name, flushed, and renamed. Its manifest has each file's size and digest, so a
half-copied or damaged one is recognised too. It also numbers the checkpoint, so that `latest` means the last one
written, whatever an earlier run left behind.
"""

import json
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from examples.common.family import Family
from examples.common.folder import atomically, delete_together, files_in, read_object, refuse_to_replace, require_folder
from examples.common.messages import InputError, say
from examples.common.provenance import digest_file
from examples.common.updates import Updater
from examples.common.weights import COMPONENT_FILE, LORA_FILE, load_weights, save_weights

MANIFEST, OPTIMIZER = "manifest.json", "optimizer.pt"
FIXED_FLAGS = ("rank", "lora_alpha", "lora_layers", "train_text_encoder", "use_8bit_adam")
# These too must stay as they were. A manifest that lacks them was written with these values.
LATER_FIXED_FLAGS = {"optimizer": "adamw", "lora_blocks": None, "use_dora": False}


def parse_manifest(checkpoint: Path) -> dict[str, Any] | None:
    """None unless this script wrote it."""
    return read_object(checkpoint / MANIFEST, {"step": int, "serial": int, "flags": dict, "sizes": dict})


def read_manifest(checkpoint: Path) -> dict[str, Any] | None:
    """None unless the checkpoint is complete. This goes by sizes alone, and `changed_files` reads the contents."""
    if (manifest := parse_manifest(checkpoint)) is None:
        return None
    try:
        whole = all((checkpoint / name).stat().st_size == size for name, size in manifest["sizes"].items())
    except OSError:
        return None
    return manifest if whole else None


def changed_files(checkpoint: Path) -> list[str]:
    """Those that are no longer as this script wrote them: damaged, or else the user's work."""
    manifest = parse_manifest(checkpoint) or {"sizes": {}}
    digests = manifest.get("digests") or {}

    def is_intact(name: str, size: int) -> bool:
        path = checkpoint / name
        if not path.is_file() or path.stat().st_size != size:
            return False
        return digest_file(path) == digests[name] if name in digests else passes_own_checks(path)

    return [name for name, size in manifest["sizes"].items() if not is_intact(name, size)]


def passes_own_checks(path: Path) -> bool:
    """For a manifest with no digests. torch's files are zip archives, with checksums. Weights have only a header."""
    try:
        if path.name == OPTIMIZER:
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
    except Exception:  # A damaged file raises whatever the parser trips over.
        return False
    return True


def own_files(checkpoint: Path) -> list[str]:
    """What this script wrote there, by path in the output folder. A copy under another name is the user's."""
    manifest = parse_manifest(checkpoint)
    if manifest is None or checkpoint.name != f"checkpoint-{manifest['step']}" or checkpoint.is_symlink():
        return []
    return [f"{checkpoint.name}/{name}" for name in [*manifest["sizes"], MANIFEST]]


def complete_checkpoints(output_dir: Path) -> dict[Path, int]:
    """With their serial numbers, oldest first, and each after its copies."""
    found = {path: manifest["serial"] for path in output_dir.glob("checkpoint-*") if (manifest := read_manifest(path))}
    return {path: found[path] for path in sorted(found, key=lambda path: (found[path], bool(own_files(path)), path))}


def checkpoint_steps(args: Namespace, steps_done: int, steps: int) -> range:
    every = args.checkpointing_steps
    return range((steps_done // every + 1) * every, steps + 1, every)


def check_room_for_checkpoints(output_dir: Path, steps: range) -> None:
    """Notes and the like may lie in a checkpoint's folder. Weights and manifests of other origin may not."""
    for folder in output_dir.glob("checkpoint-*"):
        number = folder.name.removeprefix("checkpoint-")
        if number.isdecimal() and number == str(int(number)) and int(number) in steps:
            require_folder(folder)
            refuse_to_replace(output_dir, [folder.name] * folder.is_symlink())
            held = {f"{folder.name}/{name}" for name in files_in(folder) if is_checkpoint_file(name)}
            refuse_to_replace(output_dir, held.difference(own_files(folder)))


def is_checkpoint_file(name: str) -> bool:
    return name in (MANIFEST, OPTIMIZER, LORA_FILE) or bool(COMPONENT_FILE.fullmatch(name.partition("/")[2]))


def save_checkpoint(family: Family, updater: Updater, step: int, run: dict[str, Any] | None = None) -> None:
    args, name = family.args, f"checkpoint-{step}"
    serial = max(complete_checkpoints(args.output_dir).values(), default=0) + 1
    changed = {f"{name}/{file}" for file in changed_files(args.output_dir / name)}
    intact = set(own_files(args.output_dir / name)) - changed  # The others are moved aside.
    with atomically(args.output_dir, intact, index=f"{name}/{MANIFEST}") as scratch:
        folder = scratch / name
        save_weights(family, folder)
        with (folder / OPTIMIZER).open("wb") as file:  # Given a path, torch would not say why a write failed.
            torch.save(updater.state_dict(), file)
        manifest = {
            "step": step,
            "serial": serial,
            "flags": {flag: getattr(args, flag) for flag in [*FIXED_FLAGS, *LATER_FIXED_FLAGS]},
            "sizes": {written: (folder / written).stat().st_size for written in files_in(folder)},
            "digests": {written: digest_file(folder / written) for written in files_in(folder)},
            "base": args.base_digests,
            "run": run,
        }
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    if args.checkpoints_total_limit:
        delete_old_checkpoints(args.output_dir, args.checkpoints_total_limit)


def delete_old_checkpoints(output_dir: Path, limit: int) -> None:
    ours = list(filter(own_files, complete_checkpoints(output_dir)))
    if old := [file for path in ours[:-limit] if not changed_files(path) for file in own_files(path)]:
        delete_together(output_dir, old)


def find_latest(output_dir: Path) -> Path | None:
    complete = complete_checkpoints(output_dir)
    for path in set(output_dir.glob("checkpoint-*")).difference(complete):
        say(f"Passing over {path}, which is not a complete checkpoint of this script.")
    for path in reversed(complete):
        if not (changed := changed_files(path)):
            return path
        say(f"Passing over {path}, whose {changed[0]} is damaged or was changed.")
    say(f"{output_dir} holds no checkpoint to resume from, so the run starts from the beginning.")
    return None


def find_checkpoint(args: Namespace) -> tuple[Path | None, int]:
    """The checkpoint to resume from, if any, and the steps done."""
    wanted = args.resume_from_checkpoint
    if wanted is None:
        return None, 0
    if wanted == "latest":
        if (checkpoint := find_latest(args.output_dir)) is None:
            return None, 0
    else:
        checkpoint = args.output_dir / wanted if (args.output_dir / wanted).is_dir() else Path(wanted).expanduser()
    manifest = read_manifest(checkpoint)
    if manifest is None:
        raise InputError(f"--resume_from_checkpoint: {checkpoint} is not a complete checkpoint of this script.")
    if wanted != "latest" and (damaged := changed_files(checkpoint)):
        raise InputError(f"--resume_from_checkpoint: {checkpoint / damaged[0]} is damaged or was changed.")
    changed = [
        f"--{name} {value}, and this run has {getattr(args, name)}"
        for name, value in (LATER_FIXED_FLAGS | manifest["flags"]).items()
        if getattr(args, name) != value
    ]
    if changed:
        raise InputError(f"{checkpoint} was trained with {'; '.join(changed)}.")
    return checkpoint, manifest["step"]


def recorded(checkpoint: Path, part: str) -> dict[str, Any] | None:
    """The manifest's `base` or `run`. Checkpoints of the first release have neither."""
    return (parse_manifest(checkpoint) or {}).get(part)


def check_base_model(args: Namespace, checkpoint: Path) -> None:
    then = recorded(checkpoint, "base") or {}
    if differing := [name for name, digest in args.base_digests.items() if then.get(name, digest) != digest]:
        raise InputError(
            f"{checkpoint} was not trained from {args.pretrained_model_name_or_path}: "
            f"that has other weights in {', '.join(differing)}."
        )


def load_checkpoint(family: Family, updater: Updater, checkpoint: Path) -> None:
    load_weights(family, checkpoint)
    updater.load_state_dict(torch.load(checkpoint / OPTIMIZER, map_location="cpu"))
