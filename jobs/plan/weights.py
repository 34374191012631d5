"""Tying a run to every byte of its local models and LoRAs. A file is hashed again only if it was touched."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobs.reader.indexing import Tasks
from jobs.store.manifest import fingerprint_of
from jobs.store.once import do_here
from pipelines.engines.model_files import files_of, local_added_models, local_loras, local_model, whole_digest
from pipelines.settings import Task

Weights = dict[str, list[str]]  # By setting and file name: the stamp and the hash.
_SHARED_BYTES = 256 << 20
_hashes: dict[str, str] = {}  # By stamp, for the points of a sweep.


def _files(task: Task) -> dict[str, Path]:
    roots: dict[str, Path] = {}
    for name, stage in task.stages.items():
        roots |= {f"{name}.model": path for path in [local_model(stage)] if path}
        roots |= {f"{name}.lora[{number}]": path for number, path in enumerate(local_loras(stage))}
        roots |= {f"{name}.{setting}": path for setting, path in local_added_models(stage).items()}
    return {
        f"{key} {os.path.relpath(file, root)}": file for key, root in roots.items() for file in files_of(root)
    }


def _stamp(file: Path) -> str:
    status = file.stat()
    return fingerprint_of([str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns])


def weight_stamps(task: Task) -> dict[str, str]:
    return {key: _stamp(file) for key, file in _files(task).items()}


def hash_weights(task: Task, known: Weights, share: Callable[[Tasks], Any]) -> Weights:
    files = _files(task)
    stamps = {key: _stamp(file) for key, file in files.items()}
    _hashes.update((stamp, digest) for stamp, digest in known.values())
    unknown = {stamps[key]: file for key, file in files.items() if stamps[key] not in _hashes}
    tasks = {f"hash-{stamp}": functools.partial(whole_digest, file) for stamp, file in unknown.items()}
    is_large = sum(file.stat().st_size for file in unknown.values()) > _SHARED_BYTES
    for name, digest in (share if is_large else do_here)(tasks).items():
        _hashes[name.removeprefix("hash-")] = digest
    return {key: [stamp, _hashes[stamp]] for key, stamp in stamps.items()}


def changed_weights(stored: Weights, now: Weights) -> list[str]:
    """A line for each file that differs. Nothing can differ from a run that recorded none."""
    keys = sorted(stored.keys() | now.keys()) if stored else []
    changed = (key for key in keys if stored.get(key, ["", ""])[1] != now.get(key, ["", ""])[1])
    return [
        f"  {setting}: {name} has changed" for setting, _, name in (key.partition(" ") for key in changed)
    ]
