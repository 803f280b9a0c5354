"""Which images there are, and their captions: a flat folder with optional .txt files, or a data set."""

from argparse import Namespace
from pathlib import Path
from unicodedata import normalize

from PIL import Image

from examples.common.dataset import CAPTION_COLUMNS, find_column, load_rows, read_files, read_texts
from examples.common.messages import InputError, read_text, say
from examples.common.samples import Picture, Sample, View, fit
from examples.dreambooth.pixels import as_shown

HEIC = {".heic", ".heif"}
# Pillow's own list would take in PDF and HDF5 files. HEIC is here to be refused, not passed over.
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"} | HEIC


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit sRGB, and white where it is transparent."""
    if path.suffix.lower() in HEIC:
        raise InputError(f"{path} is a HEIC image, which Pillow cannot read. Export it as JPEG or PNG.")
    return as_shown(path, lambda notice: say(f"{path} {notice}."))


def find_images(folder: Path, prompt: str | None, weight: float = 1.0) -> list[Sample]:
    """Every image, decoded once to be sure of it. Those with no caption of their own get `prompt`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    # Opening a pipe would hang. A broken link stays in, to be named as a file that cannot be read.
    files = [path for path in entries if path.is_file() or not path.exists()]
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    # Normalised, because macOS stores an accent apart from its letter.
    texts = {normalize("NFC", path.stem): path for path in files if path.suffix.lower() == ".txt"}
    samples, strays = [], set(entries)
    for path in images:
        open_image(path)
        text = texts.get(normalize("NFC", path.stem)) or texts.get(normalize("NFC", path.name))
        caption = (text and " ".join(read_text(text).split())) or prompt
        if caption is None:
            raise InputError(f"{path} has no caption. Write one in {path.stem}.txt, or pass --instance_prompt.")
        samples.append(Sample(path, caption, weight))
        strays -= {path, text}
    if strays:
        say(f"Skipping in {folder}: {', '.join(sorted(path.name for path in strays))}")
    return samples


def find_dataset_images(args: Namespace) -> list[Sample]:
    rows, prompt = load_rows(args), args.instance_prompt
    paths = read_files(args, rows, find_column(rows, "image_column", args.image_column, ("image", "file_name")))
    if args.caption_column or prompt is None:
        column = find_column(rows, "caption_column", args.caption_column, CAPTION_COLUMNS)
        captions = read_texts(args, rows, column, prompt)
    else:
        captions = [prompt] * len(paths)
        for column in set(rows.column_names).intersection(CAPTION_COLUMNS):
            say(f"Every image gets --instance_prompt. For the data set's own captions, pass --caption_column={column}.")
    for path in paths:
        open_image(path)
    return [Sample(path, caption) for path, caption in zip(paths, captions, strict=True)]


def read_image(size: int, view: View) -> Picture:
    image = as_shown(view.sample.path, lambda _: None)  # Its notices were given when it was found.
    return fit(image, size, size, view)
