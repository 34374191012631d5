"""The settings that change results, and how two runs' differ."""

import functools
import json
from collections.abc import Container
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs.plan.job import Job, flatten
from jobs.reader.settings import NO_COLUMN, READING
from pipelines.contract import CONDITIONS
from pipelines.engines import ENGINES, engine_kind
from pipelines.engines.model_files import local_added_models, local_loras, local_model, sampled_digest
from pipelines.engines.pins import LORA_PINS
from pipelines.settings import StageSettings, Task
from prompt_utils.redaction import without_secrets

_NEUTRAL = ("devices", "batch_size", "base_url")
# These say where the rows are, and each finished row is compared with its input anyway.
_NEUTRAL_DATA = ("path", "limit", "fetch_urls", "image_root", "revision", *READING)
# A run may be told which of these it had found by itself.
FOUND_COLUMNS = frozenset({"data.prompt_column", "data.system_column"})
_MAY_HOLD_SECRETS = (".options", ".model", ".lora", ".weights", ".controlnet")

_digest = functools.cache(sampled_digest)
forget_digests = _digest.cache_clear  # Files may change between two jobs of one notebook.


def result_settings(job: Job, task: Task) -> dict[str, Any]:
    """By dotted key. Unset values are left out, so that adding a setting invalidates no run."""
    sections = {name: _stage_settings(name, stage) for name, stage in task.stages.items()}
    settings = flatten(sections | {"data": asdict(job.data)}) | {
        "modality": task.preset.modality,
        "bot_task": task.preset.bot_task,
        "topology": task.topology,
        "prompt": job.config.prompt,
        "seed": job.config.seed,
        "deploy_config": task.deploy_config and sampled_digest(Path(task.deploy_config)),
    }
    if task.dit:
        settings["output.image_format"] = job.config.output.image_format
        if task.dit.engine and engine_kind(task.dit.engine).draws_with_system_prompt:
            settings["ar.system_prompt"] = task.system_prompt
    # As they will read back from run.json, in a form that equals itself.
    return comparable(json.loads(json.dumps(settings, default=str), parse_constant=str))


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without what is unset, secret, or no part of a result."""
    neutral = {LORA_PINS, *(f"data.{name}" for name in _NEUTRAL_DATA)}
    # Leaving a mask unused only answers a question: the results are those of an input without one.
    neutral |= {
        f"data.{role}_column" for role in CONDITIONS if settings.get(f"data.{role}_column") == NO_COLUMN
    }
    cleaned = {
        k: without_secrets(v) if k.endswith(_MAY_HOLD_SECRETS) else v for k, v in sorted(settings.items())
    }
    return {
        key: value for key, value in cleaned.items() if value not in (None, {}, []) and key not in neutral
    }


def _stage_settings(name: str, stage: StageSettings) -> dict[str, Any]:
    settings = _without(asdict(stage), _NEUTRAL)
    settings["options"] = _without(stage.options, neutral_options(name, stage))
    if folder := local_model(stage):
        # A folder is known by what it holds, wherever it was copied to.
        settings |= {"model": folder.name, "files": _digest(folder)}
    settings |= {f"{setting}_files": _digest(path) for setting, path in local_added_models(stage).items()}
    return settings | {"lora_files": list(map(_digest, local_loras(stage)))}


def neutral_options(name: str, stage: StageSettings) -> list[str]:
    """An engine that is yet to be detected may be any."""
    engines = [stage.engine] if stage.engine else ENGINES[name]
    return [option for engine in engines for option in engine_kind(engine).neutral_options]


def _without(mapping: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def changed_settings(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, str]:
    """For each key that differs, a line that says how."""
    stored = comparable(stored)

    def describe(key: str) -> str:
        if key.endswith("files"):
            return f"  {key.replace('.files', '.model').replace('_files', '')}: the files have changed"
        before, now = (repr(side[key]) if key in side else "unset" for side in (stored, wanted))
        return f"  {key}: {before} in the run, {now} now"

    keys = sorted(stored.keys() | wanted.keys())
    # Local weights are known by what they hold, wherever they were moved to.
    moved = {
        key for key in ("dit.weights", "dit.controlnet") if f"{key}_files" in stored.keys() & wanted.keys()
    }
    moved = {key for key in moved if stored[f"{key}_files"] == wanted[f"{key}_files"]}
    return {key: describe(key) for key in keys if stored.get(key) != wanted.get(key) and key not in moved}
