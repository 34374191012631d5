"""Whether a draft may go on with the run in its directory, and on which resolved settings."""

import copy
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jobs.plan.code import code_of, require_same_code
from jobs.plan.drafts import Draft
from jobs.plan.fingerprint import (
    FOUND_COLUMNS,
    changed_settings,
    comparable,
    neutral_options,
    result_settings,
)
from jobs.plan.weights import Weights, changed_weights, hash_weights
from jobs.reader.finished_rows import first_changed_row
from jobs.reader.indexing import stored_layout
from jobs.reader.layout import Input, Layout
from jobs.store import Manifest, Run, open_store, progress_of
from jobs.store.directories import find_run_or_nothing, is_marked_failed
from jobs.store.manifest import fingerprint_of
from pipelines.contract import EngineUnavailable
from pipelines.engines import computes_here, engine_kind, require_installed
from pipelines.engines.pins import LORA_PINS, adapter_weights, pinned_loras
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_NEVER_ADOPTED = {"model", "devices", "batch_size", "base_url"}


class OtherInput(SettingsError):
    """The run has these settings, but was made from other rows or weights, or on a CPU."""


@dataclass(frozen=True)
class Verdict:
    """What a draft will do in its directory. Nothing of a run has been written yet."""

    draft: Draft
    task: Task  # As the run has resolved it.
    input: Input
    run: Run | None = None  # None if a new one begins.
    abandoned: Run | None = None  # The run that a new one replaces.
    weights: Weights = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return min(self.input.layout.rows, self.draft.job.data.limit or self.input.layout.rows)


def examine(draft: Draft, input: Input | None = None, moved_from: str | None = None) -> Verdict:
    """Raises SettingsError if the directory holds a run that this job would mix with.

    `input` is for a run that must number its rows as another does, whose input lay at `moved_from`.
    """
    if not draft.is_named_by_us:
        return _examine(draft, input)
    reused = draft.job.config.reuse and open_store(draft.job.config.reuse)
    names = (draft.directory.name + f"-{n}" * (n > 1) for n in itertools.count(1))
    # The input may have been changed and changed back, or the run begun by a release with other names.
    existing = [run.directory for run in siblings(draft) if _is_same_request(draft, run.manifest, moved_from)]
    numbered = (place for name in names if (place := draft.directory.parent / name) not in existing)
    for directory in itertools.chain(existing, numbered):
        try:
            if directory != reused:
                return _examine(draft.at(directory), input)
        except OtherInput:
            continue
    raise AssertionError


def siblings(draft: Draft) -> list[Run]:
    """The runs that we have named alike: those of the same modality, model and input name."""
    parent, stem = draft.directory.parent, re.sub(r"[0-9a-f]{8,}(-\d+)?$", "", draft.directory.name)
    return list(filter(None, (Run.find(parent / name) for name in parent.names() if name.startswith(stem))))


def _is_same_request(draft: Draft, stored: Manifest, moved_from: str | None) -> bool:
    typed = [a.shown for a in draft.job.point.assignments if a.key == "data.path"]
    is_same_path = stored.data["path"] in (draft.job.data.path, moved_from or "") or (
        typed and typed[0] in stored.arguments
    )
    return bool(is_same_path) and draft.asks_as(stored)


def _examine(draft: Draft, input: Input | None) -> Verdict:
    if (run := find_run_or_nothing(draft.directory)) is None:
        return Verdict(draft, draft.job.task, input or _todays_input(draft, None))
    if is_other_hardware(draft, run.manifest) and not draft.only_reads:
        if _is_abandoned(run):
            return Verdict(draft, draft.job.task, input or _todays_input(draft, None), abandoned=run)
        input = input or _todays_input(draft, run)
        _require_no_mixed_hardware(Verdict(draft, draft.job.task, input), run)
    task = adopt(draft, run.manifest)
    changes = changed_settings(run.manifest.settings, result_settings(draft.job, task))
    if changes and not _only_answers_the_reader(draft, run, changes):
        if _is_abandoned(run):
            return Verdict(draft, draft.job.task, input or _todays_input(draft, None), abandoned=run)
        advice = "Restore them to resume, or choose another output.dir."
        if changes.keys() <= {"ar.max_tokens", "prompt"} | {
            key for key in changes if key.startswith("data.")
        }:
            advice += f"\n{_offer_reuse(run)}"
        raise SettingsError(
            "\n".join([f"{run.directory} was generated with other settings:", *changes.values(), advice])
        )

    input = input or _todays_input(draft, run)
    weights = hash_weights(task, run.manifest.weights, draft.share)
    served = [] if draft.job.config.dry_run else _changed_served_models(task)
    if lines := [*changed_weights(run.manifest.weights, weights), *served]:
        if _is_abandoned(run):
            return Verdict(draft, draft.job.task, input, abandoned=run)
        advice = "Restore them to resume, or choose another output.dir."
        raise OtherInput(
            "\n".join([f"{run.directory} was generated with other weights:", *lines[:8], advice])
        )
    _require_same_rows(draft, run, input)
    verdict = Verdict(draft, with_lora_pins(task, run.manifest), input, run, weights=weights)
    _require_same_results(verdict, run)
    return verdict


def _changed_served_models(task: Task) -> Iterator[str]:
    """A finished run needs no server. In any other, the engine waits for it and asks before it sends."""
    for name, stage in task.stages.items():
        if served_model := engine_kind(str(stage.engine)).served_model:
            require_installed(str(stage.engine))
            with suppress(EngineUnavailable):
                if (served := served_model(name, stage)) != stage.revision:
                    yield f"  {name}.base_url={stage.base_url} serves {served}, not {stage.revision}"


def is_other_hardware(draft: Draft, stored: Manifest) -> bool:
    """Whether one is a CPU and the other an accelerator. Those have other default dtypes and engines."""
    task = draft.job.task
    return computes_here(task) and (task.platform == "cpu") != (stored.platform == "cpu")


def _require_no_mixed_hardware(verdict: Verdict, run: Run) -> None:
    job, stored = verdict.draft.job, run.manifest
    computes_alike = all(
        getattr(stage, setting) == stored.settings.get(f"{name}.{setting}")
        for name, stage in job.task.stages.items()
        for setting in ("dtype", "engine")
    )
    if (computes_alike and job.config.accept_new_code) or _is_finished_as_asked(verdict, run):
        return
    # After a trial on a login node, the real job may begin a run of its own. A node that has lost its GPU
    # may not.
    raise (OtherInput if stored.platform == "cpu" else SettingsError)(
        f"{run.directory} was begun on platform={stored.platform}, and this job runs on "
        f"platform={job.task.platform}. One run does not mix the two.\n"
        f"Choose another output.dir, or go on with platform={stored.platform}."
    )


def _is_finished_as_asked(verdict: Verdict, run: Run) -> bool:
    asked = replace(run.manifest, rows=verdict.rows, samples=verdict.draft.samples)
    return progress_of(replace(run, manifest=asked)).is_finished


def _only_answers_the_reader(draft: Draft, run: Run, changes: Iterable[str]) -> bool:
    """A run may be told which column it had found by itself. Its finished rows show whether that is so."""
    unset = FOUND_COLUMNS - run.manifest.settings.keys()
    if draft.is_named_by_us or not unset.issuperset(changes):
        return False
    names = [key.removeprefix("data.") for key in FOUND_COLUMNS]
    was_told = all(run.manifest.data.get(name) == getattr(draft.job.data, name) for name in names)
    return was_told or not run.leases.live()


def _todays_input(draft: Draft, run: Run | None) -> Input:
    earlier = (stored_layout(run) if run else None) or draft.layout_of_sweep
    return draft.indexer.input(earlier, draft.attempt.id, draft.share)


def _require_same_rows(draft: Draft, run: Run, input: Input) -> None:
    def check() -> str | None:
        return run.other_input(asdict(draft.job.data), input) or first_changed_row(
            run, input, remember=not draft.job.config.dry_run
        )

    if draft.attempt.is_shared:
        stamp = input.layout.stamp(range(input.layout.rows))
        key = f"rows-{fingerprint_of([run.manifest.id, draft.attempt.id, stamp, input.layout.rows])}"
        change = draft.share({key: check})[key]
    else:
        change = check()
    if change:
        raise OtherInput(
            f"data.path is no longer the input that {run.directory} was generated from.\n  {change}\n"
            f"Restore it to resume. {_offer_reuse(run)}"
        )
    require_no_rival(run, stored_layout(run), input)


def require_no_rival(run: Run, theirs: Layout | None, input: Input) -> None:
    """Finished rows cannot show that live workers are reading another input."""
    if theirs and not input.reads_like(theirs) and run.leases.live():
        raise SettingsError(
            f"Workers are filling {run.directory} from another input than this data.path.\n"
            "Let them finish or stop them, or choose another output.dir."
        )


def _require_same_results(verdict: Verdict, run: Run) -> None:
    """Other code matters only if there is something left to generate."""
    accept_new_code = verdict.draft.job.config.accept_new_code
    try:
        if obstacles := run.upgrade_obstacles(accept_new_code=accept_new_code):
            lines = [f"{run.directory} was begun by a release that gave other results:", *obstacles]
            raise SettingsError("\n".join([*lines, "Choose another output.dir."]))
        if not accept_new_code:
            require_same_code(run, code_of(verdict.task))
    except SettingsError:
        if not _is_finished_as_asked(verdict, run) and not _has_nothing_good(run):
            raise


def _offer_reuse(run: Run) -> str:
    setting = shlex.quote(f"reuse={run.directory}")
    return f"With another output.dir, {setting} copies the samples whose requests are the same."


def _has_nothing_good(run: Run) -> bool:
    """Of all that any command asked for, not only the latest one."""
    return not progress_of(run.in_full()).done and not run.leases.live()


def _is_abandoned(run: Run) -> bool:
    return is_marked_failed(run) and _has_nothing_good(run)


def adopt(draft: Draft, stored: Manifest) -> Task:
    """Whatever the user left to detection or to the hub, the run's first worker has decided."""
    task = copy.deepcopy(draft.job.task)
    on_other_hardware = task.platform != stored.platform and draft.job.point.typed("platform") is None
    asked = comparable(stored.asked)
    for name, stage in task.stages.items():
        if f"{name}.engine" not in stored.settings:
            continue
        typed = asdict(getattr(draft.job.config, name))
        unset = {field for field, value in typed.items() if value in (None, {})} - _NEVER_ADOPTED
        for setting in {"revision"} | (unset if on_other_hardware else unset & {"engine"}):
            key = f"{name}.{setting}"
            if draft.asked.get(key) != asked.get(key):
                continue
            value = stored.settings.get(key)
            if setting == "options":
                neutral = stage.options.keys() & neutral_options(name, stage)
                value = {option: stage.options[option] for option in neutral} | (value or {})
            setattr(stage, setting, value)
    return task


def with_lora_pins(task: Task, stored: Manifest) -> Task:
    pins = stored.settings.get(LORA_PINS, {})
    if task.ar and task.ar.lora:
        task = replace(task, ar=replace(task.ar, lora=pins.get(adapter_weights(task.ar.lora), task.ar.lora)))
    if task.dit and task.dit.lora:
        task = replace(task, dit=replace(task.dit, lora=pinned_loras(task.dit.lora, pins)))
    if task.dit and task.dit.added_models:
        pinned: dict[str, Any] = {name: pins.get(each, each) for name, each in task.dit.added_models.items()}
        task = replace(task, dit=replace(task.dit, **pinned))
    return task
