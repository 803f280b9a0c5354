"""Video files and their captions as people really have them."""

import io
import shutil
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc
from PIL import Image, ImageOps

from examples.cogvideox_lora.captions import read_captions
from examples.cogvideox_lora.train import parse_flags
from examples.cogvideox_lora.videos import ClipReader, write_video
from examples.common.messages import InputError
from examples.common.samples import Sample, View

CAPTIONS = ['un café; "noir", fort', "a ball"]
LISTS = {"prompts.txt": "\n".join(CAPTIONS), "videos.txt": "clips/a.mp4\nclips/b.mp4"}
QUOTED = '"un café; ""noir"", fort"'


@pytest.fixture
def folder_with(tmp_path):
    def write(files):
        (tmp_path / "clips").mkdir()
        for name, text in {"clips/a.mp4": "", "clips/b.mp4": "", **files}.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        (LISTS, (None, None)),
        ({name: "\ufeff" + text.replace("\n", " \r\n\r\n") + "\r\n" for name, text in LISTS.items()}, (None, None)),
        ({"p.txt": LISTS["prompts.txt"], "v.txt": 'clips\\a.mp4\r"clips\\b.mp4"'}, ("p.txt", "v.txt")),
        ({"metadata.csv": f"video,text\nclips/a.mp4,{QUOTED}\nclips/b.mp4,a ball"}, (None, None)),
        (
            {"metadata.csv": f'\ufeffsep=;\r\nCaption;Video;\r\n{QUOTED};clips/a.mp4;\r\n;;\r\n"a\nball";clips/b.mp4'},
            (None, None),
        ),
        (
            {"metadata.csv": f"My clips\n\nfichier\tlégende\nclips/a.mp4\t{QUOTED}\nclips/b.mp4\ta ball"},
            ("légende", "fichier"),
        ),
    ],
)
def test_caption_files_give_the_same_result_however_they_were_saved(files, columns, folder_with):
    root = folder_with(files)
    assert read_captions(root, *columns) == [(root / "clips/a.mp4", CAPTIONS[0]), (root / "clips/b.mp4", CAPTIONS[1])]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither .*prompts.txt nor .*metadata.csv"),
        ({"prompts.txt": "a"}, "Cannot read .*videos.txt"),
        (LISTS | {"prompts.txt": "a ball"}, "prompts.txt has 1 captions, but .*videos.txt lists 2"),
        (LISTS | {"videos.txt": "clips/a.mp4\n\nc.mp4"}, "videos.txt, line 3: 'c.mp4' is not a file"),
        (LISTS | {"prompts.txt": LISTS["prompts.txt"].encode("cp1252")}, "prompts.txt is not UTF-8"),
        ({"prompts.txt": "clips/a.mp4", "videos.txt": "a long caption " * 30}, "videos.txt, line 1: 'a long caption"),
        ({"metadata.csv": "video,text\n"}, "metadata.csv lists no videos"),
        ({"metadata.csv": "video,words\nclips/a.mp4,a"}, "metadata.csv has no header"),
        ({"metadata.csv": "video,text\nclips/a.mp4"}, "line 2: clips/a.mp4 has no caption"),
        ({"metadata.csv": "video,text\nclips/a.mp4,a ball, red"}, "line 2: too many cells"),
        ({"metadata.csv": "video,text,\nclips/a.mp4,a ball, red"}, "line 2: too many cells"),
        ({"metadata.csv": 'video,text\nclips/a.mp4,"a ball\nclips/b.mp4,a cube'}, "misplaced quotes"),
    ],
)
def test_a_bad_caption_file_is_named(files, message, folder_with):
    with pytest.raises(InputError, match=message):
        read_captions(folder_with(files), None, None)


@pytest.mark.parametrize(("on_disk", "listed"), [("\xe9.mp4", "e\u0301.mp4"), ("e\u0301.mp4", "\xe9.mp4")])
def test_accents_in_names_match_however_they_are_composed(on_disk, listed, folder_with):
    root = folder_with({on_disk: "", "videos.txt": listed, "prompts.txt": "a ball"})
    assert read_captions(root, None, None)[0][0].samefile(root / on_disk)


def numbered(path, frames, fps):
    """A clip whose brightness tells each frame's number."""
    write_video(path, [Image.new("RGB", (48, 32), (8 * number,) * 3) for number in range(frames)], fps)
    return path


def numbers_of(pixels):
    return (pixels.mean((1, 2, 3)) / 8).round().tolist()


@pytest.fixture
def read(flags):
    def pixels(path, flip=False, **changes):
        return ClipReader([path], parse_flags(flags("5b", **changes)))(View(Sample(path, ""), flip)).pixels

    return pixels


@pytest.mark.parametrize(
    ("frames", "fps", "options", "expected"),
    [
        (30, 8, {}, range(9)),
        (25, 24, {}, range(0, 25, 3)),
        (31, 30, {}, [0, 4, 7, 11, 15, 19, 22, 26, 30]),
        (30, 8, {"fps": 4, "skip_frames_start": 5}, range(5, 22, 2)),
        (30, 8, {"max_num_frames": 49}, range(25)),
        (30, 8, {"max_num_frames": 49, "skip_frames_end": 6}, range(17)),
        (4, 2, {"fps": 6}, [0, 0, 1, 1, 1, 2, 2, 2, 3]),
    ],
)
def test_frames_are_chosen_by_time(frames, fps, options, expected, read, tmp_path):
    pixels = read(numbered(tmp_path / "take:1 é.MP4", frames, fps), **options)
    assert numbers_of(pixels) == list(expected)


def recording(numbers, stamps, format="mpegts", codec="libx264", **options):
    """The bytes of a numbered clip, with these timestamps in eighths of a second."""
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, 8, options, width=48, height=32)
        for number, stamp in zip(numbers, stamps, strict=False):
            frame = av.VideoFrame.from_image(Image.new("RGB", (48, 32), (8 * number,) * 3))
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 28800, 100), (9000, 0, 5), (0, 10, 20)])
@pytest.mark.parametrize(("format", "codec"), [("mpegts", "libx264"), ("mpeg", "mpeg2video"), ("h264", "libx264")])
def test_appended_recordings_play_one_after_another(starts, format, codec, read, tmp_path, capsys):
    parts = zip((range(11), range(11, 22), range(22, 32)), starts, strict=True)
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(recording(numbers, range(start, start + 11), format, codec) for numbers, start in parts))
    assert numbers_of(read(path, max_num_frames=17)) == list(range(17))
    assert numbers_of(read(path, fps=4, skip_frames_start=13)) == list(range(13, 30, 2))
    assert capsys.readouterr().out == ""


def test_frames_that_are_stored_out_of_order_keep_their_speed(read, tmp_path):
    b_frames = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
    (path := tmp_path / "old.avi").write_bytes(recording(range(32), range(32), "avi", **b_frames))
    with av.open(path) as container:
        stamps = [frame.pts for frame in container.decode(video=0)]
    assert stamps != sorted(stamps)
    assert numbers_of(read(path, max_num_frames=25)) == list(range(25))
    assert numbers_of(read(path, skip_frames_start=23)) == list(range(23, 32))


@pytest.mark.parametrize(("format", "pause"), [("mpegts", 5), ("matroska", 5), ("matroska", 101)])
def test_a_pause_in_a_recording_is_kept(format, pause, read, tmp_path):
    (path := tmp_path / "screen").write_bytes(recording(range(12), [0, *range(pause, pause + 11)], format))
    assert numbers_of(read(path)) == ([0, 0, 0, 1, 1, 1, 2, 3, 4] if pause == 5 else [0] * 9)


def still_clip(path, frame, display=None, title=None, codec="libx264", **tags):
    """Nine times the frame. `display` is a rotation and two mirrors, and `tags` are the encoder's."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 8, width=frame.width, height=frame.height)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if display:
            stream.set_display_rotation(*display)
        if title:
            container.metadata["title"] = stream.metadata["handler_name"] = title
        for frame.pts in range(9):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def white_corner(width=64):
    image = Image.new("RGB", (width, 32))
    image.paste("white", (0, 0, 16, 16))
    return image


def assert_shows(pixels, image):
    assert np.array_equal(pixels[0] > 128, np.array(image) > 128)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [None, ImageOps.mirror, ImageOps.flip])
def test_the_display_matrix_turns_and_mirrors(degrees, mirror, read, tmp_path):
    shown = white_corner(48)
    stored = av.VideoFrame.from_image((mirror(shown) if mirror else shown).rotate(-degrees, expand=True))
    path = still_clip(tmp_path / "phone.mp4", stored, (degrees, mirror is ImageOps.mirror, mirror is ImageOps.flip))
    assert_shows(read(path), shown)


@pytest.mark.parametrize(("name", "degrees"), [("wide.mp4", 0), ("wide.mkv", 0), ("turned.mp4", 90)])
def test_oblong_pixels_are_made_square(name, degrees, read, tmp_path):
    shown = Image.new("RGB", (48, 48))
    shown.paste("white", (0, 0, 24, 24))
    stored = av.VideoFrame.from_image(shown.rotate(-degrees).resize((32, 48), Image.Resampling.NEAREST))
    path = still_clip(tmp_path / name, stored, degrees and (degrees,), sample_aspect_ratio=Fraction(3, 2))
    assert_shows(read(path), shown.crop((0, 8, 48, 40)))
    assert_shows(read(path, height=48), shown)


def test_a_title_in_another_encoding_is_no_matter(read, tmp_path):
    path = still_clip(tmp_path / "old.mp4", av.VideoFrame.from_image(white_corner(48)), title="cafe")
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert b"caf\xe9" in path.read_bytes()
    assert_shows(read(path), white_corner(48))


GREEN = (40, 180, 60)


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((1280, 720), Colorspace.ITU709, {}),
        ((720, 1280), Colorspace.ITU709, {}),
        ((1280, 536), Colorspace.ITU709, {}),
        ((720, 576), Colorspace.ITU601, {}),
        ((1280, 720), Colorspace.ITU601, {"colorspace": 6}),
        ((48, 32), Colorspace.ITU709, {"colorspace": 1}),
    ],
)
def test_a_clip_with_no_colour_tags_is_bt709_if_it_is_hd(size, matrix, tags, read, tmp_path):
    coded = av.VideoFrame.from_image(Image.new("RGB", size, GREEN)).reformat(format="yuv420p", dst_colorspace=matrix)
    frame = av.VideoFrame.from_ndarray(coded.to_ndarray(), format="yuv420p")
    path = still_clip(tmp_path / "clip.mp4", frame, options={"preset": "ultrafast"}, **tags)
    np.testing.assert_allclose(read(path, max_num_frames=1)[0, 16, 24], GREEN, atol=3)


def test_an_hd_validation_clip_keeps_its_colours(read, tmp_path):
    write_video(path := tmp_path / "0.mp4", [Image.new("RGB", (1360, 768), GREEN)], 8)
    np.testing.assert_allclose(read(path, max_num_frames=1)[0, 16, 24], GREEN, atol=3)


@pytest.mark.parametrize(
    ("name", "codec", "tags"),
    [
        ("prores.mov", "prores_ks", {"pix_fmt": "yuva444p10le"}),
        ("animation.mov", "qtrle", {"pix_fmt": "argb"}),
        ("png.mov", "png", {"pix_fmt": "rgba"}),
        ("vp8.webm", "libvpx", {"pix_fmt": "yuva420p", "options": {"auto-alt-ref": "0"}}),
        ("vp9.webm", "libvpx-vp9", {"pix_fmt": "yuva420p"}),
    ],
)
def test_what_is_keyed_out_is_white(name, codec, tags, read, tmp_path):
    stripes = np.array([(200, 40, 40, 255), (0, 0, 255, 128), (0, 255, 0, 0)], np.uint8)
    frame = av.VideoFrame.from_ndarray(np.tile(stripes.repeat(16, 0), (32, 1, 1)), format="rgba")
    pixels = read(still_clip(tmp_path / name, frame, codec=codec, **tags))
    np.testing.assert_allclose(pixels[:, 16, 8::16], [[(200, 40, 40), (127, 127, 255), (255, 255, 255)]] * 9, atol=3)


def test_a_transparent_colour_of_a_palette_is_white(read, tmp_path):
    image = Image.new("P", (48, 32))
    image.putpalette(GREEN)
    image.save(path := tmp_path / "still.png", transparency=0)
    assert (read(path, max_num_frames=1) == 255).all()


def hlg_stripes(colours):
    """Linear BT.709 colours as BT.2100 codes them, with white at 203 of 1,000 nits."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    luma = np.array([0.2627, 0.6780, 0.0593])
    light = 0.203 * np.array(colours) @ to_bt2020.T
    scene = light * (light @ luma)[:, None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    y = signal @ luma
    planes = [64 + 876 * y, 512 + 896 * (signal[:, 2] - y) / 1.8814, 512 + 896 * (signal[:, 0] - y) / 1.4746]
    frame = av.VideoFrame(16 * len(colours), 32, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        row = np.resize(values.round().astype("<u2").repeat(16), plane.line_size // 2)
        plane.update(row.tobytes() * 32)
    return frame


def test_hlg_in_bt2020_is_converted(read, tmp_path, capsys):
    tags = {"colorspace": 9, "color_primaries": ColorPrimaries.BT2020, "color_trc": ColorTrc.ARIB_STD_B67}
    frame = hlg_stripes([(1, 0, 0), (1, 1, 1), (0.5, 0.25, 0.15)])
    path = still_clip(tmp_path / "hdr.mkv", frame, codec="ffv1", pix_fmt="yuv444p10le", **tags)
    red, white, skin = read(path)[0, 16, 8::16]
    np.testing.assert_allclose([white, skin], 255 * np.array([(1, 1, 1), (0.5, 0.25, 0.15)]) ** (1 / 2.4), atol=4)
    # FFmpeg's table is coarse at the gamut's edge, where 2% of the light is 50 of 255.
    np.testing.assert_allclose((red / 255) ** 2.4, (1, 0, 0), atol=0.02)
    assert capsys.readouterr().out.count("hdr.mkv is HDR") == 1


def test_display_p3_is_converted(read, tmp_path):
    tags = {"color_primaries": ColorPrimaries.SMPTE432, "color_trc": ColorTrc.IEC61966_2_1}
    frame = av.VideoFrame.from_image(Image.new("RGB", (48, 32), (211, 55, 44)))
    path = still_clip(tmp_path / "p3.mkv", frame, codec="ffv1", pix_fmt="bgr0", **tags)
    np.testing.assert_allclose(read(path)[0, 16, 24], (230, 30, 30), atol=4)


@pytest.mark.parametrize(
    ("tags", "notice"),
    [
        ({"color_trc": ColorTrc.LOG}, "has colours that PyAV cannot convert"),
        ({"colorspace": 14}, "has colours that PyAV cannot convert"),  # ICtCp
        ({"options": {"x264-params": "interlaced=1"}}, "is interlaced"),
    ],
)
def test_what_cannot_be_honoured_gets_one_notice_that_names_the_clip(tags, notice, read, tmp_path, capsys):
    path = still_clip(tmp_path / "odd.mp4", av.VideoFrame.from_image(white_corner(48)), **tags)
    assert_shows(read(path), white_corner(48))
    assert capsys.readouterr().out.count(f"{path} {notice}") == 1


def test_rotation_flip_and_reshape(read, tmp_path):
    stored = av.VideoFrame.from_image(white_corner().transpose(Image.Transpose.ROTATE_90))
    path = still_clip(tmp_path / "phone.mp4", stored, (-90,))

    def white(**options):
        rows, columns = np.nonzero(read(path, **options)[0, :, :, 0] > 128)
        return rows.min(), rows.max() + 1, columns.min(), columns.max() + 1

    assert white() == (0, 16, 0, 8)
    assert white(flip=True) == (0, 16, 40, 48)
    assert white(video_reshape_mode="none") == (0, 16, 0, 12)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "red.mp4 is not a readable video"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "red.mp4 is not a readable video"),
        (lambda path: numbered(path, 8, 8), "red.mp4 is too short: it gives 8 frames"),
    ],
)
def test_a_bad_video_is_named_before_the_model_is_looked_at(spoil, message, train, data, tmp_path):
    spoil(shutil.copytree(data / "videos", tmp_path / "videos") / "red.mp4")
    with pytest.raises(InputError, match=message):
        train("5b", instance_data_root=tmp_path / "videos", pretrained_model_name_or_path=tmp_path)


def test_damage_that_the_decoder_conceals_is_named(read, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8)
    with av.open(str(path := tmp_path / "cut.avi"), "w") as container:
        stream = container.add_stream("mpeg4", 8, width=64, height=64)
        for frame in [*map(av.VideoFrame.from_ndarray, noise), None]:
            container.mux(stream.encode(frame))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="cut.avi is damaged at frame 8"):
        read(path)


def test_clips_of_different_lengths_share_a_batch(train, data, tmp_path):
    numbered(shutil.copytree(data / "videos", tmp_path / "videos") / "red.mp4", 12, 8)
    options = {"instance_data_root": tmp_path / "videos", "train_batch_size": 5, "max_train_steps": 1}
    cut, short = (train("5b", max_num_frames=frames, **options).batches[0].moments for frames in (17, 9))
    torch.testing.assert_close(cut, short)


def test_decoded_clips_are_not_kept(train, tmp_path, monkeypatch):
    for number in range(8):
        numbered(tmp_path / f"{number}.mp4", 9, 8)
    (tmp_path / "metadata.csv").write_text("video,text\n" + "".join(f"{number}.mp4,a\n" for number in range(8)))
    decode, held = ClipReader.__call__, []

    def watched_decode(self, view):
        if not held:
            tracemalloc.start()
        held.append(tracemalloc.get_traced_memory()[0])
        if len(held) == 8:
            tracemalloc.stop()
        return decode(self, view)

    monkeypatch.setattr(ClipReader, "__call__", watched_decode)
    train("5b", instance_data_root=tmp_path, height=96, width=96, max_train_steps=1, train_batch_size=8)
    assert held[-1] - held[2] < 9 * 96 * 96 * 3
