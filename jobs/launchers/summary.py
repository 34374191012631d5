"""A run's state in words, for `jobs.status` and the end of `jobs.generate`."""

import glob
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.cli import program
from jobs.store import Progress, Run, Store, progress_of
from jobs.store.directories import thoughts_folder
from jobs.store.run import runs_under

if TYPE_CHECKING:
    from jobs.workers.supervisor import Outcome

_LISTED = 8


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def describe(progress: Sequence[tuple[Run, Progress]], *, named: bool) -> list[str]:
    lines = []
    for run, counts in progress:
        line = f"{counts.done:,} of {counts.wanted:,} done, {counts.failed:,} failed"
        line += f", {counts.missing:,} missing" * bool(counts.missing)
        lines += [f"{run.directory.name}: {line}" if named else line]
        lines += _by_cause("failed", counts.failures) + _by_cause("warning", counts.warnings)
        lines += [f"  cut: {counts.cut:,} x reply reached ar.max_tokens"] * bool(counts.cut)
        lines += [f"  damaged or gone: {name}" for name in counts.damaged[:_LISTED]]
        lines += [f"  damaged or gone: {len(counts.damaged) - _LISTED:,} more files"] * (
            len(counts.damaged) > _LISTED
        )
    return lines


def _by_cause(kind: str, causes: Counter[str]) -> list[str]:
    lines = [f"  {kind}: {count:,} x {cause}" for cause, count in causes.most_common(_LISTED)]
    return lines + [f"  {kind}: {len(causes) - _LISTED:,} more causes"] * (len(causes) > _LISTED)


def cost(progress: Sequence[Progress]) -> tuple[float, float | None]:
    """The device-hours, and the tokens written per device-second by the runs that count them."""
    tokens, seconds = (
        sum(getattr(p, name) for p in progress if p.output_tokens)
        for name in ("output_tokens", "device_seconds")
    )
    return sum(each.device_seconds for each in progress) / 3600, tokens / seconds if seconds else None


def describe_cost(progress: Sequence[Progress]) -> list[str]:
    hours, tokens_per_second = cost(progress)
    rate = f", at {tokens_per_second:,.1f} tokens/s per device" if tokens_per_second else ""
    return [f"Cost: {hours:,.{2 if hours >= 1 else 5}f} device-hours{rate}"] if hours else []


def thoughts_progress(root: Store) -> list[tuple[Run, Progress]]:
    return [(run, progress_of(run)) for run in runs_under(thoughts_folder(root))]


def closing_lines(
    root: Store, progress: Sequence[tuple[Run, Progress]], outcome: "Outcome", exit_code: int
) -> list[str]:
    lines = []
    if outcome.generated:
        start = outcome.starting_seconds or 0.0
        rate = outcome.generated / (outcome.seconds - start)
        times = f"{duration(outcome.seconds - start)}, after {duration(start)} to start"
        lines.append(
            f"Generated {outcome.generated:,} in {times}: {rate:,.{2 if rate > 10 else 4}f} samples/s."
        )
    lines += describe_cost([counts for _, counts in (*progress, *thoughts_progress(root))])
    if not all(counts.complete for _, counts in progress):
        others = "Other workers are still at it, and this one has nothing left to claim."
        lines.append("Finished rows are saved. The same command resumes." if exit_code else others)
    elif exit_code == 3:
        records = (record for run, counts in progress if counts.failed for record in run.records(["error"]))
        first = next(record["error"] for record in records if record["error"])
        lines += [f"The first error: {first}", "The same command retries the failed rows."]
    path = root.local_path
    place = str(path.relative_to(Path.cwd()) if path and path.is_relative_to(Path.cwd()) else root)
    lines.append(f"Results: {place}")
    if any(counts.done for _, counts in progress):
        lines.append(f"Look at them: {program('report')} {shlex.quote(place)} --to report")
        if progress[0][0].directory == root and progress[0][1].complete:
            # `load_dataset` takes a folder's name for a pattern, and needs fsspec's drivers for a bucket.
            is_plain = path and not glob.has_magic(str(path))
            call = (
                f"datasets.load_dataset({place!r})"
                if is_plain
                else f"genbatch.open_run({place!r}).to_dataset()"
            )
            lines.append(f"Or in Python: {call}")
    return lines
