"""The worker process: it makes passes over each of its supervisor's plans, and stops when told."""

import gc
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from typing import Literal

from jobs.plan.plan import Plan
from jobs.reader.indexing import stored_layout
from jobs.reader.rows import InputChanged
from jobs.store import Store
from jobs.store.run import RunReplaced
from jobs.workers.failures import EngineLost, JobError
from jobs.workers.loop import Pass
from jobs.workers.messages import (
    STOP_SIGNALS,
    Activity,
    Event,
    Failure,
    Goodbye,
    HandedOver,
    Saved,
    WorkerConfig,
)
from jobs.workers.records import RecordMaker
from jobs.workers.scheduler import Scheduler
from jobs.workers.scoring import ScoreRecordMaker, ScoringPass, ScoringPlan
from jobs.workers.writer import Writer
from pipelines.contract import EngineUnavailable
from pipelines.topology import Engines
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact, scrub, secrets_in

Wait = Literal["not at all", "until handed over", "until complete"]  # For chunks that others hold.


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._config: WorkerConfig = connection.recv()
        self._engines = Engines()
        self._writer: Writer | None = None
        self._stopping = threading.Event()
        self._shared_runs: dict[tuple[Store, int, int], Failure | bool] = {}
        stages = [asdict(stage) for plan in self._config.plans for stage in plan.task.stages.values()]
        self._secrets = list(dict.fromkeys(secrets_in([dict(os.environ), *stages])))

    def run(self) -> None:
        if self._config.cores and sys.platform == "linux":
            os.sched_setaffinity(0, self._config.cores)
        # A chunk's rows are tens of thousands of objects with no cycles, which the default scans many times.
        gc.set_threshold(50_000)
        # The engine may be deep in a long call, so stopping never depends on this thread.
        threading.Thread(target=self._await_stop, daemon=True).start()
        self._catch_stop_signals()
        # First all that is free, in every run. Only then is it worth waiting for others.
        held_by_others = [plan for plan in self._config.plans if self._attempt(plan, "not at all")]
        for plan in held_by_others:
            self._attempt(plan, "until complete" if self._config.wait else "until handed over")
        self._report(Goodbye(interrupted=False))
        self._engines.close()

    def _attempt(self, plan: Plan, wait: Wait) -> bool:
        """Reports a failure. Returns whether other workers hold some of the run."""
        if plan.is_shared:
            self._fill_shared_run(plan)
            return False
        outcome = (plan.thoughts and self._fill_shared_run(plan.thoughts)) or self._work_on(plan, wait)
        if isinstance(outcome, Failure):
            self._report(replace(outcome, directory=plan.run.directory))
        return outcome is True

    def _fill_shared_run(self, plan: Plan) -> Failure | bool:
        """Points draw from whole thoughts only, so this waits for other workers' chunks too."""
        if plan.target not in self._shared_runs:
            self._shared_runs[plan.target] = self._work_on(plan, "until complete")
        return self._shared_runs[plan.target]

    def _work_on(self, plan: Plan, wait: Wait) -> Failure | bool:
        run = plan.run
        try:
            self._report(Activity(run.directory, "reading"))
            run.require_current()
            run.leases.renew(self._config.worker)
            if (layout := stored_layout(run)) and not plan.input.reads_like(layout):
                raise JobError(f"Another command has begun to fill {run.directory} from another input.")
            outcome: Failure | bool = self._fill(plan, wait)
        except Exception as error:
            if self._stopping.is_set():
                threading.Event().wait()  # Stopping broke it, and will end the process.
            with suppress(OSError):  # The log may be on the disk that is full.
                print(self._without_secrets(traceback.format_exc()), file=sys.stderr)
            if isinstance(error, EngineLost):
                os._exit(1)  # The supervisor starts a fresh process.
            self._engines.discard()
            outcome = self._as_failure(plan, error)
        self._report(Activity(run.directory, "left"))
        return outcome

    def _fill(self, plan: Plan, wait: Wait) -> bool:
        """Returns whether other workers hold the rest of the run."""
        input, wanted = (
            (plan.input, plan.wanted) if isinstance(plan, ScoringPlan) else (plan.input.layout, None)
        )
        scheduler = Scheduler(plan.run, input, self._config.worker, self._config.attempt, wanted)
        while True:
            # Failed rows come last: should one kill the engine again, all else is done by then.
            self._make_pass(plan, scheduler, retry=False)
            self._make_pass(plan, scheduler, retry=True)
            backlog = [each.chunk for each in scheduler.backlog(retry=True)]
            if not backlog or wait == "not at all":
                return bool(backlog)
            self._report(Activity(plan.run.directory, "waiting", "for other workers"))
            if scheduler.await_others(backlog, until_renewed=wait == "until handed over") == "renewed":
                self._report(HandedOver(plan.run.directory))
                return True
            self._report(Activity(plan.run.directory, "reading"))

    def _make_pass(self, plan: Plan, scheduler: Scheduler, *, retry: bool) -> None:
        image_format = plan.run.manifest.settings.get("output.image_format")
        is_scoring = isinstance(plan, ScoringPlan)
        new_pass, new_records = (ScoringPass, ScoreRecordMaker) if is_scoring else (Pass, RecordMaker)
        self._writer = writer = Writer(
            plan,
            new_records(image_format, self._config.attempt, plan.code_hash, self._secrets),
            on_saved=lambda done, failed: self._report(Saved(plan.run.directory, done, failed)),
            on_published=lambda chunk: scheduler.note_finished(chunk, retry),
        )
        try:
            new_pass(plan, self._config, self._engines, scheduler, writer, self._report, retry=retry).run()
        except EngineLost:
            writer.close(release=False)
            raise
        finally:
            writer.close()

    def _as_failure(self, plan: Plan, error: Exception) -> Failure:
        try:
            plan.run.require_current()  # A removed directory shows first as some missing file.
        except RunReplaced as replaced:
            error = replaced
        except (OSError, SettingsError):
            pass
        message = str(error)
        if isinstance(error, InputChanged):
            message += (
                "\nNothing of the new text was stored. The same command checks whether the run can go on."
            )
        elif not isinstance(error, SettingsError | JobError | RunReplaced | EngineUnavailable):
            message = f"{type(error).__name__}: {error}"
        exit_code = 2 if isinstance(error, SettingsError | InputChanged) else 1
        return Failure(plan.run.directory, self._without_secrets(message), exit_code)

    def _without_secrets(self, text: str) -> str:
        return scrub(redact(text), self._secrets)

    def _report(self, event: Event) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(event)

    def _catch_stop_signals(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: threading.Thread(target=self._stop, daemon=True).start())

        def in_child() -> None:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            self._connection.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

        # An engine's forked child must die of these as any process does, and not stop the job.
        os.register_at_fork(
            before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
            after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
            after_in_child=in_child,
        )

    def _await_stop(self) -> None:
        try:
            self._connection.recv()
        except (EOFError, OSError):
            os.killpg(0, signal.SIGKILL)  # The supervisor was killed, and nothing may outlive it.
        self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        try:
            if self._writer:
                self._writer.close()
        finally:
            self._report(Goodbye(interrupted=True))
            os._exit(0)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    Worker(Connection(int(sys.argv[1]))).run()
    sys.stdout.flush()
    os._exit(0)  # Tearing down torch takes seconds, and all is saved.
