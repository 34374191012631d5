import threading

import pytest

from jobs.launchers import slurm_site
from tests.running.hub import Hub
from tests.running.job import Job


@pytest.fixture
def job(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_TRACE", str(tmp_path / "trace"))
    if not request.node.get_closest_marker("slurm"):
        monkeypatch.setattr(slurm_site, "_show", lambda what: [])  # This machine's own cluster is not ours.
    in_bucket = getattr(request, "param", "disk") == "s3"
    job = Job(tmp_path, capsys, request.getfixturevalue("bucket") + "/out" if in_bucket else tmp_path / "out")
    yield job
    for process in job.processes:
        process.kill()
        process.wait()


@pytest.fixture
def hub(job, monkeypatch):
    job.write(["a red circle"])
    with Hub() as server:
        for name, value in server.environment(job.folder / "hf").items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
