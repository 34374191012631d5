import pytest

from pipelines.engines.native import KIND
from pipelines.hunyuan.vae import VaeDecoder
from tests.native.parity import task


@pytest.fixture(scope="session")
def engine():
    """Loaded for the text stage alone, and then used for every kind of task."""
    loaded = KIND.load(task("text2text", ar={}))
    yield loaded
    loaded.close()


@pytest.fixture
def latents_as_pixels(monkeypatch):
    """For tests that are not about the VAE, which would be most of their time."""
    monkeypatch.setattr(
        VaeDecoder, "__call__", lambda _, latents: latents[:3].kron(latents.new_ones(16, 16)) / 4
    )
