"""Image folders as people really have them."""

import os
import random
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from examples.common.messages import InputError
from examples.common.samples import Order, Sample, View, fit
from examples.dreambooth.flags import parse_flags
from examples.dreambooth.images import find_images, open_image, read_image

WHITE, ORANGE = (255, 255, 255), (255, 128, 0)


def halves(left=ORANGE, right=WHITE, mode="RGB"):
    image = Image.new(mode, (32, 16), right)
    image.paste(left, (0, 0, 16, 16))
    return image


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    halves().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)


def transparent_palette(path):
    image = halves(1, 0, "P")
    image.putpalette([0, 0, 0, *ORANGE])
    image.save(path, transparency=0)


def rotated_with_an_odd_tag(path):
    """The resolution is text, which Pillow reads and cannot write back."""
    tags = struct.pack(">H HHIHH HHI4s I", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 4, b"low\0", 0)
    halves().transpose(Image.Transpose.ROTATE_90).save(path, exif=b"Exif\0\0MM\0*\0\0\0\x08" + tags)


def with_chunk(kind, content):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(kind, content)
    return lambda path: halves().save(path, pnginfo=chunks)


def comment_with_a_stale_checksum(path):
    with_chunk(b"tEXt", b"Comment\0first")(path)
    path.write_bytes(path.read_bytes().replace(b"first", b"later"))


WRITERS = {
    "odd-tag.png": rotated_with_an_odd_tag,
    "history.png": with_chunk(b"zTXt", b"History\0\0" + zlib.compress(b"edit " * 10**6)),
    "edited.png": comment_with_a_stale_checksum,
    "gamma.png": with_chunk(b"gAMA", struct.pack(">I", 45455)),
    "upper.PNG": lambda path: halves().save(path),
    "rotated.JPG": rotated,
    "rotated.tiff": lambda path: halves().transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={0x0112: 6}),
    "alpha.png": lambda path: halves((*ORANGE, 255), (0, 0, 0, 0), "RGBA").save(path),
    "cmyk.jpg": lambda path: halves().convert("CMYK").save(path, quality=100),
    "lossy.avif": lambda path: halves().save(path, quality=100, subsampling="4:4:4"),
    "palette.png": transparent_palette,
    "palette.gif": transparent_palette,
    "é [1].webp": lambda path: halves().save(path, lossless=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_image_is_read_as_a_viewer_shows_it(name, tmp_path, capsys):
    WRITERS[name](tmp_path / name)
    (sample,) = find_images(tmp_path, "a ball")
    np.testing.assert_allclose(np.asarray(open_image(sample.path), float), np.asarray(halves()), atol=2)
    assert capsys.readouterr().out == ""


def profile(space, **tags):
    """A display's ICC profile, made of these tags."""
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(body), len(content))
        body += content
    header = struct.pack(">I4xI4s4s4s12x4s88x", start + len(body), 0x04000000, b"mntr", space, b"XYZ ", b"acsp")
    return header + struct.pack(">I", len(tags)) + table + body


def fixed(kind, *numbers):
    return kind + b"".join(struct.pack(">i", round(65536 * number)) for number in numbers)


SRGB_CURVE = fixed(b"para\0\0\0\0\0\3\0\0", 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
DISPLAY_P3 = profile(
    b"RGB ",
    rXYZ=fixed(b"XYZ \0\0\0\0", 0.51512, 0.24120, -0.00105),
    gXYZ=fixed(b"XYZ \0\0\0\0", 0.29198, 0.69225, 0.04189),
    bXYZ=fixed(b"XYZ \0\0\0\0", 0.15710, 0.06657, 0.78407),
    **dict.fromkeys(["rTRC", "gTRC", "bTRC"], SRGB_CURVE),
)
LINEAR_GREY = profile(b"GRAY", kTRC=fixed(b"para" + bytes(8), 1))
RED, RED_IN_P3 = (230, 30, 30), (211, 55, 44)


@pytest.mark.parametrize(
    ("name", "mode", "stored", "icc", "shown"),
    [
        ("phone.jpg", "RGB", RED_IN_P3, DISPLAY_P3, RED),
        ("palette.png", "P", RED_IN_P3, DISPLAY_P3, RED),
        ("faint.png", "RGBA", (*RED_IN_P3, 51), DISPLAY_P3, (250, 210, 210)),
        ("grey.png", "L", 55, LINEAR_GREY, (128, 128, 128)),
        ("deep.png", "I;16", 55 * 257, LINEAR_GREY, (128, 128, 128)),
        ("srgb.png", "RGB", RED, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), RED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_colour_profile_is_applied(name, mode, stored, icc, shown, tmp_path, capsys):
    Image.new(mode, (8, 8), stored).save(tmp_path / name, icc_profile=icc, quality=100, keep_rgb=True)
    (sample,) = find_images(tmp_path, "a ball")
    np.testing.assert_allclose(read_image(8, View(sample)).pixels[4, 4], shown, atol=2)
    assert capsys.readouterr().out == ""


def hlg_avif(path):
    halves().save(path, quality=100, subsampling="4:4:4")
    path.write_bytes(path.read_bytes().replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0\x12"))


NOTICED = {
    "damaged-profile.png": lambda path: halves().save(path, icc_profile=DISPLAY_P3[:150]),
    "grey-profile.png": lambda path: halves().save(path, icc_profile=LINEAR_GREY),
    "damaged-exif.png": lambda path: halves().save(path, exif=b"not EXIF"),
    "linear.png": with_chunk(b"gAMA", struct.pack(">I", 100000)),
    "hlg.png": with_chunk(b"cICP", bytes([9, 18, 0, 1])),
    "hlg.avif": hlg_avif,
}


@pytest.mark.parametrize("name", NOTICED)
def test_what_cannot_be_honoured_gets_one_notice_that_names_the_file(name, tmp_path, capsys):
    NOTICED[name](tmp_path / name)
    (sample,) = find_images(tmp_path, "a ball")
    np.testing.assert_allclose(read_image(16, View(sample, crop=(0, 0))).pixels[8, 8], ORANGE, atol=2)
    assert capsys.readouterr().out.count(str(tmp_path / name)) == 1


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_sixteen_bits_are_scaled_not_clipped(name, tmp_path):
    Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)).save(tmp_path / name)
    assert np.asarray(open_image(tmp_path / name)).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_strays_are_skipped_and_captions_are_found(tmp_path, capsys):
    for name in "ab\xe7d":
        halves().save(tmp_path / f"{name}.png")
    for name in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "scan.pdf"):
        (tmp_path / name).write_bytes(b"\xff\x00")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / "old.png").mkdir()
    (tmp_path / "a.TXT").write_bytes("\ufeffun café;\r\n\r\nnoir\r\n".encode())
    (tmp_path / "b.txt").write_bytes(b"\r\n")
    (tmp_path / "c\u0327.png.txt").write_text("a cube")
    assert [sample.caption for sample in find_images(tmp_path, "a ball")] == [
        "un café; noir",
        "a ball",
        "a ball",
        "a cube",
    ]
    assert "Thumbs.db, notes.txt, old.png, scan.pdf" in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.timeout(30, func_only=True)
def test_a_pipe_is_skipped_and_a_broken_link_is_named(tmp_path, capsys):
    halves().save(tmp_path / "a.png")
    for name in ("a.txt", "x.png"):
        os.mkfifo(tmp_path / name)
    assert find_images(tmp_path, "a ball") == [Sample(tmp_path / "a.png", "a ball")]
    assert capsys.readouterr().out == f"Skipping in {tmp_path}: a.txt, x.png\n"
    (tmp_path / "b.png").symlink_to("lost.png")
    with pytest.raises(InputError, match="b.png is not a readable image"):
        find_images(tmp_path, "a ball")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_a_name_that_is_not_utf8_trains(train, tmp_path):
    halves().save(path := tmp_path / os.fsdecode(b"caf\xe9.png"))
    path.with_suffix(".txt").write_text("a cup")
    run = train("sd", rank=2, instance_data_dir=tmp_path, cache_latents=True, checkpointing_steps=2)
    assert [batch.samples for batch in run.batches] == [[Sample(path, "a cup")]] * 2


@pytest.mark.parametrize(("cache_latents", "seed"), [(False, "7 0 0 café.png"), (True, "7 café.png")])
def test_a_name_gives_the_crop_that_stored_checkpoints_were_trained_on(cache_latents, seed, flags):
    args = parse_flags(flags("sd", seed=7, cache_latents=cache_latents or None))
    (view,), dice = next(Order([[Sample(Path("café.png"), "")]], args, 0, 1).after(0)), random.Random(seed)
    assert view.crop == (dice.random(), dice.random())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jpg", b"", "b.jpg is not a readable image"),
        ("b.png", None, "b.png is not a readable image"),
        ("b.HEIC", b"\0\0\0\x18ftypheic", "b.HEIC is a HEIC image"),
        ("a.txt", "café".encode("cp1252"), "a.txt is not UTF-8"),
        ("a.txt", "a ball".encode("utf-16"), "a.txt is not UTF-8"),
    ],
)
def test_a_bad_file_is_named_before_the_model_is_looked_at(name, content, message, train, tmp_path):
    halves().save(tmp_path / "a.png")
    (tmp_path / name).write_bytes((tmp_path / "a.png").read_bytes()[:60] if content is None else content)
    with pytest.raises(InputError, match=message):
        train("sd", instance_data_dir=tmp_path, pretrained_model_name_or_path=tmp_path)


def test_an_empty_or_missing_folder_is_named(train, tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        train("sd", instance_data_dir=tmp_path)
    with pytest.raises(InputError, match="dog is not a folder"):
        train("sd", instance_data_dir=tmp_path / "dog")


@pytest.mark.parametrize(("flip", "across", "colour"), [(False, 0, ORANGE), (False, 1, WHITE), (True, 1, ORANGE)])
def test_geometry_describes_the_crop(flip, across, colour, tmp_path):
    picture = fit(halves(), 8, 8, View(Sample(tmp_path, ""), flip, (0.7, across)))
    assert picture.pixels.shape == (8, 8, 3) and tuple(picture.pixels[4, 4]) == colour
    assert picture.geometry == (16, 32, 0, 8 * across)


@pytest.mark.parametrize("size", [(1, 1000), (1000, 1), (40, 30)])
@pytest.mark.parametrize(("flip", "crop"), [(False, 0.3), (True, 0.3), (False, 1), (True, 0)])
def test_a_thin_image_is_cropped_before_it_is_scaled(size, flip, crop, tmp_path, monkeypatch):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    height, width = (round(16 * side / min(size)) for side in size)
    whole = np.array(image.resize((width, height), Image.Resampling.LANCZOS))[:, :: -1 if flip else 1]
    view = View(Sample(tmp_path, ""), flip, (crop, crop))
    _, pixels, (_, _, top, left) = fit(image, 16, 16, view)
    assert (top, left) == (round(crop * (height - 16)), round(crop * (width - 16)))
    np.testing.assert_allclose(pixels.astype(int), whole[top : top + 16, left : left + 16], atol=min(size) == 1)

    resize = Image.Image.resize

    def small_resize(self, size, *rest):
        assert size[0] * size[1] < 2 * 512**2
        return resize(self, size, *rest)

    monkeypatch.setattr(Image.Image, "resize", small_resize)
    assert fit(image, 512, 512, view).pixels.shape == (512, 512, 3)
