import csv
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from jobs import ROOT, score, status
from tests.running.hub import files_in
from tests.running.job import IMAGE, JUDGE, TEXT, wait_until
from tests.running.test_loras import demo_lora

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
    for limit, array in ((30, "1-7:3"), (60, "0,5"), (80, "2")):
        submit(job, array, *IMAGE, f"data.limit={limit}")
        drain()
        job.assert_whole(limit)
    assert len(job.requested()) == 80


def test_eight_tasks_for_three_rows_load_no_model_in_vain(job):
    job.write(["a", "refuse", "c"])
    submit(job, "0-7", *IMAGE)
    drain()
    job.assert_whole(3, failed=[1])
    assert len(job.trace("load")) <= len(job.requested()) == 3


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
    [array], _ = launch(job, *TEXT, "workers=1")
    wait_until(lambda: len(job.requested()) == 3)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", f"--wrap=touch {job.folder / 'awake'}")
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


def queued(job, *overrides):
    """What Slurm says of an array that is held, and then cancelled."""
    arrays, last = launch(job, *overrides, "++slurm.flags=['--hold']")
    shown = slurm("scontrol", "--oneliner", "show", "job", arrays[0])
    slurm("scancel", last, *arrays)
    return shown


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), ["CPUs/Task=8 ", "MinMemoryNode=62.50G ", "gres:gpu:1"]),
        (("ar.devices=[0,1]",), ["CPUs/Task=16 ", "MinMemoryNode=125G ", "gres:gpu:2"]),
        (("slurm.cpus=2", "slurm.memory=1G"), ["CPUs/Task=2 ", "MinMemoryNode=1G "]),
        (("slurm.partition=capped",), ["CPUs/Task=8 ", "MinMemoryNode=40000M "]),
        (("slurm.partition=managed",), ["CPUs/Task=1 ", "MinMemoryCPU=4000M "]),
    ],
)
def test_a_task_asks_for_its_gpus_share_of_a_node_unless_someone_has_decided(job, overrides, expected):
    job.write(1)
    shown = queued(job, *TEXT, *overrides)
    assert [each for each in expected if each in shown] == expected, shown


def test_a_users_own_flags_are_not_doubled(job):
    job.write(1)
    flags = "slurm.flags=['--gpus=1','--mem-per-gpu=1G','--cpus-per-gpu=2']"
    output = job.run(*TEXT, "launcher=slurm", flags, "dry_run=true").output
    assert not re.search("--gres|--mem=|--cpus-per-task", output)
    slurm("sbatch", "--test-only", script=output[output.index("#!/bin/bash") :])


def test_a_site_that_refuses_requests_for_memory_gets_none(job, monkeypatch):
    job.write(1)
    sbatch = job.folder / "sbatch"
    sbatch.write_text(
        '#!/bin/bash\nscript=$(cat)\n[[ $script != *--mem=* ]] || { echo "no --mem here" >&2; exit 1; }\n'
        f'exec {shutil.which("sbatch")} --hold "$@" <<<"$script"\n'
    )
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{job.folder}:{os.environ['PATH']}")
    code, output = job.run(*TEXT, "launcher=slurm")
    assert code == 0 and "no --mem here" in output
    slurm("scancel", *re.search(r"scancel (.*)", output)[1].split())


def test_settings_are_checked_for_the_gpu_nodes(job):
    job.write(1)
    demo = ("+modality=text2img", "model=demo", "launcher=slurm", "dry_run=true")
    for setting in ("dit.options.offload=model", "dit.quantization=bitsandbytes_4bit", "dit.devices=[0,1]"):
        code, output = job.run(*demo, setting)
        assert code == 0 and "on platform cuda" in output
    code, output = job.run(*demo, "dit.devices=[0,1]", "slurm.gpus=1")
    assert code == 2 and "slurm.gpus=1 is too few" in output
    (job.folder / "deploy.yaml").write_text("{}")
    assert job.run(*demo, "dit.devices=[0,1]", "slurm.gpus=1", "deploy_config=deploy.yaml").code == 0
    assert job.run(*demo, "slurm.gpus=0", "slurm.flags=['--gpus=a100:1']").code == 0
    assert "needs an accelerator" in job.run(*demo, "dit.options.offload=model", "slurm.gpus=0").output


def test_no_more_tasks_are_queued_than_can_get_work(job):
    job.write(3)
    code, output = job.run(*IMAGE, "launcher=slurm", "workers=64")
    assert code == 0 and "Only 3 of the 64 tasks" in output and "(3 tasks)" in output
    drain()
    job.assert_whole(3)
    assert "Nothing was submitted" in job.run(*IMAGE, "launcher=slurm", "workers=64").output
    job.append(["one more"])
    assert "ArrayTaskId=0 " in queued(job, *IMAGE, "workers=64")


def test_submitting_fetches_once_and_no_task_calls_the_hub(job, hub):
    job.write(2)
    hub.push(files_in(ROOT / "pipelines/demo/model") | {"ink.safetensors": demo_lora(1)})
    model = ("+modality=text2img", "dit.model=owner/style", "dit.lora=owner/style/ink.safetensors")
    setup = f"slurm.setup=['export HF_HUB_CACHE={job.folder}/shared']"
    # The stand-in GPUs cannot compute.
    resources = ("platform=cpu", "slurm.gpus=1", "workers=2", setup, "slurm.flags=['--hold']")
    [array], last = launch(job, *model, "dit.steps=1", *resources)
    assert hub.downloads.count("unet/diffusion_pytorch_model.safetensors") == 1
    hub.calls.clear()
    slurm("scontrol", "release", f"{array},{last}")
    drain()
    job.assert_whole(2)
    assert hub.calls == []


def test_an_array_scores_each_sample_once_and_its_last_job_writes_the_table(job):
    job.write(["x" * length for length in range(1, 13)])
    job.run(*IMAGE)
    command = (job.out, "--scorer", "judge", *JUDGE)
    cluster = ("launcher=slurm", "workers=2", "--again", "--csv", "table.csv")
    code, output = job.call(score.main, *command, *cluster)
    assert code == 0 and "(2 tasks)" in output, output
    drain()
    (log,) = (job.out / ".work" / "logs").glob("slurm-*-last.log")
    assert "judge.length" in log.read_text(), log.read_text()
    with open("table.csv") as file:
        line = next(csv.DictReader(file))
    assert (line["mean"], line["scored"]) == ("6.5", "12")
    assert job.call(score.main, *command).code == 0
    assert len(job.requested("ar")) == 12


def test_each_task_has_its_own_card_and_the_job_outlives_a_node(job):
    """The node stays dead, so this test comes last."""
    job.write(["wait"] * 16)
    launch(job, *TEXT, "workers=4", "lease_seconds=5")
    wait_until(lambda: len(job.requested()) == 4)
    seen = sorted((load["host"], load["devices"]) for load in job.trace("load"))
    assert seen == [("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")]
    os.kill(int(os.environ["NODE_PIDS"].split()[1]), signal.SIGKILL)
    (job.folder / "go").touch()
    drain()
    job.assert_whole(16)
    assert len(job.requested()) <= 18
