"""--dataset_name, on local folders."""

import json
import shutil
import zipfile

import pytest
import torch

from examples.cogvideox_lora import train as cogvideox_lora
from examples.cogvideox_lora.captions import read_dataset
from examples.common.dataset import Archives
from examples.common.tiny import COLOURS
from examples.dreambooth.flags import parse_flags
from examples.dreambooth.images import find_dataset_images

pytestmark = pytest.mark.usefixtures("datasets")


@pytest.fixture
def described(data, tmp_path):
    """Images with their .txt captions, and the same captions in a table."""
    folder = shutil.copytree(data / "images", tmp_path / "described")
    rows = [{"file_name": f"{colour}.png", "prompt": f"a {colour} ball"} for colour in sorted(COLOURS)]
    for row in rows:
        (folder / row["file_name"]).with_suffix(".txt").write_text(row["prompt"])
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_a_data_set_trains_as_its_folder_does_and_wins_over_another(described, train, tmp_path, capsys):
    expected = train("sd", rank=2, instance_data_dir=described).weights
    columns = {"image_column": "image", "caption_column": "prompt", "cache_dir": tmp_path / "cache"}
    run = train("sd", rank=2, dataset_name=described, instance_data_dir=tmp_path / "absent", **columns)
    torch.testing.assert_close(run.weights, expected)
    assert "--instance_data_dir is ignored with --dataset_name" in capsys.readouterr().out
    assert list((tmp_path / "cache").rglob("*.arrow"))


def test_which_captions_are_used(described, data, flags, capsys):
    def captions(**changes):
        return {sample.caption for sample in find_dataset_images(parse_flags(flags("sd", **changes)))}

    assert captions(dataset_name=described, instance_prompt=None) == {f"a {colour} ball" for colour in COLOURS}
    assert captions(dataset_name=data / "images") == captions(dataset_name=described) == {"a sks ball"}
    assert capsys.readouterr().out.count("pass --caption_column=prompt") == 1


def test_embedded_images_are_unpacked_for_the_run_alone(datasets, data, train, tmp_path):
    import pyarrow.parquet

    files = [{"bytes": (data / "images" / f"{colour}.png").read_bytes(), "path": "same.png"} for colour in COLOURS[:2]]
    schema = datasets.Features(photo=datasets.Image(), words=datasets.Value("string")).arrow_schema
    rows = pyarrow.table({"photo": files, "words": ["a red ball", None]}, schema=schema)
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(rows, tmp_path / "set" / "train.parquet")
    columns = {"image_column": "photo", "caption_column": "words"}
    run = train("sd", rank=2, dataset_name=tmp_path / "set", instance_data_dir=None, center_crop=True, **columns)
    assert {batch.samples[0].caption for batch in run.batches} == {"a red ball", "a sks ball"}
    assert not torch.equal(*(batch.moments for batch in run.batches))
    assert [path.name for path in run.output.iterdir()] == ["pytorch_lora_weights.safetensors"]


def zipped(source, folder, beside=(), name="train.zip"):
    """A folder with an archive of the source's files, but for those that lie beside it."""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / name, "w") as archive:
        for path in sorted(source.iterdir()):
            if path.name in beside:
                shutil.copy(path, folder)
            elif path.suffix != ".txt":
                archive.write(path, path.name)
    return folder


def test_a_zipped_data_set_trains_as_its_folder_does(described, train, tmp_path):
    expected = train("sd", rank=2, instance_data_dir=described).weights
    for beside in ([], ["metadata.jsonl"]):
        folder = zipped(described, tmp_path / f"my set {len(beside)}", beside)
        run = train("sd", rank=2, dataset_name=folder, caption_column="prompt")
        torch.testing.assert_close(run.weights, expected)
        assert [path.name for path in run.output.iterdir()] == ["pytorch_lora_weights.safetensors"]


@pytest.mark.parametrize("beside", [[], ["metadata.csv"]])
def test_clips_can_be_zipped(beside, data, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(data / "videos", tmp_path / "source")
    (source / "metadata.csv").write_text("file_name,text\nred.mp4,a red ball\n")
    zipped(source, tmp_path / "set", beside)
    ((path, caption),) = read_dataset(
        cogvideox_lora.parse_flags(flags("2b", dataset_name="set", instance_data_root=None))
    )
    assert (path.name, path.read_bytes(), caption) == ("red.mp4", (source / "red.mp4").read_bytes(), "a red ball")


def test_a_data_set_with_no_folder_has_its_archives_in_the_cache(described, tmp_path):
    archive = zipped(described, tmp_path / "cache") / "train.zip"
    archives = Archives(tmp_path / "test-org" / "set", tmp_path / "scratch")
    assert archives.locate(f"zip://red.png::{archive}").read_bytes() == (described / "red.png").read_bytes()
    assert archives.locate(f"zip://lost.png::{archive}") is None


def test_an_archive_that_is_ambiguous_or_damaged_is_named(described, refusal, tmp_path):
    folder = zipped(described, tmp_path / "set", ["metadata.jsonl"])
    shutil.copy(train := folder / "train.zip", test := folder / "test.zip")
    assert f"'blue.png' is in {test} and in {train}" in refusal("sd", dataset_name=folder)
    test.write_bytes(train.read_bytes()[:500])
    assert f"Cannot unpack {test}" in refusal("sd", dataset_name=folder)
    test.write_bytes(b"")
    assert f"{test} is not a zip archive" in refusal("sd", dataset_name=folder)


@pytest.mark.parametrize("url", ["{hub}/red.png", "zip://red.png::{hub}/train.zip", "zip://red.png::{other}/train.zip"])
def test_other_urls_are_refused(url, hub, described, refusal, tmp_path, monkeypatch):
    url = url.format(hub=hub.url, other=zipped(described, tmp_path / "other"))
    folder = zipped(described, tmp_path / "set")
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": url}))
    requests = []
    monkeypatch.setattr(hub, "verify_request", lambda *request: requests.append(request))
    assert f"row 1, column file_name: {url!r} is not a file" in refusal("sd", dataset_name=folder)
    assert not requests


@pytest.mark.parametrize(
    ("table", "header", "beside", "columns"),
    [
        ("metadata.csv", "words,clip", False, {"caption_column": "words", "video_column": "clip"}),
        ("metadata.csv", "text,video", True, {}),
        ("metadata.csv", "text,file_name", True, {"video_column": "video"}),
        ("train.csv", "Caption,Video", False, {}),
    ],
)
def test_videos_lie_beside_the_table_or_in_the_data_root(table, header, beside, columns, data, flags, tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / table).write_text(f'{header}\n"a ball, red","""red.mp4"""\n')
    if beside:
        shutil.copy(data / "videos" / "red.mp4", folder)
    root = None if beside else data / "videos"
    args = cogvideox_lora.parse_flags(flags("2b", dataset_name=folder, instance_data_root=root, **columns))
    assert read_dataset(args) == [((root or folder) / "red.mp4", "a ball, red")]


def test_a_table_from_a_spreadsheet(data, flags, refusal, tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "metadata.csv").write_text("\ufefftext;video\r\n;\r\nun café, noir;red.mp4\r\n;\r\n", "utf-8", newline="")
    args = cogvideox_lora.parse_flags(flags("2b", dataset_name=folder))
    assert read_dataset(args) == [(data / "videos" / "red.mp4", "un café, noir")]
    (folder / "metadata.csv").write_text("text,video\na ball, red,red.mp4\n")
    assert "has more cells than columns" in refusal("2b", dataset_name=folder)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({}, {"caption_column": "words"}, "no column words. Pass --caption_column with one of ['file_name', 'prompt']"),
        ({}, {"image_column": "photo"}, "no column photo. Pass --image_column"),
        ({}, {"dataset_config_name": "large"}, "Cannot load --dataset_name"),
        ({"file_name": "lost.png"}, {}, "row 6, column file_name: 'lost.png' is not a file"),
        ({"file_name": "red.txt"}, {}, "red.txt is not a readable image"),
        ({"prompt": " "}, {"instance_prompt": None}, "row 6 has no caption"),
    ],
)
def test_a_bad_data_set_is_named(row, options, message, described, refusal):
    with (described / "metadata.jsonl").open("a") as table:
        table.write("\n" + json.dumps({"file_name": "red.png", "prompt": "a ball"} | row))
    assert message in refusal("sd", dataset_name=described, **options)
