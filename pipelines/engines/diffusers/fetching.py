"""Fetching only those files of a repository that its pipeline loads."""

from pathlib import Path

from pipelines.engines.diffusers.options import Options, dit_of
from pipelines.settings import Task


def fetch(task: Task) -> Path:
    from diffusers import DiffusionPipeline

    dit = dit_of(task)
    source = {"revision": dit.revision, "trust_remote_code": task.trust_remote_code}
    return Path(DiffusionPipeline.download(dit.model, **source, **Options.of(dit).load))
