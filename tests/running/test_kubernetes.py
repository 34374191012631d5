"""The manifest in the docs, with a process in a PID namespace of its own for each pod."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from jobs import ROOT
from jobs.store import open_store
from tests.running.job import ENGINE, wait_until

pytestmark = [
    pytest.mark.s3,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a pid namespace"),
]
PODS = 3


@pytest.mark.parametrize("job", ["s3"], indirect=True)
def test_the_documented_job_survives_pods_that_are_killed_and_evicted(job):
    manifest = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.S)[1])
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value", "the-jobs-uid") for each in container["env"]}
    assert int(variables["GENBATCH_TASKS"]) == manifest["spec"]["parallelism"]
    job.write(["refuse", *["wait"] * 47])
    open_store(job.out).parent.put("prompts.jsonl", job.input.read_bytes())
    data = f"data.path={open_store(job.out).parent / 'prompts.jsonl'}"
    ours = [f"++dit.engine={ENGINE}", f"++{data}", f"++output.dir={job.out}", "lease_seconds=5"]
    program, *arguments = container["command"] + container["args"]
    assert program == "python"

    def start_pod():
        inside = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        environment = os.environ | variables | {"PYTHONPATH": str(ROOT)}
        job.processes.append(subprocess.Popen([*inside, sys.executable, *arguments, *ours], env=environment))
        return job.processes[-1]

    def waiting():
        return len(set(job.requested()) - {(0, 0)})

    killed, evicted, survivor = (start_pod() for _ in range(PODS))
    wait_until(lambda: waiting() == PODS and job.status()["failed"])
    killed.kill()
    [first_process] = psutil.Process(evicted.pid).children()
    first_process.send_signal(signal.SIGTERM)
    assert evicted.wait(30) == 128 + signal.SIGTERM
    replacements = [start_pod(), start_pod()]
    wait_until(lambda: len(job.trace("load")) == PODS + 2)
    (job.folder / "go").touch()
    assert [pod.wait(120) for pod in (survivor, *replacements)] == [3, 3, 3]
    job.assert_whole(48, failed=[0])
    assert job.requested().count((0, 0)) == 1
    assert len(job.requested()) == 48 + 2
