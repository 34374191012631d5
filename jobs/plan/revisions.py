"""Pinning down which weights a name means today."""

import functools
import hashlib
import json
import os
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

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


@functools.cache
def hub_commit(key: str, model: str, revision: str | None, marker: str) -> str:
    """The commit that a hub id resolves to, from the local cache when the hub is out of reach."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    try:
        return Path(hf_hub_download(model, marker, revision=revision)).parent.name
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
        reason = " ".join(str(error).split())
        raise SettingsError(
            f"{key}={model} is not a folder, nor a hub model whose {marker} can be reached.\n{reason}"
        ) from None
