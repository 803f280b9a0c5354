"""A flat folder of images, each with an optional caption in a .txt file of the same name."""

from pathlib import Path
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageOps

from examples.common.messages import InputError, read_text, say
from examples.common.samples import Picture, Sample, View, fit

HEIC = {".heic", ".heif"}
# Pillow's own list would take in PDF and HDF5 files. HEIC is here to be refused, not passed over.
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"} | HEIC


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    if path.suffix.lower() in HEIC:
        raise InputError(f"{path} is a HEIC image, which Pillow cannot read. Export it as JPEG or PNG.")
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image: {error}") from error
    if image.mode == "F":
        raise InputError(f"{path} has floating-point pixels, with no set white. Export it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def find_images(folder: Path, prompt: str | None, weight: float = 1.0) -> list[Sample]:
    """Every image, decoded once to be sure of it. Those with no caption of their own get `prompt`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    images = [path for path in entries if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    # Normalised, because macOS stores an accent apart from its letter.
    texts = {normalize("NFC", path.stem): path for path in entries if path.suffix.lower() == ".txt"}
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


def read_image(size: int, view: View) -> Picture:
    return fit(open_image(view.sample.path), size, size, view)
