"""What this machine has, found without importing torch into the calling process."""

import os
import platform
import runpy
import subprocess
import sys
from functools import cache
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from prompt_utils.errors import SettingsError

VISIBLE_DEVICES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}
_ASK_TORCH = """
import torch
found = torch.accelerator.current_accelerator(check_available=True)
name = "cpu" if found is None else "rocm" if torch.version.hip else found.type
print(name, torch.accelerator.device_count() if found else 0)
"""


def detect_platform() -> str:
    """The accelerator that a worker's torch can use, or else `cpu`."""
    name, count = _ask_torch() if _may_have_accelerator() else ("cpu", 0)
    return name if count and name in (*VISIBLE_DEVICES, "mps") else "cpu"


def visible_devices(platform_name: str) -> list[str]:
    """The accelerators that this process may use, as the platform's variable names them."""
    if platform_name not in VISIBLE_DEVICES:
        return []
    if listed := os.environ.get(VISIBLE_DEVICES[platform_name]):
        return [device.strip() for device in listed.split(",")]
    return [str(index) for index in range(_ask_torch()[1])]


def built_platform() -> str:
    """The accelerator that this installation is for, which a cluster's other nodes may have."""
    build = _torch_build()
    return (
        "npu"
        if find_spec("torch_npu")
        else "rocm"
        if build.get("hip")
        else "xpu"
        if build.get("xpu")
        else "cuda"
    )


def _torch_build() -> dict[str, object]:
    torch = find_spec("torch")
    return runpy.run_path(str(Path(torch.origin).with_name("version.py"))) if torch and torch.origin else {}


def _may_have_accelerator() -> bool:
    """Whether asking torch is worth its seconds. A device's file is only a hint: it may be another job's."""
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return True
    build = _torch_build()
    # WSL2 shows every maker's graphics as /dev/dxg.
    candidates = {
        "cuda": (build.get("cuda"), ("/dev/nvidia[0-9]*", "/dev/nvgpu", "/dev/dxg")),
        "rocm": (build.get("hip"), ("/dev/kfd", "/dev/dxg")),
        "xpu": (build.get("xpu"), ("/dev/dri/renderD*", "/dev/dxg")),
        "npu": (find_spec("torch_npu"), ("/dev/davinci[0-9]*",)),
    }
    return any(
        is_built
        and any(map(glob, files))
        and os.environ.get(VISIBLE_DEVICES[name]) not in ("", "-1", "NoDevFiles")
        for name, (is_built, files) in candidates.items()
    )


@cache
def _ask_torch() -> tuple[str, int]:
    """Its platform and number of devices. Its complaints, as of a driver that is too old, reach the user."""
    answer = subprocess.run([sys.executable, "-P", "-c", _ASK_TORCH], stdout=subprocess.PIPE, text=True)
    if answer.returncode:
        raise SettingsError(
            "torch failed while it looked for devices. Mend its installation, or set platform=cpu."
        )
    name, count = answer.stdout.split()[-2:]
    return name, int(count)


def usable_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
