"""An engine that misbehaves costs the rows at fault, and never the job's other rows or its time."""

import pytest

from tests.running.job import IMAGE, TEXT


def prompts(count, **at):
    special = {row: prompt for prompt, rows in at.items() for row in rows}
    return [special.get(row, f"prompt {row}") for row in range(count)]


def test_one_command_gets_past_rows_that_make_the_engine_raise(job):
    bad = [0, 77, 199]
    job.write(prompts(200, **{"raise": bad}))
    for _ in range(2):
        code, output = job.run(*TEXT, "ar.batch_size=8")
        assert code == 3
        job.assert_whole(200, failed=bad)
    assert "3 x crashed the engine" in output
    assert "the device fell off the bus" in output


@pytest.mark.slow
def test_a_row_that_spoils_its_process_fails_alone(job):
    job.write(prompts(40, spoil=[9]))
    assert job.run(*TEXT, "ar.batch_size=4").code == 3
    job.assert_whole(40, failed=[9])


def test_an_engine_that_always_raises_stops_the_job(job):
    job.write(["raise"] * 200)
    code, output = job.run(*TEXT)
    assert code == 1
    assert "the device fell off the bus" in output
    assert job.status()["failed"] == 5


def test_a_row_with_many_samples_does_not_reload_the_model_for_each(job):
    job.write(["raise", "b"])
    assert job.run(*TEXT, "samples=16", "ar.batch_size=16").code == 3
    job.assert_whole(2, 16, failed=[0])
    assert len(job.trace("load")) <= 5


def test_a_run_of_like_failures_stops_the_job(job):
    job.write(prompts(2000, refuse=range(10, 2000)))
    code, output = job.run(*TEXT)
    assert (code, job.status()["done"], job.status()["failed"]) == (1, 10, 50)
    assert "refused: it asked for that" in output


def test_a_stretch_of_unreadable_rows_does_not_stop_a_job_that_works(job):
    job.write(["a", *[" "] * 80, "b"])
    assert job.run(*TEXT, "ar.batch_size=4").code == 3
    job.assert_whole(82, failed=range(1, 81))


def test_the_first_of_two_answers_is_kept_and_a_childs_end_is_not_the_jobs(job):
    job.write(["twice", "fork", "c"])
    assert job.run(*TEXT).code == 0
    job.assert_whole(3)


def test_an_engine_that_drops_a_request_stops_the_job(job):
    job.write(["a", "drop", "c"])
    code, output = job.run(*TEXT)
    assert code == 1
    assert "without a result for every request" in output
    assert job.status()["missing"] == 1


@pytest.mark.parametrize(
    ("prompt", "overrides"), [("surrogate", TEXT), ("wide", (*IMAGE, "output.image_format=webp"))]
)
def test_a_result_that_cannot_be_stored_fails_its_row(job, prompt, overrides):
    job.write(["a", prompt, "c"])
    assert job.run(*overrides).code == 3
    job.assert_whole(3, failed=[1])
    assert job.status()["failed_by_cause"] == {"result cannot be stored": 1}


@pytest.mark.slow
def test_a_hang_while_loading_is_timed(job):
    job.write(2)
    code, output = job.run(*TEXT, "ar.model=never-loads", "hang_seconds=2")
    assert code == 1
    assert "no progress within hang_seconds while loading" in output


def test_cut_replies_and_the_cost_are_counted(job, monkeypatch):
    monkeypatch.setenv("ENGINE_DELAY", "0.2")
    job.write(["abc", "abcdefgh", "abcdefghij", "a"])
    output = job.run(*TEXT, "ar.max_tokens=5", "ar.batch_size=2").output
    assert "cut: 2 x reply reached ar.max_tokens" in output
    assert "device-hours, at" in output
    status, seconds = job.status(), [row["device_seconds"] for row in job.rows()]
    assert min(seconds) >= 0.1  # Batch mates share the time of their batch.
    assert status["device_hours"] == pytest.approx(sum(seconds) / 3600)
    assert (status["cut"], status["tokens_per_second"]) == (2, pytest.approx(14 / sum(seconds)))
    assert all(row["device_name"] for row in job.rows())


def test_failures_that_are_each_worded_anew_stop_a_job_of_one_prompt(job):
    job.write(["refuse anew"])
    assert job.run(*TEXT, "samples=3000").code == 1
    assert job.status()["failed"] == 500
    assert len(job.status()["failed_by_cause"]) < 40


@pytest.mark.slow
def test_an_engine_that_kills_its_process_on_every_row_stops_the_job(job):
    job.write(["segfault"] * 70)
    assert job.run(*TEXT).code == 1
    assert len(job.trace("load")) == 12
