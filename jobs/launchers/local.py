"""Running a job's workers on this machine, and summing up how it went."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

from jobs.launchers.notices import notices
from jobs.launchers.repeated_ids import describe_repeats
from jobs.launchers.summary import closing_lines, describe
from jobs.plan.drafts import Draft
from jobs.plan.opening import open_plan
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.resume import Verdict
from jobs.plan.sweeps import give_up
from jobs.store import Progress, Run, Store, progress_of
from jobs.store.directories import mark_failed, tidy
from jobs.store.run import RunReplaced
from jobs.workers.messages import Failure
from jobs.workers.meter import Meter
from jobs.workers.placement import cluster_tasks
from jobs.workers.supervisor import Outcome, Supervisor
from prompt_utils.errors import SettingsError

RunWorkers = Callable[[Sequence[Plan], Meter], Outcome]


@dataclass(frozen=True)
class Launched:
    directory: Store
    exit_code: int = 0
    errors: Sequence[str] = ()


def run_here(
    invocation: Invocation, verdicts: Sequence[Verdict], elsewhere: RunWorkers | None = None
) -> Launched:
    """With `elsewhere`, only the workers are on other machines."""
    for notice in notices(verdicts):
        print(notice, file=sys.stderr)
    plans, refusals = open_plans(invocation, verdicts)
    draft = verdicts[0].draft
    root = draft.root if invocation.sweep else plans[0].run.directory
    outcome = fill(plans, draft, root, elsewhere)

    failures = [*refusals, *outcome.failures.values()]
    lost = _give_up_deleted(verdicts, {failure.directory for failure in failures})
    failures = [failure for failure in failures if failure.directory not in lost]
    errors = [f"{f.directory.name}: {f.message}" if invocation.sweep else f.message for f in failures]
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    runs = [plan.run for plan in plans if plan.run.directory not in lost and _is_current(plan.run)]
    if not runs:
        return Launched(root, 0 if lost and not failures else 1, errors)
    progress = [(run, _progress_at_end(run, draft)) for run in runs]
    _leave_in_order(progress, outcome)
    if outcome.generated and draft.indexer.has_ids and progress[0][1].complete:
        _warn_of_repeated_ids(runs[0])
    exit_code = _exit_code(progress, failures, outcome)
    if exit_code != 2 or invocation.sweep:
        lines = [
            *describe(progress, named=invocation.sweep),
            *closing_lines(root, progress, outcome, exit_code),
        ]
        print(*lines, sep="\n")
    if outcome.stop_signal and draft.job.config.slurm.requeue and exit_code:
        from jobs.launchers.slurm import requeue_if_due

        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Requeueing sends one.
        if requeue_if_due(outcome.stop_signal, outcome.generated + outcome.thoughts > 0):
            print("Requeued.")
    return Launched(root, exit_code, errors)


def fill(plans: Sequence[Plan], draft: Draft, root: Store, elsewhere: RunWorkers | None = None) -> Outcome:
    """Start workers if any of the runs is unfinished, and wait for them."""
    # The files were audited when the input was checked. A joining worker reads no log of its peers.
    before = [progress_of(plan.run, audit=False, quick=True) for plan in plans]
    unfinished = [plan for plan, progress in zip(plans, before, strict=True) if not progress.is_finished]
    if not unfinished:
        return Outcome()
    for plan, progress in zip(plans, before, strict=True):
        for line in islice(progress.damaged, 8):
            print(f"{plan.run.directory / line} is damaged or gone, and is made again.", file=sys.stderr)
    if draft.job.notice:
        print(draft.job.notice.strip(), file=sys.stderr)
    wanted, done = sum(each.wanted for each in before), sum(each.done for each in before)
    with closing(Meter(wanted, done) if cluster_tasks() == 1 else Meter(None, 0)) as meter:
        if elsewhere:
            return elsewhere(unfinished, meter)
        return Supervisor(unfinished, draft.job.config, draft.attempt.id, root, meter).run()


def open_plans(invocation: Invocation, verdicts: Sequence[Verdict]) -> tuple[list[Plan], list[Failure]]:
    """A point whose model cannot be found does not stop the others."""
    plans, refusals = [], []
    for verdict in verdicts:
        try:
            plans.append(open_plan(verdict, invocation))
        except SettingsError as error:
            refusals.append(Failure(verdict.draft.directory, str(error), 2))
    if not plans:
        raise SettingsError(refusals[0].message)
    return plans, refusals


def _give_up_deleted(verdicts: Sequence[Verdict], failed: set[Store]) -> set[Store]:
    """Trainers delete their older checkpoints, which is no failure of a sweep that follows one."""
    lost = set()
    for draft in (verdict.draft for verdict in verdicts):
        if draft.directory in failed and (line := give_up(draft.job.point, draft.directory)):
            print(line, file=sys.stderr)
            lost.add(draft.directory)
    return lost


def _progress_at_end(run: Run, draft: Draft) -> Progress:
    """A task of a large array neither asks for every file's size nor reads every peer's log."""
    return progress_of(run, audit=not draft.attempt.is_shared, quick=bool(run.leases.live()))


def _is_current(run: Run) -> bool:
    with suppress(RunReplaced):
        run.require_current()
        return True
    return False


def _leave_in_order(progress: Sequence[tuple[Run, Progress]], outcome: Outcome) -> None:
    for run, counts in progress:
        with suppress(OSError):
            if counts.complete:
                tidy(run)
            if not counts.done and (counts.failed or run.directory in outcome.failures):
                mark_failed(run)


def _warn_of_repeated_ids(run: Run) -> None:
    def ids() -> Iterator[str]:
        return (record["id"] for record in run.records(["id", "sample"]) if not record["sample"])

    if repeats := describe_repeats(ids(), lambda position: next(islice(ids(), position, None))):
        print(f"warning: {repeats}", file=sys.stderr)


def _exit_code(
    progress: Sequence[tuple[Run, Progress]], failures: Sequence[Failure], outcome: Outcome
) -> int:
    complete = {run.directory for run, counts in progress if counts.complete}
    if outcome.stop_signal and not all(counts.is_finished for _, counts in progress):
        return 128 + outcome.stop_signal
    if codes := [failure.exit_code for failure in failures if failure.directory not in complete]:
        return min(codes)
    if incomplete := [run for run, counts in progress if not counts.complete]:
        return 0 if outcome.handed_over.issuperset(run.directory for run in incomplete) else 1
    return 3 if any(counts.failed for _, counts in progress) else 0
