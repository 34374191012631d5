import pytest

from jobs.store import open_store


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.s3)])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("bucket") if request.param == "s3" else tmp_path)
