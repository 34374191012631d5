"""Which hardware a run may go on with, and which devices each worker sees."""

import os
import signal
import threading

import pytest

from jobs import generate
from jobs.plan import points
from jobs.store import Run
from jobs.workers import memory
from jobs.workers.placement import place_workers
from pipelines.settings import ArSettings, Task
from prompt_utils.presets import find_preset
from tests.running.job import IMAGE, TEXT, wait_until


@pytest.fixture
def on(monkeypatch):
    return lambda platform: monkeypatch.setattr(points, "detect_platform", lambda: platform)


def test_later_workers_adopt_what_the_first_accelerator_decided(job, on):
    job.write(2)
    (job.folder / "model").mkdir()
    (job.folder / "model" / "mine.yaml").write_text("platforms: {npu: {dit: {dtype: float16}}}")
    command = (*IMAGE, f"--config-dir={job.folder}", "model=mine")
    assert job.run(*command, "platform=npu", "data.limit=1").code == 0
    on("cuda")
    assert job.run(*command).code == 0
    assert Run.open(job.out).manifest.settings["dit.dtype"] == "float16"


def test_a_cpu_trial_leaves_the_gpu_job_a_run_of_its_own(job, on):
    job.write(2)
    command = (generate.main, *TEXT, f"data.path={job.input}")
    assert job.call(*command, "data.limit=1").code == 0
    on("cuda")
    assert job.call(*command).code == job.call(*command).code == 0
    trial, real = (Run.open(path).manifest for path in sorted((job.folder / "outputs").iterdir()))
    assert (trial.platform, trial.settings["ar.dtype"], trial.rows) == ("cpu", "float32", 1)
    assert (real.platform, real.settings.get("ar.dtype"), real.rows) == ("cuda", None, 2)


@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_cpu_and_a_gpu_share_a_run_only_when_told_to(job, on, first, then):
    job.write(2)
    on(first)
    assert job.run(*TEXT, "ar.dtype=float32", "data.limit=1").code == 0
    on(then)
    assert job.run(*TEXT, "ar.dtype=float32", "data.limit=1").code == 0  # Nothing is left to generate.
    code, output = job.run(*TEXT, "ar.dtype=float32")
    assert code == 2 and f"begun on platform={first}" in output
    assert job.requested() == [(0, 0)]
    assert job.run(*TEXT, "ar.dtype=float32", "accept_new_code=true").code == 0


def test_a_cpu_trial_never_decides_the_dtype(job, on):
    job.write(2)
    assert job.run(*TEXT, "data.limit=1").code == 0
    on("cuda")
    assert job.run(*TEXT, "accept_new_code=true").code == 2
    job.run(*TEXT, f"reuse={job.out}", "output.dir=real")
    assert "ar.dtype" not in Run.open("real").manifest.settings


@pytest.mark.parametrize(
    ("given", "cards"),
    [
        pytest.param({"ROCR": "4,6"}, ["4", "6"], id="slurm with amd_gpu_env"),
        pytest.param({"ROCR": "4,6", "CUDA": "4,6"}, ["4", "6"], id="slurm with no flag"),
        pytest.param({"CUDA": "4,6"}, ["4", "6"], id="slurm with nvidia_gpu_env"),
        pytest.param({"ROCR": "4,5,6", "HIP": "2,0"}, ["6", "4"], id="a user's choice within slurm's"),
        pytest.param({"HIP": "1,3"}, ["1", "3"], id="no slurm"),
    ],
)
def test_rocm_workers_keep_to_the_cards_of_their_task(monkeypatch, given, cards):
    given = {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()}
    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    task = Task(find_preset("text2text", "auto"), ArSettings(), platform="rocm")
    for placement, card in zip(place_workers("auto", [task]), cards, strict=True):
        seen = given | placement.environment
        assert seen["HIP_VISIBLE_DEVICES"] == seen["CUDA_VISIBLE_DEVICES"]
        left = seen.get("ROCR_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
        assert left[int(seen["HIP_VISIBLE_DEVICES"])] == card


@pytest.mark.parametrize(
    ("membership", "file", "counts"),
    [
        ("0::/job_7", "job_7/memory.events", "oom 9\noom_kill {}\noom_group_kill 0\n"),
        (
            "4:memory:/job_7",
            "memory/job_7/memory.oom_control",
            "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n",
        ),
    ],
    ids=["cgroups v2", "cgroups v1"],
)
def test_a_kill_for_memory_says_so_and_names_the_setting(job, monkeypatch, membership, file, counts):
    """The test plays the kernel, which counts the kill and then sends the signal."""
    (job.folder / "cgroup").write_text(f"{membership}\n")
    (counter := job.folder / file).parent.mkdir(parents=True)
    counter.write_text(counts.format(3))
    monkeypatch.setattr(memory, "OWN_CGROUPS", job.folder / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", job.folder)
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    def kill_twice():
        for kills in (1, 2):
            wait_until(lambda: len(job.requested()) == kills)  # noqa: B023
            counter.write_text(counts.format(2 + kills))  # The first kill is for another reason.
            os.kill(job.trace("load")[-1]["pid"], signal.SIGKILL)
        (job.folder / "go").touch()

    job.write(["wait"])
    threading.Thread(target=kill_twice, daemon=True).start()
    _, other, for_memory = job.run(*TEXT).output.split("is started again")
    assert "memory" not in other.partition("log:")[0]
    assert "lack of main memory" in for_memory and "slurm.memory" in for_memory
