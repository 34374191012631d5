import datetime
import io
import json
import shutil
import subprocess
import sys
import tarfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.reader.formats.hub import HubDataset
from jobs.reader.settings import DataSettings
from jobs.reader.source import TableSource
from prompt_utils.errors import SettingsError
from tests.reader.inputs import BLUE, RED, colours, jsonl, pairs, png, prompts, rows_of, source_of, write


def seen(rows):
    return [(row.id, row.prompt, colours(row.images)) for row in rows]


def test_a_folder_of_text_files_has_a_prompt_in_each(tmp_path):
    files = {"007.txt": "a fox\n", "b/owl.v2.txt": "an owl\nat dusk", "c.txt": "猫".encode("utf-16")}
    for name, content in (files | {"README.txt": "Notes", ".hidden.txt": "x"}).items():
        write(tmp_path / name, content)
    assert pairs(tmp_path) == [("007", "a fox"), ("b/owl.v2", "an owl\nat dusk"), ("c", "猫")]


def test_text_files_of_many_lines_need_a_word_on_how_to_read_them(tmp_path):
    write(tmp_path / "a.txt", "one\ntwo\n")
    write(tmp_path / "b.txt", "three\nfour\n")
    with pytest.raises(SettingsError, match=r"data\.format=text"):
        source_of(tmp_path)
    assert prompts(tmp_path, format="text") == ["one", "two", "three", "four"]
    assert prompts(tmp_path / "*.txt", format="files") == ["one\ntwo", "three\nfour"]


def test_photos_share_one_prompt(tmp_path):
    write(tmp_path / "a.PNG", png(RED))
    write(tmp_path / "trip/b.png", png(BLUE))
    write(tmp_path / "._a.png", b"Finder's notes")
    (tmp_path / "trip/loop").symlink_to(tmp_path)
    assert seen(rows_of(tmp_path, "Say.", images=True)) == [
        ("a.PNG", "Say.", [RED]),
        ("trip/b.png", "Say.", [BLUE]),
    ]
    assert seen(rows_of(tmp_path / "a.PNG", "Say.", images=True)) == [("a.PNG", "Say.", [RED])]
    with pytest.raises(SettingsError, match="prompt="):
        source_of(tmp_path, images=True)
    with pytest.raises(SettingsError, match="would not look"):
        source_of(tmp_path, "Say.")


def test_photos_take_their_prompts_from_beside_them(tmp_path):
    write(tmp_path / "a.png", png(RED))
    write(tmp_path / "a.txt", "add a hat\n")
    assert seen(rows_of(tmp_path, images=True)) == [("a.png", "add a hat", [RED])]
    jsonl(tmp_path / "metadata.jsonl", {"file_name": "a.png", "text": "add a scarf"})
    assert seen(rows_of(tmp_path, images=True)) == [("0", "add a scarf", [RED])]


def test_webdataset_shards_are_read_end_to_end(tmp_path):
    shards = [
        {"x/01.png": png(RED), "x/01.txt": b"red", "x/01.json": b'{"n": 1}'},
        {"02.txt": b"both", "02.a.png": png(BLUE), "02.b.png": png(RED)},
    ]
    for number, members in enumerate(shards):
        with tarfile.open(tmp_path / f"{number}.tar", "w") as tar:
            for name, data in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    rows = rows_of(tmp_path, images=True)
    assert seen(rows) == [("x/01", "red", [RED]), ("02", "both", [BLUE, RED])]
    assert json.loads(rows[0].source)["n"] == 1


def test_splits_and_formats_are_not_mixed_unasked(tmp_path):
    for name in ("train-1", "train-0", "test-0", "contest"):
        jsonl(tmp_path / f"{name}.jsonl", name)
    with pytest.raises(SettingsError, match=r"data\.split: train, test"):
        source_of(tmp_path)
    assert prompts(tmp_path, split="test") == ["test-0"]
    write(tmp_path / "train.csv", "prompt\na\n")
    with pytest.raises(SettingsError, match="mixes formats"):
        source_of(tmp_path, split="train")
    assert prompts(tmp_path / "train-*") == ["train-0", "train-1"]


@pytest.mark.parametrize(
    ("name", "message"), [("gone.csv", "does not exist"), ("*.csv", "matches no"), ("", "holds no")]
)
def test_a_path_with_nothing_there_is_refused(tmp_path, name, message):
    with pytest.raises(SettingsError, match=message):
        source_of(tmp_path / name)


def test_the_digest_follows_prompts_and_names_but_not_places_or_pictures(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write(first / "a.png", png(RED))
    write(first / "a.txt", "a fox")
    shutil.copytree(first, second)
    write(second / "a.png", png(BLUE))
    for name in ("", "a.txt"):
        assert source_of(first / name).digest() == source_of(second / name).digest()
    write(second / "a.txt", "a box")
    for name in ("", "a.txt"):
        assert source_of(first / name).digest() != source_of(second / name).digest()
    before = source_of(first).digest()
    write(first / "b.png", png(RED))
    assert source_of(first).digest() != before


def test_parquet_values_become_json(tmp_path):
    columns = {
        "id": [7],
        "prompt": ["NA"],
        "day": [datetime.date(2024, 1, 1)],
        "image": [png(RED)],
        "x": [float("nan")],
    }
    pq.write_table(pa.table(columns), tmp_path / "p.parquet")
    (row,) = rows_of(tmp_path / "p.parquet", images=True)
    assert seen([row]) == [("7", "NA", [RED])]
    assert json.loads(row.source) == {"id": 7, "prompt": "NA", "day": "2024-01-01", "image": None, "x": None}


@pytest.fixture
def pictured():
    images = [{"bytes": png(colour), "path": None} for colour in (RED, BLUE)]
    table = {"id": ["007", "8"], "question": ["NA", "Why?"], "image": images}
    return datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())


PICTURED = [("007", "NA", [RED]), ("8", "Why?", [BLUE])]


def test_a_saved_dataset_is_read_by_split(tmp_path, pictured):
    datasets.DatasetDict(easy=pictured, hard=pictured.select([1])).save_to_disk(tmp_path)
    with pytest.raises(SettingsError, match=r"data\.split: easy, hard"):
        source_of(tmp_path)
    assert seen(rows_of(tmp_path, images=True, split="easy")) == PICTURED
    assert seen(rows_of(tmp_path / "hard", images=True)) == PICTURED[1:]


def test_the_hub_route_reads_a_dataset_repository(tmp_path, pictured, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split in ("train", "test"):
        pictured.to_parquet(tmp_path / f"repo/data/{split}-00000-of-00001.parquet")

    def source(split):
        data = DataSettings(path=str(tmp_path / "repo"), split=split)
        return TableSource(HubDataset(data), data, None, True)

    with pytest.raises(SettingsError, match=r"data\.split: train, test"):
        source(None)
    assert seen(source("test").read([range(9)])) == PICTURED
    assert seen(source("test[1:]").read([range(9)])) == PICTURED[1:]
    assert seen(rows_of(tmp_path / "repo", images=True, split="test")) == PICTURED
    assert pairs(tmp_path / "repo", split="test") == [("007", "NA"), ("8", "Why?")]


def test_reading_imports_only_what_the_format_needs(tmp_path):
    script = f"""
import sys
from tests.reader.inputs import rows_of
rows_of({str(jsonl(tmp_path / "train.jsonl", {"prompt": "a"}))!r})
assert not {{"pyarrow", "openpyxl", "datasets", "pandas"}} & set(sys.modules)

from jobs.reader.formats.hub import DataSettings, HubDataset, datasets
datasets.config.HF_DATASETS_CACHE = {str(tmp_path / ".cache")!r}
assert len(list(HubDataset(DataSettings(path={str(tmp_path)!r})).records())) == 1
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
