"""Real processes, killed, stopped and starved."""

import json
import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from jobs import ROOT
from tests.running.job import IMAGE, TEXT, on_disk_and_s3, wait_until


def family_of(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.slow
@on_disk_and_s3
def test_fifty_kills_lose_nothing_and_redo_only_the_batches_in_flight(job):
    rows, batch, chance = 1000, 2, random.Random(4)
    job.write(rows)
    # With an hour's lease, a restart that waited for one would never finish.
    command = (*IMAGE, "samples=2", f"dit.batch_size={batch}", "lease_seconds=3600")
    in_flight = 0
    for _ in range(50):
        workers, before = chance.randint(1, 4), len(job.trace("batch"))
        process = job.start(*command, f"workers={workers}", ENGINE_DELAY="0.05")
        if chance.random() < 0.8:
            wait_until(lambda: len(job.trace("batch")) > before)  # noqa: B023
        time.sleep(chance.uniform(0, 0.4))
        family = family_of(process)
        send(family if chance.random() < 0.5 else family[:1], signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: all(is_gone(member.pid) for member in family))  # noqa: B023
        in_flight += workers * 2 * batch  # One batch in the engine, and one on its way to the disk.
        keys = [(row["row"], row["sample"]) for row in job.rows()]
        assert len(keys) == len(set(keys))
    assert job.run(*command, "workers=2").code == 0
    job.assert_whole(rows, 2)
    assert len(job.requested()) - rows * 2 <= in_flight


@pytest.mark.parametrize(
    "names",
    [
        "SIGINT",
        *(pytest.param(names, marks=pytest.mark.slow) for names in ("SIGTERM", "SIGUSR1", "SIGUSR1 SIGTERM")),
    ],
)
@on_disk_and_s3
def test_a_signal_saves_finished_rows_and_leaves_no_child(job, names):
    job.write(["a", "b", "c", "hang", "e"])
    process = job.start(*TEXT, ENGINE_HELPER="1")
    wait_until(lambda: (3, 0) in job.requested())
    family = family_of(process)
    assert job.status()["live_workers"] == 1
    for name in names.split():
        process.send_signal(signal.Signals[name])
    assert process.wait(10) - 128 in [signal.Signals[name] for name in names.split()]
    assert len(family) == 3
    assert all(is_gone(member.pid) for member in family)
    assert [job.status()[count] for count in ("done", "missing", "live_workers")] == [3, 2, 0]
    assert "jobs.generate" in job.status()["command"]


@pytest.mark.slow
@on_disk_and_s3
def test_a_stopped_worker_changes_no_committed_row(job):
    job.write(32)
    late = job.start(*TEXT, "lease_seconds=1", ENGINE_DELAY="0.2", ENGINE_MARK=" late")
    wait_until(lambda: len(job.requested()) > 2)
    family = family_of(late)
    send(family, signal.SIGSTOP)
    wait_until(lambda: job.status()["stalled_workers"] == 1)
    assert job.run(*TEXT).code == 0
    committed = job.rows()
    send(family, signal.SIGCONT)
    assert late.wait() == 0
    assert job.rows() == committed
    job.assert_whole(32)


def test_a_worker_without_work_loads_no_model(job):
    job.write(["hang"])
    job.start(*TEXT, "lease_seconds=4")
    wait_until(job.requested)
    code, output = job.run(*TEXT)
    assert code == 0
    assert "Other workers are still at it" in output
    assert len(job.trace("load")) == 1


@pytest.mark.parametrize("poison", ["segfault", pytest.param("hang", marks=pytest.mark.slow)])
@on_disk_and_s3
def test_a_deadly_row_is_isolated_and_fails_alone(job, poison):
    job.write([poison if row == 6 else f"prompt {row}" for row in range(40)])
    assert job.run(*TEXT, "ar.batch_size=4", "workers=2", "hang_seconds=2").code == 3
    job.assert_whole(40, failed=[6])
    assert job.status()["failed_by_cause"] == {"crashed or hung the worker": 1}
    assert job.requested().count((6, 0)) <= 6


@pytest.mark.slow
def test_a_row_does_not_fail_because_earlier_commands_were_killed_on_it(job):
    job.write(["hang", "b", "c"])
    for count in range(1, 5):
        process = job.start(*TEXT)
        wait_until(lambda: len(job.requested()) == count)  # noqa: B023
        family = family_of(process)
        send(family, signal.SIGKILL)
        process.wait()
        wait_until(lambda: all(is_gone(member.pid) for member in family))  # noqa: B023
    (job.folder / "awake").touch()
    assert job.run(*TEXT).code == 0
    job.assert_whole(3)
    assert job.requested()[4:] == [(1, 0), (2, 0), (0, 0)]  # Should it kill the job, the rest is done.


@pytest.mark.slow
@on_disk_and_s3
def test_32_processes_create_one_run(job):
    job.write(200)
    processes = [job.start(*IMAGE) for _ in range(32)]
    assert [process.wait() for process in processes] == [0] * 32, [p.stdout.read() for p in processes]
    assert job.store.names() == ["data", "run.json"]
    job.assert_whole(200)
    assert len(job.requested()) == 200


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_a_full_disk_gives_a_clear_error_and_a_clean_resume(job):
    job.write(400)
    job.out.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", job.out], check=True)
    try:
        code, output = job.run(*IMAGE)
        assert code == 1
        assert "No space left on device" in output
        assert 0 < len(job.rows()) < 400
        subprocess.run(["mount", "-o", "remount,size=20m", job.out], check=True)
        assert job.run(*IMAGE).code == 0
        job.assert_whole(400)
    finally:
        subprocess.run(["umount", "--lazy", job.out], check=True)


def test_a_file_system_without_locks_makes_no_difference(job):
    job.write(40)
    (job.folder / "sitecustomize.py").write_text(
        "import errno, sys\n"
        "def refuse(event, _):\n"
        "    if event in ('fcntl.flock', 'fcntl.lockf'):\n"
        "        raise OSError(errno.ENOLCK, 'No locks available')\n"
        "sys.addaudithook(refuse)\n"
    )
    assert job.start(*TEXT, "workers=2", PYTHONPATH=f"{job.folder}:{ROOT}").wait() == 0
    job.assert_whole(40)


def test_workers_get_their_own_gpus(job, monkeypatch):
    job.write(["hang"] * 64)
    process = job.start(
        *TEXT, "platform=cuda", "ar.devices=[0,1]", "workers=auto", CUDA_VISIBLE_DEVICES="2,3,5,7"
    )
    wait_until(lambda: len(job.trace("load")) == 2)
    assert {load["devices"] for load in job.trace("load")} == {"2,3", "5,7"}
    process.terminate()


def test_tasks_of_one_array_do_not_retry_each_other(job, monkeypatch):
    job.write(["refuse", "b"])
    for array in ("41", "41", "42"):
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", array)
        assert job.run(*TEXT).code == 3
    assert job.requested().count((0, 0)) == 2
    assert json.loads((job.out / "run.json").read_text())["format_version"] == 2


@on_disk_and_s3
def test_a_kill_redoes_at_most_a_second_of_text(job):
    job.write(["a", "b", "c", "hang", "e"])
    process = job.start(*TEXT)
    wait_until(lambda: (3, 0) in job.requested() and job.status()["done"] == 3)
    send(family_of(process), signal.SIGKILL)
    process.wait()
    (job.folder / "awake").touch()
    assert job.run(*TEXT).code == 0
    job.assert_whole(5)
    assert job.requested() == [(0, 0), (1, 0), (2, 0), (3, 0), (3, 0), (4, 0)]


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a pid namespace")
@on_disk_and_s3
def test_a_container_that_restarts_within_its_lease_finishes_the_run(job):
    job.write(["hang" if row == 20 else f"prompt {row}" for row in range(64)])
    container = ("unshare", "--pid", "--mount-proc", "--kill-child")
    first = job.start(*TEXT, "lease_seconds=8", inside=container)
    wait_until(lambda: (20, 0) in job.requested())
    send(family_of(first), signal.SIGKILL)
    (job.folder / "awake").touch()
    assert job.start(*TEXT, "lease_seconds=8", inside=container).wait() == 0
    job.assert_whole(64)


def test_a_worker_holds_no_more_than_its_share_of_a_small_job(job):
    job.write(["hang"] * 64)
    job.start(*TEXT, "ar.options.fills_its_window=true", SLURM_ARRAY_TASK_COUNT="4")
    wait_until(job.requested)
    assert len(job.requested()) <= 4


@pytest.mark.slow
def test_one_prompts_samples_are_shared_among_workers(job):
    job.write(1)
    assert job.start(*IMAGE, "samples=200", "workers=3", ENGINE_DELAY="0.05").wait() == 0
    job.assert_whole(1, 200)
    assert len({batch["pid"] for batch in job.trace("batch")}) == 3
