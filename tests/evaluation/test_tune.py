import json
import math
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import genbatch
from jobs import generate, tune
from jobs.evaluation.scoring.intervals import Estimate
from jobs.evaluation.tuning.search import fastest, search
from jobs.evaluation.tuning.tolerance import Tolerance
from jobs.evaluation.tuning.trials import Score, Trial
from pipelines import topology
from prompt_utils.errors import SettingsError
from tests.evaluation.support import files_in, page_data, write_rows

MODULE = "tests.evaluation.tuning_engine"
DRAW = ["modality=text2img", f"dit.engine={MODULE}.Engine"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tuned(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert tune.main(arguments) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def offer(monkeypatch, **speedups):
    """As if the tests' engine named these, which a user's class cannot."""
    kind_of, by_key = topology.engine_kind, {f"dit.{key}": values for key, values in speedups.items()}
    monkeypatch.setattr(
        topology, "engine_kind", lambda name: replace(kind_of(name), speedups=lambda _: by_key)
    )


@pytest.mark.slow
def test_an_edit_that_thinks_is_tuned_on_its_own_rows_and_resumes(tuned, tmp_path, monkeypatch):
    offer(monkeypatch, cache=["mild", "refused", "bold", "brittle"])
    monkeypatch.setenv("ENGINE_TRACE", str(trace := tmp_path / "trace"))
    (data := tmp_path / "rows").mkdir()
    rows = [
        {"prompt": f"edit {n}", "image": f"../{n}.png", "w": 8 + n % 2, "h": 8, "n": n} for n in range(40)
    ]
    for row in rows:
        Image.new("RGB", (4, 4), (row["n"], 0, 0)).save(f"{row['n']}.png")
        row["prompt"] *= row["n"] % 5 > 2  # Most are empty, and cannot run.
    write_rows(data / "a.jsonl", rows[:15])
    write_rows(data / "b.jsonl", rows[15:])
    job = [*DRAW, "++modality=img2img", "bot_task=recaption", f"ar.engine={MODULE}.Engine", "data.path=rows"]
    job += ["data.width_column=w", "data.height_column=h", "samples=90", "workers=4", "output.dir=real"]
    command = [*job, "--prompts", "4", "--scorer", f"{MODULE}.grey", "--lower-is-better"]

    result = tuned(*command, "--max-drop", "20", "--json")

    # The checkpoint takes 40 steps. No point pays for loading or for its first picture of each size.
    points = {" ".join(point["overrides"]): point for point in result["points"]}
    assert points[""]["seconds"] == 42
    assert points["dit.steps=20"]["seconds"] == points["dit.cache=mild"]["seconds"] == 22
    assert points["dit.cache=bold"]["seconds"] == 6  # It follows a point that made the engine load again.
    assert result["overrides"] == ["dit.steps=14", "dit.cache=mild"]
    assert result["speedup"] == pytest.approx(42 / 9)
    assert result["hours_saved"] == pytest.approx(33)
    assert points["dit.steps=14 dit.cache=mild"]["scores"][f"{MODULE}.grey"]["gap"]["mean"] == 6
    assert points["dit.steps=10"]["outside"] == ["PSNR"]
    assert points["dit.cache=bold"]["outside"] == ["PSNR", f"{MODULE}.grey"]
    assert points["dit.cache=brittle"]["outside"] == ["1 failed"]
    (refused,) = result["refused"]
    assert refused["overrides"] == ["dit.cache=refused"] and "no blocks" in refused["reason"]

    records = list(genbatch.open_run(Path(result["sweep"], "plain")))
    assert [record["source"]["n"] // 10 for record in records] == [0, 1, 2, 3]
    for record in records:
        row = rows[record["source"]["n"]]
        assert (record["image"].getpixel((0, 0))[0], record["image"].width) == (row["n"], row["w"])
        assert record["recaption"].startswith(f"edit {row['n']}")
    page = page_data(Path(result["report"]).parent)
    assert (len(page["points"]), len(page["rows"]), page["notes"]) == (len(points), 4, [])
    assert not Path("real").exists()
    assert not list(Path("outputs").rglob("warm-up*"))
    events = [json.loads(line) for line in trace.read_text().splitlines()]
    assert sum(len(event["keys"]) for event in events if event.get("keys") and event["stage"] == "ar") == 4

    # Without --max-drop, no score may be measurably worse. The stored points answer that.
    offer(monkeypatch, cache=["mild", "bold"])
    trace.unlink()
    assert "Nothing is faster within the tolerance" in tuned(*command)
    assert not trace.exists()


def test_the_printed_command_runs_the_whole_job_with_the_fastest_settings(tuned):
    job = [*DRAW, "prompt=a kite, by a train", "samples=3", "output.dir=real", "dit.steps=40"]
    printed = tuned(*job)
    assert "at 2.86x: ++dit.steps=14\n" in printed
    assert "On the job's 3 images, that saves 0.0217 of 0.0333 device-hours." in printed
    (command,) = (line for line in printed.splitlines() if "jobs.generate" in line)
    assert generate.main(shlex.split(command)[3:]) == 0
    assert genbatch.open_run("real").progress.done == 3
    # Put after the job's own dit.steps, the overrides ask for that same run.
    assert generate.main([*job, *tuned(*job, "--json")["overrides"]]) == 0
    strict = tuned(*job, "--json", "--min-psnr", "99")
    assert (strict["overrides"], strict["speedup"], strict["hours_saved"]) == ([], 1, 0)


def test_a_plain_job_that_draws_no_picture_is_an_error(capsys):
    assert tune.main([*DRAW, "prompt=refuse", "dit.steps=1"]) == 1
    assert "The plain job drew no picture. The first error: refused" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["++modality=text2text", f"ar.engine={MODULE}.Engine"], "draws nothing"),
        (["topology=ar", f"ar.engine={MODULE}.Engine"], "With topology=ar the job draws nothing"),
        (["output.dir=outputs"], "inside the job's output.dir"),
        (["output.dir=real", "--to", "real"], "inside the job's output.dir"),
        (["-m", "dit.steps=1,2"], "Leave out -m"),
        (["--prompts", "0"], "--prompts must be"),
        (["--min-psnr", "nan"], "--min-psnr must be"),
        (["--max-drop", "0"], "need a --scorer"),
        (["--scorer", "fd"], "no score for each picture"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        tune.main([*DRAW, "prompt=a kite", *arguments])
    assert files_in(tmp_path) == []


def test_a_wrong_scorer_is_refused_before_anything_is_drawn_and_no_secret_is_kept(tmp_path):
    secrets = ["dit.options.token=hunter22", "--scorer-setting=ar.options.api_key=hunter22"]
    with pytest.raises(SettingsError, match="clop is not a scorer"):
        tune.main([*DRAW, "prompt=a kite", "--scorer", "clop", *secrets])
    assert not list(tmp_path.rglob("*.parquet"))
    (manifest,) = (path.read_text() for path in tmp_path.rglob("run.json"))
    assert "ar.options.api_key=" in manifest and "hunter22" not in manifest


def searched(speedups, steps, fewest_steps):
    """On a model of 20 steps, where `a=N` and `b=N` each divide the time by N."""

    def trial(change):
        values = {key: float(value) for key, value in (each.split("=") for each in change)}
        gains = [20 / values.pop("dit.steps", 20), *values.values()]
        error = 1e-10 + sum((gain - 1) / 2600 for gain in gains if gain > 1)
        return Trial(change, 20 / math.prod(gains), psnr=Estimate(-10 * math.log10(error)))

    return search(lambda changes: list(map(trial, changes)), speedups, steps, fewest_steps, Tolerance())


def test_the_best_combination_is_found_without_trying_them_all():
    trials = searched({"a": ["1.5", "2", "3", "9"], "b": ["1.5", "2.4"]}, 20, 1)
    assert fastest(trials, Tolerance()).change == ("dit.steps=10", "a=2", "b=1.5")
    combined = [trial.change for trial in trials if len(trial.change) > 1]
    assert len(combined) == 6
    assert not any("a=9" in change for change in combined)


def test_no_step_count_is_tried_that_the_job_cannot_use():
    assert [trial.change for trial in searched({"a": ["2"]}, 20, None)] == [(), ("a=2",)]
    assert [trial.change for trial in searched({}, 20, 8)] == [(), ("dit.steps=15",), ("dit.steps=10",)]


def test_a_limit_holds_for_the_worse_end_of_an_interval():
    good = Trial(("a=1",), 1, psnr=Estimate(40, 39, 41), similarity=Estimate(0.95, 0.89, 0.99))
    assert Tolerance(min_psnr=39, min_similarity=0.89).admits(good)
    assert list(Tolerance(39.5, 0.9).breaches(good)) == ["PSNR", "similarity"]
    scored = replace(good, scores={"clip": Score(20, Estimate(-1, -3, 0.5))})
    assert Tolerance().admits(scored) and Tolerance(max_drop=3).admits(scored)
    assert not Tolerance(max_drop=2).admits(scored)
    assert Tolerance(max_drop=2, lower_is_better=True).admits(scored)
    assert not Tolerance().admits(replace(good, scores={"clip": Score(None, Estimate())}))


def test_noise_in_the_timing_chooses_no_setting():
    plain, fewer = Trial((), 10, psnr=Estimate(100)), Trial(("dit.steps=4",), 5, psnr=Estimate(35))
    assert fastest([plain, replace(fewer, seconds=9.5)], Tolerance()) is plain
    assert fastest([plain, Trial(("a=2",), 8, psnr=plain.psnr)], Tolerance()) is plain
    assert fastest([plain, fewer, Trial(("dit.steps=4", "a=2"), 4, psnr=fewer.psnr)], Tolerance()) is fewer


@pytest.mark.slow
def test_the_demo_is_tuned_offline(tuned, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = tuned("modality=text2img", "model=demo", "dit.steps=24", "--prompts", "3", "--json")
    psnr = {" ".join(point["overrides"]): point["psnr"]["mean"] for point in result["points"]}
    assert psnr[""] > psnr["dit.steps=18"] > psnr["dit.steps=4"]
    assert not any("warm-up" in note for note in result["notes"])
