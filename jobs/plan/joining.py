"""From a draft to a plan: joining the run in its directory, or publishing a new one."""

import copy
import os
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from jobs.plan import naming
from jobs.plan.drafts import Draft
from jobs.plan.fingerprint import neutral_options, require_same_settings, result_settings
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.revisions import hub_commit
from jobs.store import Manifest, Run
from jobs.store.files import names_in
from jobs.store.manifest import fingerprint_of
from jobs.store.presence import is_abandoned, mark_failed
from jobs.store.run import runs_under
from pipelines.engines import is_users_class, require_installed
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_LIBRARIES = ("genbatch", "torch", "transformers", "diffusers", "vllm", "vllm-omni", "pillow", "pyarrow")


def chunk_size(task: Task, input_rows: int, samples: int) -> int:
    """About 256 chunks: enough to feed dozens of GPUs, within bounds that keep files a sane size."""
    smallest, largest = (4, 2048) if task.preset.draws else (16, 16_384)
    return max(1, min(max(input_rows // 256, smallest), largest // samples))


def agree(draft: Draft) -> tuple[Task, Manifest | None]:
    """The task as the directory's run has resolved it, and that run. None means that a new one may start."""
    stored = Manifest.read(draft.directory)
    if stored is None:
        if any(name.endswith(".parquet") for name in names_in(draft.directory / "data")):
            if Manifest.read(draft.directory) is None:  # Another worker may have started just now.
                raise SettingsError(
                    f"{draft.directory} holds data of something else. Choose another output.dir."
                )
            return agree(draft)
        return draft.job.task, None
    task = _adopt(draft, stored)
    try:
        require_same_settings(
            draft.directory, stored.settings, result_settings(draft.job, task, draft.input.digest)
        )
    except SettingsError:
        if not is_abandoned(Run(draft.directory, stored), draft.input.digest):
            raise
        return draft.job.task, None
    return task, stored


def _adopt(draft: Draft, stored: Manifest) -> Task:
    """Whatever the user left to detection or to the hub, the first worker has decided."""
    task = copy.deepcopy(draft.job.task)
    platform_is_detected = draft.job.point.typed("platform") is None
    for name, stage in task.stages.items():
        for field in asdict(stage).keys() - {"model", "devices", "batch_size"}:
            key = f"{name}.{field}"
            left_open = field in ("engine", "revision") or platform_is_detected
            if (
                not left_open
                or draft.asked.get(key) != stored.asked.get(key)
                or f"{name}.engine" not in stored.settings
            ):
                continue
            value = stored.settings.get(key)
            if field == "options":
                neutral = neutral_options(name, stage)
                value = {option: v for option, v in stage.options.items() if option in neutral} | (
                    value or {}
                )
            setattr(stage, field, value)
    return task


def open_plan(draft: Draft, invocation: Invocation) -> Plan:
    """Join the directory's run, or publish one."""
    task, stored = agree(draft)
    if stored is None:
        abandoned = Manifest.read(draft.directory)
        manifest = _new_manifest(draft, _pinned(draft, task, invocation), invocation)
        if abandoned and abandoned.settings["data.contents"] == draft.input.digest:
            manifest = replace(
                manifest, chunk_size=abandoned.chunk_size
            )  # Its failed rows are in those files.
        (draft.directory / "data").mkdir(parents=True, exist_ok=True)
        manifest.write(draft.directory, replace=abandoned is not None)
        mark_failed(draft.directory, False)
        return open_plan(draft, invocation)

    before = Run(draft.directory, stored)
    # Any other input is fixed by its digest, but an earlier run can grow.
    input_rows = draft.input.count() if draft.job.earlier_run else stored.input_rows
    manifest = replace(stored, **_latest_command(draft, invocation, input_rows))
    asks_for_more = manifest.rows > stored.rows or manifest.samples > stored.samples
    # Asking a finished run for less changes nothing, not even what its readers see.
    if manifest != stored and (asks_for_more or not before.progress().complete):
        manifest.write(draft.directory, replace=True)
    plan = Plan(Run(draft.directory, manifest), task)
    if invocation.sweep and task.ar and task.preset.draws:
        return replace(plan, thoughts=_shared_thoughts(draft, task, invocation))
    return plan


def _shared_thoughts(draft: Draft, task: Task, invocation: Invocation) -> Plan:
    thinking = replace(task, dit=None)
    job = replace(draft.job, task=thinking, asked=thinking)
    settings = result_settings(job, thinking, draft.input.digest)
    directory = draft.directory.parent / ".work" / "thoughts" / naming.identity(job, settings)
    plan = open_plan(Draft(job, draft.input, settings, directory), replace(invocation, sweep=False))
    return replace(plan, is_shared=True)


def _pinned(draft: Draft, task: Task, invocation: Invocation) -> Task:
    """With each hub model at one commit: the one that the sweep's other points use, if any."""
    task = copy.deepcopy(task)
    for name, stage in task.stages.items():
        require_installed(str(stage.engine))
        if (
            is_users_class(str(stage.engine))
            or os.path.exists(str(stage.model))
            or _is_commit(stage.revision)
        ):
            continue
        keys = (f"{name}.model", f"{name}.revision")
        siblings = (run.manifest for run in runs_under(draft.directory.parent)) if invocation.sweep else ()
        pins = (
            m.settings.get(keys[1])
            for m in siblings
            if all(m.asked.get(k) == draft.asked.get(k) for k in keys)
        )
        marker = "model_index.json" if stage.engine == "diffusers" else "config.json"
        stage.revision = next(filter(None, pins), None) or hub_commit(
            keys[0], stage.model, stage.revision, marker
        )
    return task


def _is_commit(revision: str | None) -> bool:
    return revision is not None and len(revision) == 40


def _new_manifest(draft: Draft, task: Task, invocation: Invocation) -> Manifest:
    settings = result_settings(draft.job, task, draft.input.digest)
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return Manifest(
        fingerprint=fingerprint_of(settings),
        settings=settings,
        asked=draft.asked,
        versions=versions,
        chunk_size=chunk_size(task, draft.input.count(), draft.samples),
        **_latest_command(draft, invocation, draft.input.count()),
    )


def _latest_command(draft: Draft, invocation: Invocation, input_rows: int) -> dict[str, Any]:
    alone = replace(invocation, sweep=False, overrides=[a.argument for a in draft.job.point.assignments])
    return {
        "input_rows": input_rows,
        "rows": min(input_rows, draft.job.data.limit or input_rows),
        "samples": draft.samples,
        "data": asdict(draft.job.data),
        "arguments": alone.arguments,
        "working_directory": str(Path.cwd()),
        "command": invocation.command,
    }
