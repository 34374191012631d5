import csv
import json
import shutil
import statistics
import sys
import tracemalloc
from pathlib import Path

import datasets
import pytest

import genbatch
from jobs import score
from jobs.evaluation.points import find_points
from jobs.store.run import Run, runs_under
from prompt_utils.errors import SettingsError
from tests.evaluation.conftest import ROUGH_ROWS, ROWS
from tests.evaluation.support import (
    DRAW,
    JUDGE,
    WRITE,
    counts,
    green,
    lose_rows_from_4,
    make_run,
    red,
    redraw_rows_from_4,
    run_main,
)

COUNTING = """
import os
from helper import WORTH

def worth(row):
    with open("calls", "a") as file:
        file.write(f"{row['row']}.{row['sample']} ")
    if row["prompt"] == os.environ.get("INTERRUPT_AT"):
        raise KeyboardInterrupt
    if row["prompt"] == os.environ.get("RAISE_AT"):
        raise ValueError("no good")
    return WORTH
"""


@pytest.fixture
def counting(tmp_path, monkeypatch, scored):
    """Scores with a user's module, imported afresh as a new process would, and says which samples it saw."""
    (tmp_path / "mine.py").write_text(COUNTING)
    (tmp_path / "helper.py").write_text("WORTH = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(directory, *options):
        (tmp_path / "calls").write_text("")
        try:
            return scored(directory, "mine.worth", *options)[0], (tmp_path / "calls").read_text().split()
        finally:
            del sys.modules["mine"], sys.modules["helper"]

    return run


def test_intervals_are_over_prompts_and_not_samples(drawn):
    run = genbatch.open_run(drawn)
    (line,) = run.score(lambda row: 100 + red(row)).to_dict("records")
    means = [statistics.fmean(100 + red(row) for row in run if row["row"] == index) for index in range(6)]
    assert (line["prompts"], line["scored"]) == (6, 24)
    assert line["high"] - line["mean"] == pytest.approx(2.5706 * statistics.stdev(means) / 6**0.5, rel=1e-3)


def test_runs_that_differ_in_nothing_are_told_apart_by_name(drawn, tmp_path):
    twin = shutil.copytree(drawn, tmp_path / "twin")
    assert [point.label for point in find_points([drawn, twin, drawn])] == ["run=drawn", "run=twin"]


def test_failed_and_missing_samples_are_counted_in_their_groups(rough, scored, capsys):
    lose_rows_from_4(rough)
    lines = scored(rough, "tests.evaluation.support:red", "--by", "tag")
    assert {line["value"]: counts(line) for line in lines} == {
        None: (6, 2, 4, 0),
        "x": (2, 2, 0, 0),
        "y": (4, 0, 0, 0),
        "z": (0, 0, 4, 0),
    }
    run_main(score, rough, "--scorer", "tests.evaluation.support:red")
    assert "* The means leave out 6 samples" in capsys.readouterr().out


def test_scoring_leaves_the_dataset_as_it_was(drawn, scored, tmp_path):
    before = datasets.load_dataset(str(drawn), cache_dir=str(tmp_path / "a"))
    scored(drawn, "tests.evaluation.support.red")
    after = datasets.load_dataset(str(drawn), cache_dir=str(tmp_path / "b"))
    assert list(after) == ["train"] and after["train"].data.table.equals(before["train"].data.table)


def test_exact_and_cer_follow_their_reference_column(answered, scored):
    def each(name):
        return [row["scores"][name] for row in genbatch.open_run(answered)]

    assert counts(scored(answered, "exact", "--reference", "answer")[0]) == (3, 0, 0, 1)
    assert each("exact") == [1, 0, 0, None]
    scored(answered, "exact", "--reference", "other")
    assert each("exact") == [0, 1, 1, None]
    scored(answered, "cer", "--reference", "answer")
    assert each("cer") == [2 / 5, 1 / 2, 1 / 6, None]


def test_a_spreadsheets_lists_are_references_and_blanks_and_objects_are_not(tmp_path, scored):
    answers = ["['two', '2']", '["2"]', "[2]", " ", {"text": "2"}]
    run = make_run(tmp_path / "run", [{"prompt": "say 2", "answer": each} for each in answers], *WRITE)
    assert counts(scored(run, "exact", "--reference", "answer")[0]) == (3, 0, 0, 2)
    assert [row["scores"]["exact"] for row in genbatch.open_run(run)] == [1, 1, 0, None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["exact"], "with --reference. Its columns are: 'prompt', 'answer', 'other'"),
        (["exact", "--reference", "anser"], "'anser', which no row"),
        (["cer", "--reference", "answer", "--by", "tag"], "--by names 'tag'"),
        (["cer", "--reference", "answer", "ar.model=x"], "ar.model does not apply to cer"),
        (["cer", "--reference", "answer", "workers=0"], "workers=0 is not valid"),
        (["cer", "--against", "x"], "--against applies only to fd, similarity"),
        (["cer", "--from", "x"], "either a scorer"),
        (["judge"], "needs a chat model"),
        (["judge", *JUDGE, "data.template=Is {prompt} good?"], "would not see the reply"),
        (["judge", *JUDGE, "data.template={run.text} {anser}"], "'anser', which no row"),
        (["fid"], "Choose from: clip, fd, similarity"),
        (["json.nothing"], "cannot be imported"),
        (["math.pi"], "not a function"),
        (["vqa"], "drew none"),
    ],
)
def test_a_bad_request_says_what_to_do(answered, arguments, message):
    with pytest.raises(SettingsError, match=message):
        run_main(score, answered, "--scorer", *arguments)


@pytest.mark.parametrize("value", [None, "0.5", float("nan"), [1]])
def test_what_is_not_a_number_is_not_a_score(answered, value):
    with pytest.warns(match="4 samples have no score: not a number"):
        assert genbatch.open_run(answered).score(lambda row: value)["unscored"][0] == 4


def test_an_interrupted_scoring_resumes(drawn, counting, monkeypatch):
    monkeypatch.setenv("INTERRUPT_AT", ROWS[5]["prompt"])
    with pytest.raises(KeyboardInterrupt):
        counting(drawn)
    monkeypatch.delenv("INTERRUPT_AT")
    assert counting(drawn)[1] == ["5.0", "5.1", "5.2", "5.3"]
    assert counting(drawn)[1] == []
    assert len(counting(drawn, "--again")[1]) == 24


def test_a_raising_row_loses_no_other_and_is_tried_again(drawn, counting, monkeypatch):
    monkeypatch.setenv("RAISE_AT", ROWS[1]["prompt"])
    assert counts(counting(drawn)[0]) == (20, 0, 0, 4)
    monkeypatch.delenv("RAISE_AT")
    line, calls = counting(drawn)
    assert counts(line) == (24, 0, 0, 0) and calls == ["1.0", "1.1", "1.2", "1.3"]


def test_editing_a_module_that_the_function_imports_outdates_its_scores(drawn, counting, tmp_path):
    assert counting(drawn)[0]["mean"] == 1
    (tmp_path / "helper.py").write_text("WORTH = 2")
    assert next(iter(genbatch.open_run(drawn)))["scores"] == {}
    assert counting(drawn)[0]["mean"] == 2


def test_a_repaired_and_grown_run_scores_only_what_is_new(rough, counting, monkeypatch):
    counting(rough)
    monkeypatch.setenv("ENGINE_MENDED", "1")
    make_run(rough, ROUGH_ROWS, *DRAW, "samples=3", "output.image_format=jpeg")
    line, calls = counting(rough)
    assert counts(line) == (18, 0, 0, 0)
    assert calls == ["0.2", "1.0", "1.1", "1.2", "2.2", "3.2", "4.2", "5.2"]


def test_a_score_never_passes_to_another_image(swept, counting):
    first, second = (point.run for point in find_points([swept])[:2])
    counting(first.directory)
    redraw_rows_from_4(first, like=second)
    assert counting(first.directory)[1] == ["4.0", "4.1", "5.0", "5.1"]


def test_scores_stored_by_the_first_release_still_belong_to_their_samples(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "data/runs/v1", tmp_path / "run")
    (folder := run / ".work/scores/abc").mkdir(parents=True)
    metric = {"name": "old", "description": "", "identity": "abc", "lower_is_better": False, "files": {}}
    (folder.parent / "n-old.json").write_text(json.dumps(metric))
    pages = {
        "000000.json": [[0, 0, "b983be9b0a48b86e", 0.5, None], [3, 0, "08bdab89bfa5adb9", 2.0, None]],
        "000001.json": [[4, 0, "1043e5c6682e408f", 3.0, None], [5, 0, "1043e5c6682e408f", 4.0, None]],
    }
    for name, marks in pages.items():
        (folder / name).write_text(json.dumps({"stamp": [[1, 1]], "marks": marks}))
    assert [row["scores"]["old"] for row in genbatch.open_run(run)] == [0.5, None, None, 2.0, 3.0, None]


def test_scoring_keeps_only_a_few_numbers_for_each_row(tmp_path, scored):
    rows = [{"prompt": f"say {number}", "answer": number} for number in range(8000)]
    run = make_run(tmp_path / "run", rows, *WRITE)

    def peak():
        tracemalloc.start()
        try:
            assert scored(run, "cer", "--reference", "answer", "--again")[0]["scored"] == len(rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Imports, or the growth of one of the interpreter's own tables, can swell any one pass.
    assert any(peak() < 150 * len(rows) for _ in range(3))


def test_a_function_may_give_several_numbers_and_leave_some_out(drawn):
    def colours(row):
        return {"score": red(row), "green": green(row), "late": row["row"] if row["row"] >= 4 else None}

    run = genbatch.open_run(drawn)
    with pytest.warns(match="16 samples have no score: no late"):
        table = run.score(colours).set_index("metric")
    assert table["scored"].to_dict() == {"colours.green": 24, "colours.late": 8, "colours": 24}
    assert table["mean"]["colours.late"] == 4.5
    assert all(row["scores"]["colours"] == red(row) for row in run)

    run.score(red, name="colours")
    assert list(next(iter(run))["scores"]) == ["colours"]
    assert len(runs_under(Run.open(drawn).scores)) == 1
    with pytest.raises(SettingsError, match="only in this process's memory"):
        run.score(red, "workers=2")


def test_no_number_of_a_function_is_lost_to_their_count_or_to_a_nan_beside_it(answered, capsys):
    run = genbatch.open_run(answered)
    assert len(run.score(lambda row: {f"class {number}": number for number in range(40)})) == 40
    assert run_main(score, answered, "--scorer", f"{__name__}.halves") == 3
    assert "tries those samples again" not in capsys.readouterr().out
    assert run.to_pandas().filter(like="halves").count().tolist() == [4, 2]


def halves(row):
    return {"all": 1, "half": 1 if row["row"] % 2 else float("nan")}


def test_a_function_that_exits_does_not_end_the_command_as_a_success(answered):
    with pytest.warns(match="4 samples have no score: SystemExit"):
        genbatch.open_run(answered).score(lambda row: sys.exit())


def test_the_csv_tells_a_swept_model_from_the_scorers(swept, scored, tmp_path):
    runs = [point.run for point in find_points([swept])[:2]]
    for run, model in zip(runs, ("flux", "sdxl"), strict=True):
        run.manifest.arguments.append(f"model={model}")
        run.directory.put("run.json", run.manifest.encode())
    options = ["--mean-over", "tag", "--csv", tmp_path / "table.csv"]
    scored(runs[0].directory, "vqa", runs[1].directory, *JUDGE, *options)
    with (tmp_path / "table.csv").open() as file:
        lines = [(line["model"], line["scorer.model"], line["mean_over"]) for line in csv.DictReader(file)]
    assert lines[:2] == [("flux", "judge", "tag"), ("sdxl", "judge", "tag")]


def test_the_csv_replaces_no_file_that_the_scores_came_from(answered, originals, tmp_path):
    (file := tmp_path / "rated.csv").write_text("row,x\n0,1\n")
    for kept in (file, originals("answered").with_suffix(".jsonl")):
        with pytest.raises(SettingsError, match="would replace"):
            run_main(score, answered, "--from", file, "--csv", kept)


def test_workers_score_several_runs_into_one_csv(swept, rough, scored, tmp_path):
    lose_rows_from_4(rough)
    point = swept / "dit.guidance=10,dit.steps=4"
    arguments = ["workers=2", "--mean-over", "tag", "--csv", tmp_path / "table.csv"]
    lines = scored(rough, "tests.evaluation.support.red", point, *arguments)
    assert sorted(counts(line) for line in lines if line["column"] is None) == [(6, 2, 4, 0), (12, 0, 0, 0)]
    rows = list(genbatch.open_run(point))
    assert all(row["scores"]["tests.evaluation.support.red"] == red(row) for row in rows)
    by_tag = [statistics.fmean(red(row) for row in rows if row["tag"] == tag) for tag in ("one", "two")]
    with (tmp_path / "table.csv").open() as file:
        table = list(csv.DictReader(file))
    (whole,) = [line for line in table if line["scored"] == "12"]
    assert len(table) == len(lines) and float(whole["mean"]) == pytest.approx(statistics.fmean(by_tag))


def test_a_damaged_file_of_scores_is_scored_again(drawn, counting):
    counting(drawn)
    (scores,) = runs_under(Run.open(drawn).scores)
    scores.directory.put(scores.part_key(scores.grid.chunk_of(5, 0).name), b"PAR1 and no more")
    line, calls = counting(drawn)
    assert counts(line) == (24, 0, 0, 0) and calls == ["5.0", "5.1", "5.2", "5.3"]


def test_a_version_1_run_is_scored_beside_its_old_scores(tmp_path):
    stored = Path(__file__).parents[1] / "data/runs/v1-sweep/dit.guidance=2"
    run = genbatch.open_run(shutil.copytree(stored, tmp_path / "run"))
    run.score(red)
    pairs = [(row["scores"]["red"], row["scores"]["scorers.red"]) for row in run if not row["error"]]
    assert len(pairs) == 4 and all(new == old is not None for new, old in pairs)
