"""One worker as its supervisor sees it, through however many processes that takes."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

import psutil

from jobs.store import Store
from jobs.store.leases import Leases, WorkerId
from jobs.workers.memory import memory_advice, memory_kills
from jobs.workers.messages import Activity, Event, Failure, Goodbye, Saved, WorkerConfig
from jobs.workers.placement import Placement

_DEFAULT_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    # Otherwise glibc hands each freed tensor back to the kernel, and the next step faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
# Isolating a bad row takes four crashes, and each next one two more. A crash
# outside an engine's stream is no row's fault.
_CRASHES_GENERATING, _CRASHES_OTHERWISE = 12, 3


class WorkerProcess:
    def __init__(self, config: WorkerConfig, placement: Placement, logs: Path) -> None:
        self.config, self._placement = config, placement
        self.log = logs / f"{config.worker.token}.log"
        self.activity: Activity | None = None
        self.goodbye: Goodbye | None = None
        self.heard = time.monotonic()
        self._leases: dict[Store, Leases] = {plan.run.directory: plan.run.leases for plan in config.plans}
        self._crashes = 0
        self._saved, self._renewed, self._rate = 0, self.heard, 0.0
        self.start()

    def start(self) -> None:
        self.connection, theirs = Pipe()
        self._memory_kills = memory_kills()
        # The working directory comes last: it holds users' engine classes, and maybe their own `jobs`.
        search_path = os.pathsep.join(map(os.path.abspath, [*sys.path, ""]))
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jobs.workers.worker", str(theirs.fileno())],
                env=_DEFAULT_ENVIRONMENT
                | os.environ
                | self._placement.environment
                | {"PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.tell(self.config)

    @property
    def clues(self) -> str:
        """Lines to follow the news that it failed. The process that was killed may be its engine's."""
        cause = f"\n{memory_advice()}" if memory_kills() > self._memory_kills else ""
        return f"{cause}\nThe worker's log: {self.log}"

    def tell(self, message: object) -> None:
        with suppress(OSError):
            self.connection.send(message)

    def events(self) -> Iterator[Event]:
        with suppress(EOFError, OSError):
            while self.connection.poll():
                event = self.connection.recv()
                self._note(event)
                yield event

    def _note(self, event: Event) -> None:
        self.heard = time.monotonic()
        match event:
            case Activity(directory, "left"):
                self.activity = None
                self._withdraw(directory)
            case Activity():
                self.activity = event
            case Saved(_, done, failed):
                self._saved += done + failed
                self._crashes = 0 if done else self._crashes
            case Failure(directory):
                self._drop_plans(directory)
            case Goodbye():
                self.goodbye = event

    def renew_lease(self) -> None:
        elapsed = time.monotonic() - self._renewed
        if self.activity is None or elapsed < self.config.worker.renewal_seconds:
            return
        weight = 1.0 if not self._rate else elapsed / (elapsed + 120)
        self._rate += weight * (self._saved / elapsed - self._rate)
        self._saved, self._renewed = 0, time.monotonic()
        with suppress(OSError):  # On a full disk, the worker's own error says more.
            self._leases[self.activity.directory].renew(self.config.worker, self._rate)

    def after_crash(self, *, hung: bool) -> list[Failure]:
        """Give up on the current run if it only ever crashes. What is left is started again."""
        self._crashes += 1
        self.heard = time.monotonic()
        doing = self.activity.doing if self.activity else "starting"
        failures = []
        if self._crashes >= (_CRASHES_GENERATING if doing == "generating" else _CRASHES_OTHERWISE):
            code = self.process.returncode
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            how = f"made no progress within hang_seconds while {doing}" if hung else how
            message = f"The worker {how}, {self._crashes} times in a row."
            lost = self._drop_plans(self.activity.directory if self.activity else None)
            failures = [Failure(directory, message) for directory in lost]
            self._crashes = 0
        # Its chunks are free at once, and the next process is another worker to everyone else.
        self.leave()
        self.config = replace(self.config, worker=WorkerId.new(self.config.worker.lease_seconds))
        return failures

    def _drop_plans(self, directory: Store | None) -> list[Store]:
        """Those that need the directory, or all of them."""
        plans = self.config.plans
        lost = [
            p for p in plans if directory in (None, p.run.directory, p.thoughts and p.thoughts.run.directory)
        ]
        self.config = replace(self.config, plans=[plan for plan in plans if plan not in lost])
        return [plan.run.directory for plan in lost if not plan.is_shared]

    def end_processes(self) -> None:
        """The worker and all that its engine started. TERM first, so that they can free shared memory."""
        family = [process for process in psutil.process_iter() if self._is_in_session(process)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill() if process.pid == self.process.pid else process.terminate()
        self.process.wait()
        deadline = time.monotonic() + 1.5
        while any(map(self._is_in_session, family)) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in filter(self._is_in_session, family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.connection.close()

    def _is_in_session(self, process: psutil.Process) -> bool:
        try:
            return os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False

    def _withdraw(self, directory: Store) -> None:
        with suppress(OSError):  # It runs out by itself.
            self._leases[directory].withdraw(self.config.worker)

    def leave(self) -> None:
        if self.activity:
            self._withdraw(self.activity.directory)
            self.activity = None
