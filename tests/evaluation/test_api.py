import pytest

import genbatch
from tests.evaluation.support import DRAW, files_in, green, make_run


def test_a_job_runs_from_overrides_and_gives_pictures(tmp_path):
    run = genbatch.generate(*DRAW, "prompt=a cat, red", "samples=2", f"output.dir={tmp_path / 'run'}")
    assert len(run) == run.progress.done == 2 and run.settings["prompt"] == "a cat, red"
    assert [(row["sample"], row["image"].size) for row in run] == [(0, (8, 8)), (1, (8, 8))]
    assert len(files_in(run.export("flat", tmp_path / "flat"))) == 2
    assert run.report(tmp_path / "report").is_file()


def test_a_sweep_with_a_dead_point_raises_and_keeps_the_rest(tmp_path):
    with pytest.raises(genbatch.JobFailed, match="weights are damaged") as raised:
        genbatch.sweep(*DRAW, "prompt=x", "dit.model=fine,unloadable", f"output.dir={tmp_path}")
    points = genbatch.open_sweep(raised.value.directory).points
    assert {label: len(run) for label, run in points.items()} == {
        "dit.model=fine": 1,
        "dit.model=unloadable": 0,
    }
    assert len(genbatch.open_sweep(tmp_path).to_pandas()) == 1


@pytest.mark.parametrize("override", ["dit.stepz=1", "dry_run=true", "launcher=slurm"])
def test_settings_that_give_no_run_raise(override):
    with pytest.raises(genbatch.SettingsError):
        genbatch.generate(*DRAW, "prompt=x", override)


def test_views_hold_settings_and_scores(swept):
    sweep = genbatch.open_sweep(swept)
    table = sweep.score(green, by="tag")
    frame = sweep.to_pandas()
    assert len(sweep) == 4 and len(table) == 12 and table["mean"].equals(table["dit.guidance"])
    assert len(frame) == 48 and frame["score.green"].equals(frame["dit.guidance"])
    dataset = sweep.points["dit.guidance=10 dit.steps=8"].to_dataset()
    assert dataset[0]["image"].getpixel((0, 0))[1:] == (10, 8) and dataset[0]["score.green"] == 10


def test_a_row_has_the_inputs_columns_and_a_failed_one_has_no_image(rough):
    rows = list(genbatch.open_run(rough))
    assert rows[0]["tag"] == rows[0]["source"]["tag"] == "x"
    assert rows[2]["image"] is None and rows[2]["error"].startswith("refused")


def test_a_function_given_directly_is_always_run_again(drawn):
    run, worth = genbatch.open_run(drawn), [1]
    assert run.score(function := lambda row: worth[0])["mean"][0] == 1
    worth[0] = 2
    assert run.score(function)["mean"][0] == 2


def test_tables_have_the_inputs_columns_under_names_of_their_own(tmp_path):
    rows = [
        {"prompt": "a", "seed": "theirs", "point": 1, "answer": 5},
        {"prompt": "b", "point": 2, "answer": "5", "hash": 2**62 + 1},
    ]
    sweep = genbatch.open_sweep(make_run(tmp_path / "run", rows, "-m", *DRAW, "dit.steps=1,2"))
    frame = sweep.to_pandas()
    assert list(frame["input.point"]) == [1, 2, 1, 2] and frame["point"][0] == "dit.steps=1"
    assert list(frame["answer"]) == [5, "5", 5, "5"] and frame["input.seed"][0] == "theirs"
    assert frame["hash"][1] == 2**62 + 1 and frame["hash"].isna()[0] and "input.prompt" not in frame
    dataset = next(iter(sweep)).to_dataset()
    assert [(row["answer"], row["point"], row["image"].size) for row in dataset] == [
        (5, 1, (8, 8)),
        ("5", 2, (8, 8)),
    ]
