"""What a supervisor and its worker process say to each other."""

import signal
from dataclasses import dataclass
from pathlib import Path

from jobs.plan.plan import Plan
from jobs.store.presence import Presence

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@dataclass(frozen=True)
class Orders:
    """The supervisor's first message. Any later one means: save and stop."""

    plans: list[Plan]
    presence: Presence
    attempt: str  # Shared by the workers of one command or Slurm array.
    peers: int  # About how many workers share the job, this one included.
    cores: list[int] | None
    wait: bool


@dataclass(frozen=True)
class Activity:
    directory: Path
    doing: str  # loading, generating, waiting, or left
    detail: str = ""


@dataclass(frozen=True)
class Saved:
    directory: Path
    done: int
    failed: int


@dataclass(frozen=True)
class Failure:
    directory: Path
    message: str
    exit_code: int = 1


@dataclass(frozen=True)
class Goodbye:
    """The process is ending on purpose."""

    interrupted: bool


Event = Activity | Saved | Failure | Goodbye
