"""From a draft to a plan: joining the run in its directory, or publishing a new one."""

import copy
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from jobs.plan import naming
from jobs.plan.agreement import agree
from jobs.plan.drafts import Draft
from jobs.plan.fingerprint import result_settings
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.revisions import LORA_PINS, hub_commit, hub_loras, hub_stages, pin_lora
from jobs.store import Manifest, Run
from jobs.store.manifest import fingerprint_of
from jobs.store.presence import has_workers, is_abandoned, mark_failed
from jobs.store.run import THOUGHTS, runs_under
from pipelines.engines import require_installed
from pipelines.settings import Task

_LIBRARIES = ("genbatch", "torch", "transformers", "diffusers", "vllm", "vllm-omni", "pillow", "pyarrow")


def chunk_size(task: Task, input_rows: int, samples: int) -> int:
    """About 256 chunks: enough to feed dozens of GPUs, within bounds that keep files a sane size."""
    smallest, largest = (4, 2048) if task.preset.draws else (16, 16_384)
    return max(1, min(max(input_rows // 256, smallest), largest // samples))


def open_plan(draft: Draft, invocation: Invocation) -> Plan:
    task, stored = agree(draft)
    if stored is None:
        _publish(draft, _new_manifest(draft, _pinned(draft, invocation), invocation))
        return open_plan(draft, invocation)  # Another worker's manifest may have won.

    # Any other input is fixed by its digest, but an earlier run can grow.
    input_rows = draft.input.count() if draft.job.earlier_run else stored.input_rows
    manifest = replace(stored, **_latest_command(draft, invocation, input_rows))
    if manifest != stored and _supersedes(manifest, Run(draft.directory, stored)):
        manifest.write(draft.directory, replace=True)
    plan = Plan(Run(draft.directory, manifest), task)
    if invocation.sweep and task.ar and task.preset.draws:
        return replace(plan, thoughts=_shared_thoughts(draft, task, invocation))
    return plan


def _publish(draft: Draft, manifest: Manifest) -> None:
    old = Manifest.read(draft.directory)
    if old and not is_abandoned(Run(draft.directory, old), draft.input.digest):
        return
    if old and old.settings["data.contents"] == draft.input.digest:
        manifest = replace(manifest, chunk_size=old.chunk_size)  # Its failed rows are in files cut that way.
    (draft.directory / "data").mkdir(parents=True, exist_ok=True)
    manifest.write(draft.directory, replace=old is not None)
    mark_failed(draft.directory, False)


def _supersedes(manifest: Manifest, run: Run) -> bool:
    """Asking for less changes what readers see only if the larger job was given up."""
    if manifest.rows > run.manifest.rows or manifest.samples > run.manifest.samples:
        return True
    return not has_workers(run.directory) and not run.progress().complete


def _shared_thoughts(draft: Draft, task: Task, invocation: Invocation) -> Plan:
    thinking = replace(task, dit=None)
    job = replace(draft.job, task=thinking, asked=thinking)
    settings = result_settings(job, thinking, draft.input.digest)
    directory = draft.directory.parent / THOUGHTS / naming.identity(job, settings)
    plan = open_plan(Draft(job, draft.input, settings, directory), replace(invocation, sweep=False))
    return replace(plan, is_shared=True)


def _pinned(draft: Draft, invocation: Invocation) -> Task:
    """With each hub model at one commit: the one that the sweep's other points use, if any."""
    task = copy.deepcopy(draft.job.task)
    for stage in task.stages.values():
        require_installed(str(stage.engine))
    for name, stage in hub_stages(task).items():
        model, revision = f"{name}.model", f"{name}.revision"
        siblings = runs_under(draft.directory.parent) if invocation.sweep else ()
        pins = (
            run.manifest.settings.get(revision)
            for run in siblings
            if all(run.manifest.asked.get(key) == draft.asked.get(key) for key in (model, revision))
        )
        stage.revision = next(filter(None, pins), None) or hub_commit(name, stage)
    return task


def _lora_pins(draft: Draft, invocation: Invocation) -> dict[str, str]:
    """Each hub LoRA at one commit: the one that the sweep's other points use, at any scale."""
    sources = hub_loras(draft.job.task)
    known: dict[str, str] = {}
    for run in runs_under(draft.directory.parent) if sources and invocation.sweep else ():
        known |= run.manifest.settings.get(LORA_PINS, {})
    return {source: known.get(source) or pin_lora(source) for source in sources}


def _new_manifest(draft: Draft, task: Task, invocation: Invocation) -> Manifest:
    settings = result_settings(draft.job, task, draft.input.digest)
    if pins := _lora_pins(draft, invocation):
        settings[LORA_PINS] = pins
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return Manifest(
        fingerprint=fingerprint_of(settings),
        settings=settings,
        asked=draft.asked,
        platform=task.platform,
        versions=versions,
        chunk_size=chunk_size(task, draft.input.count(), draft.samples),
        **_latest_command(draft, invocation, draft.input.count()),
    )


def _latest_command(draft: Draft, invocation: Invocation, input_rows: int) -> dict[str, Any]:
    alone = replace(invocation, sweep=False, overrides=[a.argument for a in draft.job.point.assignments])
    return {
        "input_rows": input_rows,
        "input_samples": draft.input.source.samples,
        "rows": min(input_rows, draft.job.data.limit or input_rows),
        "samples": draft.samples,
        "data": asdict(draft.job.data),
        "arguments": alone.arguments,
        "working_directory": str(Path.cwd()),
        "command": invocation.command,
    }
