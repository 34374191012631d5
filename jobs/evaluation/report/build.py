"""Gathering what the page shows, and writing it to a folder."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from jobs.evaluation.destination import in_place, replace_file, require_outside_runs, require_unused
from jobs.evaluation.inputs import draws
from jobs.evaluation.matching import match_rows
from jobs.evaluation.points import Point, as_text, typed_settings
from jobs.evaluation.report.cost import seconds_per_sample
from jobs.evaluation.report.document import encode_page
from jobs.evaluation.report.grid import Grid
from jobs.evaluation.report.pictures import Pictures
from jobs.evaluation.report.samples import Shared, is_given_pictures
from jobs.evaluation.report.scores import describe_metrics
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import stored_metrics
from jobs.evaluation.scoring.summary import ABSENT
from jobs.store import Run, progress_of
from jobs.store.locations import Location, resolved
from jobs.store.progress import Progress
from prompt_utils.errors import SettingsError

MOST_SAMPLES = 50_000  # By default. The page holds all its text, and a browser must parse that at once.
_MARKER = ".genbatch-report"


def write_report(points: Sequence[Point], to: Location, limit: int | None = None) -> list[str]:
    """Write `index.html` and its files, replacing an earlier report. Returns what the user should be told."""
    if limit is not None and limit < 1:
        raise SettingsError("--limit must be 1 or more.")
    limit = limit or _default_limit(points)
    destination = resolved(to)
    require_outside_runs(destination)
    if not destination.stat(_MARKER):
        require_unused(destination)
    with in_place(destination) as folder:
        return _write_page(points, folder, limit)


def _write_page(points: Sequence[Point], folder: Path, limit: int) -> list[str]:
    (folder / _MARKER).touch()
    with closing(Pictures(folder)) as pictures:
        data = _gather(points, Shared(pictures), limit)
    replace_file(folder / "index.html", encode_page(data))
    pictures.remove_unused()
    return data["notes"]


def _default_limit(points: Sequence[Point]) -> int:
    manifests = [point.run.manifest for point in points]
    if sum(manifest.rows * manifest.samples for manifest in manifests) <= MOST_SAMPLES:
        return MOST_SAMPLES
    return max(1, MOST_SAMPLES // sum(manifest.samples for manifest in manifests))


def _gather(points: Sequence[Point], shared: Shared, limit: int) -> dict[str, Any]:
    runs = [point.run for point in points]
    stored = {(each.identity, each.mean_over): each for run in runs for each in stored_metrics(run)}.values()
    metrics = [metric for metric in stored if not metric.is_outdated]
    matching, progress = match_rows(runs), [progress_of(run) for run in runs]
    grid = Grid(matching, limit, metrics, shared)
    grid.fill(runs)
    filters = grid.filters()
    return {
        "title": Path(os.path.commonpath([str(run.directory) for run in runs])).name or "Runs",
        "notes": list(filter(None, [matching.note, *_notes(grid.prompts, limit, stored, shared)])),
        "failures": sum((each.failures for each in progress), Counter[str]()).most_common(),
        "varied": list(points[0].varied),
        "points": [_describe(point, each, shared) for point, each in zip(points, progress, strict=True)],
        "devices": sorted(shared.devices),
        "metrics": list(describe_metrics(points, metrics, filters, matching)),
        "filters": filters,
        "absent": ABSENT,
        "commands": list(shared.commands),
        "rows": grid.rows(filters),
    }


def _describe(point: Point, progress: Progress, shared: Shared) -> dict[str, Any]:
    run = point.run
    return {
        "label": point.label,
        "values": list(point.varied.values()),
        "model": _model_name(run),
        "draws": draws(run),
        "takes_pictures": is_given_pictures(run),
        "samples": run.manifest.samples,
        **{name: getattr(progress, name) for name in ("wanted", "done", "failed", "missing")},
        "seconds": None if run.directory in shared.untimed else seconds_per_sample(run, progress),
        "modality": run.manifest.settings["modality"],
        # As text, since JavaScript would round a large seed.
        "settings": [f"{key}={as_text(value)}" for key, value in run.manifest.settings.items()],
        "command": run.manifest.command,
    }


def _model_name(run: Run) -> str:
    typed, settings = typed_settings(run), run.manifest.settings
    keys = [key for key in ("ar.model", "dit.model") if key in settings]
    return " and ".join(
        dict.fromkeys(settings[key] if key in typed else typed.get("model", settings[key]) for key in keys)
    )


def _notes(prompts: int, limit: int, metrics: Collection[Metric], shared: Shared) -> Iterator[str]:
    if prompts > limit:
        yield f"Only the first {limit:,} of {prompts:,} prompts are listed (--limit). Means cover them all."
    for metric in metrics:
        if metric.is_outdated:
            yield f"{metric.name} is not shown: its code has changed since it was run. Score again."
    for name, uses in Counter(metric.name for metric in metrics if not metric.is_outdated).items():
        if uses > 1:
            yield f"{name} is shown as {uses} scores, made in different ways. Score the runs together."
    if lost := shared.lost_inputs:
        yield f"The input pictures of {lost:,} sample{'s' * (lost > 1)} are gone or have changed."
