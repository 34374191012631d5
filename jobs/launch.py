"""Carrying out a command line: preview it, submit it to Slurm, or run it here and sum it up."""

import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from jobs.plan.agreement import agree
from jobs.plan.config import Config
from jobs.plan.drafts import Draft, draft_all
from jobs.plan.joining import open_plan
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.revisions import unreachable_models
from jobs.repeated_ids import describe_repeats
from jobs.store import Run
from jobs.store.presence import mark_failed
from jobs.summary import Status, as_json, describe, duration
from jobs.workers import slurm
from jobs.workers.events import Failure
from jobs.workers.meter import Meter
from jobs.workers.shares import slurm_tasks
from jobs.workers.supervisor import Outcome, Supervisor
from prompt_utils.errors import SettingsError


@dataclass(frozen=True)
class Launched:
    directory: Path
    exit_code: int = 0
    errors: Sequence[str] = ()


def launch(invocation: Invocation) -> Launched:
    root, drafts = draft_all(invocation)
    for draft in drafts:
        agree(draft)  # Every point is checked before anything is written.
    config = drafts[0].job.config
    if config.dry_run:
        from jobs.dry_run import preview

        for line in preview(drafts):
            print(line)
    if config.launcher == "slurm":
        _submit(invocation, root, drafts)
    elif not config.dry_run:
        return _run_here(invocation, root, drafts)
    return Launched(root)


def _submit(invocation: Invocation, root: Path, drafts: Sequence[Draft]) -> None:
    config = drafts[0].job.config
    if config.workers == "auto":
        raise SettingsError("launcher=slurm needs a number of tasks, as in workers=16.")
    for draft in drafts:
        draft.input.count()
        unreachable_models(draft.job.task)
    gpus = config.slurm.gpus
    if gpus is None and drafts[0].job.point.typed("platform") != "cpu" and slurm.cluster_has_gpus():
        gpus = max(draft.job.task.devices_needed for draft in drafts)
    # Someone may submit a dry run's script, and `jobs.status` must then not advise another dry run.
    real = [override for override in invocation.overrides if not override.lstrip("+").startswith("dry_run=")]
    script = slurm.batch_script(config.slurm, gpus or 0, replace(invocation, overrides=real), root)
    if config.dry_run:
        print(
            f"\nThe script, for an array of {config.workers} and one last task that waits for it:\n{script}"
        )
        return
    logs = root / ".work" / "logs"
    is_first = not logs.exists()  # Otherwise queued tasks may be counting on the folder.
    try:
        *arrays, last = slurm.submit(script, int(config.workers), config.slurm.throttle, logs)
    except slurm.SlurmError:
        if is_first:
            with suppress(OSError):
                logs.rmdir()  # `jobs.status` takes it to mean that the job is in the queue.
        raise
    print(f"Submitted job {', '.join(arrays)} ({config.workers} tasks), and job {last} to finish after it.")
    print(f"Watch it:  python -m jobs.status {shlex.quote(str(root))}")
    print(f"Cancel it: scancel {last} {' '.join(arrays)}")


def _run_here(invocation: Invocation, root: Path, drafts: Sequence[Draft]) -> Launched:
    config = drafts[0].job.config
    plans, refusals = _open_plans(invocation, root, drafts)
    statuses = [Status.of(plan.run) for plan in plans]
    unfinished = [plan for plan, status in zip(plans, statuses, strict=True) if not status.is_finished]
    outcome = Outcome()
    if unfinished:
        for notice in dict.fromkeys(draft.job.notice for draft in drafts if draft.job.notice):
            print(notice.strip(), file=sys.stderr)
        outcome = supervise(unfinished, statuses, config, root)
        statuses = [Status.of(plan.run) for plan in plans]
    for status in statuses:
        if not status.progress.done and (status.progress.failed or status.run.directory in outcome.failures):
            with suppress(OSError):
                mark_failed(status.run.directory)

    if outcome.generated and drafts[0].input.has_ids and statuses[0].progress.complete:
        _warn_of_repeated_ids(statuses[0].run)

    failures = [*refusals, *outcome.failures.values()]
    errors = [f"{f.directory.name}: {f.message}" if invocation.sweep else f.message for f in failures]
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    exit_code = _exit_code(statuses, failures, outcome)
    if exit_code != 2 or invocation.sweep:
        print(
            *describe(statuses, named=invocation.sweep),
            *_closing_lines(root, statuses, outcome, exit_code),
            sep="\n",
        )
    if outcome.stop_signal and config.slurm.requeue and exit_code:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Requeueing sends one.
        if slurm.requeue_if_due(outcome.stop_signal, outcome.generated + outcome.thoughts > 0):
            print("Requeued.")
    return Launched(root, exit_code, errors)


def supervise(plans: Sequence[Plan], statuses: Sequence[Status], config: Config, root: Path) -> Outcome:
    totals = as_json(statuses)
    with closing(Meter(totals["total"], totals["done"]) if slurm_tasks() == 1 else Meter(None, 0)) as meter:
        return Supervisor(plans, config, root, meter).run()


def _open_plans(
    invocation: Invocation, root: Path, drafts: Sequence[Draft]
) -> tuple[list[Plan], list[Failure]]:
    """A point whose model cannot be found does not stop the others."""
    plans, refusals = [], []
    for draft in drafts:
        try:
            plans.append(open_plan(draft, invocation))
        except SettingsError as error:
            refusals.append(Failure(draft.directory, str(error), 2))
    if not plans:
        raise SettingsError(refusals[0].message)
    if invocation.sweep:
        (root / ".work" / "sweep").mkdir(parents=True, exist_ok=True)
    return plans, refusals


def _warn_of_repeated_ids(run: Run) -> None:
    def ids() -> Iterator[str]:
        return (record["id"] for record in run.records(["id", "sample"]) if not record["sample"])

    if repeats := describe_repeats(ids(), lambda position: next(islice(ids(), position, None))):
        print(f"warning: {repeats}", file=sys.stderr)


def _exit_code(statuses: Sequence[Status], failures: Sequence[Failure], outcome: Outcome) -> int:
    complete = {status.run.directory for status in statuses if status.progress.complete}
    if outcome.stop_signal and not all(status.is_finished for status in statuses):
        return 128 + outcome.stop_signal
    if codes := [failure.exit_code for failure in failures if failure.directory not in complete]:
        return min(codes)
    if len(complete) < len(statuses):
        return 0 if any(status.live_workers for status in statuses) else 1
    return 3 if any(status.progress.failed for status in statuses) else 0


def _closing_lines(root: Path, statuses: Sequence[Status], outcome: Outcome, exit_code: int) -> list[str]:
    lines = []
    if outcome.generated:
        start = outcome.starting_seconds or 0.0
        rate = outcome.generated / (outcome.seconds - start)
        times = f"{duration(outcome.seconds - start)}, after {duration(start)} to start"
        lines.append(
            f"Generated {outcome.generated:,} in {times}: {rate:,.{2 if rate > 10 else 4}f} samples/s."
        )
    if not all(status.progress.complete for status in statuses):
        others = "Other workers are still at it, and this one has nothing left to claim."
        lines.append("Finished rows are saved. The same command resumes." if exit_code else others)
    elif exit_code == 3:
        first = next(
            r["error"] for s in statuses if s.progress.failed for r in s.run.records(["error"]) if r["error"]
        )
        lines += [f"The first error: {first}", "The same command retries the failed rows."]
    place = str(root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root)
    lines.append(f"Results: {place}")
    if any(status.progress.done for status in statuses):
        lines.append(f"Look at them: python -m jobs.report {shlex.quote(place)} --to report")
        if statuses[0].run.directory == root and statuses[0].progress.complete:
            lines.append(f"Or in Python: datasets.load_dataset({place!r})")
    return lines
