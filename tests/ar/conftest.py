import os

import pytest

from tests.ar import tiny

CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}


@pytest.fixture(scope="module")
def vllm_on_cpu():
    """Sets the environment, and gives the `ar.options` for a quick start."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CPU.items():
            patch.setenv(name, os.environ.get(name, value))
        yield {"enforce_eager": True, "max_model_len": 512}


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny.text_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("vision"), "idefics3")
