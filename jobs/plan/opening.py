"""From a verdict to a plan: beginning a run, or bringing the stored one up to this command."""

import copy
import sys
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from jobs.plan import naming
from jobs.plan.chunking import plan_chunks
from jobs.plan.code import code_of, versions_of
from jobs.plan.fingerprint import comparable, result_settings
from jobs.plan.plan import Plan
from jobs.plan.points import Invocation
from jobs.plan.resume import Verdict, adopt, examine, is_other_hardware, require_no_rival
from jobs.plan.reuse import copy_reusable, find_reusable, matching_run
from jobs.plan.sweeps import require_still_there
from jobs.plan.weights import hash_weights
from jobs.reader.layout import Input, Layout
from jobs.store import Manifest, Run, progress_of
from jobs.store.base import unique_name
from jobs.store.directories import begin_run, make_folders, thoughts_folder
from jobs.store.manifest import FORMAT_VERSION, fingerprint_of
from jobs.store.run import runs_under
from jobs.workers.placement import is_cluster_task
from pipelines.contract import EngineUnavailable
from pipelines.engines import engine_kind, require_installed
from pipelines.engines.downloads import fetched_commit, fetched_lora
from pipelines.engines.pins import LORA_PINS, hub_commit, hub_loras, hub_stages, pin_lora
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_LIBRARIES = ("genbatch", "torch", "transformers", "diffusers", "vllm", "vllm-omni", "pillow", "pyarrow")


def open_plan(verdict: Verdict, invocation: Invocation) -> Plan:
    require_still_there(verdict.draft.job.point)
    reused = find_reusable(verdict.draft, required=not invocation.sweep)
    plan = _open(verdict, invocation, reused)
    if invocation.sweep and plan.task.ar and plan.task.preset.draws and not _is_old_format(plan.run):
        return replace(plan, thoughts=_shared_thoughts(verdict, plan, invocation, reused))
    return plan


def _is_old_format(run: Run) -> bool:
    return run.manifest.format_version < FORMAT_VERSION


def _open(verdict: Verdict, invocation: Invocation, reused: Run | None) -> Plan:
    """A new run takes the commits, and whatever else was left to detection, from the `reused` one."""
    draft = verdict.draft
    while verdict.run is None:
        begin_run(draft.directory, _new_manifest(verdict, invocation, reused), verdict.abandoned)
        # Another worker's manifest may have won.
        verdict = examine(draft, verdict.input)
        draft = verdict.draft
    code = code_of(verdict.task)
    latest = _latest_command(verdict, invocation)
    run = replace(verdict.run, manifest=replace(verdict.run.manifest, **latest))
    task = replace(verdict.task, began=date.fromisoformat(run.manifest.began))
    if _is_old_format(run):
        if progress_of(run).is_finished:
            return Plan(run, task, verdict.input, code)
        run.upgrade(verdict.input, draft.share)
        run = Run(run.directory, replace(Run.open(run.directory).manifest, **latest))
    make_folders(run)
    _store_layout(run, verdict.input)
    plan = Plan(run, task, verdict.input, code)
    run.amend(lambda stored: _amended(Run(run.directory, stored), plan, latest))
    if reused:
        print(
            f"Reused {copy_reusable(draft, plan, reused):,} samples of {reused.directory}.", file=sys.stderr
        )
    return plan


def _store_layout(run: Run, input: Input) -> None:
    ours = input.layout
    while True:
        seen, data = run.work.stat(run.LAYOUT), run.work.get(run.LAYOUT)
        theirs = Layout.decode(data) if data else None
        if theirs and (theirs.reading, theirs.files, theirs.segments, theirs.place) == (
            (ours.reading, ours.files, ours.segments, ours.place)
        ):
            return
        require_no_rival(run, theirs, input)
        if (
            run.work.replace(run.LAYOUT, ours.encode(), seen)
            if seen
            else run.work.create(run.LAYOUT, ours.encode())
        ):
            # A worker takes its lease and then reads the layout, so one of us sees the other.
            return require_no_rival(run, theirs, input)


def _amended(stored: Run, plan: Plan, latest: dict[str, Any]) -> Manifest:
    manifest, asked = stored.manifest, plan.run.manifest
    is_larger = asked.rows > manifest.rows or asked.samples > manifest.samples
    is_cut = asked.input_rows < manifest.rows
    is_less = replace(manifest, **latest) != manifest and not (is_larger or is_cut)
    if is_less and not _has_stopped_unfinished(stored):
        # A smaller request replaces the stored one only if that job stopped unfinished.
        latest = {name: latest[name] for name in ("weights", "data", "input_rows", "input_contents")}
        latest["data"] = latest["data"] | {"limit": manifest.data["limit"]}
    if list(manifest.code)[-1] != plan.code_hash and not progress_of(plan.run).is_finished:
        earlier = {name: code for name, code in manifest.code.items() if name != plan.code_hash}
        latest = latest | {"code": earlier | {plan.code_hash: plan.code}}
    return replace(manifest, **latest)


def _has_stopped_unfinished(run: Run) -> bool:
    return not run.leases.live() and not progress_of(run, audit=False, quick=True).complete


def _shared_thoughts(point: Verdict, plan: Plan, invocation: Invocation, reused: Run | None) -> Plan:
    thinking = replace(plan.task, dit=None)
    job = replace(point.draft.job, task=thinking, asked=thinking)
    settings = result_settings(job, thinking)
    directory = thoughts_folder(point.draft.root) / naming.identity(job, settings)
    draft = replace(point.draft, job=job, asked=settings, directory=directory, is_named_by_us=True)
    older = matching_run(draft, runs_under(thoughts_folder(reused.directory.parent))) if reused else None
    verdict = examine(draft, point.input, moved_from=point.run.manifest.data["path"] if point.run else None)
    return replace(_open(verdict, invocation, older), is_shared=True)


def _new_manifest(verdict: Verdict, invocation: Invocation, reused: Run | None) -> Manifest:
    draft = verdict.draft
    adopts = reused and not is_other_hardware(draft, reused.manifest)
    task = adopt(draft, reused.manifest) if reused and adopts else copy.deepcopy(draft.job.task)
    for stage in task.stages.values():
        require_installed(str(stage.engine))
    has_relatives = invocation.sweep and (hub_stages(task) or hub_loras(task))
    relatives = ([reused] if reused else []) + (runs_under(draft.root) if has_relatives else [])
    pin_models(task, draft.asked, relatives)
    settings = result_settings(draft.job, task)
    if pins := lora_pins(task, relatives):
        settings[LORA_PINS] = pins
    code = code_of(task)
    return Manifest(
        id=unique_name(),
        began=reused.manifest.began if reused else date.today().isoformat(),
        fingerprint=fingerprint_of(settings),
        settings=settings,
        asked=draft.asked,
        platform=task.platform,
        versions=versions_of(_LIBRARIES),
        tiers=plan_chunks(task, verdict.input, verdict.rows, draft.samples, draft.expected_workers),
        code={fingerprint_of(code)[:8]: code},
        **_latest_command(replace(verdict, weights=hash_weights(task, {}, draft.share)), invocation),
    )


def pin_models(task: Task, asked: dict[str, Any], relatives: list[Run]) -> None:
    """Each hub model at one commit: that of the sweep's other points, or that fetched for a cluster task."""
    for name, stage in task.stages.items():
        if served_model := engine_kind(str(stage.engine)).served_model:
            try:
                served = served_model(name, stage)
            except EngineUnavailable as error:
                raise SettingsError(str(error)) from None
            if stage.revision not in (None, served):
                raise SettingsError(
                    f"{name}.base_url={stage.base_url} serves {served}, "
                    f"and {name}.revision is {stage.revision}."
                )
            stage.revision = served
    for name, stage in hub_stages(task).items():
        model, revision = f"{name}.model", f"{name}.revision"
        pins = (
            run.manifest.settings.get(revision)
            for run in relatives
            if all(comparable(run.manifest.asked).get(key) == asked.get(key) for key in (model, revision))
        )
        fetched = fetched_commit(stage) if is_cluster_task() else None
        stage.revision = next(filter(None, pins), fetched) or hub_commit(name, stage)


def lora_pins(task: Task, relatives: list[Run]) -> dict[str, str]:
    """The same for each hub LoRA, at any scale."""
    known = {source: fetched_lora(source) for source in hub_loras(task) if is_cluster_task()}
    for run in reversed(relatives):
        known |= run.manifest.settings.get(LORA_PINS, {})
    return {
        source: known.get(source) or pin_lora(source, setting) for source, setting in hub_loras(task).items()
    }


def _latest_command(verdict: Verdict, invocation: Invocation) -> dict[str, Any]:
    draft, layout = verdict.draft, verdict.input.layout
    alone = replace(invocation, sweep=False, overrides=[a.shown for a in draft.job.point.assignments])
    return {
        "weights": verdict.weights,
        "input_rows": layout.rows,
        "input_contents": layout.contents,
        "rows": verdict.rows,
        "samples": draft.samples,
        "data": asdict(draft.job.data) | {"revision": verdict.input.source.revision},
        "overridden_fields": list(draft.job.chat_rules.overridden),
        "arguments": alone.arguments,
        "working_directory": str(Path.cwd()),
        "command": invocation.command,
    }
