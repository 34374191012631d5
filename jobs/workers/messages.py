"""What a supervisor and its worker process say to each other."""

import signal
from dataclasses import dataclass
from typing import Literal

from jobs.plan.plan import Plan
from jobs.store import Store
from jobs.store.leases import WorkerId

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@dataclass(frozen=True)
class WorkerConfig:
    """The supervisor's first message. Any later one means: save and stop."""

    plans: list[Plan]
    worker: WorkerId
    attempt: str  # Shared by the workers of one command or Slurm array.
    peers: int  # About how many workers share the job, this one included.
    cores: list[int] | None
    wait: bool


@dataclass(frozen=True)
class Activity:
    directory: Store
    # The supervisor renews the worker's lease until it has left, and times all but waiting for a hang.
    doing: Literal["reading", "loading", "generating", "waiting", "left"]
    detail: str = ""


@dataclass(frozen=True)
class Saved:
    directory: Store
    done: int
    failed: int


@dataclass(frozen=True)
class HandedOver:
    """What is left of the run is held by workers that were seen to renew their leases."""

    directory: Store


@dataclass(frozen=True)
class Failure:
    directory: Store
    message: str
    exit_code: int = 1


@dataclass(frozen=True)
class Goodbye:
    """The process is ending on purpose."""

    interrupted: bool


Event = Activity | Saved | HandedOver | Failure | Goodbye
