"""Fetching a task's models and LoRAs into the hub's cache, and telling offline that they are there.

The hub's library cannot say whether a cached model is whole, so each fetch leaves a note beside the cache.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipelines.engines import engine_kind, is_users_class
from pipelines.engines.chat.fetching import FORMAT_OPTIONS
from pipelines.engines.diffusers.lora import HubLora
from pipelines.engines.folders import checkpoint_folder
from pipelines.engines.pins import asking_hub, hub_commit, hub_loras, hub_models, hub_stages, on_hub, pin_lora
from pipelines.settings import StageSettings, Task

# The options with which an engine reads other files of the same commit.
_FILE_OPTIONS = ("load", *FORMAT_OPTIONS)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


def fetch(task: Task) -> Iterator[str]:
    """Yields each name, with its commit, once its files are in the cache."""
    for name, stage in hub_models(task).items():
        commit = hub_commit(name, stage) if name in hub_stages(task) else str(stage.revision)
        pinned: Any = replace(stage, revision=commit)
        if not is_whole(_contents_key(pinned)):
            alone = replace(task, ar=pinned, dit=None) if name == "ar" else replace(task, ar=None, dit=pinned)
            with asking_hub(f"{name}.model={stage.model} is not a folder", "a model that can be fetched"):
                folder = (engine_kind(str(stage.engine)).fetch or checkpoint_folder)(alone)
            _note_model(pinned, folder)
        write_note(["commit", stage.model, stage.revision], commit)
        yield f"{stage.model}@{commit}"
    for source, setting in hub_loras(task).items():
        pin = pin_lora(source, setting)
        _note_lora(pin, on_hub(pin, setting).download())
        write_note(["lora", source], pin)
        yield pin


def note_loaded(task: Task) -> None:
    """A task that has given a result has all its files, as after a fetch."""
    for stage in hub_models(task).values():
        marker = _cached_file(
            str(stage.model), str(engine_kind(str(stage.engine)).hub_marker), stage.revision
        )
        if marker and not is_whole(_contents_key(stage)):
            _note_model(stage, marker.parent)
    for pin in hub_loras(task):
        lora = HubLora.named(pin)
        if lora and lora.file and (file := _cached_file(lora.repo, lora.file, lora.revision)):
            _note_lora(pin, file)


def _note_lora(pin: str, file: Path) -> None:
    """With the weights or the config that came with it."""
    write_note(["lora files", pin], [str(each) for each in file.parent.iterdir() if each.is_file()])


def _cached_file(repo: str, name: str, commit: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = commit and try_to_load_from_cache(repo, name, revision=commit)
    return Path(found) if isinstance(found, str) else None


def _note_model(stage: StageSettings, folder: Path) -> None:
    write_note(_contents_key(stage), [str(file) for file in folder.rglob("*") if file.is_file()])


def fetched_commit(stage: StageSettings) -> str | None:
    """What the model's name meant at its last fetch, if that is still in the cache."""
    commit = read_note(["commit", stage.model, stage.revision])
    return commit if commit and is_whole(_contents_key(replace(stage, revision=commit))) else None


def fetched_lora(source: str) -> str | None:
    pin = read_note(["lora", source])
    return pin if pin and is_whole(["lora files", pin]) else None


def needs_hub(task: Task) -> bool:
    """Whether loading this pinned task may have to ask the hub for something."""
    return (
        any(map(_may_name_other_models, task.stages.values()))
        or not all(is_whole(_contents_key(stage)) for stage in hub_models(task).values())
        or not all(is_whole(["lora files", pin]) for pin in hub_loras(task))
    )


def _may_name_other_models(stage: StageSettings) -> bool:
    """As a user's own class may, or an option such as vLLM's draft model."""

    def names_one(value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(names_one, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and bool(_HUB_ID.fullmatch(value)) and not os.path.exists(value)

    fetched = ("model", "revision", "lora", "weights", "controlnet")
    others = {name: value for name, value in asdict(stage).items() if name not in fetched}
    return is_users_class(str(stage.engine)) or names_one(others)


def _contents_key(stage: StageSettings) -> list[Any]:
    return ["files", stage.model, stage.revision, stage.engine, *map(stage.options.get, _FILE_OPTIONS)]


def is_whole(key: list[Any]) -> bool:
    """Whether there is a note under this key, and every file that it lists is still there."""
    files = read_note(key)
    return bool(files) and all(map(os.path.exists, files))


def _note_path(key: list[Any]) -> Path:
    from huggingface_hub import constants

    # The cache may be moved by itself, and its notes then no longer hold.
    name = hashlib.sha256(json.dumps([constants.HF_HUB_CACHE, key], sort_keys=True).encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "genbatch", "fetched", f"{name[:32]}.json")


def read_note(key: list[Any]) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(_note_path(key).read_bytes())
    return None


def write_note(key: list[Any], value: Any) -> None:
    """Running tasks may be reading the last one."""
    path = _note_path(key)
    with suppress(OSError):  # Without the note, tasks ask the hub as they would have.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (partial := Path(folder, path.name)).write_text(json.dumps(value))
            partial.replace(path)
