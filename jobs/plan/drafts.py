"""A draft: a job with its input opened and its directory named. Nothing is written yet."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jobs.plan import naming
from jobs.plan.code import forget_code
from jobs.plan.fingerprint import comparable, forget_digests, result_settings
from jobs.plan.job import Job, resolve
from jobs.plan.points import Invocation, Point, expand
from jobs.plan.prefetch import fetched_revision
from jobs.plan.sweeps import lone_point_name, passed_over, sweep_root
from jobs.reader.indexing import Indexer, Tasks, stored_layout
from jobs.reader.layout import Layout
from jobs.reader.locate import is_on_hub
from jobs.reader.settings import DataSettings
from jobs.store import Manifest, Run, Store, open_store
from jobs.store.directories import shared_work
from jobs.store.once import do_here, do_once
from jobs.store.run import runs_under
from jobs.workers.placement import Attempt, cluster_tasks, is_cluster_task
from prompt_utils.errors import SettingsError


@dataclass(frozen=True)
class Draft:
    job: Job
    indexer: Indexer
    asked: dict[str, Any]
    attempt: Attempt
    root: Store  # The run's directory, or its sweep's.
    directory: Store
    is_named_by_us: bool  # If so, a run of another input there means another directory, not a refusal.
    layout_of_sweep: Layout | None = (
        None  # Of a stored point with this input, whose row numbers a new one takes.
    )
    only_reads: bool = False  # If so, it adds nothing to the run, and may be on any hardware.
    workers: int | None = None  # How many a launcher will start, where it knows better than `workers=`.

    @property
    def expected_workers(self) -> int:
        workers = self.job.config.workers
        return self.workers or cluster_tasks() * (int(workers) if workers.isdecimal() else 1)

    @property
    def samples(self) -> int:
        return self.job.config.samples or self.indexer.source.samples

    def asks_as(self, stored: Manifest) -> bool:
        """A setting that the run left to detection may since have been spelled out, as by a preset."""
        detected = {key: value for key, value in stored.settings.items() if key in self.asked}
        return comparable(detected | stored.asked) == self.asked

    def at(self, directory: Store) -> "Draft":
        return replace(
            self, directory=directory, root=directory if self.root == self.directory else self.root
        )

    def share(self, tasks: Tasks) -> dict[str, Any]:
        """Do them together with the other processes that run this command."""
        if self.job.config.dry_run:
            return do_here(tasks)
        return do_once(shared_work(self.root), tasks, self.job.config.lease_seconds)


def draft_all(invocation: Invocation, points: Sequence[Point] = ()) -> list[Draft]:
    """`points` spares composing them again."""
    forget_digests()
    forget_code()
    points = points or expand(invocation)
    if not (jobs := [resolve(point, invocation) for point in points if point.is_ready]):
        raise SettingsError("\n".join(["No checkpoint is ready.", *passed_over(points)]))
    named = {job.config.output.dir for job in jobs}
    if len(named) > 1:
        raise SettingsError("output.dir is the parent of a sweep's points, and must be the same for all.")
    output, sweep = named.pop(), sweep_root(points) if invocation.sweep else None
    indexers: dict[str, Indexer] = {}
    drafts, attempt = [], Attempt.current()
    for job in jobs:
        _require_thoughts(job)
        asked = result_settings(job, job.asked)
        root = sweep or open_store(output or naming.default_directory(job, asked))
        reading = repr((job.data, job.config.prompt, job.task.preset.modality, job.chat_rules))
        if reading not in indexers:
            data = _at_stored_commit(job.data, root, invocation.sweep)
            indexers[reading] = Indexer(data, job.config.prompt, job.task.preset, job.chat_rules)
        is_named_by_us = output is None and not invocation.sweep
        drafts.append(Draft(job, indexers[reading], asked, attempt, root, root, is_named_by_us))

    root = drafts[0].root
    if root.local_path and os.path.isfile(root.local_path):
        raise SettingsError(f"output.dir={root} is a file. Name a folder.")
    if invocation.sweep:
        return _place_points(root, drafts)
    if not Run.find(root) and any(Run.find(root / name) for name in root.names() if naming.is_point(name)):
        raise SettingsError(f"{root} holds a sweep. Add -m, or choose another output.dir.")
    return drafts


def _at_stored_commit(data: DataSettings, root: Store, is_sweep: bool) -> DataSettings:
    """A run stays with the commit of a hub dataset that it began with, unless the user names another.

    A cluster's task takes the commit that was fetched for it, and so need not ask the hub.
    """
    if not is_on_hub(data.path):
        return data
    fetched = fetched_revision(data) if is_cluster_task() else None
    if data.revision is not None:
        return replace(data, revision=fetched or data.revision)
    runs = runs_under(root) if is_sweep else filter(None, [Run.find(root)])
    commits = (run.manifest.data.get("revision") for run in runs if run.manifest.data["path"] == data.path)
    return replace(data, revision=next(filter(None, commits), fetched))


def _require_thoughts(job: Job) -> None:
    preset = job.task.preset
    if job.task.ar or not preset.sections:
        return
    earlier = job.earlier_run
    if earlier is None or earlier.manifest.settings["bot_task"] in ("auto", "vanilla"):
        raise SettingsError(
            f"topology=dit cannot do bot_task={preset.bot_task} itself. Choose topology=ar_dit,\n"
            "or bot_task=auto, or set data.path to an earlier run that holds the thoughts."
        )


def _place_points(root: Store, drafts: Sequence[Draft]) -> list[Draft]:
    """A point keeps its directory when another key starts to vary and would give it a new name."""
    if Run.find(root):
        raise SettingsError(f"{root} holds a single run. Choose another output.dir for a sweep.")
    runs = {run.directory: run for run in runs_under(root)}
    if drafts[0].job.point.varied:
        named = [root / naming.point_name([a.shown for a in draft.job.point.varied]) for draft in drafts]
    else:
        named = [root / lone_point_name(drafts[0].job.point, list(runs.values()))]
    spare = [run for run in runs.values() if run.directory not in named]
    with_input = {run.manifest.data["path"]: run for run in runs.values()}
    paths = with_input.keys() & {draft.job.data.path for draft in drafts}
    layouts = {path: stored_layout(with_input[path]) for path in paths}
    placed = []
    for draft, directory in zip(drafts, named, strict=True):
        varied = {assignment.shown for assignment in draft.job.point.varied}
        same = [run for run in spare if draft.asks_as(run.manifest) and varied <= {*run.manifest.arguments}]
        if same and directory not in runs:
            spare.remove(same[0])
            directory = same[0].directory
        placed.append(replace(draft, directory=directory, layout_of_sweep=layouts.get(draft.job.data.path)))
    return placed
