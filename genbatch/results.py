"""Runs and sweeps on a disk or in a bucket, finished or not. Every call reads what is there then."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from jobs import store
from jobs.evaluation.export.write import export
from jobs.evaluation.inputs import Inputs
from jobs.evaluation.points import Point, find_points
from jobs.evaluation.records import LIGHT_COLUMNS, PUBLIC_COLUMNS, ROW_COLUMNS, as_row
from jobs.evaluation.report.build import write_report
from jobs.evaluation.scoring.function import ScoreFunction
from jobs.evaluation.scoring.scores import ScoreOptions, score_points
from jobs.evaluation.scoring.stored import read_marks, stored_metrics
from jobs.store.base import unique_name
from jobs.store.locations import resolved
from jobs.store.schema import keys_of, schema_of

if TYPE_CHECKING:
    import datasets
    import pandas

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class _Results:
    """What can be done to a run and to a sweep alike."""

    directory: Path | str  # A URL for a run in a bucket.

    def score(
        self,
        scorer: str | ScoreFunction,
        *overrides: str,
        reference: str | None = None,
        by: str | Sequence[str] = (),
        name: str | None = None,
        lower_is_better: bool = False,
        again: bool = False,
    ) -> "pandas.DataFrame":
        """As `jobs.score`, and `scorer` may be a function. Returns a line for each point and `by` value."""
        import pandas

        options = ScoreOptions(
            reference=reference,
            by=[by] if isinstance(by, str) else by,
            name=name,
            lower_is_better=lower_is_better,
            again=again,
            overrides=overrides,
        )
        scores = score_points(find_points([self.directory]), scorer, options)
        if scores.first_error:
            warnings.warn(
                f"{scores.errors.total():,} samples have no score: {scores.first_error}", stacklevel=2
            )
        return pandas.DataFrame([_settings_of(line.point) | line.as_json() for line in scores.lines])

    def report(self, to: StrPath, *, limit: int | None = None) -> Path | str:
        """As `jobs.report`. Returns the page."""
        write_report(find_points([self.directory]), to, limit)
        return as_location(store.open_store(to) / "index.html")

    def export(
        self, layout: str, to: StrPath, *, samples: int | None = None, partial: bool = False
    ) -> Path | str:
        """As `jobs.export`. Returns `to`."""
        print(*export(self.directory, layout, to, samples=samples, partial=partial), sep="\n")
        return as_location(store.open_store(to))


class Run(_Results):
    """Iterating gives each sample as a dict, in input order, with only a few in memory."""

    @property
    def settings(self) -> dict[str, Any]:
        """All that shaped the results, by dotted key."""
        return self._stored().manifest.settings

    @property
    def progress(self) -> store.Progress:
        return store.progress_of(self._stored())

    def __len__(self) -> int:
        progress = self.progress
        return progress.done + progress.failed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        run = self._stored()
        inputs = Inputs(run)
        for batch, scores in _scored_batches(run, ROW_COLUMNS, _score_names(run)):
            for index, record in enumerate(batch.to_pylist()):
                row = as_row(record, inputs)
                row["scores"] = {name: each[index] for name, each in scores.items()}
                yield row

    def to_pandas(self) -> "pandas.DataFrame":
        """Every column but `image`, and a `score.NAME` column for each stored score."""
        return self._table(LIGHT_COLUMNS).to_pandas()

    def to_dataset(self) -> "datasets.Dataset":
        """Every column, and the scores, in memory. `datasets.load_dataset` suits a large run better."""
        import datasets

        return datasets.Dataset(self._table(PUBLIC_COLUMNS), fingerprint=unique_name())

    def _stored(self) -> store.Run:
        return store.Run.open(self.directory)

    def _table(self, columns: Sequence[str]) -> pa.Table:
        run, schema = self._stored(), schema_of(columns)
        names = _score_names(run)
        for name in names:
            schema = schema.append(pa.field(f"score.{name}", pa.float64()))
        batches = [
            pa.record_batch([*batch.columns, *scores.values()], schema)
            for batch, scores in _scored_batches(run, columns, names)
        ]
        return pa.Table.from_batches(batches, schema)


class Sweep(_Results):
    """Iterating gives its runs, in the order of their settings."""

    def __iter__(self) -> Iterator[Run]:
        return (Run(as_location(point.run.directory)) for point in find_points([self.directory]))

    def __len__(self) -> int:
        return len(store.find_runs(self.directory))

    @property
    def points(self) -> dict[str, Run]:
        """By label, such as `dit.guidance=3 dit.steps=8`."""
        return {point.label: Run(as_location(point.run.directory)) for point in find_points([self.directory])}

    def to_pandas(self) -> "pandas.DataFrame":
        """All the runs' tables, with a column for each setting that varies."""
        import pandas

        frames = (
            Run(as_location(point.run.directory)).to_pandas().assign(point=point.label, **_settings_of(point))
            for point in find_points([self.directory])
        )
        return pandas.concat(frames, ignore_index=True)


def open_run(directory: StrPath) -> Run:
    return Run(as_location(store.Run.open(resolved(directory)).directory))


def open_sweep(directory: StrPath) -> Sweep:
    store.find_runs(directory)
    return Sweep(as_location(resolved(directory)))


def as_location(place: store.Store) -> Path | str:
    return place.local_path or str(place)


def _score_names(run: store.Run) -> dict[str, str]:
    """The identity of each stored score that still holds, by name."""
    return {metric.name: metric.identity for metric in stored_metrics(run) if not metric.is_outdated}


def _scored_batches(
    run: store.Run, columns: Sequence[str], names: Mapping[str, str]
) -> Iterator[tuple[pa.RecordBatch, dict[str, list[float | None]]]]:
    """Each batch, and by name the stored scores of its records."""
    sheets = {name: read_marks(run, identity) for name, identity in names.items()}
    for block in run.grid.blocks:
        pages = {name: next(sheet) for name, sheet in sheets.items()}
        for batch in run.block_batches(block, columns):
            found = {name: map(page.get, keys_of(batch)) for name, page in pages.items()}
            yield batch, {name: [mark and mark.score for mark in marks] for name, marks in found.items()}


def _settings_of(point: Point) -> dict[str, Any]:
    """With their real types. A sample's own `seed` and `prompt` keep those column names."""
    settings = point.run.manifest.settings
    return {
        f"job.{key}" if key in PUBLIC_COLUMNS else key: value if isinstance(value, int | float) else text
        for key, text in point.varied.items()
        for value in [settings.get(key)]
    }
