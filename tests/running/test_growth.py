"""A run goes on with an input that has grown, makes lost files again, and lends its samples to a new run."""

import json
import os

import pytest

import genbatch
from jobs import export, generate, report, score
from jobs.store import Run
from tests.running.job import IMAGE, TEXT, on_disk_and_s3, seed_of


@on_disk_and_s3
def test_appended_lines_resume_in_place(job):
    job.write(20)
    assert job.run(*TEXT).code == 0
    before = job.rows()
    job.append(f"prompt {row}" for row in range(20, 50))
    assert job.run(*TEXT).code == 0
    job.assert_whole(50)
    assert job.rows()[:20] == before
    assert len(job.requested()) == 50


@on_disk_and_s3
def test_new_shards_and_lines_come_last_wherever_they_sort(job):
    (shards := job.folder / "shards").mkdir()

    def add(name, *prompts):
        with (shards / name).open("a") as file:
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)

    add("b.jsonl", "b1", "b2")
    add("d.jsonl", "d1")
    assert job.run(*TEXT, f"data.path={shards}").code == 0
    add("a.jsonl", "a1")
    add("b.jsonl", "b3")
    for _ in range(2):
        assert job.run(*TEXT, f"data.path={shards}").code == 0
    assert [row["prompt"] for row in job.rows()] == ["b1", "b2", "d1", "a1", "b3"]
    assert [row["input_file"][0] for row in job.rows()] == list("bbdab")
    assert len(job.requested()) == 5


@on_disk_and_s3
def test_only_a_row_that_is_unfinished_or_failed_may_be_edited(job):
    job.write(["a", "refuse", "c", "d"])
    assert job.run(*TEXT, "data.limit=3").code == 3
    job.write(["a", "mended", "c", "edited"])
    assert job.run(*TEXT).code == 0
    job.assert_whole(4)
    finished = job.rows()
    for prompts, message in (
        (["a", "mended", "C", "edited"], "row 2 (prompts.jsonl line 3): its prompt differs"),
        (["a", "mended", "c"], "row 3 (id '3'): the input no longer has it"),
    ):
        job.write(prompts)
        code, output = job.run(*TEXT)
        assert code == 2
        assert message in output
        assert f"reuse={job.out}" in output
    assert job.rows() == finished


def test_a_rows_other_columns_and_own_values_count_too(job):
    def run(**changes):
        job.input.write_text(json.dumps({"prompt": "a", "tag": "x", "s": 1} | changes) + "\n")
        return job.run(*TEXT, "data.seed_column=s").code

    assert [run(), run(tag="y"), run(s=2), run()] == [0, 2, 2, 0]


@on_disk_and_s3
def test_more_samples_than_a_chunk_holds_are_read_in_order(job):
    job.write(6)
    assert job.run(*IMAGE).code == 0
    assert job.run(*IMAGE, "samples=100").code == 0
    job.assert_whole(6, 100)
    run = Run.open(job.out)
    assert len(run.grid.chunks_of(0)) > 4
    keys = [(record["row"], record["sample"]) for record in run.records(["row", "sample"])]
    assert keys == [(row, sample) for row in range(6) for sample in range(100)]


@on_disk_and_s3
@pytest.mark.parametrize("harm", ["cut", "flipped", "deleted"])
def test_a_damaged_file_is_named_and_made_again(job, harm):
    job.write(40)
    assert job.run(*TEXT).code == 0
    key = "data/train-000001.parquet"
    data = bytearray(job.store.get(key))
    data[60] ^= 1
    job.store.put(key, bytes(data[: len(data) // 2] if harm == "cut" else data))
    if harm == "deleted":
        job.store.delete_tree("data")
    status = job.status()
    assert (status["complete"], status["missing"]) == (False, 40 if harm == "deleted" else 16)
    assert f"{job.out}/{key}" in status["damaged"]
    code, output = job.run(*TEXT)
    assert code == 0
    assert f"{key} is damaged or gone" in output
    job.assert_whole(40)
    assert job.status()["damaged"] == []


def test_decay_that_leaves_size_and_time_alone_is_found_by_reading(job):
    job.write(40)
    assert job.run(*TEXT).code == 0
    part = job.out / "data" / "train-000001.parquet"
    before, data = part.stat(), bytearray(part.read_bytes())
    data[60] ^= 1
    part.write_bytes(data)
    os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
    code, output = job.call(export.main, job.out, "--layout", "jsonl", "--to", job.folder / "to")
    assert code == 1
    assert "train-000001.parquet is damaged" in output
    assert job.run(*TEXT).code == 0
    job.assert_whole(40)


def test_a_finished_run_needs_no_work_folder_to_grow(job):
    job.write(3)
    assert job.run(*TEXT).code == 0
    job.store.delete_tree(".work")
    job.append(["prompt 3"])
    assert job.run(*TEXT).code == 0
    job.assert_whole(4)
    assert len(job.requested()) == 4


@on_disk_and_s3
def test_reuse_copies_each_same_request_with_its_seed(job):
    job.write(["a", "b", "same", "refuse", "same"])
    assert job.run(*TEXT, "samples=2").code == 3
    job.write(["new", "same", "b", "refuse", "same", "a", "same"])
    second, before = f"{job.out}-second", len(job.requested())
    for _ in range(2):
        code, output = job.run(*TEXT, "samples=2", f"reuse={job.out}", f"output.dir={second}")
        assert code == 3
        assert "Reused 8 samples" in output
    origins = [0, 2, 1, 3, 4, 0, 6]
    rows = job.rows(second)
    assert [row["seed"] for row in rows] == [seed_of(row, sample) for row in origins for sample in (0, 1)]
    assert all(row["error"] or row["text"] == f"{row['prompt']}|{row['seed']}" for row in rows)
    assert [row["id"] for row in rows[::2]] == list("0123456")
    assert {row for row, _ in job.requested()[before:]} == {0, 3, 6}


def test_replies_that_ended_below_a_smaller_limit_are_reused(job):
    job.write(["abc", "abcdefgh", "ab"])
    assert job.run(*TEXT, "ar.max_tokens=5").code == 0
    assert f"reuse={job.out}" in job.run(*TEXT, "ar.max_tokens=9").output
    assert job.run(*TEXT, "ar.max_tokens=9", f"reuse={job.out}", "output.dir=longer").code == 0
    assert job.run(*TEXT, "ar.max_tokens=2", f"reuse={job.out}", "output.dir=shorter").code == 0
    assert [row for row, _ in job.requested()[3:]] == [1, 0, 1]
    code, output = job.run(*TEXT, "ar.temperature=2", f"reuse={job.out}", "output.dir=warmer")
    assert code == 2
    assert "ar.temperature" in output
    assert not (job.folder / "warmer").exists()


def test_a_default_folder_grows_in_place_and_says_when_it_redoes_a_siblings_work(job):
    def run(*overrides):
        output = job.call(generate.main, *TEXT, "data.path=prompts.jsonl", *overrides).output
        return output.split("Results: ")[1].split()[0], output

    job.write(["a", "b"])
    first, _ = run()
    job.append(["c"])
    assert run()[0] == first
    job.write(["x", "a", "b", "c"])
    second, output = run("data.limit=1")
    assert second != first
    assert f"reuse={job.folder / first}" in output
    assert run(f"reuse={first}")[0] == second
    job.write(["a", "b", "c"])
    assert run()[0] == first
    assert len(job.requested()) == 4


@on_disk_and_s3
def test_a_sweep_and_its_shared_thoughts_grow_and_are_reused(job):
    sweep = ("-m", *IMAGE, "bot_task=recaption", "dit.guidance=1,2")
    job.write(["a", "b"])
    assert job.run(*sweep).code == 0
    job.append(["c"])
    assert job.run(*sweep).code == 0
    job.write(["c", "new", "a"])
    assert job.run(*sweep, f"reuse={job.out}", f"output.dir={job.out}-second").code == 0
    assert (len(job.requested("ar")), len(job.requested("dit"))) == (4, 8)
    rows = job.rows(f"{job.out}-second/dit.guidance=2")
    assert [row["recaption"] for row in rows] == [f"{row['prompt']}, seen by {row['seed']}" for row in rows]


@pytest.mark.s3
@pytest.mark.parametrize("job", ["s3"], indirect=True)
def test_every_command_and_the_python_api_work_on_a_bucket(job):
    job.write(3)
    run = genbatch.generate(*job.arguments(*IMAGE))
    assert (run.directory, len(run), len(run.to_dataset())) == (job.out, 3, 3)
    judge = ("ar.engine=tests.evaluation.engine.Engine", "ar.model=judge")
    assert job.call(score.main, job.out, "--scorer", "vqa", *judge).code == 0
    assert run.to_pandas()["score.vqa"].notna().all()
    assert job.call(report.main, job.out, "--to", f"{job.out}-report").code == 0
    assert "index.html" in job.store.parent.names("out-report")
    assert job.call(export.main, job.out, "--layout", "jsonl", "--to", f"{job.out}-rows").code == 0
    assert job.call(export.main, job.out, "--layout", "jsonl", "--to", f"{job.out}-rows").code == 2
    assert job.call(export.main, job.out, "--layout", "flat", "--to", f"{job.out}/inside").code == 2
    assert any(name.endswith(".jsonl") for name in job.store.parent.names("out-rows"))
    assert (
        job.run(*TEXT, "++modality=img2text", f"data.path={job.out}", f"output.dir={job.out}-seen").code == 0
    )
    assert not (job.folder / "s3:").exists()
