"""Where runs land, and what a sweep's points are called."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jobs.plan.job import Job
from jobs.plan.points import Point
from jobs.store.manifest import fingerprint_of
from prompt_utils.redaction import is_secret, redact_urls

OUTPUTS = Path("outputs")
# These say how many results, or how they are computed. A sweep keeps its folder when they change.
_OPERATIONAL = re.compile(
    r"samples|workers|launcher|platform|dry_run|wait|reuse|accept_new_code|trust_remote_code|\w+_seconds"
    r"|(slurm|ray)\..*|.*\.(limit|batch_size|devices|base_url|fetch_urls)"
)


def plain(text: str) -> str:
    """Safe as a file name, in any shell. A hash keeps apart texts that would become the same."""
    safe = re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[-40:].strip("_")
    return safe if safe == text else f"{safe}-{fingerprint_of(text)[:6]}"


def _readable_name(job: Job) -> str:
    stage = job.config.dit if job.task.dit else job.config.ar
    model = stage.model or job.point.typed("model") or stage.engine or "demo"
    words = [
        job.task.preset.modality,
        redact_urls(model),
        job.config.data.path and Path(job.config.data.path).stem,
    ]
    stems = (Path(word).name for word in words if word)
    return "-".join(
        re.sub(r"[^\w.-]+", "_", stem, flags=re.ASCII)[:32].strip("_.") or "input" for stem in stems
    )


def identity(job: Job, settings: dict[str, Any]) -> str:
    """The input counts by its path as it was typed, so that it may grow."""
    return fingerprint_of([settings, job.config.data.path])


def default_directory(job: Job, asked: dict[str, Any]) -> Path:
    return OUTPUTS / f"{_readable_name(job)}-{identity(job, asked)[:8]}"


def _is_defining(key: str) -> bool:
    return not (_OPERATIONAL.fullmatch(key) or is_secret(key) or key.startswith("-") or key == "output.dir")


def defining_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """By key, those that say which results are wanted."""
    by_key = {argument.lstrip("+").partition("=")[0]: argument.lstrip("+") for argument in arguments}
    return {key: argument for key, argument in by_key.items() if _is_defining(key)}


def default_sweep_directory(point: Point) -> Path:
    """Adding a value to a swept key does not change it."""
    terms = [a.key if a in point.varied else a.shown for a in point.assignments if _is_defining(a.key)]
    keys = "-".join(plain(assignment.key) for assignment in sorted(point.varied, key=lambda a: a.key))
    return OUTPUTS / f"sweep-{keys[:100] or 'point'}-{fingerprint_of(sorted(terms))[:8]}"


def is_point(name: str) -> bool:
    return "=" in name or name == "point"


def point_name(arguments: Sequence[str]) -> str:
    terms = [f"{plain(key)}={plain(text)}" for key, _, text in (each.partition("=") for each in arguments)]
    name = ",".join(terms) or "point"
    return name if len(name) <= 200 else f"{name[:190]}-{fingerprint_of(name)[:8]}"
