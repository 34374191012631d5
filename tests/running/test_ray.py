"""`launcher=ray` on real clusters."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from jobs import ROOT
from tests.ray_cluster import two_nodes
from tests.running.job import IMAGE, JUDGE, TEXT, wait_until

pytestmark = pytest.mark.ray


def finish(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


@pytest.mark.parametrize("job", ["s3"], indirect=True)
def test_two_nodes_with_no_shared_folder_finish_though_one_is_killed(job, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    job.write(["wait"] * 24)
    (private := job.folder / "outputs").mkdir()
    with two_nodes(private, cpus=2, gpus=2) as cluster:
        command = (*TEXT, "launcher=ray", f"ray.address={cluster.address}", "lease_seconds=5")
        code, output = finish(job.start(*command, f"output.dir={private}/run", **cluster.environment))
        assert code == 2 and "does not share output.dir" in output and "s3://" in output
        assert not (private / "run" / "run.json").exists()

        driver = job.start(*command, "workers=auto", "ar.devices=[0,1]", **cluster.environment)
        wait_until(lambda: len(job.requested()) == 2 or driver.poll() is not None)
        seen = sorted((load["host"], sorted(load["devices"].split(","))) for load in job.trace("load"))
        assert seen == [("n1", ["0", "1"]), ("n2", ["0", "1"])], finish(driver)
        cluster.kill(cluster.nodes[1])
        (job.folder / "go").touch()
        code, output = finish(driver)
    assert code == 0 and "24 of 24 done" in output, output
    job.assert_whole(24)
    assert len(job.requested()) == 25


def test_a_local_cluster_keeps_to_loopback_and_ctrl_c_saves_a_sweep(job, hub):
    job.write(["a", "b", "hang", "d"])
    command = ("-m", *IMAGE, "dit.steps=1,2", "launcher=ray")
    # Whatever Ray asked of the world outside would come to this server.
    proxy = f"http://127.0.0.1:{hub.server_port}"
    driver = job.start(*command, http_proxy=proxy, https_proxy=proxy, no_proxy="127.0.0.1,localhost")
    wait_until(lambda: (2, 0) in job.requested() or driver.poll() is not None)
    assert driver.poll() is None, finish(driver)
    family = psutil.Process(driver.pid).children(recursive=True)
    pids = {driver.pid, *(process.pid for process in family)}
    listening = {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in pids}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    os.kill(driver.pid, signal.SIGINT)
    code, output = finish(driver)
    assert code == 130 and "2 of 4 done" in output, output
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 20)
    assert job.status()["live_workers"] == 0 and hub.calls == []

    (job.folder / "awake").touch()
    arguments = job.arguments(*command[1:], "workers=2")
    script = f"import genbatch; genbatch.sweep(*{arguments!r})"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=240)
    assert job.status()["done"] == 8
    assert len(job.requested()) == 9


def test_tasks_score_each_sample_of_a_sweep_once(job, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    job.write(["x" * length for length in range(1, 13)])
    job.run("-m", *IMAGE, "dit.steps=1,2")
    command = [sys.executable, "-m", "jobs.score", job.out, "--scorer", "judge", *JUDGE, "--json"]
    for launcher in (["launcher=ray", "workers=2"], []):
        printed = subprocess.run([*command, *launcher], stdout=subprocess.PIPE, check=True, timeout=240)
        lines = [line for line in json.loads(printed.stdout)["scores"] if line["metric"] == "judge.length"]
        assert [(line["mean"], line["scored"]) for line in lines] == [(6.5, 12)] * 2
    assert len(job.requested("ar")) == 24
