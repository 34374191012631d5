"""Exporting a run, or each point of a sweep into a folder of its own: all of it or nothing."""

from pathlib import Path

from tqdm import tqdm

from jobs.evaluation.destination import require_outside_runs, require_unused, staged
from jobs.evaluation.export.benchmarks import BENCHMARKS
from jobs.evaluation.export.checks import checked, exported
from jobs.evaluation.export.general import GENERAL
from jobs.evaluation.export.layout import Batches, Layout
from jobs.evaluation.export.options import ExportOptions
from jobs.evaluation.records import PUBLIC_COLUMNS
from jobs.store import Run, find_runs, open_store
from jobs.store.locations import Location, resolved
from prompt_utils.errors import SettingsError

LAYOUTS = BENCHMARKS | GENERAL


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
    runs = [checked(run, name, layout, options.samples, partial=options.partial) for run in runs]

    lines = []
    with staged(destination) as folder:
        for run, place in zip(runs, places, strict=True):
            (folder / place).mkdir(exist_ok=True)
            lines += _write(run, layout, folder / place, f"{to}/{place}" if place else str(to))
    return lines


def _write(run: Run, layout: Layout, folder: Path, shown_as: str) -> list[str]:
    manifest = run.manifest
    wanted, written, failed = manifest.rows * manifest.samples, 0, 0

    def counted() -> Batches:
        nonlocal written, failed
        with tqdm(total=wanted, unit=" samples", leave=False, disable=None, delay=1) as progress:
            for batch in exported(run, layout, PUBLIC_COLUMNS):
                written += len(batch)
                failed += len(batch) - batch["error"].null_count
                yield batch
                progress.update(len(batch))

    advice = layout.write(run, counted(), folder)
    notes = [
        advice,
        written < wanted and f"{wanted - written:,} are left out, as failed or missing.",
        failed and f"{failed:,} of them failed, and hold an error instead of a result.",
        manifest.rows < manifest.input_rows
        and f"The run covers only {manifest.rows:,} of its input's {manifest.input_rows:,} rows.",
    ]
    return [f"Exported {written:,} samples to {shown_as}", *(f"  {note}" for note in notes if note)]
