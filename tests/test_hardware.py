"""Platform detection, with a stand-in for each build of torch and each machine's device files."""

import os
import subprocess
import sys

import pytest

from jobs import ROOT
from pipelines import hardware

TORCH = """
import sys
from types import SimpleNamespace
from torch import version

print("torch was imported", file=sys.stderr)
built_for = SimpleNamespace(type="xpu" if version.xpu else "cuda")
accelerator = SimpleNamespace(
    current_accelerator=lambda check_available=False: built_for if {usable} or not check_available else None,
    device_count=lambda: 2,  # NVML counts cards that an old driver cannot run.
)
"""
DETECT = """
import fnmatch, sys
from pipelines import hardware

hardware.glob = lambda pattern: fnmatch.filter(sys.argv[1:], pattern)
print(hardware.detect_platform())
assert "torch" not in sys.modules
"""
PYPI = {"__version__": "2.13.0", "cuda": "13.0"}
CONDA_CPU = {"__version__": "2.13.0"}
VLLM_ROCM = {"__version__": "2.13.0a0+git8514f05", "hip": "7.2.0"}
XPU = {"__version__": "2.13.0+xpu", "xpu": "20260100"}


@pytest.mark.skipif(sys.platform != "linux", reason="These are Linux's device files.")
@pytest.mark.parametrize(
    ("build", "files", "environment", "usable", "expected"),
    [
        pytest.param(PYPI, ["/dev/nvidia3"], {}, True, "cuda", id="nvidia"),
        pytest.param(VLLM_ROCM, ["/dev/kfd"], {}, True, "rocm", id="vllm's rocm build"),
        pytest.param(PYPI, ["/dev/nvidia0"], {}, False, "cpu", id="a job without a gpu on a gpu node"),
        pytest.param(PYPI, ["/dev/dxg"], {}, False, "cpu", id="wsl2 with other graphics"),
        pytest.param(XPU, ["/dev/dxg"], {}, True, "xpu", id="wsl2 with intel graphics"),
        pytest.param(PYPI, ["/dev/dri/renderD128"], {}, None, "cpu", id="a laptop"),
        pytest.param(CONDA_CPU, ["/dev/nvidia0"], {}, None, "cpu", id="a cpu build"),
        pytest.param(PYPI, ["/dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": ""}, None, "cpu", id="hidden"),
    ],
)
def test_the_platform_is_what_torch_can_use(tmp_path, build, files, environment, usable, expected):
    """`usable` is None where torch need not be asked."""
    version = {"cuda": None, "hip": None, "xpu": None} | build
    contents = {
        "torch/__init__.py": TORCH.format(usable=usable),
        "torch/version.py": "".join(f"{name} = {value!r}\n" for name, value in version.items()),
        "torch-0.dist-info/METADATA": f"Name: torch\nVersion: {build['__version__']}\n",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = environment | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    ended = subprocess.run(
        [sys.executable, "-c", DETECT, *files], env=environment, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout.strip()) == (0, expected), ended.stderr
    assert ("torch was imported" in ended.stderr) == (usable is not None)


@pytest.mark.slow
def test_the_installed_torch_answers_the_question():
    import torch

    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    assert len(hardware.visible_devices("npu")) == count
