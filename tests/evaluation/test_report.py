import io
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from PIL import Image

import genbatch
from jobs import ROOT, report
from jobs.evaluation.points import find_points
from jobs.evaluation.report.questions import describe_calls
from jobs.store import Run, find_runs
from prompt_utils.errors import SettingsError
from tests.evaluation.conftest import HOSTILE, ROWS
from tests.evaluation.support import (
    DRAW,
    ENGINE,
    WRITE,
    files_in,
    green,
    lose_rows_from_4,
    make_run,
    page_data,
    red,
    run_main,
)


@pytest.fixture
def to(tmp_path):
    return tmp_path / "report"


def reported(to, *arguments):
    assert run_main(report, *arguments, "--to", to) == 0
    return page_data(to)


@pytest.fixture
def photos(tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (640, 400), name).save(tmp_path / f"{name}.tiff")
    return [{"prompt": "one", "images": ["red.tiff"]}, {"prompt": "two", "images": ["blue.tiff", "red.tiff"]}]


def test_a_sweep_has_prompts_down_points_across_and_its_scores(swept, to):
    genbatch.open_sweep(swept).score(green)
    data = reported(to, swept)
    assert data["varied"] == ["dit.guidance", "dit.steps"] and data["filters"] == ["tag"]
    assert [row["prompt"] for row in data["rows"]] == [row["prompt"] for row in ROWS]
    for point, cell in zip(data["points"], data["rows"][3]["cells"], strict=True):
        guidance, steps = map(int, point["values"])
        assert Image.open(to / cell["samples"][1]["image"]["full"]).getpixel((0, 0))[1:] == (guidance, steps)
        assert cell["samples"][1]["scores"] == [guidance]
    assert [[line["mean"] for line in each["lines"]] for each in data["metrics"][0]["tables"]] == [
        [2, 2, 10, 10]
    ] * 3


def test_scores_from_different_scorers_of_one_name_are_not_mixed(swept, to):
    first, second, *_ = genbatch.open_sweep(swept)
    first.score(red, name="s")
    second.score(green, name="s")
    data = reported(to, swept)
    tables = [metric["tables"][0] for metric in data["metrics"]]
    assert [[line["unscored"] for line in each["lines"][:2]] for each in tables] == [[0, 12], [12, 0]]
    assert data["notes"][0].startswith("s is shown as 2 scores")


def test_a_mean_over_groups_has_the_figures_and_the_best_point_of_the_terminal(tmp_path, to):
    def skill(row):
        """Guidance 1 is right on the three rows of one kind, and 2 on the lone rows of the other two."""
        return (row["row"] < 3) == (green(row) == 1)

    def shown(metric):
        return [[line[name] for name in fields] for line in metric["tables"][0]["lines"]]

    fields = ["mean", "low", "high", "best"]
    rows = [{"prompt": f"{number}", "kind": kind} for number, kind in enumerate("aaabc")]
    run = make_run(tmp_path / "run", rows, "-m", *DRAW, "dit.guidance=1,2")
    printed = genbatch.open_sweep(run).score(skill, mean_over="kind")[fields].values.tolist()[:2]
    assert [best for *_, best in printed] == [False, True]
    assert shown(*reported(to, run)["metrics"]) == printed
    assert shown(*reported(to, run, "--limit", 1)["metrics"]) == printed  # With no filter on that column.

    first, _ = genbatch.open_sweep(run)
    first.score(skill)
    metrics = reported(to, run)["metrics"]
    assert [metric["name"] for metric in metrics] == ["skill (over prompts)", "skill (over kind)"]


def test_text_stays_text_and_failed_and_missing_samples_are_shown(rough, to):
    lose_rows_from_4(rough)
    rows = reported(to, rough)["rows"]
    assert "<img src=x" not in (to / "index.html").read_text() and rows[2]["prompt"] == HOSTILE
    assert rows[1]["cells"][0]["samples"][0]["error"].startswith("refused")
    assert (rows[4]["prompt"], rows[4]["cells"]) == ("fine", [{"row": 4, "samples": [None, None]}])


def test_input_images_are_shown_while_the_input_lasts(photos, tmp_path, to):
    run = make_run(tmp_path / "run", photos, *DRAW, "modality=img2img", "dit.size=512x384")
    (sample,) = reported(to, run)["rows"][1]["cells"][0]["samples"]
    assert [Image.open(to / each["full"]).getpixel((0, 0))[2] > 200 for each in sample["inputs"]] == [
        True,
        False,
    ]
    assert Image.open(to / sample["image"]["thumbnail"]).size == (320, 240)
    assert (to / sample["image"]["full"]).read_bytes() == list(Run.open(run).records())[1]["image"]["bytes"]
    assert [len(row["input_images"]) for row in genbatch.open_run(run)] == [1, 2]

    (tmp_path / "run.jsonl").unlink()
    assert "input pictures of 2 samples are gone" in reported(to, run)["notes"][0]


def test_a_report_replaces_an_earlier_one_and_nothing_else(drawn, answered, to):
    reported(to, drawn)
    (to / "images" / "mine.png").touch()
    data = reported(to, answered, "--limit", 2)
    assert files_in(to / "images") == ["mine.png"]
    assert len(data["rows"]) == 2 and "first 2 of 4 prompts" in data["notes"][0]
    with pytest.raises(SettingsError, match="not empty"):
        reported(to / "images", drawn)
    with pytest.raises(SettingsError, match="inside the run"):
        reported(drawn / "report", drawn)


def test_a_limit_lists_the_first_prompts_of_each_run_with_their_matches(tmp_path, to):
    rows = [{"prompt": letter} for letter in "abcdef"]
    runs = [make_run(tmp_path / name, each, *WRITE) for name, each in [("down", rows), ("up", rows[::-1])]]
    listed = reported(to, *runs, "--limit", 2)["rows"]
    assert {row["prompt"]: [cell["row"] for cell in row["cells"]] for row in listed} == {
        "a": [0, 5],
        "f": [5, 0],
    }


def test_a_conversation_outlives_its_input_and_its_closing_answer_is_the_reference(tmp_path, to):
    said = [("human", "Hello"), ("gpt", "Hi"), ("human", "Two and two?"), ("gpt", "Four")]
    rows = [{"system": "Add.", "conversations": [{"from": who, "value": text} for who, text in said]}]
    run = make_run(tmp_path / "run", rows, *WRITE)
    (tmp_path / "run.jsonl").unlink()
    (row,) = reported(to, run)["rows"]
    assert [turn["text"] for turn in row["turns"]] == ["Add.", "Hello", "Hi", "Two and two?"]
    assert row["reference"] == "Four"


def test_a_tool_call_of_any_kind_is_put_in_words():
    calls = [{"function": {"name": "now"}}, {"type": "custom", "custom": {"input": "1+1"}}]
    assert describe_calls(calls) == ["now()", '{"type": "custom", "custom": {"input": "1+1"}}']


def test_a_points_cost_includes_the_thought_that_it_shares(tmp_path, to):
    def seconds(run):
        return fmean(record["device_seconds"] for record in run.records(["device_seconds"]))

    settings = (
        "-m",
        *DRAW,
        "bot_task=recaption",
        f"ar.engine={ENGINE}",
        "dit.steps=2,3",
        "ar.max_tokens=9,null",
    )
    sweep = make_run(tmp_path / "run", ROWS[:2], *settings)
    thoughts = {
        run.manifest.settings.get("ar.max_tokens"): run for run in find_runs(sweep / ".work/thoughts")
    }
    runs = [point.run for point in find_points([sweep])]
    expected = [seconds(run) + seconds(thoughts[run.manifest.settings.get("ar.max_tokens")]) for run in runs]
    assert [point["seconds"] for point in reported(to, sweep)["points"]] == pytest.approx(expected)


def redone(run, to, row, sample):
    """Runs the page's command in a shell, checks its result against the run, and returns it."""
    data = reported(to, run)
    *shared, own = data["rows"][row]["cells"][-1]["samples"][sample]["redo"]
    command = " ".join([*(data["commands"][number] for number in shared), own])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    printed = subprocess.run(command, shell=True, env=environment, text=True, capture_output=True, check=True)
    *_, point = genbatch.open_sweep(run)
    (original,) = (each for each in point if (each["row"], each["sample"]) == (row, sample))
    if not original["image"]:
        assert original["text"] in printed.stdout
        return command
    (made,) = Path("outputs").iterdir()
    data = made.read_bytes() if made.is_file() else next(Run.open(made).records())["image"]["bytes"]
    assert Image.open(io.BytesIO(data)).tobytes() == original["image"].tobytes()
    shutil.rmtree("outputs")
    return command


def test_the_command_redoes_a_sample_of_a_sweep_with_its_thought(tmp_path, to, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "first"}, {"prompt": 'it\'s "$HOME", `x` ${y}\n猫 \\'}]
    thinking = (
        "bot_task=recaption",
        f"ar.engine={ENGINE}",
        "seed=5",
        "samples=3",
        "data.template=a {prompt}",
    )
    run = make_run(tmp_path / "run", rows, "-m", *DRAW, *thinking, "dit.steps=2,3")
    assert "-m jobs.generate" in redone(run, to, 1, 2)


def test_the_command_redoes_an_edit_of_two_images_with_its_own_steps(photos, tmp_path, to, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"n": 7} for row in photos]
    redone(
        make_run(tmp_path / "run", rows, *DRAW, "modality=img2img", "samples=2", "data.steps_column=n"),
        to,
        1,
        1,
    )


@pytest.mark.slow
def test_the_command_redoes_a_conversation_and_a_borrowed_thought(tmp_path, to, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    redone(make_run(tmp_path / "chat", [{"prompt": "x"}, {"messages": turns}], *WRITE), to, 1, 0)
    thinking = ("modality=text2img", "topology=ar", f"ar.engine={ENGINE}", "samples=2")
    thoughts = make_run(tmp_path / "thoughts", ROWS, *thinking)
    redone(make_run(tmp_path / "drawn", thoughts, *DRAW, "topology=dit"), to, 2, 1)
