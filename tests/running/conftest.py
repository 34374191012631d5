import pytest

from tests.running.job import Job


@pytest.fixture
def job(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_TRACE", str(tmp_path / "trace"))
    in_bucket = getattr(request, "param", "disk") == "s3"
    job = Job(tmp_path, capsys, request.getfixturevalue("bucket") + "/out" if in_bucket else tmp_path / "out")
    yield job
    for process in job.processes:
        process.kill()
        process.wait()
