"""Means, intervals and rankings, and which rows they may compare."""

import csv
import itertools
import statistics

import numpy as np
import pytest
from PIL import Image

import genbatch
from jobs import generate, score
from jobs.evaluation.matching import match_rows
from jobs.evaluation.points import find_points
from jobs.evaluation.scoring.intervals import mean_score, paired_gap, student
from jobs.evaluation.scoring.ranking import Entrant, rank
from jobs.evaluation.spreadsheet import write_csv
from jobs.store import Run
from jobs.store.ordering import natural_order
from tests.evaluation.support import DRAW, ENGINE, WRITE, green, make_run, run_main


def test_intervals_match_the_textbook():
    assert student([1, 2, 3, 4, 5, 6]) == pytest.approx((3.5, 1.5367, 5.4633), abs=1e-3)
    assert student([1, 2]) == pytest.approx((1.5, -4.8531, 7.8531), abs=1e-3)
    assert mean_score([1] * 8 + [0] * 2) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-3)
    assert mean_score([1] * 10) == pytest.approx((1, 0.7225, 1), abs=1e-3)
    assert mean_score([0.5]) == (0.5, None, None) and mean_score([]) == (None, None, None)
    assert paired_gap(np.zeros(12), np.ones(12)) == pytest.approx((-1, -1, -0.5873), abs=1e-3)


def test_no_interval_has_zero_width():
    for ours, theirs, count in itertools.product([0, 1, 0.3, 10], [0, 1, 0.1], [2, 12]):
        shift = np.arange(count) * (ours == 10)  # Equal gaps between unequal scores differ by rounding.
        for _, low, high in (mean_score([ours] * count), paired_gap(ours + shift, theirs + shift)):
            assert (low, high) == (None, None) or high - low > 0.01


@pytest.mark.parametrize("kind", ["numbers", "verdicts", "gaps"])
def test_a_mean_over_unequal_groups_is_covered_95_times_in_100(kind):
    chance, strata = np.random.default_rng(0), np.repeat([0, 1, 2], [40, 8, 15])
    rates = np.array([0.9, 0.3, 0.6])[strata]
    covered = []
    for _ in range(600):
        passes, others = chance.random((2, len(strata))) < [rates, rates - 0.2]
        if kind == "gaps":
            (_, low, high), truth = paired_gap(passes * 1.0, others * 1.0, strata), 0.2
        else:
            values = passes if kind == "verdicts" else chance.normal(rates, 2 - rates)
            (_, low, high), truth = mean_score(values, strata), 0.6
        covered.append(low <= truth <= high)
    assert 0.93 < statistics.fmean(covered) < 0.99


def test_groups_are_averaged_first():
    assert mean_score([1, 0, 1, 1], np.array([7, 2, 7, 7])).mean == 0.5


def test_points_are_ranked_on_shared_prompts_and_never_across_others():
    def entrant(prompts, scores):
        return Entrant(np.array(prompts), np.array(scores, float), None)

    entrants = [
        entrant([1, 0], [0.8, 0.7]),
        entrant([0, 1, 2], [0.8, 0.9, 0.0]),
        entrant([5], [0.2]),
        entrant([5, 6], [0.1, 9]),
        entrant([9], [5]),
        entrant([], []),
    ]
    standings = rank(entrants, lower_is_better=False)
    places = [each and (each.cohort, each.rank, each.shared) for each in standings]
    assert places == [(0, 2, 2), (0, 1, 2), (1, 1, 1), (1, 2, 1), None, None]
    assert standings[0].gap.mean == pytest.approx(-0.1) and not standings[0].is_told_apart
    assert [each.rank for each in rank(entrants[:2], lower_is_better=True)] == [1, 2]


def test_points_are_paired_on_the_prompts_that_all_have_scored(swept):
    def worth(row):
        if (green(row), row["row"]) in ((10, 0), (2, 3)):
            raise ValueError("no good")
        return green(row) * row["row"]

    with pytest.warns(match="no good"):
        line = genbatch.open_sweep(swept).score(worth).iloc[0]
    gap = student([-8 * row for row in (1, 2, 4, 5)])
    assert (line["gap_mean"], line["gap_low"], line["gap_high"], line["shared_prompts"]) == (*gap, 4)


def test_a_sweep_is_shown_by_point_and_by_column_with_its_verdict(swept, capsys):
    assert run_main(score, swept, "--scorer", "tests.evaluation.support.green", "--by", "tag") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    top = lines.index(
        "dit.guidance dit.steps mean 95% interval against the best prompts scored failed missing unscored"
    )
    assert lines[top + 1] == "2 4 2.000 - -8.000 6 12 0 0 0"
    assert lines[top + 3] == "10 4 10.000 - tied for best 6 12 0 0 0"
    assert lines[top + 6].endswith("tie for best on 6 shared prompts, and are told apart from the rest.")
    assert lines[-1].startswith("two 10 8 10.000")


def two_alone(row):
    return 1 if green(row) == 2 else None


def test_one_point_with_scores_is_neither_best_nor_blamed(swept, capsys):
    run_main(score, *sorted(swept.glob("*steps=4")), "--scorer", f"{__name__}.two_alone")
    shown = capsys.readouterr().out
    assert "for want of scores: dit.guidance=10." in shown
    assert "in common" not in shown and "best" not in shown


def test_blank_pictures_are_counted(tmp_path):
    job = "modality=text2img", "dit.engine=tests.quick_engine.QuickEngine", "samples=2"
    run = make_run(tmp_path / "out", prompts("blank", "kite", tag="ab"), *job)
    assert genbatch.open_run(run).score(green, by=["tag"])["blank"].tolist() == [2, 2, 0]


def early(row):
    return 0.0002 * (row["row"] < 2)


def test_a_leftover_trial_is_not_the_best(tmp_path, capsys):
    rows, out = [{"prompt": f"p{number}"} for number in range(6)], tmp_path / "out"
    make_run(out, rows, "-m", *WRITE, "seed=1,2", "data.limit=2")
    make_run(out, out.with_suffix(".jsonl"), "-m", *WRITE, "seed=2,3")
    capsys.readouterr()
    run_main(score, out, "--scorer", f"{__name__}.early")
    shown = " ".join(capsys.readouterr().out.split())
    assert "No point is best: seed=1, seed=2 and seed=3 tie on 2 shared prompts." in shown
    assert "seed=1 has scores for only 2 of 6 prompts." in shown
    assert "tied for best 0.00020 on 2" in shown


def prompts(*texts, **columns):
    return [
        {"prompt": text} | {name: values[at] for name, values in columns.items()}
        for at, text in enumerate(texts)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "by", "places", "compared"),
    [
        (prompts(*"abc"), prompts(*"xabc", tag="1234"), "prompt", [3, 0, 1, 2], 3),
        (prompts(*"abc", id="123"), prompts(*"xabc", id="1234"), "prompt", [3, 0, 1, 2], 3),
        (prompts(*"abc", id="pqr"), prompts(*"cBa", id="rqp"), "id", [2, 1, 0], 2),
        (prompts(*"aab", tag="123"), prompts(*"ab", tag="23", more="xy"), "prompt", [1, 2], 2),
        (prompts(*"ab"), prompts(*"xy"), "prompt", [2, 3], 0),
    ],
    ids=["a line and a column", "ids that shift", "a reworded prompt", "a repeated prompt", "no overlap"],
)
def test_rows_are_matched_by_id_or_else_by_prompt(tmp_path, ours, theirs, by, places, compared):
    runs = [Run.open(make_run(tmp_path / name, rows, *WRITE)) for name, rows in (("a", ours), ("b", theirs))]
    matching = match_rows(runs)
    assert (matching.by, matching.places[1].tolist()) == (by, places)
    assert len(set(matching.prompts[0]) & set(matching.prompts[1])) == compared


@pytest.mark.slow
def test_a_sweep_over_the_prompt_lines_up_and_is_not_ranked(tmp_path):
    generate.main(["-m", *DRAW, "prompt='kite','cup'", f"output.dir={tmp_path}"])
    assert "1 of 1 rows are matched" in match_rows([point.run for point in find_points([tmp_path])]).note
    assert not genbatch.open_sweep(tmp_path).score(green)["best"].any()


@pytest.mark.slow
def test_other_pictures_under_the_same_names_are_not_compared(tmp_path):
    runs = []
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        Image.new("RGB", (8, 8), "white").save(tmp_path / colour / "same.png")
        Image.new("RGB", (8, 8), colour).save(tmp_path / colour / "own.png")
        job = "modality=img2text", f"ar.engine={ENGINE}", "prompt=Describe."
        runs.append(Run.open(make_run(tmp_path / f"{colour}-run", tmp_path / colour, *job)))
    assert match_rows(runs).note.endswith("not compared on the 1 whose prompts or pictures differ.")


def test_steps_are_in_order_of_size():
    values = ["-1", "2", "10", "ckpt-200/unet", "ckpt-1000/unet", "lr0.25", "lr0.5", "unset"]
    assert sorted(values[3:] + values[:3][::-1], key=natural_order) == values


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    at_risk = ["=1+1", " @SUM(A1)", "-2+3", "+x", "007", "2024-01-01", "1/2", "1e5", "9" * 17]
    safe = ["a,b\n=c", "一只风筝", "-1", "4.5", "1e-05", "512x512"]
    write_csv([{"=name": text, "gap": -0.5} for text in at_risk + safe], tmp_path / "new" / "table.csv")
    with open(tmp_path / "new" / "table.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "gap"]
    assert rows == [[text, "-0.5"] for text in [f"'{text}" for text in at_risk] + safe]
