"""What a worker's device is called, for the records that it makes."""

import functools
import platform
import sys
from contextlib import suppress
from pathlib import Path


@functools.cache
def device_name(platform_name: str) -> str:
    """Such as `NVIDIA H100 80GB HBM3`. Call it after an engine has loaded, since it imports no torch."""
    if platform_name == "cpu":
        return _processor()
    # An engine that is not torch's, or whose devices are another process's, may leave torch unable to say.
    with suppress(Exception):
        module = getattr(sys.modules["torch"], "cuda" if platform_name == "rocm" else platform_name)
        return str(module.get_device_name(0))
    return platform_name


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "cpu"
