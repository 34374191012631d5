import psutil
import pytest

from tests.running.conftest import job  # noqa: F401
from tests.servers.support import KEY


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    assert set(psutil.net_if_addrs()) == {"lo"}, "Run this under tests/loopback-only."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield
