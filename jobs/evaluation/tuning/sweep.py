"""The sweep of a tuning: the job on a few of its rows, with one point for each change of settings."""

import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jobs.cli import program
from jobs.evaluation.destination import require_outside_runs
from jobs.evaluation.scoring.settings import quoted
from jobs.evaluation.tuning.subset import spread_rows
from jobs.launchers.local import fill
from jobs.plan import naming
from jobs.plan.code import code_of
from jobs.plan.drafts import Draft, draft_all
from jobs.plan.fingerprint import result_settings
from jobs.plan.job import Job, resolve
from jobs.plan.opening import open_plan
from jobs.plan.overrides import without_secret
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation, expand
from jobs.plan.resume import examine
from jobs.store import Store, progress_of
from jobs.store.base import unique_name
from jobs.store.locations import resolved
from jobs.store.manifest import fingerprint_of
from jobs.workers.messages import Failure
from pipelines.settings import DitSettings
from pipelines.topology import steps_of
from prompt_utils.errors import SettingsError

Change = tuple[str, ...]  # Overrides that follow the job's own.
PLAIN: Change = ()

# One worker here, so that every point is timed alike, and pictures that saving does not alter.
_FIXED = ("launcher=local", "workers=1", "wait=true", "reuse=null", "output.image_format=png")
_WARM_UP_STEPS, _EDIT_WARM_UP_STEPS = 2, 4  # The default strength of an edit may be as low as 0.3.


class PlainJobFailed(RuntimeError):
    """There is nothing to compare with."""


@dataclass(frozen=True)
class _Tuning(Invocation):
    typed: Sequence[str] = ()

    @property
    def command(self) -> str:
        """What finishes a point."""
        # In `--scorer-setting=KEY=VALUE`, the key that names a secret comes second.
        words = (word for each in self.typed for word in each.split("=", int(each.startswith("--"))))
        arguments = shlex.join(map(without_secret, words))
        return f"cd {shlex.quote(str(Path.cwd()))} && {program('tune')} {arguments}"


class Sweep:
    def __init__(self, invocation: Invocation, prompts: int, parent: Store, typed: Sequence[str]) -> None:
        """Its folder is in `parent`, and nothing is written yet. `typed` is the command's arguments."""
        self.job = job = resolve(expand(invocation)[0], invocation)
        _require_tunable(job, parent)
        elsewhere = [*invocation.overrides, quoted("output.dir", parent)]
        (draft,) = draft_all(replace(invocation, overrides=elsewhere))
        whole = draft.indexer.input()
        rows = min(whole.layout.rows, job.data.limit or whole.layout.rows)
        subset = spread_rows(whole, rows, prompts)
        self.prompts, self.images = subset.rows, rows * draft.samples
        samples = min(draft.samples, max(1, prompts // subset.rows))

        # Times depend on more than results do, such as the batch size.
        timed = [job.task.platform, code_of(job.task), repr(job.task.stages)]
        identity = fingerprint_of([draft.asked, job.data.path, subset.contents, samples, timed])
        name = naming.default_directory(job, draft.asked).name.rpartition("-")[0]
        self.root = parent / f"{name}-{identity[:8]}"
        self.warnings: list[str] = []
        self.directory = self.root / "sweep"

        own = [f"data.limit={subset.rows}", f"samples={samples}", quoted("output.dir", self.directory)]
        # An engine that began to compile by itself would charge one point for it, and speed up the rest.
        if "compile" in steps_of(job.task)[-1].kind.neutral_options and "compile" not in self.dit.options:
            own.append("dit.options.compile=false")
        self._invocation = _Tuning(
            [*invocation.overrides, *_FIXED, *own], True, invocation.config_dirs, typed
        )
        self._draft = replace(draft, job=self._job_with(PLAIN), root=self.directory, layout_of_sweep=subset)
        try:
            self._plain_verdict = examine(self._draft_of(self._draft.job, self.directory / "plain"))
        except SettingsError as error:
            raise SettingsError(f"{error}\nTo tune from the start, remove {self.root}.") from None

    @property
    def dit(self) -> DitSettings:
        assert self.job.task.dit
        return self.job.task.dit

    @property
    def fewest_steps(self) -> int:
        """Image-to-image runs only a share of them."""
        return math.ceil(1 / (self.dit.strength or 1))

    def open_plain(self) -> Plan:
        return open_plan(self._plain_verdict, self._invocation)

    def draw(self, changes: Sequence[Change], plain: Plan) -> tuple[dict[Change, Plan], dict[Change, str]]:
        """Fills their points. Returns those that ran, and why each of the others did not."""
        plans, refusals, jobs = {}, {}, {}
        for change in changes:
            try:
                jobs[change] = self._job_with(change) if change else self._draft.job
                if change and jobs[change].task.dit == self._draft.job.task.dit:
                    continue
                directory = self.directory / naming.point_name(change)
                plans[change] = self._open(jobs[change], directory) if change else plain
            except SettingsError as error:
                refusals[change] = str(error)
        unfinished = {change: plan for change, plan in plans.items() if not progress_of(plan.run).is_finished}
        failures = self._fill(unfinished, jobs)
        if failure := failures.get(PLAIN):
            raise (SettingsError if failure.exit_code == 2 else PlainJobFailed)(failure.message)
        refusals |= {change: failure.message for change, failure in failures.items()}
        return {change: plan for change, plan in plans.items() if change not in refusals}, refusals

    def _fill(self, plans: dict[Change, Plan], jobs: dict[Change, Job]) -> dict[Change, Failure]:
        """Each point follows a short copy of itself, which takes the cost of first calls and is deleted."""
        scratch = self.root / f"warm-up-{unique_name()}"
        try:
            warm_ups = {
                change: self._open(self._shortened(jobs[change]), scratch / plan.run.directory.name)
                for change, plan in plans.items()
            }
            in_turn = [plan for change in plans for plan in (warm_ups[change], plans[change])]
            outcome = fill(in_turn, self._draft, self.directory)
        finally:
            with suppress(OSError):
                self.root.delete_tree(scratch.name)
        if outcome.stop_signal:
            raise KeyboardInterrupt
        self._draft = replace(self._draft, job=replace(self._draft.job, notice=None))  # Once is enough.
        failures = {}
        for change, plan in plans.items():
            if failure := outcome.failures.get(plan.run.directory):
                failures[change] = failure
            elif failure := outcome.failures.get(warm_ups[change].run.directory):
                reason = failure.message.splitlines()[0]
                self.warnings.append(f"The time of {label_of(change)} includes its warm-up: {reason}")
        return failures

    def _job_with(self, change: Change) -> Job:
        alone = replace(self._invocation, overrides=[*self._invocation.overrides, *change], sweep=False)
        return resolve(expand(alone)[0], alone)

    def _shortened(self, job: Job) -> Job:
        assert job.task.dit
        steps = max(
            _EDIT_WARM_UP_STEPS if job.task.preset.takes_images else _WARM_UP_STEPS, self.fewest_steps
        )
        dit = replace(job.task.dit, steps=min(steps, job.task.dit.steps or steps))
        return replace(job, task=replace(job.task, dit=dit))

    def _draft_of(self, job: Job, directory: Store) -> Draft:
        return replace(self._draft, job=job, asked=result_settings(job, job.asked), directory=directory)

    def _open(self, job: Job, directory: Store) -> Plan:
        return open_plan(examine(self._draft_of(job, directory)), self._invocation)


def label_of(change: Change) -> str:
    return " ".join(change) or "the plain job"


def _require_tunable(job: Job, parent: Store) -> None:
    config = job.config
    if job.task.dit is None:
        cause = "topology=ar" if job.task.preset.draws else f"modality={config.modality}"
        raise SettingsError(f"With {cause} the job draws nothing, and only drawing can be tuned.")
    if config.dry_run:
        raise SettingsError("Tuning has to draw, so leave out dry_run. Fewer --prompts make it cheaper.")
    if config.launcher != "local" and job.task.platform == "cpu" and job.point.typed("platform") is None:
        raise SettingsError(
            f"Tuning runs on this machine, whatever launcher={config.launcher} says, and it has no "
            "accelerator.\nRun it on one of the job's nodes, or add platform=cpu if the job runs on CPUs."
        )
    if parent.local_path and parent.local_path.is_file():
        raise SettingsError(f"--to {parent} is a file. Name a folder.")
    if config.output.dir and f"{parent}/".startswith(f"{resolved(config.output.dir)}/"):
        raise SettingsError(
            f"Tuning would write to {parent}, inside the job's output.dir. Name another place with --to."
        )
    require_outside_runs(parent)
