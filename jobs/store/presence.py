"""Who is working on a run. Each worker has a file that its supervisor keeps rewriting."""

import functools
import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from jobs.store.files import names_in, unique_name
from jobs.store.run import Run


@functools.cache
def this_machine() -> str:
    """Equal only where a pid means the same process: containers may share a host name."""
    namespace = os.readlink(path) if os.path.exists(path := "/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


@dataclass(frozen=True)
class Presence:
    worker: str
    machine: str
    pid: int
    started: float
    lease_seconds: float
    rate: float = 0.0  # Samples per second, lately.

    @classmethod
    def new(cls, lease_seconds: float) -> "Presence":
        return cls(unique_name(), this_machine(), os.getpid(), psutil.Process().create_time(), lease_seconds)

    def renew(self, directory: Path) -> float:
        """Returns the time, by the file system's clock."""
        target = _folder(directory) / self.worker
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = target.with_name(f".{unique_name()}")
        try:
            staged.write_text(json.dumps(asdict(self)))
            now = staged.stat().st_mtime
            staged.replace(target)
        finally:
            staged.unlink(missing_ok=True)
        return now

    def withdraw(self, directory: Path) -> None:
        (_folder(directory) / self.worker).unlink(missing_ok=True)

    def has_exited(self) -> bool:
        """Known at once on its own machine. Elsewhere only the lease can tell."""
        if self.machine != this_machine():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.started) > 2
        except psutil.NoSuchProcess:
            return True


def _folder(directory: Path) -> Path:
    return directory / ".work" / "workers"


def last_seen(directory: Path, worker: str) -> tuple[Presence, float] | None:
    """The worker and when it last renewed its lease, unless it is known to be gone."""
    # Opening the file, unlike a bare stat, makes NFS ask the server.
    with suppress(FileNotFoundError, ValueError), (_folder(directory) / worker).open("rb") as file:
        presence = Presence(**json.load(file))
        if not presence.has_exited():
            return presence, os.fstat(file.fileno()).st_mtime
    return None


def workers_of(directory: Path, now: float) -> tuple[list[Presence], list[Presence]]:
    """The live workers, and the stalled ones whose lease has run out."""
    seen = list(filter(None, (last_seen(directory, worker) for worker in names_in(_folder(directory)))))
    live = [presence for presence, renewed in seen if now - renewed <= presence.lease_seconds]
    return live, [presence for presence, _ in seen if presence not in live]


def has_workers(directory: Path) -> bool:
    return bool(workers_of(directory, time.time())[0])


def mark_failed(directory: Path, failed: bool = True) -> None:
    marker = directory / ".work" / "failed"
    if failed:
        marker.touch()
    else:
        marker.unlink(missing_ok=True)


def is_abandoned(run: Run, data_digest: str) -> bool:
    """Whether a run failed without one good row, so that mended settings may take its directory."""
    if not (run.work / "failed").exists() or has_workers(run.directory):
        return False
    # Nothing that any command asked for may be good, not only the latest one.
    whole = run.in_full().progress()
    return not whole.done and (not whole.failed or run.manifest.settings["data.contents"] == data_digest)
