import datetime
import json
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.reader.rows import InputChanged
from prompt_utils.errors import SettingsError
from tests.reader.inputs import (
    BLUE,
    RED,
    indexed,
    jsonl,
    pairs,
    png,
    prompts,
    rows_of,
    seen,
    source_of,
    write,
)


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


def test_a_listing_keeps_its_order_as_it_grows(tmp_path):
    write(tmp_path / "m.png", png(RED))
    _, (before,) = indexed(source_of(tmp_path, "Say.", images=True))
    write(tmp_path / "a.png", png(BLUE))
    source = source_of(tmp_path, "Say.", images=True)
    assert source.files[0].stamp != before.stamp
    rows = list(source.read(source.index(source.files[0], before), range(2), 0))
    assert [(row.id, row.file) for row in rows] == [("m.png", "m.png"), ("a.png", "a.png")]


def test_a_listing_notices_an_edited_caption(tmp_path):
    write(tmp_path / "a.png", png(RED))
    write(tmp_path / "a.txt", "a fox")
    source, (index,) = indexed(source_of(tmp_path, images=True))
    write(tmp_path / "a.txt", "a bigger fox")
    with pytest.raises(InputChanged, match=r"a\.txt"):
        next(source.read(index, range(1), 0))
    assert source_of(tmp_path, images=True).files[0].stamp != index.stamp


def test_files_that_are_not_read_are_listed(tmp_path):
    for name in ("a.png", "b.png"):
        write(tmp_path / "photos" / name, png(RED))
    for name in ("README.md", "labels.csv", "clip.mp4", ".hidden", "out/run.json", "out/data/x.png"):
        write(tmp_path / "photos" / name, "x")
    assert source_of(tmp_path / "photos", "Say.", True).passed_over == ["README.md", "clip.mp4", "labels.csv"]
    jsonl(tmp_path / "set/p.jsonl", {"prompt": "a", "image": "a.png"})
    write(tmp_path / "set/a.png", png(RED))
    write(tmp_path / "set/config.yaml", "seed: 1")
    assert source_of(tmp_path / "set").passed_over == ["a.png", "config.yaml"]
    assert source_of(tmp_path / "set", images=True).passed_over == ["config.yaml"]


def test_img2datasets_folders_of_files_are_not_asked_about(tmp_path):
    for name, content in {
        "0/1.png": png(RED),
        "0/1.txt": "red",
        "0.parquet": "x",
        "0_stats.json": "{}",
    }.items():
        write(tmp_path / name, content)
    assert seen(rows_of(tmp_path, images=True)) == [("0/1.png", "red", [RED])]


def test_one_metadata_file_serves_every_split(tmp_path):
    names = ["train/w.png", "test/x.png", "./test/y.png", "train/y.png", "test/z.png"]
    for name in names:
        write(tmp_path / name, png(RED if "test" in name else BLUE))
    jsonl(tmp_path / "metadata.jsonl", *({"file_name": name, "text": name[-5]} for name in names))
    assert seen(rows_of(tmp_path, images=True, split="test")) == [
        ("0", "x", [RED]),
        ("1", "y", [RED]),
        ("2", "z", [RED]),
    ]
    source, (index,) = indexed(source_of(tmp_path, split="test"))
    assert [row.prompt for row in source.read(index, range(1, 3), 1)] == ["y", "z"]


def test_files_may_be_empty_but_must_agree_on_the_prompt_column(tmp_path):
    for name, text in {
        "a": "",
        "b": "id,prompt\n",
        "c": "id,prompt\n1,a fox\n",
        "d": "prompt\nan owl",
    }.items():
        write(tmp_path / f"{name}.csv", text)
    assert [(row.prompt, row.file) for row in rows_of(tmp_path)] == [("a fox", "c.csv"), ("an owl", "d.csv")]
    write(tmp_path / "e.csv", "system,prompt\nBe brief.,a bee\n")
    assert rows_of(tmp_path)[2].messages[0]["content"] == "Be brief."
    write(tmp_path / "e.csv", "ID,prompt\n7,a bee\n")
    with pytest.raises(SettingsError, match=r"e\.csv lacks the column 'id'"):
        rows_of(tmp_path)
    write(tmp_path / "e.csv", "caption\na bee\n")
    with pytest.raises(SettingsError, match=r"e\.csv lacks the column 'prompt'"):
        rows_of(tmp_path)


@pytest.mark.parametrize("name", ["math.jsnol", "math.jsonll", "maths.jsonl"])
def test_a_mistyped_name_gets_the_likely_one(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "math.jsonl", "2+2?")
    with pytest.raises(SettingsError, match=r"does not exist\. Did you mean math\.jsonl\?"):
        source_of(name)


def test_an_unknown_scheme_is_refused():
    with pytest.raises(SettingsError, match="not a place that genbatch knows"):
        source_of("ftp://host/p.jsonl")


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


def test_reading_imports_only_what_the_format_needs(tmp_path):
    script = f"""
import sys
from tests.reader.inputs import rows_of
rows_of({str(jsonl(tmp_path / "train.jsonl", {"prompt": "a"}))!r})
assert not {{"openpyxl", "datasets", "pandas", "pypdfium2", "huggingface_hub", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
