"""The settings that change results, and refusing a run that was made with others."""

import functools
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.plan.job import Job, flatten
from jobs.plan.revisions import local_digest
from pipelines.engines import ENGINES, engine_kind
from pipelines.engines.diffusers.lora import split_scale
from pipelines.settings import StageSettings, Task
from prompt_utils.errors import SettingsError

_NEUTRAL = ("devices", "batch_size", "path", "limit", "fetch_urls")


def result_settings(job: Job, task: Task, data_digest: str) -> dict[str, Any]:
    """By dotted key. Unset values are left out, so that adding a setting invalidates no run."""
    sections = {name: _stage_settings(name, stage) for name, stage in task.stages.items()}
    sections["data"] = asdict(job.data) | {"contents": data_digest}
    settings = flatten({name: _without(section, _NEUTRAL) for name, section in sections.items()})
    settings |= {
        "modality": task.preset.modality,
        "bot_task": task.preset.bot_task,
        "topology": task.topology,
        "prompt": job.config.prompt,
        "seed": job.config.seed,
        "deploy_config": task.deploy_config and local_digest(Path(task.deploy_config)),
    }
    if task.dit:
        settings["output.image_format"] = job.config.output.image_format
        if task.dit.engine and engine_kind(task.dit.engine).draws_with_system_prompt:
            settings["ar.system_prompt"] = task.system_prompt
    kept = {key: value for key, value in sorted(settings.items()) if value not in (None, {}, [])}
    # As they will read back from run.json, in a form that equals itself.
    return dict(json.loads(json.dumps(kept, default=str), parse_constant=str))


def _stage_settings(name: str, stage: StageSettings) -> dict[str, Any]:
    settings = asdict(stage)
    settings["options"] = _without(stage.options, neutral_options(name, stage))
    if stage.model and os.path.exists(stage.model):
        # A folder is known by what it holds, wherever it was copied to.
        settings |= {"model": Path(stage.model).name, "files": _digest(stage.model)}
    if loras := settings.get("lora"):
        paths = [os.path.expanduser(split_scale(entry)[0]) for entry in loras]
        settings["lora_files"] = [_digest(path) for path in paths if os.path.exists(path)]
    return settings


def neutral_options(name: str, stage: StageSettings) -> list[str]:
    """An engine that is yet to be detected may be any."""
    engines = [stage.engine] if stage.engine else ENGINES[name]
    return [option for engine in engines for option in engine_kind(engine).neutral_options]


@functools.cache
def _digest(path: str) -> str:
    return local_digest(Path(path))


forget_digests = _digest.cache_clear  # Files may change between two jobs of one notebook.


def _without(mapping: dict[str, Any], keys: Any) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def require_same_settings(directory: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    def describe(key: str) -> str:
        if key == "data.contents":
            return "  data.path: the input's contents have changed"
        if key.endswith("files"):
            return f"  {key.replace('.files', '.model').replace('_files', '')}: the files have changed"
        before, now = (repr(side[key]) if key in side else "unset" for side in (stored, wanted))
        return f"  {key}: {before} in the run, {now} now"

    keys = sorted(stored.keys() | wanted.keys())
    if changes := [describe(key) for key in keys if stored.get(key) != wanted.get(key)]:
        advice = "Restore them to resume, or choose another output.dir."
        raise SettingsError("\n".join([f"{directory} was generated with other settings:", *changes, advice]))
