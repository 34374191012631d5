import pytest

from jobs.store.base import unique_name
from tests import s3


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.minio(tmp_path_factory.mktemp("minio")) as environment:
        yield environment


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of an empty folder on a real S3 server, which this process and its children can reach."""
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{unique_name()}"
