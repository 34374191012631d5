import json
import shutil
from dataclasses import replace

import datasets
import pytest

from jobs import ROOT, generate
from jobs.store import Run
from tests.running.job import ENGINE, IMAGE, TEXT, on_disk_and_s3, seed_of, wait_until


@pytest.mark.parametrize("image_format", ["png", "webp", "jpeg"])
def test_datasets_shows_the_pictures(job, image_format):
    job.write(["a", "blank", "refuse", "d", "e"])
    code, output = job.run(*IMAGE, "samples=2", f"output.image_format={image_format}")
    assert code == 3
    assert "2 x blank image" in output
    assert "2 x refused" in output
    job.assert_whole(5, 2, failed=[2])
    shown = datasets.load_dataset(str(job.out), cache_dir=job.folder / "cache")["train"]
    assert len(shown) == 10
    assert (shown[0]["image"].format.lower(), shown[0]["image"].size) == (image_format, (8, 8))


@on_disk_and_s3
def test_bad_rows_fail_alone_and_only_they_are_retried(job, monkeypatch):
    job.input.write_text(
        '{"prompt": "a"}\n{"prompt": \n{"prompt": " "}\n{"prompt": "refuse"}\n{"prompt": "e"}\n'
    )
    assert job.run(*TEXT, "ar.batch_size=4").code == 3
    job.assert_whole(5, failed=[1, 2, 3])
    assert all(f"line {row['row'] + 1}" in row["error"] for row in job.rows() if row["error"])
    assert job.status()["failed_by_cause"]["refused"] == 1

    monkeypatch.setenv("ENGINE_MENDED", "1")
    assert job.run(*TEXT).code == 3
    job.assert_whole(5, failed=[1, 2])
    assert job.requested() == [(0, 0), (3, 0), (4, 0), (3, 0)]


@pytest.mark.parametrize("overrides", [TEXT, (*IMAGE, "bot_task=recaption")])
def test_a_job_whose_first_rows_all_fail_stops(job, overrides):
    job.write(["refuse"] * 2000)
    code, output = job.run(*overrides)
    assert code == 1
    assert "refused: it asked for that" in output
    assert job.status()["failed"] == 50


def test_growing_generates_only_what_is_new_and_lowering_deletes_nothing(job):
    job.write(12)
    assert job.run(*IMAGE, "data.limit=6").code == 0
    assert job.run(*IMAGE, "data.limit=3", "samples=3").code == 0
    assert len(job.rows()) == 12
    assert job.run(*IMAGE, "samples=3").code == 0
    before = job.snapshot()
    assert job.run(*IMAGE, "data.limit=2").code == 0
    assert job.snapshot() == before
    job.assert_whole(12, 3)
    assert len(job.requested()) == 36
    assert len(job.trace("load")) == 3


def test_other_settings_or_an_edited_input_are_refused(job):
    job.write(3)
    assert job.run(*IMAGE, "dit.guidance=2").code == 0
    before = job.snapshot()
    code, output = job.run(*IMAGE, "dit.guidance=5")
    assert code == 2
    assert "dit.guidance: 2.0 in the run, 5.0 now" in output
    assert job.run(*IMAGE, "dit.guidance=2", "dit.batch_size=2", "ar.temperature=1").code == 0
    job.write(["prompt 0", "prompt 1", "prompt 9"])
    code, output = job.run(*IMAGE, "dit.guidance=2")
    assert code == 2
    assert "data.path" in output
    assert job.snapshot() == before


def test_a_model_folder_is_known_by_its_files(job):
    job.write(1)
    model = job.folder / "weights"
    model.mkdir()
    (model / "model.safetensors").write_bytes(b"first")
    assert job.run(*TEXT, f"ar.model={model}").code == 0
    (model / "eval_results.json").write_text("{}")
    assert job.run(*TEXT, f"ar.model={shutil.copytree(model, job.folder / 'copy' / 'weights')}").code == 0
    (model / "model.safetensors").write_bytes(b"other")
    assert job.run(*TEXT, f"ar.model={model}").code == 2


@on_disk_and_s3
def test_a_run_that_never_made_a_row_gives_way_to_mended_settings(job):
    job.write(2)
    code, output = job.run(*TEXT, "ar.model=unloadable")
    assert code == 1
    assert "these weights are damaged" in output
    assert job.run(*TEXT, "ar.model=sound").code == 0
    job.assert_whole(2)


def test_nodes_of_any_platform_agree_on_the_default_directory(job):
    job.write(1)
    named = [
        job.call(generate.main, *TEXT, f"data.path={job.input}", "dry_run=true", extra).output.split("Run: ")[
            1
        ]
        for extra in ("platform=cpu", "platform=cuda", "samples=3", "seed=1")
    ]
    cpu, cuda, more_samples, other_seed = (text.splitlines()[0] for text in named)
    assert cpu == cuda == more_samples != other_seed


def test_thinking_then_drawing_equals_one_job(job):
    job.write(3)
    thoughts, drawn = job.folder / "thoughts", job.folder / "drawn"
    assert job.run(*IMAGE, "bot_task=recaption", "samples=2").code == 0
    assert (
        job.run(*IMAGE, "bot_task=recaption", "samples=2", "topology=ar", f"output.dir={thoughts}").code == 0
    )
    assert job.run(*IMAGE, "topology=dit", f"data.path={thoughts}", f"output.dir={drawn}").code == 0
    assert not any(row["image"] for row in job.rows(thoughts))
    assert job.rows()[3]["recaption"] == f"prompt 1, seen by {seed_of(1, 1)}"
    assert job.results(drawn) == job.results()


def test_duplicate_ids_are_reported_and_run(job):
    job.input.write_text("".join(json.dumps({"id": id, "prompt": "p"}) + "\n" for id in "aba"))
    for extra in ("dry_run=true", "dry_run=false"):
        assert "1 x duplicate id, such as 'a'" in job.run(*TEXT, extra).output
    assert [row["id"] for row in job.rows()] == ["a", "b", "a"]


def test_dry_run_counts_the_whole_input_and_surveys_only_up_to_the_limit(job):
    job.input.write_text("".join(json.dumps({"id": id, "prompt": "p"}) + "\n" for id in "abcb") + "cut\n")
    whole, limited = (
        job.call(generate.main, *TEXT, f"data.path={job.input}", "dry_run=true", f"data.limit={limit}").output
        for limit in (9, 3)
    )
    for expected in ("rows: 5\n", "1 x duplicate id, such as 'b'", "1 x malformed line"):
        assert expected in whole
        assert expected not in limited
    assert "rows: 5, limited to 3\n" in limited


def test_dry_run_surveys_the_input_and_writes_nothing(job):
    job.input.write_text('{"question": "What is it?", "image": "gone.png"}\n')
    code, output = job.run("modality=img2text", f"ar.engine={ENGINE}", "dry_run=true", "platform=npu")
    assert code == 0
    for expected in ("rows: 1", "question", "gone.png", "topology: ar"):
        assert expected in output
    assert list(job.folder.iterdir()) == [job.input]


def test_a_typed_value_is_never_replaced_by_the_runs(job):
    job.write(2)
    (job.folder / "model").mkdir()
    (job.folder / "model" / "mine.yaml").write_text("dit: {steps: 8}\nplatforms: {cpu: {dit: {steps: 2}}}")
    command = (*IMAGE, f"--config-dir={job.folder}", "model=mine")
    assert job.run(*command, "platform=cpu", "dit.options.bias={1:2}").code == 0
    code, output = job.run(*command, "dit.options.bias={1:2}", "dit.steps=8")
    assert code == 2
    assert "dit.steps: 2 in the run, 8 now" in output


def test_an_earlier_run_that_has_grown_cannot_leave_stale_samples(job):
    job.write(1)
    thinking = (*IMAGE, "topology=ar", f"output.dir={job.folder / 'thoughts'}")
    drawing = (*IMAGE, "topology=dit", f"data.path={job.folder / 'thoughts'}", "samples=2")
    assert [job.run(*command).code for command in (thinking, drawing, (*thinking, "samples=2"))] == [0, 0, 0]
    assert job.run(*drawing).code == 2


def test_a_smaller_command_does_not_shrink_a_live_run(job):
    job.write(["a", "b", "hang"])
    job.start(*TEXT)
    wait_until(lambda: (2, 0) in job.requested())
    job.run(*TEXT, "data.limit=2")
    assert job.status()["total"] == 3


def test_a_mistyped_model_is_not_submitted(job):
    job.write(1)
    code, output = job.run("modality=text2text", "ar.model=/no/such/folder", "launcher=slurm", "workers=4")
    assert code == 2
    assert "ar.model=/no/such/folder is not a folder" in output


def test_a_dry_run_refuses_a_missing_model_folder_in_any_point(job):
    job.write(1)
    demo = ROOT / "pipelines/demo/model"
    code, output = job.run("-m", "modality=text2img", f"dit.model={demo},{job.folder}/gone", "dry_run=true")
    assert code == 2
    assert "gone is not a folder" in output


def test_engines_are_told_the_runs_first_day_and_whether_only_sampling_varies_a_row(job):
    job.write(["task"] * 3)
    assert job.run(*TEXT, "data.limit=1").code == 0
    began = Run.open(job.out).manifest.began
    Run.open(job.out).amend(lambda manifest: replace(manifest, began="2020-02-02"))
    assert job.run(*TEXT, "samples=2").code == 0
    assert [row["text"] for row in job.rows()[:2]] == [f"{began} False", "2020-02-02 True"]
    for name, setting in ("greedy", "ar.temperature=0"), ("continued", f"data.path={job.out}"):
        assert job.run(*TEXT, "samples=2", setting, f"output.dir={name}").code == 0
        assert job.rows(name)[0]["text"].endswith("False")
