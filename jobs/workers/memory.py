"""Telling that the kernel has killed a process for memory, which looks like any other SIGKILL."""

import os
import re
from contextlib import suppress
from pathlib import Path

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_kills() -> int:
    """How many processes of this one's cgroup it has killed so far. 0 where that cannot be read."""
    kills = 0
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
            # Version 2 of cgroups names no controllers.
            name = "memory.oom_control" if controllers else "memory.events"
            with suppress(OSError):
                counts = (CGROUP_ROOT / controllers / group.lstrip("/") / name).read_text()
                kills += sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", counts)))
    return kills


def memory_advice() -> str:
    if "SLURM_JOB_ID" not in os.environ:
        return "It was killed for lack of main memory. Give it more, or lower workers or the batch size."
    had = f" The task had {megabytes} MB." if (megabytes := os.getenv("SLURM_MEM_PER_NODE")) else ""
    return f"It was killed for lack of main memory.{had} Raise slurm.memory, or --mem in your own script."
