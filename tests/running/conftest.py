import pytest

from tests.running.job import Job


@pytest.fixture
def job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_TRACE", str(tmp_path / "trace"))
    job = Job(tmp_path, capsys)
    yield job
    for process in job.processes:
        process.kill()
        process.wait()
