"""Which videos there are, and their captions: two line-aligned lists, one metadata.csv, or a data set."""

import csv
import io
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from examples.common.dataset import CAPTION_COLUMNS, find_column, load_rows, locate, read_files, read_texts
from examples.common.messages import InputError, read_text

PROMPTS, VIDEOS, TABLE = "prompts.txt", "videos.txt", "metadata.csv"
VIDEO_COLUMNS = ("video", "file_name")


def read_captions(root: Path, caption_column: str | None, video_column: str | None) -> list[tuple[Path, str]]:
    """Each video's path and caption. The two flags name the lists, or else the table's columns."""
    prompts, videos, table = root / (caption_column or PROMPTS), root / (video_column or VIDEOS), root / TABLE
    if prompts.is_file():
        source, entries = videos, read_lists(prompts, videos)
    elif table.is_file():
        source, entries = table, read_table(table, caption_column, video_column)
    else:
        raise InputError(f"Found neither {prompts} nor {table}.")

    found = []
    for line, name, caption in entries:
        if (path := locate(root, name)) is None:
            raise InputError(f"{source}, line {line}: {name!r} is not a file in {root}.")
        if not caption.strip():
            raise InputError(f"{source}, line {line}: {name} has no caption.")
        found.append((path, " ".join(caption.split())))
    if not found:
        raise InputError(f"{source} lists no videos.")
    return found


def read_dataset(args: Namespace) -> list[tuple[Path, str]]:
    rows = load_rows(args)
    videos = find_column(rows, "video_column", args.video_column, VIDEO_COLUMNS)
    captions = find_column(rows, "caption_column", args.caption_column, CAPTION_COLUMNS)
    paths = read_files(args, rows, videos, args.instance_data_root)
    return list(zip(paths, read_texts(args, rows, captions), strict=True))


def read_lists(prompts: Path, videos: Path) -> Iterator[tuple[int, str, str]]:
    captions, names = (
        {number: line for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
        for path in (prompts, videos)
    )
    if len(captions) != len(names):
        raise InputError(f"{prompts} has {len(captions)} captions, but {videos} lists {len(names)} videos.")
    for (line, name), caption in zip(names.items(), captions.values(), strict=True):
        yield line, name, caption


def read_table(path: Path, caption_column: str | None, video_column: str | None) -> Iterator[tuple[int, str, str]]:
    lines = io.StringIO(read_text(path))
    wanted = [video_column] if video_column else VIDEO_COLUMNS, [caption_column] if caption_column else CAPTION_COLUMNS
    header_line, delimiter, width, (video, caption) = find_header(path, lines, wanted)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            line = header_line + rows.line_num
            if any(cell.strip() for cell in row[width:]):
                raise InputError(f"{path}, line {line}: too many cells. Put a caption with {delimiter!r} in quotes.")
            if any(cell.strip() for cell in row):
                row += [""] * width
                yield line, row[video], row[caption]
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + rows.line_num}: misplaced quotes ({error}).") from error


def find_header(path: Path, lines: Iterator[str], wanted: Sequence[Sequence[str]]) -> tuple[int, str, int, list[int]]:
    """Read up to the first line that has the wanted columns, for a title may stand above it.

    Returns its number, its delimiter, how many columns it names, and the places of the wanted ones.
    """
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            places = [[header.index(name.lower()) for name in names if name.lower() in header] for names in wanted]
            if all(places):
                width = max(place for place, name in enumerate(header, 1) if name)
                return number, delimiter, width, [found[0] for found in places]
    columns = " and a column ".join(" or ".join(names) for names in wanted)
    raise InputError(f"{path} has no header with a column {columns}. Pass --video_column and --caption_column.")
