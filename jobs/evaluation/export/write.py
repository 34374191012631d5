"""Exporting a run, or each point of a sweep into a folder of its own: all of it or nothing."""

import shutil
from pathlib import Path, PurePath

from jobs.evaluation.destination import require_outside_runs, require_unused, staged
from jobs.evaluation.export.batch_output import BATCH_OUTPUT
from jobs.evaluation.export.benchmarks import BENCHMARKS
from jobs.evaluation.export.card import card_of
from jobs.evaluation.export.general import GENERAL
from jobs.evaluation.export.layout import write_new
from jobs.evaluation.export.options import ExportOptions
from jobs.evaluation.export.samples import Samples
from jobs.evaluation.export.training import TRAINING
from jobs.store import find_runs, open_store
from jobs.store.locations import Location, resolved
from prompt_utils.errors import SettingsError

LAYOUTS = BENCHMARKS | GENERAL | TRAINING | BATCH_OUTPUT


def export(directory: Location, name: str, to: Location, options: ExportOptions) -> list[str]:
    """Returns what the user should be told."""
    if (layout := LAYOUTS.get(name)) is None:
        raise SettingsError(f"{name} is not a layout. Choose from: {', '.join(LAYOUTS)}.")
    runs, destination = find_runs(directory), resolved(to)
    places = ["" if run.directory == open_store(directory) else run.directory.name for run in runs]
    require_outside_runs(destination)
    require_unused(destination)
    if name == "flat" and any(".zip" in str(destination / place) for place in places):
        raise SettingsError("clean-fid takes any path with .zip in it for an archive. Choose another name.")
    is_folder = any(places) or (destination.local_path and destination.local_path.is_dir())
    suffix = "" if is_folder else PurePath(destination.name).suffix
    exports = [Samples(run, name, layout, options, suffix) for run in runs]

    lines = []
    with staged(destination) as folder:
        for samples, place in zip(exports, places, strict=True):
            lines += _write(samples, folder / place, f"{to}/{place}" if place else str(to))
        if not any(samples.kept for samples in exports):
            raise SettingsError("\n".join(lines))
    return lines


def _write(samples: Samples, folder: Path, shown_as: str) -> list[str]:
    folder.mkdir(exist_ok=True)
    written = samples.layout.write(samples, folder)
    headline = f"Exported {samples.amount} to {shown_as}"
    if not samples.kept:  # One point of a sweep may keep nothing, and no loader reads an empty dataset.
        shutil.rmtree(folder)
        headline = f"Nothing of {samples.run.directory} is left to export."
    elif written.data_files:
        write_new(folder / written.card_name, card_of(samples, written).encode())
    return [headline, *(f"  {note}" for note in (written.advice, *samples.describe()) if note)]
