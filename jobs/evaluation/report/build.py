"""Gathering what the page shows, and writing it to a folder."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jobs.evaluation.destination import in_place, replace_file, require_outside_runs, require_unused
from jobs.evaluation.inputs import draws
from jobs.evaluation.points import Point, typed_settings
from jobs.evaluation.report.grid import Grid
from jobs.evaluation.report.pictures import Pictures
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import read_marks, stored_metrics
from jobs.evaluation.scoring.summary import compare, group_rows, tally_run
from jobs.store import Run, progress_of
from jobs.store.locations import Location, resolved
from prompt_utils.errors import SettingsError

PAGE = Path(__file__).parent / "page"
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
        data = _gather(points, pictures, limit)
    for asset in (*PAGE.glob("*.css"), *PAGE.glob("*.js")):
        shutil.copyfile(asset, folder / asset.name)
    embedded = json.dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    embedded = embedded.replace("<", "\\u003c").encode(errors="backslashreplace").decode()
    page = (PAGE / "index.html").read_text(encoding="utf-8").replace('"REPORT_DATA"', embedded)
    replace_file(folder / "index.html", page.encode())
    pictures.remove_unused()
    return data["notes"]


def _default_limit(points: Sequence[Point]) -> int:
    manifests = [point.run.manifest for point in points]
    if sum(manifest.rows * manifest.samples for manifest in manifests) <= MOST_SAMPLES:
        return MOST_SAMPLES
    return max(1, MOST_SAMPLES // sum(manifest.samples for manifest in manifests))


def _gather(points: Sequence[Point], pictures: Pictures, limit: int) -> dict[str, Any]:
    runs = [point.run for point in points]
    stored = {metric.identity: metric for run in runs for metric in stored_metrics(run)}.values()
    metrics = [metric for metric in stored if not metric.is_outdated]
    total = sum(min(run.manifest.rows, limit) * run.manifest.samples for run in runs)
    with tqdm(total=total, unit=" samples", leave=False, disable=None, delay=1) as progress:
        grid = Grid(len(runs), pictures, progress)
        for number, run in enumerate(runs):
            grid.add(number, run, limit, metrics)
    filters = grid.filters()

    summaries = []
    groups = [group_rows(run, filters) for run in runs if metrics]
    places = {point.label: number for number, point in enumerate(points)}
    for metric, name in zip(metrics, _distinct_names(metrics), strict=True):
        tallies = [
            tally_run(run, read_marks(run, metric.identity), each)
            for run, each in zip(runs, groups, strict=True)
        ]
        lines = compare(points, tallies, lower_is_better=metric.lower_is_better)
        summaries.append(
            {
                "name": name,
                "description": metric.description,
                "lower_is_better": metric.lower_is_better,
                "lines": [line.as_json() | {"point": places[line.point.label]} for line in lines],
            }
        )
    return {
        "title": Path(os.path.commonpath([str(run.directory) for run in runs])).name or "Runs",
        "notes": list(_notes(points, limit, [metric for metric in stored if metric not in metrics], grid)),
        "varied": list(points[0].varied),
        "points": [_describe(point) for point in points],
        "metrics": summaries,
        "filters": filters,
        "rows": grid.rows(filters),
    }


def _distinct_names(metrics: Sequence[Metric]) -> list[str]:
    """Runs scored under one name but by different judges, columns or code are never mixed."""
    uses = Counter(metric.name for metric in metrics)
    return [m.name if uses[m.name] == 1 else f"{m.name} ({m.identity[:6]})" for m in metrics]


def _describe(point: Point) -> dict[str, Any]:
    manifest, progress = point.run.manifest, progress_of(point.run)
    return {
        "label": point.label,
        "values": list(point.varied.values()),
        "model": _model_name(point.run),
        "draws": draws(point.run),
        "samples": manifest.samples,
        **{name: getattr(progress, name) for name in ("wanted", "done", "failed", "missing")},
        "settings": manifest.settings,
        "command": manifest.command,
    }


def _model_name(run: Run) -> str:
    typed, settings = typed_settings(run), run.manifest.settings
    keys = [key for key in ("ar.model", "dit.model") if key in settings]
    return " and ".join(
        dict.fromkeys(settings[key] if key in typed else typed.get("model", settings[key]) for key in keys)
    )


def _notes(points: Sequence[Point], limit: int, outdated: Sequence[Metric], grid: Grid) -> Iterator[str]:
    if (rows := max(point.run.manifest.rows for point in points)) > limit:
        yield f"Only the first {limit:,} of {rows:,} prompts are listed (--limit). Means cover them all."
    for metric in outdated:
        yield f"{metric.name} is not shown: its code has changed since it was run. Score again."
    for path in grid.lost_inputs:
        yield f"Input images are not shown where {path} is gone or has changed."
