import pytest

from tests.running.job import IMAGE, TEXT, wait_until

RECAPTION = (*IMAGE, "+bot_task=recaption", "samples=2")


def test_points_share_models_and_thoughts_and_match_lone_runs(job):
    job.write(5)
    assert job.run("-m", *RECAPTION, "dit.guidance=1,3,5", "dit.steps=8,20").code == 0
    assert [load["stage"] for load in job.trace("load")] == ["ar", "dit"]
    assert (len(job.requested("ar")), len(job.requested("dit"))) == (10, 60)
    assert job.status()["done"] == 60
    for guidance in (1, 3, 5):
        for steps in (8, 20):
            point = (f"dit.guidance={guidance}", f"dit.steps={steps}")
            alone = job.folder / f"alone{guidance}{steps}"
            assert job.run(*RECAPTION, *point, f"output.dir={alone}").code == 0
            assert job.results(job.out / ",".join(point)) == job.results(alone)


def test_adding_a_value_runs_only_the_new_points(job):
    job.write(2)
    assert job.run("-m", *RECAPTION, "dit.guidance=1,3", "dit.steps=8").code == 0
    assert job.run("-m", *RECAPTION, "dit.guidance=1,3", "dit.steps=8,20").code == 0
    assert (len(job.requested("ar")), len(job.requested("dit"))) == (4, 16)
    assert len(job.status()["points"]) == 4


def test_each_model_loads_once_and_a_failed_point_stops_no_other(job):
    job.write(2)
    code, output = job.run("-m", *IMAGE, "dit.steps=1,2", "dit.model=first,unloadable,last")
    assert code == 1
    assert "dit.steps=2,dit.model=unloadable: RuntimeError" in output
    assert [load["model"] for load in job.trace("load")] == ["first", "last"]
    assert (job.status()["done"], job.status()["missing"]) == (8, 4)


def test_a_failed_thought_is_retried_for_every_point(job, monkeypatch):
    job.write(["a", "refuse"])
    assert job.run("-m", *RECAPTION, "dit.steps=1,2").code == 3
    monkeypatch.setenv("ENGINE_MENDED", "1")
    assert job.run("-m", *RECAPTION, "dit.steps=1,2").code == 0
    assert (len(job.requested("ar")), len(job.requested("dit"))) == (6, 8)


def test_one_command_sweeps_topologies(job):
    job.write(2)
    assert job.run("-m", *IMAGE, "topology=ar,dit,ar_dit").code == 0
    ar, dit, both = (job.rows(job.out / f"topology={name}") for name in ("ar", "dit", "ar_dit"))
    assert [row["recaption"] for row in ar] == [row["recaption"] for row in both]
    assert (ar[0]["image"], dit[0]["recaption"]) == (None, None)
    assert len(job.requested("ar")) == 2


def test_swept_text_cannot_leave_the_sweep(job):
    job.write(1)
    assert job.run("-m", *IMAGE, "dit.negative_prompt='../../x','..\\x'").code == 0
    assert len(job.status()["points"]) == 2


@pytest.mark.slow
def test_concurrent_commands_think_once(job):
    job.write(24)
    sweeps = [
        job.start("-m", *RECAPTION, "dit.steps=1,2", "workers=2", ENGINE_DELAY="0.03") for _ in range(2)
    ]
    assert [sweep.wait() for sweep in sweeps] == [0, 0]
    assert (len(job.requested("ar")), len(job.requested("dit"))) == (48, 96)


def test_status_sees_a_sweep_that_is_still_thinking(job):
    job.write(["a", "hang"])
    job.start("-m", *RECAPTION, "dit.steps=1,2")
    wait_until(lambda: (1, 0) in job.requested() and job.status()["thoughts"]["done"] == 2)
    assert job.status()["live_workers"] == 1


def test_a_worker_goes_on_to_free_points_before_it_waits_for_a_held_one(job):
    job.start(
        "-m",
        *TEXT,
        "prompt='wait','b','c'",
        "data.path=null",
        "workers=2",
        "lease_seconds=3600",
        ENGINE_DELAY="0.1",
    )
    wait_until(lambda: len(job.requested()) == 3)
    assert len({batch["pid"] for batch in job.trace("batch")}) == 2
