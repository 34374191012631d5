"""Dividing this machine among its workers, and telling which of a cluster's tasks belong together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from jobs.store.base import unique_name
from pipelines.hardware import VISIBLE_DEVICES, usable_cores, visible_devices
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

ATTEMPT_VARIABLE = "GENBATCH_ATTEMPT"
TASKS_VARIABLE = "GENBATCH_TASKS"
_ROCR_VARIABLE, _HIP_VARIABLES = "ROCR_VISIBLE_DEVICES", ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_CORES_PER_WORKER = 4  # For workers=auto. Each worker holds its own copy of the model.


@dataclass(frozen=True)
class Placement:
    environment: dict[str, str] = field(default_factory=dict)
    cores: list[int] | None = None


def place_workers(workers: str, tasks: Sequence[Task]) -> list[Placement]:
    platform, needed = tasks[0].platform, max(task.devices_needed for task in tasks)
    if workers == "1" and (needed == 1 or any(task.deploy_config for task in tasks)):
        return [Placement()]
    cores, devices = usable_cores(), _rocm_devices() if platform == "rocm" else visible_devices(platform)
    fitting = len(devices) // needed if devices else len(cores) // _CORES_PER_WORKER * (platform == "cpu")
    count = max(1, fitting) if workers == "auto" else int(workers)
    if devices and needed > 1 and count > fitting:
        raise SettingsError(
            f"workers={workers} needs {needed} devices each, and only {len(devices)} are visible."
        )
    if workers == "1":
        return [Placement()]
    placements = []
    for index in range(count):
        own_cores = _portion(cores, index, count)
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(len(own_cores)))}
        if devices:
            own = [devices[position] for position in _portion(range(len(devices)), index, count)]
            environment |= (
                _rocm_variables(own) if platform == "rocm" else {VISIBLE_DEVICES[platform]: ",".join(own)}
            )
        placements.append(Placement(environment, own_cores if count <= len(cores) and not devices else None))
    return placements


def _rocm_devices() -> list[str]:
    """ROCm applies ROCR_VISIBLE_DEVICES first. HIP's or else CUDA's variable counts among what is left."""
    outer = os.environ.get(_ROCR_VARIABLE, "").replace(",", " ").split()
    inner = next(filter(None, map(os.environ.get, _HIP_VARIABLES)), "").replace(",", " ").split()
    # Unless it is told the cards' maker, Slurm puts the same numbers in every variable.
    if not outer or not inner or inner == outer:
        return outer or inner or visible_devices("rocm")
    return [card for position in inner for number, card in enumerate(outer) if str(number) == position]


def _rocm_variables(devices: Sequence[str]) -> dict[str, str]:
    """vLLM refuses to start if HIP's and CUDA's variables differ."""
    outer = {_ROCR_VARIABLE: ",".join(devices)} if os.environ.get(_ROCR_VARIABLE) else {}
    inner = ",".join(map(str, range(len(devices))) if outer else devices)
    ordinal = ["GPU_DEVICE_ORDINAL"] * ("GPU_DEVICE_ORDINAL" in os.environ)
    return outer | dict.fromkeys([*_HIP_VARIABLES, *ordinal], inner)


def _portion(items: Sequence[int], index: int, count: int) -> list[int]:
    """An equal share, or one item each in turn when there are too few."""
    size = len(items) // count
    return list(items[index * size : (index + 1) * size]) or [items[index % len(items)]]


def cluster_tasks() -> int:
    """How many tasks run this same command. It only sizes chunks and batches: nothing is divided by it."""
    if given := os.environ.get(TASKS_VARIABLE):
        if not given.isdecimal() or not int(given):
            raise SettingsError(f"{TASKS_VARIABLE}={given} is not valid. It must be a number of tasks.")
        return int(given)
    return int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)) * int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def is_cluster_task() -> bool:
    return ATTEMPT_VARIABLE in os.environ or "SLURM_JOB_ID" in os.environ


@dataclass(frozen=True)
class Attempt:
    """One command, or all the tasks of one cluster job. They do not retry each other's failed rows."""

    id: str
    is_shared: bool

    @classmethod
    def current(cls) -> "Attempt":
        if given := os.environ.get(ATTEMPT_VARIABLE) or os.environ.get("SLURM_ARRAY_JOB_ID"):
            return cls(given, is_shared=True)
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            return cls(f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}", is_shared=True)
        return cls(unique_name(), is_shared=False)
