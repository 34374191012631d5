"""How far a run or a sweep has come, and the command that finishes it."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jobs.cli import run_command
from jobs.store import find_runs
from jobs.store.files import names_in
from jobs.store.run import THOUGHTS, runs_under
from jobs.summary import Status, as_json, describe, duration


def _pace(totals: dict[str, Any]) -> str:
    rate = totals["samples_per_second"]
    return f", {rate:,.3f} samples/s, ETA {duration(totals['eta_seconds'])}" if rate else ""


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m jobs.status", description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)

    if names_in(options.directory / ".work") == ["logs"] and not names_in(options.directory):
        logs = options.directory / ".work" / "logs"
        waiting = f"Submitted, but no worker has begun. See squeue, and the logs in {logs}"
        print(json.dumps({"done": 0, "complete": False, "started": False}) if options.json else waiting)
        return 0
    statuses = [Status.of(run) for run in find_runs(options.directory)]
    is_sweep = statuses[0].run.directory != options.directory
    totals = as_json(statuses)
    thoughts = as_json([Status.of(run) for run in runs_under(options.directory / THOUGHTS)])
    for count in ("live_workers", "stalled_workers"):
        totals[count] += thoughts[count]
    if options.json:
        points = {status.run.directory.name: as_json([status]) for status in statuses}
        print(json.dumps(totals | ({"points": points, "thoughts": thoughts} if is_sweep else {}), indent=2))
        return 0

    print(*describe(statuses, named=is_sweep), sep="\n")
    if thoughts["missing"]:
        print(f"Shared thoughts: {thoughts['done']:,} of {thoughts['total']:,} done{_pace(thoughts)}")
    if totals["live_workers"] or totals["stalled_workers"]:
        print(f"Workers: {totals['live_workers']} live, {totals['stalled_workers']} stalled{_pace(totals)}")
    if totals["command"]:
        print("To retry the failed rows:" if totals["complete"] else "To finish:", totals["command"])
    return 0


if __name__ == "__main__":
    run_command(main)
