"""The worker process: it works through its supervisor's plans, and stops when told."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from jobs.plan.plan import Plan
from jobs.store import Manifest
from jobs.workers.events import STOP_SIGNALS, Activity, Event, Failure, Goodbye, Orders
from jobs.workers.shift import JobError, Shift
from pipelines.topology import Engines
from prompt_utils.errors import SettingsError


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._orders: Orders = connection.recv()
        self._engines = Engines()
        self._shift: Shift | None = None
        self._stopping = threading.Event()
        self._thought_about: dict[tuple[Path, int, int], Failure | None] = {}

    def run(self) -> None:
        if self._orders.cores and sys.platform == "linux":
            os.sched_setaffinity(0, self._orders.cores)
        # The engine may be deep in a long call, so stopping never depends on this thread.
        threading.Thread(target=self._await_stop, daemon=True).start()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: threading.Thread(target=self._stop, daemon=True).start())
        for plan in self._orders.plans:
            if plan.is_shared:
                self._think(plan)
            elif failure := self._think(plan.thoughts) or self._attend(plan, wait=self._orders.wait):
                self._report(Failure(plan.run.directory, failure.message, failure.exit_code))
        self._report(Goodbye(interrupted=False))
        self._engines.close()

    def _think(self, plan: Plan | None) -> Failure | None:
        """Points draw from whole thoughts only, so this waits for other workers' chunks too."""
        if plan is None:
            return None
        if plan.target not in self._thought_about:
            self._thought_about[plan.target] = self._attend(plan, wait=True)
        return self._thought_about[plan.target]

    def _attend(self, plan: Plan, *, wait: bool) -> Failure | None:
        directory = plan.run.directory
        try:
            self._orders.presence.renew(directory)
            self._report(Activity(directory, "waiting"))
            stored = Manifest.read(directory)
            if stored is None or stored.fingerprint != plan.run.manifest.fingerprint:
                raise JobError(f"{directory} was removed, or started again with other settings.")
            self._finish(plan, wait=wait)
        except Exception as error:
            if self._stopping.is_set():
                threading.Event().wait()  # Stopping broke it, and will end the process.
            traceback.print_exc()
            with suppress(Exception):
                self._engines.close()
            return _as_failure(directory, error)
        finally:
            self._report(Activity(directory, "left"))
        return None

    def _finish(self, plan: Plan, *, wait: bool) -> None:
        # Failed rows come last: should one kill the engine again, all else is done by then.
        while self._work_shift(plan, retrying=False):
            pass
        self._work_shift(plan, retrying=True)
        pause = 0.1
        while wait and (plan.run.claimed_chunks() & set(plan.run.chunks) or not plan.run.progress().complete):
            self._report(Activity(plan.run.directory, "waiting", "for other workers"))
            time.sleep(pause := min(pause * 1.2, 15))  # Each look costs the file system.
            self._work_shift(plan, retrying=True)

    def _work_shift(self, plan: Plan, *, retrying: bool) -> int:
        self._shift = shift = Shift(plan, self._orders, self._engines, self._report, retrying=retrying)
        try:
            shift.work()
        except BaseException as error:
            shift.recorder.close(
                blameless=isinstance(error, SettingsError | JobError) or self._stopping.is_set()
            )
            raise
        shift.recorder.close(blameless=True)
        if shift.unread:
            raise JobError(
                "The input has fewer rows than when the run began. Restore it, or start a new run."
            )
        return shift.claimed

    def _report(self, event: Event) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(event)

    def _await_stop(self) -> None:
        try:
            self._connection.recv()
        except (EOFError, OSError):
            os.killpg(0, signal.SIGKILL)  # The supervisor was killed, and nothing may outlive it.
        self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        try:
            if self._shift:
                self._shift.recorder.close(blameless=True)
        finally:
            self._report(Goodbye(interrupted=True))
            os._exit(0)


def _as_failure(directory: Path, error: Exception) -> Failure:
    if isinstance(error, SettingsError | JobError):
        return Failure(directory, str(error), 2 if isinstance(error, SettingsError) else 1)
    return Failure(directory, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    Worker(Connection(int(sys.argv[1]))).run()
    sys.stdout.flush()
    os._exit(0)  # Tearing down torch takes seconds, and all is saved.
