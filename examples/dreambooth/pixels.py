"""An image file's pixels as a viewer shows them."""

import io
import re
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, PngImagePlugin

from examples.common.messages import InputError

Notify = Callable[[str], None]

# Editors leave megabytes of history in a PNG, and Pillow refuses the picture at 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
_READING_HEADER = threading.Lock()

# AVIF and PNG can name primaries and a transfer curve by their numbers in ITU-T H.273. Pillow reads neither.
CODED_COLOURS = re.compile(rb"(?:colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.))", re.DOTALL)
LIKE_SRGB = {1, 2, 5, 6, 13}  # BT.709, unspecified, BT.601 and sRGB itself.
SRGB_GAMMA, SRGB_CHROMATICITY = 0.45455, (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)


def as_shown(path: Path, notify: Notify) -> Image.Image:
    """Upright, 8-bit sRGB, and white where it is transparent. `notify` is told what could not be honoured."""
    try:
        with open_despite_metadata(path) as file:
            file.load()
            image = upright(file, notify)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image: {error}") from error
    if image.mode == "F":
        raise InputError(f"{path} has floating-point pixels, with no set white. Export it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))

    shown = image.convert("RGBA")
    if profile := file.info.get("icc_profile"):
        try:
            shown = Image.merge("RGBA", [*to_srgb(image, profile).split(), shown.getchannel("A")])
        except (OSError, TypeError, ImageCms.PyCMSError):
            notify("has a colour profile that cannot be applied, and is read as sRGB")
    elif names_other_colours(path, file):
        notify("names a colour space that Pillow cannot convert, and is read as sRGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), shown).convert("RGB")


def open_despite_metadata(path: Path) -> ImageFile.ImageFile:
    """Pillow has one switch for damaged metadata and for missing pixels, so it is on for the header alone."""
    with _READING_HEADER:
        before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, True
        try:
            return Image.open(path)
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = before


def upright(file: Image.Image, notify: Notify) -> Image.Image:
    # exif_transpose writes all of the EXIF anew, and fails at any odd tag. It gets the one tag that matters.
    bare = file.copy()
    bare.info = {key: value for key, value in file.info.items() if key == "transparency"}
    try:
        bare.getexif()[ExifTags.Base.Orientation] = file.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # A damaged block raises whatever the parser trips over.
        notify("has unreadable EXIF data, and is not turned")
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
    if mode != "RGB" and not image.mode.startswith(mode):
        raise ImageCms.PyCMSError("the profile is for other channels than the image has")
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return transform.apply((image.convert("RGBA") if image.mode == "P" else image).convert(mode))


def names_other_colours(path: Path, file: Image.Image) -> bool:
    if file.format not in ("AVIF", "PNG"):
        return False
    with path.open("rb") as raw:
        if coded := CODED_COLOURS.search(raw.read(4096)):
            return not {ord(number) for number in coded.groups() if number} <= LIKE_SRGB
    stated = [file.info.get("gamma", SRGB_GAMMA), *file.info.get("chromaticity", SRGB_CHROMATICITY)]
    differs = any(abs(a - b) > 0.01 for a, b in zip(stated, [SRGB_GAMMA, *SRGB_CHROMATICITY], strict=False))
    return differs and "srgb" not in file.info
