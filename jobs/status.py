"""How far a run or a sweep has come, what it has cost, and the command that finishes it."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jobs.cli import program, run_command
from jobs.launchers.summary import cost, describe, describe_cost, duration, thoughts_progress
from jobs.store import Progress, Run, find_runs, open_store, progress_of
from jobs.store.directories import log_folder


@dataclass(frozen=True)
class Status:
    run: Run
    progress: Progress
    live_workers: int
    stalled_workers: int
    rate: float

    @classmethod
    def of(cls, run: Run, progress: Progress) -> "Status":
        live, stalled = run.leases.census()
        return cls(run, progress, len(live), len(stalled), run.leases.total_rate(live))


def _as_json(statuses: Sequence[Status], thoughts: Sequence[Status] = ()) -> dict[str, Any]:
    """The totals of one run or of a sweep's points. Shared thoughts add to their workers and their cost."""
    parts, everyone = [status.progress for status in statuses], [*statuses, *thoughts]
    missing, rate = sum(part.missing for part in parts), sum(status.rate for status in statuses)
    unfinished = [status.run.manifest.command for status in statuses if not status.progress.is_finished]
    device_hours, tokens_per_second = cost([status.progress for status in everyone])
    return {
        "total": sum(part.wanted for part in parts),
        "done": sum(part.done for part in parts),
        "failed": sum(part.failed for part in parts),
        "missing": missing,
        "cut": sum(part.cut for part in parts),
        "complete": all(part.complete for part in parts),
        "failed_by_cause": dict(sum((part.failures for part in parts), Counter[str]())),
        "warnings_by_cause": dict(sum((part.warnings for part in parts), Counter[str]())),
        "damaged": [str(each.run.directory / name) for each in statuses for name in each.progress.damaged],
        "live_workers": sum(status.live_workers for status in everyone),
        "stalled_workers": sum(status.stalled_workers for status in everyone),
        "samples_per_second": rate,
        "eta_seconds": missing / rate if rate else None,
        "device_hours": device_hours,
        "tokens_per_second": tokens_per_second,
        "command": "\n".join(dict.fromkeys(unfinished)) or None,
    }


def _pace(totals: dict[str, Any]) -> str:
    rate = totals["samples_per_second"]
    return f", {rate:,.3f} samples/s, ETA {duration(totals['eta_seconds'])}" if rate else ""


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog=program("status"), description=__doc__)
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)

    root = open_store(options.directory)
    if log_folder(root).is_dir() and not root.names():
        waiting = f"Submitted, but no worker has begun. See squeue, and the logs in {log_folder(root)}"
        print(json.dumps({"done": 0, "complete": False, "started": False}) if options.json else waiting)
        return 0
    statuses = [Status.of(run, progress_of(run)) for run in find_runs(options.directory)]
    is_sweep = statuses[0].run.directory != root
    shared = [Status.of(*each) for each in thoughts_progress(root)]
    totals, thoughts = _as_json(statuses, shared), _as_json(shared)
    if options.json:
        points = {status.run.directory.name: _as_json([status]) for status in statuses}
        print(json.dumps(totals | ({"points": points, "thoughts": thoughts} if is_sweep else {}), indent=2))
        return 0

    lines = describe([(status.run, status.progress) for status in statuses], named=is_sweep)
    print(*lines, *describe_cost([status.progress for status in (*statuses, *shared)]), sep="\n")
    if thoughts["missing"]:
        print(f"Shared thoughts: {thoughts['done']:,} of {thoughts['total']:,} done{_pace(thoughts)}")
    if totals["live_workers"] or totals["stalled_workers"]:
        print(f"Workers: {totals['live_workers']} live, {totals['stalled_workers']} stalled{_pace(totals)}")
    if totals["command"]:
        print("To retry the failed rows:" if totals["complete"] else "To finish:", totals["command"])
    return 0


if __name__ == "__main__":
    run_command(main)
