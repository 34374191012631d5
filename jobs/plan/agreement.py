"""Whether a draft may join the run in its directory, and on which resolved settings."""

import copy
from dataclasses import asdict

from jobs.plan.drafts import Draft
from jobs.plan.fingerprint import neutral_options, require_same_settings, result_settings
from jobs.plan.revisions import LORA_PINS, pinned_loras
from jobs.store import Manifest, Run
from jobs.store.files import names_in
from jobs.store.presence import is_abandoned
from pipelines.settings import Task
from prompt_utils.errors import SettingsError

_NEVER_ADOPTED = {"model", "devices", "batch_size"}


def agree(draft: Draft) -> tuple[Task, Manifest | None]:
    """The task as the directory's run has resolved it, and that run. None means that a new one may start."""
    # Listed first, because another worker may publish a manifest and then a part at any moment.
    has_parts = any(name.endswith(".parquet") for name in names_in(draft.directory / "data"))
    if (stored := Manifest.read(draft.directory)) is None:
        if has_parts:
            raise SettingsError(f"{draft.directory} holds data of something else. Choose another output.dir.")
        return draft.job.task, None
    task = _adopt(draft, stored)
    wanted = result_settings(draft.job, task, draft.input.digest)
    settings = dict(stored.settings)
    pins = settings.pop(LORA_PINS, {})
    try:
        require_same_settings(draft.directory, settings, wanted)
    except SettingsError:
        if not is_abandoned(Run(draft.directory, stored), draft.input.digest):
            raise
        return draft.job.task, None
    _require_same_pairing(draft, stored)
    if task.dit and task.dit.lora:
        task.dit.lora = pinned_loras(task.dit.lora, pins)
    return task, stored


def _adopt(draft: Draft, stored: Manifest) -> Task:
    """Whatever the user left to detection or to the hub, the first worker has decided."""
    task = copy.deepcopy(draft.job.task)
    on_other_hardware = task.platform != stored.platform and draft.job.point.typed("platform") is None
    for name, stage in task.stages.items():
        if f"{name}.engine" not in stored.settings:
            continue
        typed = asdict(getattr(draft.job.config, name))
        unset = {field for field, value in typed.items() if value in (None, {})} - _NEVER_ADOPTED
        for field in {"revision"} | (unset if on_other_hardware else unset & {"engine"}):
            key = f"{name}.{field}"
            if draft.asked.get(key) != stored.asked.get(key):
                continue
            value = stored.settings.get(key)
            if field == "options":
                neutral = stage.options.keys() & neutral_options(name, stage)
                value = {option: stage.options[option] for option in neutral} | (value or {})
            setattr(stage, field, value)
    return task


def _require_same_pairing(draft: Draft, stored: Manifest) -> None:
    """Samples beyond an earlier run's own reuse its samples in turn, so its count shapes them."""
    before, now = stored.input_samples, draft.input.source.samples
    if before != now and stored.samples > min(before, now):
        raise SettingsError(
            f"{draft.directory} was made when data.path had {before} samples a row, and it has {now}.\n"
            "Choose another output.dir."
        )
