"""What this machine has, found without importing torch into the calling process."""

import os
import platform
import subprocess
import sys
from glob import glob
from importlib.metadata import version
from importlib.util import find_spec

VISIBLE_DEVICES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}


def detect_platform() -> str:
    build = version("torch").partition("+")[2]  # Such as cpu, cu130 or rocm7.0. PyPI's CUDA build has none.
    present = {
        "npu": find_spec("torch_npu") and glob("/dev/davinci[0-9]*"),
        "rocm": build.startswith("rocm") and glob("/dev/kfd"),
        "xpu": build == "xpu" and glob("/dev/dri/renderD*"),
        "cuda": not build.startswith(("cpu", "rocm", "xpu")) and glob("/dev/nvidia[0-9]*") + glob("/dev/dxg"),
    }
    for name, found in present.items():
        if found and os.environ.get(VISIBLE_DEVICES[name]) not in ("", "-1", "NoDevFiles"):
            return name
    return "mps" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "cpu"


def visible_devices(platform_name: str) -> list[str]:
    """The accelerators that this process may use, as the platform's variable names them."""
    if platform_name not in VISIBLE_DEVICES:
        return []
    if listed := os.environ.get(VISIBLE_DEVICES[platform_name]):
        return [device.strip() for device in listed.split(",")]
    count = "import torch; print(torch.accelerator.device_count())"
    answer = subprocess.run([sys.executable, "-c", count], capture_output=True, text=True, check=True)
    return [str(index) for index in range(int(answer.stdout.split()[-1]))]


def usable_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
