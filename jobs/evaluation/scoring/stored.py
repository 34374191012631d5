"""Reading the scores kept with a run.

A scorer's results are a run of their own, with the same rows, samples and chunks, in a folder named by
the scorer's identity. A label beside it gives it the name by which users know it.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from jobs.evaluation.scoring.samples import RunSamples, Samples
from jobs.evaluation.scoring.scorer import Metric
from jobs.plan.naming import plain
from jobs.store import Run
from jobs.store.catalog import PartSummary
from jobs.store.chunks import Chunk
from jobs.store.progress import list_parts
from jobs.store.run import DamagedPart
from jobs.store.schema import keys_of, schema_of
from jobs.store.version1 import score_page
from pipelines.contract import Key
from pipelines.scorers import MAIN

NONE_GIVEN = "the scorer gave this sample none"  # It gave other numbers, so it is not asked again.


class Mark(NamedTuple):
    score: float | None
    error: str | None


Marks = dict[Key, Mark]


@dataclass(frozen=True)
class Label:
    """A name for a run of scores."""

    metric: Metric
    # As a `Scorer`'s. The defaults are those of format version 1.
    numbers: Mapping[str, str] | None = field(default_factory=lambda: {MAIN: ""})
    most_numbers: int | None = None
    is_reusable: bool = True

    @staticmethod
    def key(name: str) -> str:
        return f"n-{plain(name)}.json"

    @classmethod
    def find(cls, run: Run, key: str) -> "Label | None":
        if not (data := run.scores.get(key)):
            return None
        stored = json.loads(data)
        own = {each.name: stored.pop(each.name) for each in fields(cls) if each.name in stored}
        return cls(Metric(**stored), **own)

    def save(self, run: Run) -> None:
        own = asdict(self)
        run.scores.put(self.key(self.metric.name), json.dumps(own.pop("metric") | own).encode())

    def metrics(self, runs: Sequence[Run]) -> list[Metric]:
        """One for each of its numbers in these runs."""
        whole, numbers = self.metric, self.numbers
        if numbers is None:
            names = sum((_count_names(run, whole.identity) for run in runs), Counter[str]())
            numbers = dict.fromkeys(sorted(dict(names.most_common(self.most_numbers))) or [MAIN], "")
        return [
            replace(
                whole,
                name=whole.name if number == MAIN else f"{whole.name}.{number}",
                identity=whole.identity if number == MAIN else f"{whole.identity}/{number}",
                description=meaning or (f"{number} in " if number != MAIN else "") + whole.description,
            )
            for number, meaning in numbers.items()
        ]


def stored_metrics(run: Run) -> list[Metric]:
    """The latest under each name."""
    labels = (Label.find(run, key) for key in run.scores.names() if key.endswith(".json"))
    return [metric for label in labels if label for metric in label.metrics([run])]


def read_marks(run: Run, identity: str) -> Iterator[Marks]:
    """For each block in turn, those that still belong to its samples."""
    folder, _, number = identity.partition("/")
    scores = ScoreRun.find(run, folder)
    for block in run.grid.blocks:
        chunks, marks = run.grid.chunks_of(block), Marks()
        if scores:
            for chunk in chunks:
                for batch in scores.valid_records(chunk, ["metrics"]).to_batches():
                    marks.update(_marks(batch, number or MAIN))
        elif page := score_page(run.scores / folder, block):
            digests = {key: each for chunk in chunks for key, each in RunSamples(run).digests(chunk).items()}
            marks = {
                key: Mark(score, error) for key, digest, score, error in page if digests.get(key) == digest
            }
        yield marks


@dataclass(frozen=True)
class ScoreRun:
    run: Run  # Seen through the rows and samples of what it scores.
    samples: Samples

    @classmethod
    def of(cls, stored: Run, samples: Samples) -> "ScoreRun":
        _, rows, count = samples.shape
        return cls(replace(stored, manifest=replace(stored.manifest, rows=rows, samples=count)), samples)

    @classmethod
    def find(cls, scored: Run, identity: str) -> "ScoreRun | None":
        stored = Run.find(scored.scores / identity)
        return cls.of(stored, RunSamples(scored)) if stored else None

    @cached_property
    def parts(self) -> dict[str, PartSummary]:
        return list_parts(self.run, audit=True)

    def records(self, chunk: Chunk, columns: Sequence[str]) -> pa.Table:
        """A damaged file holds none, and is scored again."""
        columns = ["row", "sample", "error", *columns]
        with suppress(DamagedPart):
            return self.run.chunk_table(chunk, columns)
        return schema_of(columns).empty_table()

    def is_current(self, chunk: Chunk) -> bool:
        """Whether all the chunk's scores were read from the files that are there today."""
        part, (_, header) = self.parts.get(chunk.name), self.run.last_entry(chunk.name)
        is_published = part is not None and not (header and header.logged)
        return bool(is_published and part and part.read_from == self.samples.stamp(chunk.rows))

    def valid_records(self, chunk: Chunk, columns: Sequence[str]) -> pa.Table:
        records = self.records(chunk, [*columns, "input_hash"])
        if not len(records) or self.is_current(chunk):
            return records
        digests = {key: digest for key, digest, _ in self.samples.read(chunk, ())}
        pairs = zip(keys_of(records), records["input_hash"].to_pylist(), strict=True)
        return records.filter([digests.get(key) == digest for key, digest in pairs])


def _marks(records: pa.RecordBatch, number: str) -> Iterator[tuple[Key, Mark]]:
    marks = [Mark(None, f"no {number}: {NONE_GIVEN}")] * len(records)
    numbers = records["metrics"].flatten()
    owners = records["metrics"].value_parent_indices().to_pylist()
    for owner, name, value in zip(owners, *(each.to_pylist() for each in numbers.flatten()), strict=True):
        if name == number:
            marks[owner] = Mark(value, None)
    if records["error"].null_count < len(records):
        errors = zip(marks, records["error"].to_pylist(), strict=True)
        marks = [mark if error is None else Mark(None, error) for mark, error in errors]
    return zip(keys_of(records), marks, strict=True)


def _count_names(run: Run, identity: str) -> Counter[str]:
    names = Counter[str]()
    if scores := ScoreRun.find(run, identity):
        for chunk in run.grid:
            for batch in scores.records(chunk, ["metrics"]).to_batches():
                names.update(batch["metrics"].flatten().field("name").to_pylist())
    return names
