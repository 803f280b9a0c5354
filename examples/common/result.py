"""The result in the output folder, and which of the files there an earlier run of this script wrote."""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from examples.common.checkpoints import complete_checkpoints
from examples.common.family import Family
from examples.common.folder import ASIDE, atomically, files_in, read_object, refuse_to_replace, require_folder, unused
from examples.common.messages import InputError, say
from examples.common.provenance import digest_file
from examples.common.weights import ADAPTER_KEYS, COMPONENT_FILE, KOHYA_FILE, LORA_FILE, save_result

INDEX, CARD = "model_index.json", "README.md"
RECORD = ".written.json"  # The digest of each file of the result, but for the LoRA's, which is known by its header.


def check_room_for_result(args: Namespace, components: list[str]) -> None:
    folder = args.output_dir
    for name in () if args.rank else components:
        require_folder(folder / name)
        refuse_to_replace(folder, [name] * (folder / name).is_symlink())  # It may lead to the base model.
    record = read_object(folder / RECORD, {})
    if record is None and (folder / RECORD).exists():
        raise InputError(
            f"{folder / RECORD} is damaged, so this script cannot tell which files there are its own. "
            "Move it, or choose another --output_dir."
        )
    _, others = sort_out(args, components, record or {})
    if others and could_be_an_unrecorded_result(args):
        aside = unused(folder / ASIDE)
        say(f"{folder} holds a pipeline with no record of its files. The save will move it to {aside}.")
    else:
        refuse_to_replace(folder, others)


def could_be_an_unrecorded_result(args: Namespace) -> bool:
    """The first release kept no record, and its pipelines look like those of any other script."""
    folder = args.output_dir
    if args.rank or (folder / RECORD).exists() or not (folder / INDEX).is_file():
        return False
    if (read_object(folder / INDEX, {}) or {}).get("_name_or_path") == args.pretrained_model_name_or_path:
        return True
    return any(not (checkpoint / LORA_FILE).exists() for checkpoint in complete_checkpoints(folder))


def write_result(family: Family, card: str | None) -> list[str]:
    """Returns the names of the model's files. The card is left out where the user has a README of their own."""
    args, folder = family.args, family.args.output_dir
    record = read_object(folder / RECORD, {}) or {}  # Damage since the run began must not cost it its result.
    ours, others = sort_out(args, family.pipe.components, record)
    if card and is_unchanged(folder, CARD, record):
        ours.append(CARD)
    elif (folder / CARD).exists():
        card = None
    kept = {name: digest for name, digest in record.items() if name not in ours}
    with atomically(folder, ours + [RECORD] * bool(record), others, None if args.rank else INDEX) as scratch:
        save_result(family, scratch)
        names = files_in(scratch)
        if card:
            (scratch / CARD).write_text(card, "utf-8")
        if record := kept | {name: digest_file(scratch / name) for name in files_in(scratch) if name != LORA_FILE}:
            (scratch / RECORD).write_text(json.dumps(record, indent=1))
    return names


def sort_out(args: Namespace, components: Iterable[str], record: dict[str, str]) -> tuple[list[str], list[str]]:
    """The files that this run's result does away with: those that this script wrote, and the others."""
    folder = args.output_dir
    if args.rank:
        needed, earlier = {LORA_FILE, *[KOHYA_FILE] * args.output_kohya_format}, {KOHYA_FILE}
    else:
        found = (f"{name}/{path.name}" for name in components for path in (folder / name).glob("*"))
        needed = {INDEX, *(name for name in found if COMPONENT_FILE.fullmatch(Path(name).name))}
        earlier = record.keys() - {CARD, KOHYA_FILE}
    ours = {name for name in needed | earlier if is_unchanged(folder, name, record)}
    return sorted(ours), sorted(name for name in needed - ours if (folder / name).exists())


def is_unchanged(folder: Path, name: str, record: dict[str, str]) -> bool:
    path = folder / name
    if not path.is_file() or path.is_symlink() or (path.parent != folder and path.parent.is_symlink()):
        return False
    return is_our_lora(path) if name == LORA_FILE else name in record and digest_file(path) == record[name]


def is_our_lora(path: Path) -> bool:
    """Other scripts store all of peft's settings in the header, or none."""
    try:
        with safe_open(path, "pt") as file:
            settings = json.loads((file.metadata() or {})["lora_adapter_metadata"])
    except (SafetensorError, KeyError, ValueError):
        return False
    return {key.partition(".")[2] for key in settings} - {"use_dora"} == set(ADAPTER_KEYS)
