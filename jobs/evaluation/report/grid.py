"""The page's grid: a row for each prompt, with each point's samples of it."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.records import ROW_COLUMNS, Record, every_row, image_suffix
from jobs.evaluation.redo import RedoCommands
from jobs.evaluation.report.pictures import Addresses, Pictures
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import Marks, read_marks
from jobs.evaluation.scoring.summary import group_value
from jobs.store import Run

_SHOWN = ("think", "recaption", "text", "error", "warnings", "width", "height", "probabilities")
_MOST_GROUPS = 40
_MOST_FILTERS = 8


class Grid:
    def __init__(self, points: int, pictures: Pictures, progress: tqdm) -> None:
        self._points, self._pictures, self._progress = points, pictures, progress
        self._rows: dict[tuple[int, str, str], dict[str, Any]] = {}
        self._inputs: dict[tuple[str, int, int], list[Addresses]] = {}
        self.lost_inputs: dict[str, None] = {}  # The paths of inputs whose pictures are gone or have changed.

    def add(self, number: int, run: Run, limit: int, metrics: Sequence[Metric]) -> None:
        """Add the first `limit` rows of the point at this place."""
        inputs, commands = Inputs(run), RedoCommands(run)
        shown = replace(run, manifest=replace(run.manifest, rows=min(run.manifest.rows, limit)))
        marks = [
            {key: mark for page in read_marks(shown, metric.identity) for key, mark in page.items()}
            for metric in metrics
        ]
        for index, records in every_row(shown, ROW_COLUMNS):
            if records:
                name, prompt, source = (records[0][column] for column in ("id", "prompt", "source"))
            elif waiting := inputs.row(index):
                name, prompt, source = waiting.id, waiting.prompt, waiting.source
            else:
                name, prompt, source = str(index), "", "{}"
            # Points share a row where their input rows are equal, even if a template varies the prompt.
            row = self._rows.setdefault(
                (index, name, source),
                {
                    "row": index,
                    "id": name,
                    "prompt": prompt,
                    "source": source,
                    "cells": [None] * self._points,
                },
            )
            cell: list[dict[str, Any] | None] = [None] * run.manifest.samples
            for record in records:
                sample = self._sample(run, record, marks) | {
                    "prompt": record["prompt"] if record["prompt"] != row["prompt"] else None,
                    "redo": commands.of(record),
                }
                cell[record["sample"]] = _without_blanks(sample) | self._input_pictures(run, inputs, record)
            row["cells"][number] = cell
            self._progress.update(len(cell))
        if inputs.has_lost_pictures:
            self.lost_inputs[run.manifest.data["path"]] = None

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
        return [
            row | {"groups": [group_value(json.loads(row["source"]), column) for column in filters]}
            for row in self._rows.values()
        ]

    def _sample(self, run: Run, record: Record, marks: Sequence[Marks]) -> dict[str, Any]:
        image = record["image"]
        size = record["width"], record["height"]
        found = [each.get((record["row"], record["sample"])) for each in marks]
        return {name: record[name] for name in _SHOWN} | {
            "seed": str(record["seed"]),  # JavaScript would round a large one.
            "cut": record["finish_reason"] == "length" or None,
            "image": image and self._pictures.add(image["bytes"], image_suffix(run), size),
            "scores": [mark and (mark.score if mark.error is None else mark.error) for mark in found],
        }

    def _input_pictures(self, run: Run, inputs: Inputs, record: Record) -> dict[str, list[Addresses]]:
        """Decoded once for all the samples and points that share them."""
        index, sample = record["row"], record["sample"]
        if not (refs := inputs.images(record)):
            return {}
        assert inputs.input
        key = json.dumps(run.manifest.data | {"limit": None}), index, sample % inputs.input.source.samples
        if key not in self._inputs:
            self._inputs[key] = self._pictures.add_inputs(refs)
        return {"inputs": self._inputs[key]}


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None and value != []}
