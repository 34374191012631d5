import psutil
import pytest

CPU_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Compiling one small function costs half a minute.
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The tiny checkpoint, and an environment in which the real vllm-omni may be used."""
    from tests.omni.checkpoint import Sizes, build

    if set(psutil.net_if_addrs()) != {"lo"}:
        pytest.fail("Run these inside `unshare -n`, after `ip link set lo up`: the engine reaches outside.")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CPU_ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Every stage would compile vLLM afresh.
        yield build(tmp_path_factory.mktemp("checkpoint"), Sizes(base_size=128))
