import pytest

from pipelines.engines.native import KIND
from tests.native.parity import task


@pytest.fixture(scope="session")
def engine():
    """Loaded for the text stage alone, and then used for every kind of task."""
    loaded = KIND.load(task("text2text", ar={}))
    yield loaded
    loaded.close()
