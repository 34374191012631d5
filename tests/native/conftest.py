import pytest
import torch

from pipelines.engines.native import KIND, rows
from pipelines.engines.sampling import seeded
from pipelines.hunyuan.vae import VaeDecoder
from tests.native.parity import PLATFORM, task


@pytest.fixture(scope="session")
def engine():
    """Loaded for the text stage alone, and then used for every kind of task."""
    loaded = KIND.load(task("text2text", ar={}))
    yield loaded
    loaded.close()


@pytest.fixture
def reference_numbers(monkeypatch):
    """The stored cases took their noise from a CPU's generator, and their products in full float32."""
    randn = torch.randn

    def drawn_on_the_cpu(*shape, device="cpu", **options):
        return randn(*shape, **options).to(device)

    if PLATFORM != "cpu":
        monkeypatch.setattr(rows, "seeded", lambda seed, device: seeded(seed, "cpu"))
        monkeypatch.setattr(torch, "randn", drawn_on_the_cpu)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def gpu_routes(monkeypatch):
    """Take the branches that a GPU takes, where PyTorch has a CPU kernel for what they call."""
    if PLATFORM != "cpu":
        pytest.skip("The other tests take them here.")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


@pytest.fixture
def latents_as_pixels(monkeypatch):
    """For tests that are not about the VAE, which would be most of their time."""
    monkeypatch.setattr(
        VaeDecoder, "__call__", lambda _, latents: latents[:3].kron(latents.new_ones(16, 16)) / 4
    )
