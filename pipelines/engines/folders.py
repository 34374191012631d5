"""A stage's checkpoint as a local folder."""

from collections.abc import Sequence
from pathlib import Path

from pipelines.settings import Task


def checkpoint_folder(task: Task, only: Sequence[str] = ()) -> Path:
    stage = next(iter(task.stages.values()))
    if Path(str(stage.model)).is_dir():
        return Path(str(stage.model))
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(str(stage.model), revision=stage.revision, allow_patterns=list(only) or None)
    )
