"""--dataset_name: the rows of a data set as files with captions, for the same readers that a folder has."""

import functools
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from examples.common.folder import DATA
from examples.common.messages import InputError, explained, read_text, say

CAPTION_COLUMNS = ("text", "caption", "prompt")
MEMBER = re.compile(r"zip://(.*?)::(.*)")  # How `datasets` names a file in an archive, and that archive.


def load_rows(args: Namespace) -> Any:
    """The training split, with nothing decoded: `datasets` would not show the media as a viewer does."""
    import datasets

    name, options = args.dataset_name, {} if args.dataset_config_name else table_options(Path(args.dataset_name))
    with explained(f"Cannot load --dataset_name {name}"):
        cache = args.cache_dir and str(args.cache_dir)
        splits = datasets.load_dataset(name, args.dataset_config_name, cache_dir=cache, **options)
    if "train" not in splits and len(splits) != 1:
        raise InputError(f"{name} has no split called train. It has {', '.join(splits)}.")
    split = "train" if "train" in splits else next(iter(splits))
    rows = splits[split].with_format("arrow")
    if "sep" in options:
        if "__index_level_0__" in rows.column_names:  # pandas has shifted the cells, to fit them under the header.
            raise InputError(f"The table of {name} has more cells than columns. Put its captions in quotes.")
        # A spreadsheet writes an empty row as its delimiters.
        rows = rows.select([number for number, row in enumerate(rows[:].to_pylist()) if any(row.values())])
    if not len(rows):
        raise InputError(f"{name} has no rows.")
    say(f"Reading {len(rows)} rows of {name}, from the split {split}.")
    return rows


def table_options(folder: Path) -> dict[str, str]:
    """Left to guess, `datasets` takes .txt captions for the data, and words in file names for splits."""
    if os.path.isfile(table := folder / "metadata.csv"):
        return {"data_files": table.name, "sep": max(",;\t", key=read_text(table).lstrip().partition("\n")[0].count)}
    return {"data_files": "metadata.jsonl"} if os.path.isfile(folder / "metadata.jsonl") else {}


def find_column(rows: Any, flag: str, given: str | None, usual: Sequence[str]) -> str:
    """`datasets` shows a table's `file_name` as `image` or `video`, and its `X_file_name` as `X`. Either name does."""
    names = [given, f"{given}_file_name"] if given else []
    if given is None or (given in usual and "file_name" in usual):
        names += usual
    columns = {column.strip().lower(): column for column in rows.column_names}
    for name in names:
        if name in rows.column_names or name.lower() in columns:
            return name if name in rows.column_names else columns[name.lower()]
    wanted = given or " or ".join(usual)
    raise InputError(f"The data set has no column {wanted}. Pass --{flag} with one of {rows.column_names}.")


def read_files(args: Namespace, rows: Any, column: str, root: Path | None = None) -> list[Path]:
    """Relative paths start at `root` or at the data set's folder. Embedded and zipped files are unpacked."""
    roots = [folder for folder in (root, Path(args.dataset_name)) if folder and folder.is_dir()]
    unpacked = args.output_dir / DATA / os.environ.get("RANK", "0")
    archives, paths = Archives(Path(args.dataset_name), unpacked), []
    for number, row in enumerate(rows, 1):
        (cell,) = row[column].to_pylist()
        name, content = (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, None)
        if isinstance(cell, bytes):
            name, content = None, cell
        loose = (locate(folder, str(name)) for folder in roots or [Path()])
        if content:
            unpacked.mkdir(parents=True, exist_ok=True)
            paths.append(unpacked / f"row-{number}{Path(name or '').suffix[:8]}")
            paths[-1].write_bytes(content)
        elif path := next(filter(None, loose), None) or archives.locate(str(name)):
            paths.append(path)
        else:
            where = " or ".join(map(str, roots)) or "the current folder"
            raise InputError(f"{args.dataset_name}, row {number}, column {column}: {name!r} is not a file in {where}.")
    return paths


class Archives:
    """A data set's own zip files. Each is unpacked when a row first needs it, and nothing is downloaded."""

    def __init__(self, home: Path, scratch: Path) -> None:
        self.home, self.scratch = home, scratch
        self.unpacked: dict[Path, Path] = {}

    @functools.cached_property
    def beside_table(self) -> list[Path]:
        return sorted(path for path in self.home.glob("[!.]*.zip") if path.is_file())

    def locate(self, name: str) -> Path | None:
        if member := MEMBER.fullmatch(name):
            archive = Path(member[2])
            # A data set from the Hub has no folder: its archives lie in the cache.
            own = not self.home.is_dir() or archive.parent.resolve().is_relative_to(self.home.resolve())
            return locate(self.unpack(archive), member[1]) if own and os.path.isfile(archive) else None
        found = {archive: path for archive in self.beside_table if (path := locate(self.unpack(archive), name))}
        if len(found) > 1:
            raise InputError(f"{name!r} is in {' and in '.join(map(str, found))}. Keep one of them in {self.home}.")
        return next(iter(found.values()), None)

    def unpack(self, archive: Path) -> Path:
        from datasets import DownloadConfig, DownloadManager

        if archive not in self.unpacked:
            manager = DownloadManager(download_config=DownloadConfig(cache_dir=self.scratch))
            with explained(f"Cannot unpack {archive}"):
                self.unpacked[archive] = Path(manager.extract(str(archive.absolute())))
            if not self.unpacked[archive].is_dir():
                raise InputError(f"{archive} is not a zip archive.")
        return self.unpacked[archive]


def read_texts(args: Namespace, rows: Any, column: str, default: str | None = None) -> list[str]:
    captions = []
    for number, cell in enumerate(rows.select_columns(column)[:][column].to_pylist(), 1):
        if not isinstance(cell, str | None):
            raise InputError(f"{args.dataset_name}, row {number}: the column {column} does not hold text.")
        if (caption := " ".join((cell or "").split()) or default) is None:
            raise InputError(f"{args.dataset_name}, row {number} has no caption in the column {column}.")
        captions.append(caption)
    return captions


def locate(root: Path, name: str) -> Path | None:
    # Windows writes backslashes, and its "Copy as path" adds quotes. macOS stores an accent apart from its letter.
    name = name.strip().strip('"').replace("\\", "/")
    spellings = name, normalize("NFC", name), normalize("NFD", name)
    # Unlike Path.is_file, this does not raise at a name that is too long, as a caption in the wrong list is.
    return next((root / spelling for spelling in spellings if os.path.isfile(root / spelling)), None)
