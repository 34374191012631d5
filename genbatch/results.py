"""Runs and sweeps on a disk or in a bucket, finished or not. Every call reads what is there then."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs import store
from jobs.evaluation.export.options import ExportOptions
from jobs.evaluation.export.write import export
from jobs.evaluation.points import Point, find_points
from jobs.evaluation.records import PUBLIC_COLUMNS
from jobs.evaluation.report.build import write_report
from jobs.evaluation.scoring.scorer import ScoreOptions
from jobs.evaluation.scoring.scores import score_points
from jobs.evaluation.tables import data_frames, joined_tables, scored_rows
from jobs.store.base import unique_name
from jobs.store.locations import resolved
from pipelines.scorers.function import ScoreFunction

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
        scorer: str | ScoreFunction | None = None,
        *overrides: str,
        model: StrPath | None = None,
        against: "StrPath | Run | None" = None,
        reference: str | None = None,
        prompt: str | None = None,
        questions: str | None = None,
        from_file: StrPath | Sequence[StrPath] = (),
        by: str | Sequence[str] = (),
        mean_over: str | None = None,
        name: str | None = None,
        lower_is_better: bool = False,
        again: bool = False,
    ) -> "pandas.DataFrame":
        """As `jobs.score`, and `scorer` may be a function. Gives a line for each number, point and group."""
        import pandas

        against = against.directory if isinstance(against, Run) else against
        files = [from_file] if isinstance(from_file, str | os.PathLike) else from_file
        options = ScoreOptions(
            model=None if model is None else os.fspath(model),
            against=None if against is None else os.fspath(against),
            reference=reference,
            prompt=prompt,
            questions=questions,
            results=[os.fspath(file) for file in files],
            by=[by] if isinstance(by, str) else by,
            mean_over=mean_over,
            name=name,
            lower_is_better=lower_is_better,
            again=again,
            overrides=overrides,
        )
        scores = score_points(find_points([self.directory]), scorer, options)
        failures = (
            f"{t.errors.total():,} samples have no score: {t.first_error}" for t in scores.tables if t.errors
        )
        for message in dict.fromkeys([*failures, *scores.notes]):
            warnings.warn(message, stacklevel=2)
        return pandas.DataFrame([_settings_of(point) | line for point, line in scores.records()])

    def report(self, to: StrPath, *, limit: int | None = None) -> Path | str:
        """As `jobs.report`. Returns the page."""
        write_report(find_points([self.directory]), to, limit)
        return as_location(store.open_store(to) / "index.html")

    def export(
        self,
        layout: str,
        to: StrPath,
        *,
        samples: int | None = None,
        partial: bool = False,
        score: str | None = None,
        min: float | None = None,
        best: int | None = None,
    ) -> Path | str:
        """As `jobs.export`. Returns `to`."""
        options = ExportOptions(samples=samples, partial=partial, score=score, min=min, best=best)
        print(*export(self.directory, layout, to, options), sep="\n")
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
        return scored_rows(self._stored())

    def to_pandas(self) -> "pandas.DataFrame":
        """Every column but `image`, then `score.NAME` for each stored score, then the input's own columns."""
        return data_frames([self._stored()])[0]

    def to_dataset(self) -> "datasets.Dataset":
        """The same with `image`, in memory. `datasets.load_dataset` suits a large run better."""
        import datasets

        return datasets.Dataset(joined_tables([self._stored()], PUBLIC_COLUMNS)[0], fingerprint=unique_name())

    def _stored(self) -> store.Run:
        return store.Run.open(self.directory)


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

        points = find_points([self.directory])
        labels = [{"point": point.label, **_settings_of(point)} for point in points]
        frames = data_frames([point.run for point in points], taken=labels[0])
        return pandas.concat(
            [frame.assign(**label) for frame, label in zip(frames, labels, strict=True)], ignore_index=True
        )


def open_run(directory: StrPath) -> Run:
    return Run(as_location(store.Run.open(resolved(directory)).directory))


def open_sweep(directory: StrPath) -> Sweep:
    store.find_runs(directory)
    return Sweep(as_location(resolved(directory)))


def as_location(place: store.Store) -> Path | str:
    return place.local_path or str(place)


def _settings_of(point: Point) -> dict[str, Any]:
    """With their real types. A sample's own `seed` and `prompt` keep those column names."""
    settings = point.run.manifest.settings
    return {
        f"job.{key}" if key in PUBLIC_COLUMNS else key: value if isinstance(value, int | float) else text
        for key, text in point.varied.items()
        for value in [settings.get(key)]
    }
