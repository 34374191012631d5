"""Running workers on this machine: one progress bar, restarts after crashes, and a prompt stop."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path

from jobs.plan.config import Config
from jobs.plan.plan import Plan
from jobs.store.presence import Presence
from jobs.workers.events import STOP_SIGNALS, Activity, Failure, Orders, Saved
from jobs.workers.meter import Meter
from jobs.workers.shares import attempt_id, divide_machine, slurm_tasks
from jobs.workers.slot import Slot

_STOP_SECONDS = 6.0
_CLOSE_SECONDS = 30.0  # For an engine to shut down after its last row.


@dataclass
class Outcome:
    failures: dict[Path, Failure] = field(default_factory=dict)
    stop_signal: int | None = None
    generated: int = 0
    thoughts: int = 0
    seconds: float = 0.0
    starting_seconds: float | None = None  # Until the first model was loaded.


class Supervisor:
    def __init__(self, plans: Sequence[Plan], config: Config, root: Path, meter: Meter) -> None:
        self._plans, self._config, self._root, self._meter = plans, config, root, meter
        self._directories = {plan.run.directory for plan in plans}
        self._slots: list[Slot] = []
        self._stop_by: float | None = None
        self._outcome = Outcome()
        self._began = time.monotonic()

    def run(self) -> Outcome:
        config = self._config
        shares = divide_machine(config.workers, [plan.task for plan in self._plans])
        plans, attempt, peers = in_loading_order(self._plans), attempt_id(), len(shares) * slurm_tasks()
        with self._catching_signals():
            try:
                for share in shares:
                    orders = Orders(
                        plans, Presence.new(config.lease_seconds), attempt, peers, share.cores, config.wait
                    )
                    self._slots.append(Slot(orders, share, self._root / ".work" / "logs"))
                while self._slots:
                    wait([slot.connection for slot in self._slots], timeout=0.2)
                    self._pass_on_stop()
                    for slot in list(self._slots):
                        self._tend(slot)
                    self._meter.refresh()
            finally:
                for slot in self._slots:
                    slot.end_processes()
                    slot.leave()
        return self._outcome

    def _tend(self, slot: Slot) -> None:
        has_exited = slot.process.poll() is not None
        for event in slot.events():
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
                case Failure():
                    self._fail(slot, event)
        slot.renew_lease()
        if has_exited or self._is_overdue(slot):
            slot.end_processes()
            self._replace(slot)
        elif slot.goodbye:
            time.sleep(0.01)  # Its closed connection would end every wait at once.

    def _is_overdue(self, slot: Slot) -> bool:
        silence = time.monotonic() - slot.heard
        if self._stop_by is not None:
            return time.monotonic() > self._stop_by
        if slot.goodbye:
            return silence > _CLOSE_SECONDS
        return bool(
            slot.activity and slot.activity.doing == "generating" and silence > self._config.hang_seconds
        )

    def _replace(self, slot: Slot) -> None:
        if slot.goodbye and slot.goodbye.interrupted:
            self._outcome.stop_signal = self._outcome.stop_signal or signal.SIGTERM
        if not slot.goodbye and not self._outcome.stop_signal:
            for failure in slot.after_crash():
                self._fail(slot, failure)
            if slot.orders.plans:
                self._meter.say(f"A worker crashed or hung, and is started again. Its log: {slot.log}")
                slot.start()
                return
        slot.leave()
        self._slots.remove(slot)

    def _fail(self, slot: Slot, failure: Failure) -> None:
        if failure.exit_code == 1:
            failure = replace(failure, message=f"{failure.message}\nThe worker's log: {slot.log}")
        self._outcome.failures.setdefault(failure.directory, failure)

    def _pass_on_stop(self) -> None:
        if self._outcome.stop_signal and self._stop_by is None:
            self._stop_by = time.monotonic() + _STOP_SECONDS
            for slot in self._slots:
                slot.tell("stop")

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            self._outcome.stop_signal = self._outcome.stop_signal or number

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
    # Weights that also draw come last, since their points may need other weights' thoughts.
    ordered = sorted(groups.values(), key=lambda group: not group[-1].is_shared)
    return [plan for group in ordered for plan in group]
