"""Image folders as people really have them."""

import numpy as np
import pytest
from PIL import Image

from examples.common.messages import InputError
from examples.common.samples import Sample, View, fit
from examples.dreambooth.images import find_images, open_image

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


WRITERS = {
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
def test_an_image_is_read_as_a_viewer_shows_it(name, tmp_path):
    WRITERS[name](tmp_path / name)
    (sample,) = find_images(tmp_path, "a ball")
    np.testing.assert_allclose(np.asarray(open_image(sample.path), float), np.asarray(halves()), atol=2)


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
