import os
import re
import shlex
import subprocess
import sys

import pytest

from jobs import ROOT, status
from tests.running.job import IMAGE, TEXT, wait_until

pytestmark = pytest.mark.slurm


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def slurm(*command, script=None):
    return subprocess.run(command, input=script, capture_output=True, text=True, check=True).stdout.strip()


def submit(job, array, *overrides):
    command = shlex.join([sys.executable, "-m", "jobs.generate", *job.arguments(*overrides)])
    return slurm(
        "sbatch", "--parsable", "--requeue", f"--array={array}", script=f"#!/bin/bash\nexec {command}\n"
    )


def launch(job, *overrides):
    code, output = job.run(*overrides, "launcher=slurm")
    assert code == 0, output
    last, *arrays = re.search(r"scancel (.*)", output)[1].split()
    return arrays, last


def drain():
    wait_until(lambda: not slurm("squeue", "-h"), 240)


def test_any_array_spec_joins_the_same_run(job):
    job.write(80)
    for limit, array in ((20, "0-3"), (40, "1-7:2"), (60, "0,3,5"), (80, "2")):
        submit(job, array, *IMAGE, f"data.limit={limit}")
        drain()
        job.assert_whole(limit)
    assert len(job.requested()) == 80


def test_eight_tasks_for_three_rows_load_one_model(job):
    job.write(["a", "refuse", "c"])
    submit(job, "0-7", *IMAGE)
    drain()
    job.assert_whole(3, failed=[1])
    assert len(job.trace("load")) == 1


def test_a_requeued_task_carries_on(job, monkeypatch):
    monkeypatch.setenv("ENGINE_DELAY", "0.1")
    job.write(60)
    array = submit(job, "0", *TEXT)
    wait_until(lambda: len(job.requested()) > 3)
    slurm("scontrol", "requeue", f"{array}_0")
    drain()
    job.assert_whole(60)
    assert len(job.trace("load")) == 2
    assert len(job.requested()) <= 61


def test_the_warning_signal_requeues_that_task_once(job, monkeypatch):
    monkeypatch.setenv("ENGINE_DELAY", "0.1")
    job.write(60)
    [array], _ = launch(job, *TEXT, "workers=1", "slurm.time=10")
    wait_until(lambda: len(job.requested()) > 3)
    slurm("scancel", "--batch", "--signal=USR1", f"{array}_0")
    drain()
    job.assert_whole(60)
    assert "Restarts=1 " in slurm("scontrol", "show", "job", f"{array}_0")
    log = (job.out / ".work" / "logs" / f"slurm-{array}_0.log").read_text()
    assert log.count("Loading") == 2


def test_preemption_requeues_the_task(job):
    job.write(["a", "b", "hang"])
    [array], _ = launch(job, *TEXT, "workers=1", "slurm.cpus=8")
    wait_until(lambda: len(job.requested()) == 3)
    slurm("sbatch", "--partition=urgent", f"--wrap=touch {job.folder / 'awake'}")
    drain()
    job.assert_whole(3)
    assert len(job.requested()) == 4
    assert "Restarts=1 " in slurm("scontrol", "show", "job", f"{array}_0")


def test_the_last_task_finishes_what_a_cancelled_one_left(job, monkeypatch):
    monkeypatch.setenv("ENGINE_DELAY", "0.1")
    job.write(40)
    [array], _ = launch(job, *TEXT, "workers=1")
    wait_until(lambda: len(job.requested()) > 3)
    slurm("scancel", array)
    drain()
    job.assert_whole(40)
    assert "Restarts=0 " in slurm("scontrol", "show", "job", f"{array}_0")


def test_a_sweep_past_the_array_limit_keeps_users_text_as_text(job):
    job.write(8)
    job.out = job.folder / "it's $(touch hacked) 100%j, `x`"
    text = "'; touch hacked; $(touch hacked)\r\n#SBATCH --partition=none"
    overrides = ("-m", *IMAGE, "bot_task=recaption", "dit.steps=1,2", f"ar.system_prompt={text}")
    arrays, _ = launch(job, *overrides, "workers=10", "slurm.throttle=3", "slurm.setup=echo ready")
    drain()
    assert len(arrays) == 2
    assert job.status()["done"] == 16
    assert len(job.requested("ar")) == 8
    assert job.run(*overrides).code == 0  # So the tasks had these very settings.
    assert not list(job.folder.rglob("hacked"))
    assert (job.out / ".work" / "logs" / f"slurm-{arrays[0]}_0.log").read_text().startswith("ready")


def test_a_dry_run_prints_the_script_and_a_refused_submission_fails(job):
    job.write(1)
    code, output = job.run(*TEXT, "launcher=slurm", "slurm.partition=nowhere", "dry_run=true")
    assert code == 0
    assert "#SBATCH --partition=nowhere" in output
    assert os.listdir(job.folder) == [job.input.name]
    code, output = job.run(*TEXT, "launcher=slurm", "slurm.partition=nowhere")
    assert code == 1
    assert "invalid partition" in output.lower()
    assert "Submitted" not in job.call(status.main, job.out).output


def test_a_refused_submission_leaves_a_queued_one_its_log_folder(job):
    job.write(1)
    [array], last = launch(job, *TEXT, "slurm.flags=['--hold']")
    assert job.run(*TEXT, "launcher=slurm", "slurm.partition=nowhere").code == 1
    assert "Submitted" in job.call(status.main, job.out).output
    slurm("scontrol", "release", f"{array},{last}")
    drain()
    job.assert_whole(1)


def test_a_dry_runs_script_can_be_submitted_and_names_a_real_command(job):
    job.write(["a", "refuse"])
    output = job.run(*TEXT, "launcher=slurm", "dry_run=true").output
    slurm("sbatch", script=output[output.index("#!/bin/bash") :])
    drain()
    job.assert_whole(2, failed=[1])
    assert job.status()["command"].endswith("launcher=slurm")
