"""The output folder: one run at a time writes in it, and a save that was cut short is finished by the next run.

Nothing here deletes a file that its caller has not named as this script's own.
"""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from examples.common.messages import InputError, say

SCRATCH = Path(".partial")
LOCK, NEW, PLAN, DATA = (SCRATCH / name for name in ("lock", "new", "plan.json", "data"))
ASIDE = "previous"
PLAN_PARTS = {"ours": dict, "others": list, "index": str | None, "arriving": list, "aside": str}


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system holds the lock, not the file, so it ends with the process however that ends."""
    existed = folder.exists()
    (folder / SCRATCH).mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it, or choose another --output_dir.") from None
    except OSError as error:
        raise InputError(f"Cannot lock {folder}: {error.strerror}.") from error
    with held:
        try:
            finish_last_save(folder)
            shutil.rmtree(folder / DATA, ignore_errors=True)
            yield
        finally:
            shutil.rmtree(folder / DATA, ignore_errors=True)
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there.
                (folder / LOCK).unlink()
            with suppress(OSError):
                (folder / SCRATCH).rmdir()
                if not existed:
                    folder.rmdir()


@contextmanager
def atomically(
    folder: Path, ours: Collection[str] = (), others: Collection[str] = (), index: str | None = None
) -> Iterator[Path]:
    """Yield a scratch folder, whose files then take their places in `folder`.

    `ours` are deleted to make room. `others`, and any other file in the way, are moved aside. `index` is the file
    without which the rest does not load. It leaves first and arrives last, so old and new never load as one.
    """
    finish_last_save(folder)
    stamps = {name: stamp(folder / name) for name in ours}
    with staging(folder) as new:
        yield new
        for name in files_in(new):
            flush(new / name)
        first, *rest = new.iterdir()
        if not (rest or ours or others or os.path.lexists(folder / first.name)):
            first.replace(folder / first.name)
            return
        commit(folder, stamps, others, index)


def delete_together(folder: Path, ours: Collection[str]) -> None:
    """A save that brings no files, so that the next run finishes it like any other."""
    with staging(folder):
        commit(folder, {name: stamp(folder / name) for name in ours})


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    (folder / NEW).mkdir(parents=True)
    try:
        yield folder / NEW
    finally:
        if not (folder / PLAN).exists():
            shutil.rmtree(folder / NEW, ignore_errors=True)


def commit(
    folder: Path, stamps: dict[str, list[int] | None], others: Collection[str] = (), index: str | None = None
) -> None:
    new, aside = folder / NEW, unused(folder / ASIDE).name
    plan = {"ours": stamps, "others": list(others), "index": index, "arriving": files_in(new), "aside": aside}
    (new / PLAN.name).write_text(json.dumps(plan))
    flush(new / PLAN.name)
    (new / PLAN.name).rename(folder / PLAN)  # From here on the save is whole, and is never thrown away.
    carry_out_plan(folder, plan)


def finish_last_save(folder: Path) -> None:
    if (folder / PLAN).exists():
        if (plan := read_object(folder / PLAN, PLAN_PARTS)) is None:
            raise InputError(
                f"{folder / PLAN} is damaged, so the save that an earlier run was stopped in cannot be finished. "
                f"Move {folder / SCRATCH}, which holds the rest of that save, or choose another --output_dir."
            )
        carry_out_plan(folder, plan)
        say(f"Finished a {'save' if plan['arriving'] else 'deletion'} in {folder} that an earlier run was stopped in.")
    shutil.rmtree(folder / NEW, ignore_errors=True)


def carry_out_plan(folder: Path, plan: dict[str, Any]) -> None:
    """Can be stopped at any point, and called again."""
    ours = {name for name, then in plan["ours"].items() if then and stamp(folder / name) == then}
    # A file that is gone may have left its folders behind.
    ours |= {name for name in plan["ours"] if not os.path.lexists(folder / name)}
    index, aside = plan["index"], folder / plan["aside"]
    waiting = sorted(files_in(folder / NEW), key=lambda name: name == index)

    def move_aside(name: str) -> None:
        if os.path.lexists(folder / name):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(unused(aside / name))

    for name in [index] * (index in waiting) + sorted({*ours, *plan["others"]} - {*plan["arriving"]}):
        if name in ours:
            delete(folder, name)
        else:
            move_aside(name)
    for name in waiting:
        if name not in ours:
            move_aside(name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / NEW / name).replace(folder / name)
    (folder / PLAN).unlink()
    if aside.exists():
        say(f"Files that were in the way, and may not be this script's, are now in {aside}.")


def refuse_to_replace(folder: Path, names: Collection[str]) -> None:
    if names:
        raise InputError(
            f"{folder / min(names)} is in the way, and is not as this script wrote it. "
            "Move it, or choose another --output_dir."
        )


def require_folder(path: Path) -> None:
    """Stop unless files can be put into `path`, which need not exist yet."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {path}: {nearest} is not a folder.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {nearest} takes no new files ({error.strerror}).") from error


def delete(folder: Path, name: str) -> None:
    """Delete a file, and the folders below `folder` that this leaves empty."""
    (folder / name).unlink(missing_ok=True)
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):
            (folder / parent).rmdir()


def read_object(path: Path, parts: dict[str, Any]) -> dict[str, Any] | None:
    """None unless the file is a JSON object that has these parts, of these types."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    fits = isinstance(found, dict) and all(key in found and isinstance(found[key], kind) for key, kind in parts.items())
    return found if fits else None


def unused(path: Path) -> Path:
    """The path itself, or else the first of path.2, path.3 and so on that does not exist."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not os.path.lexists(candidate))


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def stamp(path: Path) -> list[int] | None:
    """Tells whether a file is still the one that was there."""
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.is_file() else None


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
