"""A draft: a job with its input opened and its directory chosen. Nothing is written yet."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jobs.plan import naming
from jobs.plan.fingerprint import forget_digests, result_settings
from jobs.plan.job import Job, resolve
from jobs.plan.points import Invocation, expand
from jobs.reader import open_source
from jobs.reader.rows import Source
from jobs.store.manifest import FILE_NAME
from jobs.store.run import runs_under
from prompt_utils.errors import SettingsError


class Input:
    """A source whose digest and length are found once, however many sweep points read it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.digest = source.digest()
        self._rows: int | None = None

    @property
    def has_ids(self) -> bool:
        return self.source.columns.get("id") != "(row number)"

    def count(self) -> int:
        if self._rows is None:
            self._rows = self.source.count()
        if not self._rows:
            raise SettingsError("data.path holds no rows.")
        return self._rows


@dataclass(frozen=True)
class Draft:
    job: Job
    input: Input
    asked: dict[str, Any]
    directory: Path

    @property
    def samples(self) -> int:
        return self.job.config.samples or self.input.source.samples


def draft_all(invocation: Invocation) -> tuple[Path, list[Draft]]:
    """The run's or the sweep's directory, and each point."""
    forget_digests()
    jobs = [resolve(point, invocation) for point in expand(invocation)]
    inputs: dict[str, Input] = {}
    drafts = []
    for job in jobs:
        opening = (job.data, job.config.prompt, job.task.preset.takes_images)
        if repr(opening) not in inputs:
            inputs[repr(opening)] = Input(open_source(*opening))
        shared = inputs[repr(opening)]
        _require_thoughts(job)
        asked = result_settings(job, job.asked, shared.digest)
        drafts.append(Draft(job, shared, asked, naming.default_run_directory(job, asked)))

    named = {job.config.output.dir for job in jobs}
    if len(named) > 1:
        raise SettingsError("output.dir is the parent of a sweep's points, and must be the same for all.")
    default = naming.default_sweep_directory(jobs) if invocation.sweep else drafts[0].directory
    root = Path(os.path.abspath(os.path.expanduser(named.pop() or default)))
    if root.exists() and not root.is_dir():
        raise SettingsError(f"output.dir={root} is a file. Name a folder.")
    if invocation.sweep:
        return root, _place_points(root, drafts)
    if (root / ".work" / "sweep").exists():
        raise SettingsError(f"{root} holds a sweep. Add -m, or choose another output.dir.")
    return root, [replace(drafts[0], directory=root)]


def _require_thoughts(job: Job) -> None:
    preset = job.task.preset
    if job.task.ar or not preset.sections:
        return
    earlier = job.earlier_run
    if earlier is None or earlier.settings["bot_task"] in ("auto", "vanilla"):
        raise SettingsError(
            f"topology=dit cannot do bot_task={preset.bot_task} itself. Choose topology=ar_dit,\n"
            "or bot_task=auto, or set data.path to an earlier run that holds the thoughts."
        )


def _place_points(root: Path, drafts: Sequence[Draft]) -> list[Draft]:
    """A point keeps its directory when another key starts to vary and would give it a new name."""
    if (root / FILE_NAME).exists():
        raise SettingsError(f"{root} holds a single run. Choose another output.dir for a sweep.")
    named = [root / naming.point_name(draft.job) for draft in drafts]
    spare = [run for run in runs_under(root) if run.directory not in named]
    placed = []
    for draft, directory in zip(drafts, named, strict=True):
        varied = {assignment.argument for assignment in draft.job.point.varied}
        same = [
            run for run in spare if run.manifest.asked == draft.asked and varied <= {*run.manifest.arguments}
        ]
        if same and not directory.exists():
            spare.remove(same[0])
            directory = same[0].directory
        placed.append(replace(draft, directory=directory))
    return placed
