import json
import os
import shutil
import subprocess

import pytest
from PIL import Image

import genbatch
from jobs import score
from jobs.evaluation.points import find_points
from jobs.evaluation.scoring import prompts
from jobs.launchers import slurm, slurm_site
from jobs.store import Run
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.verdicts import numbers_in, verdict_in
from tests.evaluation.conftest import ROUGH_ROWS
from tests.evaluation.support import (
    DRAW,
    ENGINE,
    JUDGE,
    counts,
    lose_rows_from_4,
    make_run,
    red,
    redraw_rows_from_4,
    run_main,
)

REPORTER = ("ar.engine=tests.evaluation.judge.Engine", "ar.batch_size=3")


@pytest.mark.parametrize(
    ("reply", "numbers"),
    [
        ('```json\n{"Score": 7, "why": "it has 2 cats"}\n```', {"score": 7}),
        ('Like {"score": 0}? Then {x}: { "score": "8.5", "safe": true}.', {"score": 8.5, "safe": 1}),
        ('{"score": [3, 4], "a": {"b": -1, "c": null, "d": NaN}}', {"score.0": 3, "score.1": 4, "a.b": -1}),
    ],
)
def test_each_number_of_an_answer_is_a_score(reply, numbers):
    assert numbers_in(verdict_in(reply)) == numbers


@pytest.mark.parametrize(
    "reply", ["", "7", "Score: 7", '{"a": {"score": 7}', '{"score": 0}? {"score": 7/10}']
)
def test_nothing_is_guessed_from_an_answer_that_is_not_json(reply):
    with pytest.raises(RowError, match="not in JSON"):
        verdict_in(reply)


def test_vqa_loads_once_a_sweep_and_scores_only_what_is_new(swept, scored, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_TRACE", str(trace := tmp_path / "trace"))
    first, second, third, unfinished = (point.run for point in find_points([swept]))
    lose_rows_from_4(unfinished.directory)
    assert [counts(line) for line in scored(swept, "vqa", *JUDGE)] == [(12, 0, 0, 0)] * 3 + [(8, 0, 4, 0)]
    point = genbatch.open_run(third.directory)
    assert [row["scores"]["vqa"] for row in point] == [red(row) / 255 for row in point]
    scored(point.directory.rename(tmp_path / "moved, 'far'"), "vqa", *JUDGE)
    assert trace.read_text().count('"load"') == 1

    trace.write_text("")
    redraw_rows_from_4(first, like=second)
    point = genbatch.open_run(first.directory)
    assert [row["scores"]["vqa"] is None for row in point] == [False] * 8 + [True] * 4
    assert counts(scored(first.directory, "vqa", *JUDGE)[0]) == (12, 0, 0, 0)
    assert trace.read_text().count('"batch"') == 4


@pytest.mark.slow
def test_another_judge_takes_the_name_only_once_it_has_scores(drawn, scored, capsys):
    run = genbatch.open_run(drawn)
    scored(drawn, "vqa", *JUDGE)
    assert run_main(score, drawn, "--scorer", "vqa", *JUDGE, "++ar.model=unloadable") == 1
    assert "these weights are damaged" in capsys.readouterr().err
    assert all(row["scores"]["vqa"] == red(row) / 255 for row in run)
    scored(drawn, "vqa", f"ar.engine={ENGINE}", "--model", "contrary")
    assert all(row["scores"]["vqa"] == 1 - red(row) / 255 for row in run)


@pytest.mark.slow
def test_vqa_follows_a_repaired_and_grown_run(rough, scored, monkeypatch):
    assert counts(scored(rough, "vqa", *JUDGE)[0]) == (10, 2, 0, 0)
    monkeypatch.setenv("ENGINE_MENDED", "1")
    make_run(rough, ROUGH_ROWS, *DRAW, "samples=3", "output.image_format=jpeg")
    assert counts(scored(rough, "vqa", *JUDGE)[0]) == (18, 0, 0, 0)
    assert all(row["scores"]["vqa"] == red(row) / 255 for row in genbatch.open_run(rough))


def test_a_judge_sees_an_edits_input_then_its_output_and_the_benchmarks_prompt(tmp_path, capsys):
    for shade in (200, 201):
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(tmp_path / f"{shade}.png")
    rows = [{"prompt": "x" * (shade - 197), "image": f"{shade}.png"} for shade in (200, 201)]
    edits = make_run(tmp_path / "run", rows, *DRAW, "modality=img2img", "data.template=Please: {prompt}")
    Image.new("RGB", (8, 8)).save(tmp_path / "201.png")
    assert run_main(score, edits, "--scorer", "judge", *REPORTER, "data.template={prompt}") == 3
    assert "1 x input pictures gone" in capsys.readouterr().out
    kept, changed = genbatch.open_run(edits)
    assert kept["scores"] == {"judge.length": 3, "judge.red.0": 200, "judge.red.1": red(kept)}
    assert set(changed["scores"].values()) == {None}

    assert run_main(score, edits, "--scorer", "vqa", *JUDGE) == 0
    assert "vqa sees only the output. --scorer judge" in capsys.readouterr().out


def test_a_rating_off_its_scale_is_no_score_where_the_schema_was_ignored(tmp_path, scored):
    answers = ['{"score": 7}', '{"score": 85}', '{"score": -1}', '{"rating": 7}']
    run = make_run(tmp_path / "run", [{"prompt": f"reply:{each}\n"} for each in answers], *DRAW)
    (line,) = scored(run, "judge", *REPORTER)
    assert (line["mean"], counts(line)) == (7, (1, 0, 0, 3))


def test_each_question_gets_an_answer_and_an_unreadable_one_is_no_zero(tmp_path, scored):
    yes, no = 'reply:{"answer": "Yes."}', 'reply:{"answer": false}'
    chosen = {"question": 'reply:{"answer": 2}', "choices": [1, 2], "answer": 2}
    questions = [[yes, no, no, yes, yes], json.dumps([no]), [chosen, no], yes, [yes, "reply:Yes"], []]
    questions.append(['reply:{"answer": "perhaps"}'])
    run = make_run(tmp_path / "run", [{"prompt": "a cat", "asks": each} for each in questions], *DRAW)
    assert counts(scored(run, "judge", *REPORTER, "--questions", "asks")[0]) == (4, 0, 0, 3)
    assert [row["scores"]["judge"] for row in genbatch.open_run(run)] == [0.6, 0, 0.5, 1, None, None, None]


@pytest.mark.parametrize(
    ("data", "columns", "own"),
    [
        ({}, ["prompt"], None),
        ({"template": "{style}, {caption}"}, ["style", "Caption"], "Caption"),
        ({"template": "{longer}, 4k"}, ["prompt", "longer"], "prompt"),
        ({"template": "a photo of {animal}"}, ["animal", "caption"], "animal"),
        ({"template": "a {colour} {animal}"}, ["animal", "colour"], None),
        ({"prompt_column": "caption"}, ["prompt", "caption"], None),
    ],
)
def test_the_benchmarks_prompt_is_the_column_that_a_template_dressed_up(originals, data, columns, own):
    run = Run.open(originals("drawn"))
    run.manifest.data.update(data)
    assert prompts.own_prompt_column(run, columns) == own


def test_a_prompt_that_an_earlier_run_rewrote_is_judged_as_it_began(originals):
    run = Run.open(originals("drawn"))
    run.manifest.data.update(path=str(originals("answered")), prompt_column="run.text")
    assert prompts.own_prompt_column(run, ["prompt", "answer"]) == "prompt"

    run.manifest.data["path"] += "-moved"
    with pytest.raises(SettingsError, match=r"--prompt prompt .* --prompt run\.prompt"):
        prompts.own_prompt_column(run, ["prompt", "answer"])
    assert prompts.own_prompt_column(run, ["prompt", "run"]) is None


def test_points_drawn_from_different_columns_ask_which_is_the_prompt(drawn, tmp_path):
    other = Run.open(shutil.copytree(drawn, tmp_path / "other"))
    other.manifest.data["prompt_column"] = "tag"
    other.directory.put("run.json", other.manifest.encode())
    with pytest.raises(SettingsError, match=r"from 'prompt', 'tag'\. .* --prompt"):
        run_main(score, drawn, other.directory, "--scorer", "clip")


@pytest.mark.slow
def test_the_script_that_slurm_is_given_scores_and_its_last_job_writes_the_table(
    drawn, tmp_path, monkeypatch
):
    scripts, table = [], tmp_path / "table.csv"
    monkeypatch.setattr(slurm_site, "_show", lambda what: [])
    monkeypatch.setattr(slurm, "submit", lambda script, *_, **__: scripts.append(script) or ["1", "2"])
    arguments = ["--scorer", "vqa", "--again", "--csv", table, *JUDGE, "launcher=slurm", "workers=3"]
    assert run_main(score, drawn, *arguments) == 0
    environment = os.environ | {"ENGINE_TRACE": str(trace := tmp_path / "trace")}
    for words in ([], ["wait=true"]):
        assert not table.exists()
        subprocess.run(["bash", "-c", *scripts, "task", *words], env=environment, check=True)
    assert trace.read_text().count('"batch"') == 24 and ",24,0,0,0," in table.read_text()
