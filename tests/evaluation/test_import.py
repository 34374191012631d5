import json
from statistics import fmean

import pytest

import genbatch
from jobs import score
from jobs.evaluation.points import find_points
from prompt_utils.errors import SettingsError
from tests.evaluation.conftest import ROWS
from tests.evaluation.support import counts, redraw_rows_from_4, run_main, write_rows


def geneval_results(folder, is_correct, samples):
    """In no order, as GenEval lists its folders."""
    return [
        {
            "filename": f"{folder}/{index:05d}/samples/{sample:04d}.png",
            **{name: row[name] for name in ("tag", "prompt")},
            "correct": is_correct(index, sample),
            "reason": "",
            "metadata": json.dumps(row),
            "details": "{}",
        }
        for sample in range(samples)
        for index, row in reversed(list(enumerate(ROWS)))
    ]


def stored(directory, name):
    return [row["scores"].get(name) for row in genbatch.open_run(directory)]


def test_genevals_results_give_its_mean_of_the_tasks(drawn, scored, tmp_path):
    results = geneval_results("exports/geneval", lambda row, sample: sample < row, 4)
    line = scored(drawn, None, "--from", write_rows(tmp_path / "results.jsonl", results))[0]
    tasks = [fmean(each["correct"] for each in results if each["tag"] == tag) for tag in ("one", "two")]
    assert line["mean"] == pytest.approx(fmean(tasks)) != fmean(each["correct"] for each in results)
    assert stored(drawn, "geneval") == [float(sample < row) for row in range(6) for sample in range(4)]

    results[0]["prompt"] = "another benchmark's"
    with pytest.raises(SettingsError, match="line 1 has row 5 with the prompt"):
        run_main(score, drawn, "--from", write_rows(tmp_path / "results.jsonl", results))


def test_each_point_takes_its_own_file_and_keeps_it_from_a_redrawn_sample(swept, scored, tmp_path):
    first, second = (point.run for point in find_points([swept])[:2])
    files = [
        write_rows(
            tmp_path / f"{right}.jsonl", geneval_results(f"/x/{run.directory.name}", lambda *_, r=right: r, 2)
        )
        for run, right in ((first, True), (second, False))
    ]
    scored(swept, None, "--from", files[1])
    assert [line["mean"] for line in scored(swept, None, "--from", files[0])[:4]] == [1, 0, None, None]
    with pytest.raises(SettingsError, match="is of the point"):
        run_main(score, first.directory, "--from", files[1])

    redraw_rows_from_4(first, like=second)
    with pytest.warns(match="4 samples were drawn again .* --again"):
        assert genbatch.open_run(first.directory).score(from_file=files[0])["scored"][0] == 8
    assert counts(scored(first.directory, None, "--from", files[0], "--again")[0]) == (12, 0, 0, 0)


def test_dpgs_tiles_are_samples_and_a_picture_that_it_left_out_is_unscored(drawn, scored, tmp_path):
    lines = ["/a, b/007.png, 1.0, 0.5, 0.25, 0.25, 0.5", "/a, b/e.png, 0.0, 0.0, 1e-05, 0.0, 2.5e-06"]
    summary = ["Model: a, b", "L1 category scores:", "\tentity: 85.0", "DPG-Bench score: 25.000125"]
    (file := tmp_path / "dpg-bench_results.txt").write_text("\n".join([*lines, *summary, ""]))
    (line,) = scored(drawn, None, "--from", file)
    assert counts(line) == (8, 0, 0, 16) and line["mean"] == pytest.approx(0.25000125)
    assert stored(drawn, "dpg")[:5] == [1, 0.5, 0.25, 0.25, None]


def test_a_table_as_a_spreadsheet_saves_it_gives_a_score_for_each_column(drawn, tmp_path):
    text = (
        "Ratings\n\nID;Sample;Sharp;Safe;Day;Width\n007;0;0,5;TRUE;2024-01-31;3\n;;;;;\n b ;3;N/A;false;;4\n"
    )
    text += "d;0;1,125;;;\n"
    (file := tmp_path / "mine.csv").write_text(text, "utf-8-sig")
    with pytest.warns() as warned:
        table = genbatch.open_run(drawn).score(from_file=file)
    assert any(str(each.message).startswith("Not imported: 'day', 'width'.") for each in warned)
    assert table[["metric", "mean", "scored"]].values.tolist() == [
        ["mine.safe", 0.5, 2],
        ["mine.sharp", 0.8125, 2],
    ]

    file.write_text("row,sample,sharp\n1,1,7\n")
    with pytest.warns(match="23 samples have no score: not in the file"):
        genbatch.open_run(drawn).score(from_file=file)
    assert stored(drawn, "mine") == [None] * 5 + [7] + [None] * 18 and not any(stored(drawn, "mine.safe"))


def test_a_column_added_to_a_sweeps_own_table_is_its_only_score(swept, scored, tmp_path):
    table = genbatch.open_sweep(swept).to_pandas().drop(columns="prompt_id")
    table.assign(mine=table["dit.steps"] / 2).to_csv(file := tmp_path / "rated.csv")
    lines = scored(swept, None, "--from", file)
    assert [(line["metric"], line["mean"]) for line in lines] == [("rated", 2), ("rated", 4)] * 2


def test_files_of_one_name_are_not_compared_if_they_hold_different_scores(swept, scored, tmp_path):
    for point, column in zip(find_points([swept]), ("sharp", "blurred"), strict=False):
        row = {"point": point.label, "row": 0, "sample": 0, column: 1}
        lines = scored(swept, None, "--from", write_rows(tmp_path / "results.jsonl", [row]))
    assert [line["mean"] for line in lines] == [None, 1, None, None]


def test_numbers_inside_objects_are_scores(drawn, scored, tmp_path):
    file = write_rows(
        tmp_path / "a.jsonl", [{"id": "b", "sample": 0, "of": {"Sharp": 1, "why": "x"}, "z": 2}]
    )
    lines = scored(drawn, None, "--from", file)
    assert {line["metric"]: line["mean"] for line in lines} == {"a.of.sharp": 1, "a.z": 2}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,x\nb,1\n", "no `sample`"),
        ("a.csv", "id,sample,x\n7,0,1\n", "id '7' and sample 0, which drawn has not generated"),
        ("a.csv", "id,sample,x\nb,4,1\n", "sample 4, which drawn has not"),
        ("a.csv", "id,sample,x\nb,0,1\nb,0,2\n", "line 3 .* for the second time"),
        ("a.csv", "id,sample,x\nb,0,1\nb,1,oops\n", "line 3: x is 'oops'"),
        ("a.csv", 'id,sample,x\nb,0,"1,234"\n', "decimal comma or thousands"),
        ("a.csv", "id,sample,x\nb,0,good\n", "no column of scores"),
        ("a.csv", "row,id,sample,x\n0,b,0,1\n", "row 0 with the id 'b', and drawn has another"),
        ("a.csv", "id,sample,x,X\nb,0,1,2\n", "two columns named like 'x'"),
        ("a.jsonl", '{"name": "b", "x": 1}\n', "needs an `id` or a `row`"),
        ("a.txt", "x/b.png, 1.0, 1.0, 0.5\n", "cut short"),
        ("a_detail.txt", "x/b.png, (0, 0, 8, 8), Is it red?, yes\n", "without _detail"),
    ],
)
def test_a_file_that_does_not_fit_the_run_stores_nothing(drawn, tmp_path, name, text, message):
    (file := tmp_path / name).write_text(text)
    with pytest.raises(SettingsError, match=message):
        run_main(score, drawn, "--from", file)
    assert next(iter(genbatch.open_run(drawn)))["scores"] == {}
