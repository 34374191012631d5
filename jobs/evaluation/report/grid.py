"""The page's grid: a row for each prompt, with a cell for each point that has it."""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.matching import Matching
from jobs.evaluation.records import ROW_COLUMNS, every_row
from jobs.evaluation.report.questions import Questions
from jobs.evaluation.report.samples import Samples, Shared
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import Marks, read_marks
from jobs.evaluation.scoring.summary import group_value
from jobs.reader.rows import Row
from jobs.store import Run

_COLUMNS = [name for name in ROW_COLUMNS if name not in ("reply", "token_logprobs")]
_MOST_GROUPS = 40
_MOST_FILTERS = 8


class Grid:
    def __init__(self, matching: Matching, limit: int, metrics: Sequence[Metric], shared: Shared) -> None:
        """Of more than `limit` prompts, it lists those that come first in any run."""
        self._metrics, self._shared = metrics, shared
        self.prompts = 1 + max(int(places.max(initial=-1)) for places in matching.places)
        earliest = np.full(self.prompts, self.prompts)
        for places in matching.places:
            np.minimum.at(earliest, places, np.arange(len(places)))
        listed = np.argsort(earliest, kind="stable")[:limit]
        # For each run, the place of each of its rows that is listed.
        self._places = [
            {int(row): int(places[row]) for row in np.flatnonzero(np.isin(places, listed))}
            for places in matching.places
        ]
        self._rows: dict[int, dict[str, Any]] = {}

    def fill(self, runs: Sequence[Run]) -> None:
        total = sum(len(rows) * run.manifest.samples for run, rows in zip(runs, self._places, strict=True))
        with tqdm(total=total, unit=" samples", leave=False, disable=None, delay=1) as progress:
            for point, run in enumerate(runs):
                self._add(point, run, progress)

    def filters(self) -> list[str]:
        """The input's columns that sort its rows into a few groups, such as GenEval's `tag`."""
        values: dict[str, Counter[str | float]] = defaultdict(Counter)
        for row in self._rows.values():
            for column, value in json.loads(row["source"]).items():
                is_label = isinstance(value, str | int | float) and value not in (row["id"], row["prompt"])
                if is_label and len(values[column]) <= _MOST_GROUPS:
                    values[column][value] += 1
        useful = [
            name for name, seen in values.items() if 1 < len(seen) <= min(_MOST_GROUPS, seen.total() - 1)
        ]
        return useful[:_MOST_FILTERS]

    def rows(self, filters: Sequence[str]) -> list[dict[str, Any]]:
        def finished(row: dict[str, Any]) -> dict[str, Any]:
            source = json.loads(row["source"]) if filters else {}
            groups = [group_value(source, column) for column in filters]
            return {name: value for name, value in row.items() if value is not None} | {"groups": groups}

        return [finished(self._rows[place]) for place in sorted(self._rows)]

    def _add(self, point: int, run: Run, progress: tqdm) -> None:
        places, inputs = self._places[point], Inputs(run)
        head = replace(run, manifest=replace(run.manifest, rows=max(places, default=-1) + 1))
        questions = Questions(run, [metric.reference for metric in self._metrics if metric.reference])
        marks = [_marks(head, metric, places) for metric in self._metrics]
        samples = Samples(run, inputs, marks, self._shared)
        for index, records in every_row(head, _COLUMNS):
            if index not in places:
                continue
            if records:
                asked = questions.of_record(records[0])
            else:
                asked = questions.of_row(inputs.row(index) or Row(index, str(index), "", "{}", ""))
            described: list[dict[str, Any] | None] = [None] * run.manifest.samples
            for record in records:
                described[record["sample"]] = samples.describe(record, asked["prompt"])
            row = self._rows.setdefault(places[index], asked | {"cells": [None] * len(self._places)})
            own = {name: value for name, value in asked.items() if value != row[name]}
            row["cells"][point] = {"row": index, "samples": described, **own}
            progress.update(len(described))


def _marks(run: Run, metric: Metric, rows: Container[int]) -> Marks:
    pages = read_marks(run, metric.identity)
    return {key: mark for page in pages for key, mark in page.items() if key[0] in rows}
