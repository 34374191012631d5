"""Runs side by side, each labelled with the settings that tell it from the others."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from jobs.store import Run, find_runs
from jobs.store.locations import Location, resolved
from jobs.store.ordering import natural_order

Settings = Mapping[str, str | None]
UNSET = "unset"


@dataclass(frozen=True)
class Point:
    run: Run
    varied: dict[str, str]  # By dotted key, written as on a command line.

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varied.items()) or self.run.directory.name


def find_points(directories: Iterable[Location]) -> list[Point]:
    """The runs and sweep points in these directories, in the order of their settings."""
    found = (run for directory in directories for run in find_runs(resolved(directory)))
    runs = list({run.directory: run for run in found}.values())
    points = [Point(run, varied) for run, varied in zip(runs, _differences(runs), strict=True)]
    return sorted(points, key=lambda point: [natural_order(value) for value in point.varied.values()])


def typed_settings(run: Run) -> dict[str, str]:
    """The overrides that the run's command line gave."""
    overrides = (argument for argument in run.manifest.arguments if not argument.startswith("-"))
    return {key: value for key, _, value in (argument.lstrip("+").partition("=") for argument in overrides)}


def as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _differences(runs: Sequence[Run]) -> list[dict[str, str]]:
    """What the user typed, if that tells all: one `model=` says more than the ten settings it changes."""
    stored = [_stored_settings(run) for run in runs]
    typed = [typed_settings(run) for run in runs]
    changed = _varying(stored)
    causes = {"model", "data.path"} if changed else set()
    keys = [key for key in _varying(typed) if key in changed or key in causes]
    # A preset's value is not typed, but it is what the point used.
    values = [{**given, **settings} for given, settings in zip(typed, stored, strict=True)]
    if _count_distinct(values, keys) < _count_distinct(stored, changed):
        keys = changed
    varied = [{key: each.get(key) or UNSET for key in keys} for each in values]
    if _count_distinct(values, keys) < len(runs):
        names = [run.directory.name for run in runs]
        names = names if len(set(names)) == len(runs) else [str(run.directory) for run in runs]
        varied = [each | {"run": name} for each, name in zip(varied, names, strict=True)]
    return varied


def _stored_settings(run: Run) -> dict[str, str]:
    flat = {"data.contents": run.manifest.input_contents}
    for key, value in run.manifest.settings.items():
        parts = {f"{key}.{name}": v for name, v in value.items()} if isinstance(value, dict) else {key: value}
        flat |= {name: as_text(part) for name, part in parts.items()}
    return flat


def _varying(points: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for point in points for key in point)
    return [key for key in keys if _count_distinct(points, [key]) > 1]


def _count_distinct(points: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({tuple(map(point.get, keys)) for point in points})
