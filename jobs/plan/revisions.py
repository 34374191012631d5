"""Pinning down which weights a name means today."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from pipelines.engines import is_users_class
from pipelines.settings import StageSettings, Task
from prompt_utils.errors import SettingsError

# Logs and results that are dropped beside a checkpoint do not make it another model.
_MODEL_FILES = (
    *("*.safetensors", "*model*.bin", "*lora*.bin", "*.gguf", "*.model", "*.tiktoken", "*.jinja", "*.py"),
    *("*config.json", "*index.json", "*token*.json", "chat_template*", "vocab*", "merges.txt"),
)
_WINDOWS, _WINDOW_BYTES = 256, 4096
_WHOLE_BYTES = 32 << 20


def local_digest(path: Path) -> str:
    """Of a model folder or a single file. Large files are sampled at evenly spaced places."""
    digest = hashlib.sha256()
    for file in _model_files(path) if path.is_dir() else [path]:
        size = file.stat().st_size
        digest.update(os.fsencode(f"{file.relative_to(path)} {size} "))
        with file.open("rb", buffering=0) as content:
            if size <= _WHOLE_BYTES:
                digest.update(content.read())
                continue
            for window in range(_WINDOWS):
                content.seek((size - _WINDOW_BYTES) * window // (_WINDOWS - 1))
                digest.update(content.read(_WINDOW_BYTES))
    return digest.hexdigest()[:16]


def _model_files(folder: Path) -> Iterable[Path]:
    index = folder / "model_index.json"
    components = json.loads(index.read_bytes()) if index.is_file() else ()
    folders = [folder, *(folder / name for name in components if (folder / name).is_dir())]
    files = (file for parent in folders for file in parent.iterdir() if file.is_file())
    return sorted(file for file in files if any(fnmatch(file.name, pattern) for pattern in _MODEL_FILES))


class HubUnreachable(SettingsError):
    """The hub gave no answer here, which says nothing of other nodes."""


def hub_stages(task: Task) -> dict[str, StageSettings]:
    """The stages whose model is a hub id that no commit pins yet."""
    return {
        name: stage
        for name, stage in task.stages.items()
        if not is_users_class(str(stage.engine))
        and not os.path.exists(str(stage.model))
        and not re.fullmatch("[0-9a-f]{40}", stage.revision or "")
    }


def hub_commit(name: str, stage: StageSettings) -> str:
    """The commit that a hub id resolves to, from the local cache when the hub is out of reach."""
    from huggingface_hub import errors, hf_hub_download

    marker = "model_index.json" if stage.engine == "diffusers" else "config.json"
    try:
        return Path(hf_hub_download(str(stage.model), marker, revision=stage.revision)).parent.name
    except errors.HFValidationError:
        raise SettingsError(f"{name}.model={stage.model} is not a folder, nor a hub id.") from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        kind = HubUnreachable if isinstance(error, errors.LocalEntryNotFoundError) else SettingsError
        reason = " ".join(str(error).split())
        raise kind(
            f"{name}.model={stage.model} is not a folder, nor a hub model with a readable {marker}.\n{reason}"
        ) from None


def unreachable_models(task: Task) -> list[str]:
    """For checks on a login node: raises only for a model that is known not to exist."""
    unreachable = []
    for name, stage in hub_stages(task).items():
        try:
            hub_commit(name, stage)
        except HubUnreachable:
            unreachable.append(str(stage.model))
    return unreachable
