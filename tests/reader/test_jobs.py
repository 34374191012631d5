"""Whole jobs, on the inputs that need more than the reader."""

import datetime
import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import genbatch
from jobs.reader.python_rows import save_rows
from prompt_utils.errors import SettingsError
from tests.reader.inputs import BLUE, RED, encoded, jsonl, pairs, png, prompts, rows_of, seen, tar, write
from tests.running.job import LOOK, TEXT


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "it's a, cache"))


def test_a_doubt_stops_a_job_before_it_loads_and_its_answer_runs_it(job):
    job.input = write(job.folder / "p.txt", "# Birds\nan owl\n")
    for overrides in ([], ["dry_run=true"]):
        ended = job.run(*TEXT, *overrides)
        assert (ended.code, "data.comments=skip" in ended.output) == (2, True)
    assert not (job.folder / "trace").exists() and not (job.out / "run.json").exists()
    assert job.run(*TEXT, "data.comments=skip", "data.system_column=none").code == 0
    assert [row["prompt"] for row in job.rows()] == ["an owl"]


@pytest.mark.slow
def test_records_name_their_file_and_page_and_the_job_lists_what_it_passed_over(job):
    pages = encoded(Image.new("RGB", (8, 8)), "PDF", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    job.input = write(job.folder / "scans/a.pdf", pages).parent
    write(job.input / "notes.docx", "x")
    ended = job.run(*LOOK)
    assert (ended.code, "notes.docx" in ended.output) == (0, True)
    assert sorted((row["input_file"], row["input_page"]) for row in job.rows()) == [
        ("a.pdf", 1),
        ("a.pdf", 2),
    ]


@pytest.mark.slow
def test_braces_survive_the_command_line(job):
    for number in range(3):
        write(job.folder / f"shards/0{number}.tar", tar({"k.txt": str(number).encode()}))
    job.input = "shards/{00..01}.tar"
    assert job.run(*TEXT).code == 0
    assert sorted(row["prompt"] for row in job.rows()) == ["0", "1"]


@pytest.mark.parametrize("output", [[], pytest.param(["output.dir=out"], marks=pytest.mark.slow)])
def test_a_list_runs_resumes_and_grows(job, output):
    first = genbatch.generate(*TEXT, *output, data=["a fox", "an owl"])
    again = genbatch.generate(*TEXT, *output, data=iter(["a fox", "an owl"]))
    grown = genbatch.generate(*TEXT, *output, data=["a fox", "an owl", {"id": "b", "prompt": "a bee"}])
    assert first.directory == again.directory == grown.directory
    assert [(row["id"], row["prompt"]) for row in grown] == [("0", "a fox"), ("1", "an owl"), ("b", "a bee")]
    assert sorted(job.requested()) == [(0, 0), (1, 0), (2, 0)]


@pytest.mark.slow
def test_other_rows_never_mix_with_a_runs_own(job):
    first = genbatch.generate(*TEXT, data=["a fox", "an owl"])
    other = genbatch.generate(*TEXT, data=["a fox", "a bee"])
    assert [[row["prompt"] for row in run] for run in (first, other)] == [
        ["a fox", "an owl"],
        ["a fox", "a bee"],
    ]
    with pytest.raises(SettingsError, match="row 1"):
        genbatch.generate(*TEXT, f"output.dir={first.directory}", data=["a fox", "a bee"])


@pytest.mark.slow
def test_a_sweep_takes_rows_whose_paths_start_at_the_working_directory(job):
    write(job.folder / "r.png", png(RED))
    sweep = genbatch.sweep(*LOOK, "seed=1,2", data=[{"image": "r.png"}, {"image": Path("r.png")}])
    assert list(sweep.to_pandas()["error"].isna()) == [True] * 4


def test_saving_one_list_leaves_the_others_as_they_were():
    lists = [list("ab"), list("ac"), list("a"), list("abd"), list("ab")]
    paths = [save_rows(rows) for rows in lists]
    assert paths[0] == paths[3] and len(set(paths)) == 3
    assert [prompts(path) for path in paths[1:]] == [list("ac"), list("ab"), list("abd"), list("ab")]


def test_python_values_arrive_as_they_would_from_a_file():
    row = {"id": np.int64(7), "prompt": "猫", "x": np.array([1.5, np.nan]), "day": datetime.date(2024, 1, 2)}
    (found,) = rows_of(
        save_rows([row | {"image": [Image.new("CMYK", (8, 8), (0, 255, 255, 0)), png(BLUE)]}]), images=True
    )
    assert seen([found]) == [("7", "猫", [RED, BLUE])]
    assert json.loads(found.source) == row | {"x": [1.5, None], "day": "2024-01-02", "image": ["", ""]}
    table = pd.DataFrame({"id": pd.array([7, None], "Int64"), "prompt": ["NA", "b"]})
    assert pairs(save_rows(table)) == [("7", "NA"), ("1", "b")]
    assert prompts(save_rows(table["prompt"])) == ["NA", "b"]


def test_a_dataset_gives_the_rows_that_iterating_it_would():
    pictures = [{"bytes": png(colour), "path": None} for colour in (RED, BLUE)]
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "image": pictures}).cast_column(
        "image", datasets.Image()
    )
    assert seen(rows_of(save_rows(dataset.select([1, 0])), images=True)) == [
        ("0", "b", [BLUE]),
        ("1", "a", [RED]),
    ]
    shouted = dataset.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert prompts(save_rows(shouted)) == ["A", "B"]
    assert prompts(save_rows(dataset.to_iterable_dataset())) == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "overrides", "error"),
    [
        ("p.jsonl", [], TypeError),
        ({"prompt": ["a"]}, [], TypeError),
        ([], [], SettingsError),
        (["a"], ["data.path=x"], SettingsError),
    ],
)
def test_what_is_not_rows_is_refused(data, overrides, error):
    with pytest.raises(error, match="data="):
        genbatch.generate(*TEXT, *overrides, data=data)


@pytest.mark.slow
def test_a_run_resumes_when_a_new_row_makes_it_name_its_column(job):
    rows = [{"instruction": "Hello.", "note": "x"}, {"instruction": "Sort.", "context": "b, a"}]
    jsonl(job.input, rows[0])
    assert job.run(*TEXT).code == 0
    jsonl(job.input, *rows)
    assert job.run(*TEXT).code == job.run(*TEXT, "data.prompt_column=note").code == 2
    assert job.run(*TEXT, "data.prompt_column=instruction").code == 0
    assert job.requested() == [(0, 0), (1, 0)]
