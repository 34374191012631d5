"""Which rows of several runs are the same prompt."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from jobs.evaluation.inputs import Inputs, takes_images
from jobs.evaluation.records import every_row
from jobs.store import Run

Numbers = list[np.ndarray]  # For each run, a number for each of its rows. No run has a number twice.


@dataclass(frozen=True)
class Matching:
    by: Literal["row", "id", "prompt"]  # By row, if the runs read the same input.
    places: Numbers  # Equal for rows that belong side by side. They count from 0, in the order of the rows.
    prompts: Numbers  # Equal for rows whose scores may be compared. An id alone is not enough for that.

    @property
    def note(self) -> str | None:
        """What the user should be told."""
        if self.by == "row":
            return None
        matched, alike = len(in_all(self.places)), len(in_all(self.prompts))
        if not matched:
            return "The inputs differ, and no id or prompt is in all of them."
        total = len(np.unique(np.concatenate(self.places)))
        note = f"The inputs differ: {matched:,} of {total:,} rows are matched by {self.by}."
        if alike < matched:
            note += f" Scores are not compared on the {matched - alike:,} whose prompts or pictures differ."
        return note


class _Row(NamedTuple):
    """Hashes, so that memory does not grow with the prompts' lengths."""

    id: int | None  # None if it is only the row's number.
    prompt: int
    source: int
    common_columns: int  # Of those that every run's input has.
    pictures: int


def match_rows(runs: Sequence[Run]) -> Matching:
    # Equal lists of names in two places may name different pictures.
    if (
        len({(run.manifest.input_contents, takes_images(run) and run.manifest.data["path"]) for run in runs})
        == 1
    ):
        numbers = [np.arange(run.manifest.rows) for run in runs]
        return Matching("row", numbers, numbers)
    rows = _rows_of(runs)
    # Under different templates, equal input rows have different prompts.
    prompts = max(_by_prompt(rows), _by_source(rows), key=_count_matched)
    ids = [[row.id for row in each] for each in rows]
    are_single = all(len(each) == 1 for each in rows)  # As in a sweep over `prompt`.
    if are_single or all(len(set(each)) == len(each) > each.count(None) for each in ids):
        places = _numbered(ids)
        agreed = _numbered(
            zip(a.tolist(), b.tolist(), strict=True) for a, b in zip(places, prompts, strict=True)
        )
        # Ids that only count the lines shift when one is added.
        if _count_matched(places) and _count_matched(agreed) == _count_matched(prompts):
            return Matching("id", places, agreed)
    return Matching("prompt", prompts, prompts)


def in_all(numbers: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(lambda ours, theirs: np.intersect1d(ours, theirs, assume_unique=True), numbers)


def _by_prompt(rows: Sequence[Sequence[_Row]]) -> Numbers:
    """Rows that repeat a prompt, as conversations do, are told apart by their other columns."""
    repeated = {
        prompt
        for each in rows
        for prompt, count in Counter((row.prompt, row.pictures) for row in each).items()
        if count > 1
    }
    return _numbered(
        (
            (row.prompt, row.pictures, (row.prompt, row.pictures) in repeated and row.common_columns)
            for row in each
        )
        for each in rows
    )


def _by_source(rows: Sequence[Sequence[_Row]]) -> Numbers:
    return _numbered(((row.source, row.pictures) for row in each) for each in rows)


def _numbered(keys: Iterable[Iterable[Hashable]]) -> Numbers:
    """A key's second row in one run is matched with its second row in another."""
    numbers: dict[tuple[int, int], int] = {}

    def of_run(keys: Iterable[Hashable]) -> Iterator[int]:
        seen = Counter[int]()
        for key in map(hash, keys):
            seen[key] += 1
            yield numbers.setdefault((key, seen[key]), len(numbers))

    return [np.fromiter(of_run(each), int) for each in keys]


def _count_matched(numbers: Numbers) -> int:
    """How many rows have their like in an earlier run."""
    return sum(map(len, numbers)) - len(np.unique(np.concatenate(numbers)))


def _rows_of(runs: Sequence[Run]) -> list[list[_Row]]:
    firsts = [first for run in runs if (first := next(run.records(["source", "input_hash"]), None))]
    columns = sorted(
        set.intersection(*(set(json.loads(first["source"])) for first in firsts)) if firsts else ()
    )
    # Records of format version 1 have no hash of their pictures.
    with_pictures = all(any(record["input_hash"] for record in run.records(["input_hash"])) for run in runs)
    return [list(_read_rows(run, columns, with_pictures)) for run in runs]


def _read_rows(run: Run, columns: Sequence[str], with_pictures: bool) -> Iterator[_Row]:
    inputs = Inputs(run)
    for index, records in every_row(run, ["row", "id", "prompt", "source", "input_hash"]):
        pictures = ""
        if records:
            name, prompt, source = (records[0][column] for column in ("id", "prompt", "source"))
            pictures = (records[0]["input_hash"] or "").partition(":")[2] if with_pictures else ""
        elif waiting := inputs.row(index):
            name, prompt, source = waiting.id, waiting.prompt, waiting.source
        else:
            unknown = hash((run.directory, index))
            yield _Row(unknown, unknown, unknown, unknown, unknown)
            continue
        cells = json.loads(source)
        common = json.dumps([cells.get(column) for column in columns])
        own = source if cells else prompt
        yield _Row(None if name == str(index) else hash(name), *map(hash, (prompt, own, common, pictures)))
