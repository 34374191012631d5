"""A run's state in words and as JSON, for `jobs.status` and the end of `jobs.generate`."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from jobs.store import Progress, Run
from jobs.store.presence import workers_of


@dataclass(frozen=True)
class Status:
    run: Run
    progress: Progress
    live_workers: int
    stalled_workers: int
    rate: float

    @classmethod
    def of(cls, run: Run) -> "Status":
        live, stalled = workers_of(run.directory, time.time())
        return cls(run, run.progress(), len(live), len(stalled), sum(worker.rate for worker in live))

    @property
    def is_finished(self) -> bool:
        return self.progress.complete and not self.progress.failed

    def lines(self) -> list[str]:
        progress = self.progress
        counts = f"{progress.done:,} of {progress.wanted:,} done, {progress.failed:,} failed"
        lines = [counts + (f", {progress.missing:,} missing" if progress.missing else "")]
        lines += _by_cause("failed", progress.failures) + _by_cause("warning", progress.warnings)
        return lines


def _by_cause(kind: str, causes: Counter[str], most: int = 8) -> list[str]:
    lines = [f"  {kind}: {count:,} x {cause}" for cause, count in causes.most_common(most)]
    return lines + [f"  {kind}: {len(causes) - most:,} more causes"] * (len(causes) > most)


def as_json(statuses: Sequence[Status]) -> dict[str, Any]:
    """The totals of one run or of a sweep's points."""
    parts = [status.progress for status in statuses]
    missing, rate = sum(part.missing for part in parts), sum(status.rate for status in statuses)
    unfinished = [status.run.manifest.command for status in statuses if not status.is_finished]
    return {
        "total": sum(part.wanted for part in parts),
        "done": sum(part.done for part in parts),
        "failed": sum(part.failed for part in parts),
        "missing": missing,
        "complete": all(part.complete for part in parts),
        "failed_by_cause": dict(sum((part.failures for part in parts), Counter[str]())),
        "warnings_by_cause": dict(sum((part.warnings for part in parts), Counter[str]())),
        "live_workers": sum(status.live_workers for status in statuses),
        "stalled_workers": sum(status.stalled_workers for status in statuses),
        "samples_per_second": rate,
        "eta_seconds": missing / rate if rate else None,
        "command": "\n".join(dict.fromkeys(unfinished)) or None,
    }


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def describe(statuses: Sequence[Status], *, named: bool) -> list[str]:
    lines = []
    for status in statuses:
        first, *causes = status.lines()
        lines += [f"{status.run.directory.name}: {first}" if named else first, *causes]
    return lines
