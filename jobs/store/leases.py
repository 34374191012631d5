"""Who is working on a run. A worker has a lease: an object that its supervisor keeps rewriting."""

import functools
import json
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from jobs.store.base import Stat, Store, unique_name
from jobs.store.manifest import fingerprint_of

_CLOCK_SECONDS = 1.0  # Buckets and some file systems keep only whole seconds.


@functools.cache
def _this_machine() -> str:
    """Equal only where a pid means the same process: containers may share a host name."""
    namespace = os.readlink(path) if os.path.exists(path := "/proc/self/ns/pid") else ""
    return fingerprint_of([socket.gethostname(), namespace])[:10]


class WorkerId(NamedTuple):
    """Its text names the worker's lease, so one listing tells who is alive."""

    token: str
    machine: str
    pid: int
    started: int
    lease_milliseconds: int

    @classmethod
    def new(cls, lease_seconds: float) -> "WorkerId":
        started = int(psutil.Process().create_time())
        return cls(unique_name(), _this_machine(), os.getpid(), started, round(lease_seconds * 1000))

    @classmethod
    def parse(cls, text: str) -> "WorkerId":
        token, machine, *numbers = text.split("-")
        return cls(token, machine, *map(int, numbers))

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @property
    def lease_seconds(self) -> float:
        return self.lease_milliseconds / 1000

    @property
    def renewal_seconds(self) -> float:
        return min(5.0, self.lease_seconds / 4)

    def has_exited(self) -> bool:
        """Known at once on its own machine. Elsewhere only the lease can tell."""
        if self.machine != _this_machine():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.started) > 3
        except psutil.NoSuchProcess:
            return True


class Leases:
    def __init__(self, folder: Store) -> None:
        self._folder = folder

    def renew(self, worker: WorkerId, rate: float = 0.0) -> None:
        """`rate` is its samples per second, lately."""
        self._folder.put(str(worker), json.dumps({"rate": rate, "nonce": unique_name()}).encode())

    def withdraw(self, worker: WorkerId) -> None:
        self._folder.delete([str(worker)])

    def live(self, asker: WorkerId | None = None) -> dict[str, Stat]:
        return self.census(asker)[0]

    def census(self, asker: WorkerId | None = None) -> tuple[dict[str, Stat], dict[str, Stat]]:
        """The leases that hold, and those that ran out while their workers may still be there."""
        leases = self._folder.stats()
        now = self._now(leases.get(str(asker)))
        live: dict[str, Stat] = {}
        stalled: dict[str, Stat] = {}
        for name, lease in leases.items():
            if not (worker := WorkerId.parse(name)).has_exited():
                (live if _holds(worker, lease, now) else stalled)[name] = lease
        return live, stalled

    def is_live(self, name: str, asker: WorkerId) -> bool:
        """As `census`, but never from an NFS client's cache."""
        worker, lease = WorkerId.parse(name), self._folder.stat(name)
        if lease is None or worker.has_exited():
            return False
        return _holds(worker, lease, self._now(self._folder.stat(str(asker))))

    def total_rate(self, names: Iterable[str]) -> float:
        total = 0.0
        for data in self._folder.map(self._folder.get, list(names)):
            with suppress(ValueError):
                total += json.loads(data or b"")["rate"]
        return total

    @staticmethod
    def _now(own_lease: Stat | None) -> float:
        """A worker reads the store's clock off its own lease, so a node's wrong clock takes no claim."""
        return own_lease.modified if own_lease else time.time()


def _holds(worker: WorkerId, lease: Stat, now: float) -> bool:
    return now - lease.modified <= worker.lease_seconds + _CLOCK_SECONDS
