"""Video files and their captions as people really have them."""

import shutil
import tracemalloc

import av
import numpy as np
import pytest
import torch
from PIL import Image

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
    assert (pixels.mean((1, 2, 3)) / 8).round().tolist() == list(expected)


def test_rotation_flip_and_reshape(read, tmp_path):
    upright = Image.new("RGB", (64, 32))
    upright.paste("white", (0, 0, 16, 16))
    with av.open(str(path := tmp_path / "phone.mp4"), "w") as container:
        stream = container.add_stream("libx264", 8, width=32, height=64)
        stream.set_display_rotation(-90)
        for _ in range(9):
            container.mux(stream.encode(av.VideoFrame.from_image(upright.transpose(Image.Transpose.ROTATE_90))))
        container.mux(stream.encode())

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
