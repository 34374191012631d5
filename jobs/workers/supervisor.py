"""Running workers on this machine: one progress bar, restarts after crashes, and a prompt stop."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

from jobs.plan.config import Config
from jobs.plan.plan import Plan
from jobs.plan.prefetch import hub_environment
from jobs.store import Store
from jobs.store.directories import log_folder
from jobs.store.leases import WorkerId
from jobs.workers.messages import STOP_SIGNALS, Activity, Failure, HandedOver, Saved, WorkerConfig
from jobs.workers.meter import Meter
from jobs.workers.placement import cluster_tasks, place_workers
from jobs.workers.process import WorkerProcess
from jobs.workers.scoring import ScoringPlan
from pipelines.engines.downloads import note_loaded

_START_SECONDS = 120.0  # For Python to start, however short `hang_seconds` is.
_STOP_SECONDS = 6.0
_CLOSE_SECONDS = 30.0  # For an engine to shut down after its last row.


@dataclass
class Outcome:
    failures: dict[Store, Failure] = field(default_factory=dict)
    handed_over: set[Store] = field(default_factory=set)  # Runs that others were seen to be finishing.
    stop_signal: int | None = None
    generated: int = 0
    thoughts: int = 0
    seconds: float = 0.0
    starting_seconds: float | None = None  # Until the first model was loaded.


class Supervisor:
    def __init__(
        self, plans: Sequence[Plan], config: Config, attempt: str, root: Store, meter: Meter
    ) -> None:
        self._plans, self._config, self._root, self._meter = plans, config, root, meter
        self._attempt = attempt
        self._directories = {plan.run.directory for plan in plans}
        self._not_yet_loaded = {plan.run.directory: plan for plan in in_loading_order(plans)}
        self._workers: list[WorkerProcess] = []
        self._stop_by: float | None = None
        self._outcome = Outcome()
        self._began = time.monotonic()

    def run(self) -> Outcome:
        config = self._config
        placements = place_workers(config.workers, [plan.task for plan in self._plans])
        plans, peers = in_loading_order(self._plans), len(placements) * cluster_tasks()
        # A scorer may open the inputs of other runs, which may be on the hub.
        offline = {} if isinstance(plans[0], ScoringPlan) else hub_environment(plans)
        with catching_signals(self._outcome):
            try:
                for placement in placements:
                    placement = replace(placement, environment=placement.environment | offline)
                    name = WorkerId.new(config.lease_seconds)
                    settings = WorkerConfig(plans, name, self._attempt, peers, placement.cores, config.wait)
                    self._workers.append(WorkerProcess(settings, placement, log_folder(self._root)))
                while self._workers:
                    wait([worker.connection for worker in self._workers], timeout=0.2)
                    self._pass_on_stop()
                    for worker in list(self._workers):
                        self._tend(worker)
                    self._meter.refresh()
            finally:
                for worker in self._workers:
                    worker.end_processes()
                    worker.leave()
        return self._outcome

    def _tend(self, worker: WorkerProcess) -> None:
        has_exited = worker.process.poll() is not None
        for event in worker.events():
            if isinstance(event, Saved) and event.done:
                self._note_loaded(event.directory)
            match event:
                case Saved(directory, done, failed) if directory in self._directories:
                    self._outcome.generated += done
                    self._outcome.seconds = time.monotonic() - self._began
                    self._meter.advance(done, failed)
                case Saved(_, done, failed):
                    self._outcome.thoughts += done
                    self._meter.describe_thinking(done + failed)
                case Activity(_, doing, detail):
                    self._meter.describe(doing, detail)
                    self._outcome.seconds = time.monotonic() - self._began
                    if doing == "generating" and self._outcome.starting_seconds is None:
                        self._outcome.starting_seconds = self._outcome.seconds
                case HandedOver(directory):
                    self._outcome.handed_over.add(directory)
                case Failure():
                    self._fail(worker, event)
        worker.renew_lease()
        if has_exited or self._is_overdue(worker):
            worker.end_processes()
            self._replace(worker, hung=not has_exited)
        elif worker.goodbye:
            time.sleep(0.01)  # Its closed connection would end every wait at once.

    def _note_loaded(self, directory: Store) -> None:
        """So that later workers with this cache leave the hub alone."""
        if plan := self._not_yet_loaded.pop(directory, None):
            for step in plan.steps:
                note_loaded(step.task)

    def _is_overdue(self, worker: WorkerProcess) -> bool:
        silence = time.monotonic() - worker.heard
        if self._stop_by is not None:
            return time.monotonic() > self._stop_by
        if worker.goodbye:
            return silence > _CLOSE_SECONDS
        if worker.activity is None:
            return silence > max(self._config.hang_seconds, _START_SECONDS)
        return worker.activity.doing != "waiting" and silence > self._config.hang_seconds

    def _replace(self, worker: WorkerProcess, *, hung: bool) -> None:
        if worker.goodbye and worker.goodbye.interrupted:
            self._outcome.stop_signal = self._outcome.stop_signal or signal.SIGTERM
        if not worker.goodbye and not self._outcome.stop_signal:
            for failure in worker.after_crash(hung=hung):
                self._fail(worker, failure)
            if worker.config.plans:
                self._meter.say(f"A worker crashed or hung, and is started again.{worker.clues}")
                worker.start()
                return
        worker.leave()
        self._workers.remove(worker)

    def _fail(self, worker: WorkerProcess, failure: Failure) -> None:
        if failure.exit_code == 1:
            failure = replace(failure, message=failure.message + worker.clues)
        self._outcome.failures.setdefault(failure.directory, failure)

    def _pass_on_stop(self) -> None:
        if self._outcome.stop_signal and self._stop_by is None:
            self._stop_by = time.monotonic() + _STOP_SECONDS
            for worker in self._workers:
                worker.tell("stop")


@contextmanager
def catching_signals(outcome: Outcome) -> Iterator[None]:
    """The first stop signal is only noted, in the outcome."""

    def note(number: int, _frame: object) -> None:
        outcome.stop_signal = outcome.stop_signal or number

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def in_loading_order(plans: Sequence[Plan]) -> list[Plan]:
    """So that each model loads once: shared thoughts first, then the points, grouped by their weights."""
    thoughts = {plan.thoughts.target: plan.thoughts for plan in plans if plan.thoughts}
    groups: dict[tuple[str, ...], list[Plan]] = {}
    for plan in [*thoughts.values(), *plans]:
        groups.setdefault(tuple(step.weights for step in plan.steps), []).append(plan)
    # Run the AR-only models first: the image models need their output.
    ordered = sorted(groups.values(), key=lambda group: not group[-1].is_shared)
    return [plan for group in ordered for plan in group]
