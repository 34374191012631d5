"""What Slurm and Ray share: the nodes' platform, how many tasks have work, and the command of each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from jobs.plan.chunking import plan_chunks
from jobs.plan.points import COMMAND_VARIABLE, Invocation
from jobs.plan.resume import Verdict
from jobs.store import Store
from jobs.store.chunks import Chunk, Grid
from jobs.store.progress import list_parts, published_tally
from jobs.workers.placement import ATTEMPT_VARIABLE, TASKS_VARIABLE


def on_platform(invocation: Invocation, platform: str) -> Invocation:
    """Named outright, so that a task whose GPU is broken fails, and does not go on with its CPU."""
    return replace(invocation, overrides=[f"platform={platform}", *invocation.overrides])


def tasks_with_work(verdicts: Sequence[Verdict], workers: int) -> int:
    """A task claims whole chunks, so any more tasks than chunks would only wait in the queue."""
    chunks = chain.from_iterable(_unfinished_chunks(verdict, workers) for verdict in verdicts)
    tasks = len(list(islice(chunks, workers)))
    if 0 < tasks < workers:
        print(f"Only {tasks:,} of the {workers:,} tasks could get any work, so no more are started.")
    return tasks


def _unfinished_chunks(verdict: Verdict, workers: int) -> Iterator[Chunk]:
    run, rows, samples = verdict.run, verdict.rows, verdict.draft.samples
    if run is None:
        yield from Grid(plan_chunks(verdict.task, verdict.input, rows, samples, workers), rows, samples)
        return
    parts = list_parts(run, audit=True)
    for chunk in Grid(run.manifest.tiers, rows, samples):
        tally = published_tally(run, chunk, parts.get(chunk.name))
        if tally.records < chunk.size or tally.failures:
            yield chunk


def task_invocation(invocation: Invocation, root: Store) -> Invocation:
    """The plain command of one worker."""
    directory = str(root).replace("'", "\\'").replace("${", "\\${")
    own = ["dry_run=false", f"output.dir='{directory}'"]
    return replace(invocation, overrides=[*for_one_worker(invocation.overrides), *own])


def for_one_worker(overrides: Sequence[str]) -> list[str]:
    """Without those that the launcher has dealt with."""
    replaced = ("launcher=", "workers=", "dry_run=", "slurm.", "ray.", "output.dir=")
    kept = [override for override in overrides if not override.lstrip("+").startswith(replaced)]
    return [*kept, "launcher=local", "workers=1"]


def task_environment(command: str, attempt: str, tasks: int) -> dict[str, str]:
    return {ATTEMPT_VARIABLE: attempt, TASKS_VARIABLE: str(tasks), COMMAND_VARIABLE: command}
