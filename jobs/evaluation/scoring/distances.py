"""`fd`: how far each point's pictures lie from a reference set, by their stored embeddings."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jobs.evaluation.points import Point
from jobs.evaluation.records import Record
from jobs.evaluation.scoring.samples import InputPictures
from jobs.evaluation.scoring.scorer import Ask, Asked
from jobs.evaluation.scoring.stored import ScoreRun
from jobs.reader.chat_fields import ChatRules
from jobs.reader.hashing import pictures_stamp
from jobs.reader.indexing import Indexer
from jobs.reader.settings import DataSettings
from jobs.store import progress_of
from jobs.store.locations import is_url
from jobs.store.manifest import fingerprint_of
from pipelines.contract import Key
from pipelines.scorers import ScoreRequest
from pipelines.scorers.distances import Cloud, frechet_distance, kernel_distance
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.presets import find_preset

KERNEL_SAMPLES = 10_000  # The kernel distance takes time by the square of their number.


@dataclass(frozen=True)
class Distance:
    """One point's line. The distances are None with fewer than two pictures."""

    point: Point
    frechet: float | None
    kernel: float | None
    counts: dict[str, int]  # Of its samples, by `summary.COUNTS`.
    reference: int  # The pictures that it was compared with.

    @property
    def left_out(self) -> int:
        return sum(self.counts.values()) - self.counts["scored"]

    def as_json(self) -> dict[str, Any]:
        figures = {"frechet": self.frechet, "kernel": self.kernel}
        return {"point": self.point.label, **figures, **self.counts, "reference": self.reference}


def open_reference(path: str | None) -> tuple[InputPictures, str]:
    """With a stamp that changes whenever its pictures may have."""
    if not path:
        raise SettingsError("fd compares with a set of pictures. Name their folder with --against.")
    if not is_url(path):  # A mistyped folder must not be taken for a dataset on the hub.
        path = os.path.abspath(os.path.expanduser(path))
    try:
        input = Indexer(DataSettings(path), "-", find_preset("img2text", "auto"), ChatRules()).input()
    except SettingsError as error:
        raise SettingsError(f"--against {path} cannot be read as pictures: {error}") from None
    rows = range(input.layout.rows)
    stamps = [pictures_stamp(row.images) for row in input.read(rows)] if input.source.names_pictures else []
    files = [(file.name, file.stamp) for file in input.source.files]
    return InputPictures(input), fingerprint_of([input.layout.contents, files, stamps])


def reference_asker() -> Ask:
    def ask(key: Key, record: Record) -> Asked:
        if record["error"] or len(record["pictures"]) != 1:
            raise RowError(record["error"] or f"not one picture: the row has {len(record['pictures'])}")
        return ScoreRequest(key, 0, ""), record["pictures"]

    return ask


def measure(
    points: Sequence[Point], embeddings: Sequence[ScoreRun], reference: ScoreRun
) -> Iterator[Distance]:
    theirs = _cloud(reference)
    if theirs.count < 2:
        raise SettingsError(f"fd needs two reference pictures or more, and could read {theirs.count}.")
    for point, scores in zip(points, embeddings, strict=True):
        ours, made = _cloud(scores), progress_of(point.run)
        counts = {"scored": ours.count, "failed": made.failed, "missing": made.missing}
        counts["unscored"] = made.done - ours.count
        if ours.count < 2:
            yield Distance(point, None, None, counts, theirs.count)
        else:
            yield Distance(
                point, frechet_distance(ours, theirs), kernel_distance(ours, theirs), counts, theirs.count
            )


def _cloud(scores: ScoreRun) -> Cloud:
    cloud = Cloud(KERNEL_SAMPLES)
    for chunk in scores.run.grid:
        for batch in scores.valid_records(chunk, ["metrics"]).to_batches():
            if count := batch["error"].null_count:
                cloud.add(np.from_dlpack(batch["metrics"].flatten().field("value")).reshape(count, -1))
    return cloud
