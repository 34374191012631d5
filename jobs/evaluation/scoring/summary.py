"""Scores summed up by point and by input column. Every wanted sample is counted somewhere."""

import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

import numpy as np

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.points import Point, as_text, natural_order
from jobs.evaluation.records import every_row
from jobs.evaluation.scoring.intervals import Estimate, mean_score, student
from jobs.evaluation.scoring.stored import Marks
from jobs.reader.cells import cell
from jobs.store import Run

COUNTS = ("scored", "failed", "missing", "unscored")
ABSENT, UNKNOWN = "(none)", "(not generated)"

Group = tuple[str, str] | None  # A column and its value, or None for all rows.


@dataclass(frozen=True)
class Tally:
    counts: Counter[str]  # Of samples, by COUNTS.
    rows: np.ndarray  # Those with a score, in order.
    prompt_means: Sequence[float]  # One for each of them.


@dataclass(frozen=True)
class Line:
    """One point's score over one group of rows."""

    point: Point
    group: Group
    tally: Tally
    is_best: bool
    gap: Estimate  # To the best point, prompt by prompt.

    @property
    def estimate(self) -> Estimate:
        return mean_score(self.tally.prompt_means)

    @property
    def left_out(self) -> int:
        return self.tally.counts.total() - self.tally.counts["scored"]

    def as_json(self) -> dict[str, Any]:
        column, value = self.group or (None, None)
        return {
            "point": self.point.label,
            "column": column,
            "value": value,
            **self.estimate._asdict(),
            "prompts": len(self.tally.prompt_means),
            **{name: self.tally.counts[name] for name in COUNTS},
            "best": self.is_best,
            **{f"gap_{name}": bound for name, bound in self.gap._asdict().items()},
        }


def group_value(source: Mapping[str, Any] | None, column: str) -> str:
    if source is None:
        return UNKNOWN
    value = cell(source, column)
    return ABSENT if value is None else as_text(value)


def group_rows(run: Run, columns: Sequence[str]) -> Mapping[Group, Sequence[int]]:
    """The rows that have each value of these input columns."""
    groups: dict[Group, array[int]] = defaultdict(lambda: array("q"))
    inputs = Inputs(run)
    for index, records in every_row(run, ["row", "source"]) if columns else ():
        text = records[0]["source"] if records else (row := inputs.row(index)) and row.source
        source = json.loads(text) if text else None
        for column in columns:
            groups[column, group_value(source, column)].append(index)
    return groups


def tally_run(run: Run, pages: Iterable[Marks], groups: Mapping[Group, Sequence[int]]) -> dict[Group, Tally]:
    """`pages` has each block's marks. Only a few numbers for each row outlive its page."""
    counts, sums = np.empty((run.manifest.rows, len(COUNTS)), np.int32), np.empty(run.manifest.rows)
    for block, marks in zip(run.grid.blocks, pages, strict=True):
        span = run.grid.rows_of(block)
        place = slice(span.start, span.stop)
        counts[place], sums[place] = _count_block(run, block, marks)

    scored = counts[:, COUNTS.index("scored")]
    means = np.divide(sums, scored, out=sums, where=scored > 0)

    def tally(rows: np.ndarray) -> Tally:
        totals = Counter(dict(zip(COUNTS, counts.take(rows, axis=0).sum(axis=0).tolist(), strict=True)))
        rows = rows[scored[rows] > 0] if totals["scored"] < totals.total() else rows
        return Tally(totals, rows, _floats(means[rows]))

    whole: dict[Group, Tally] = {None: tally(np.arange(len(means)))}
    return whole | {group: tally(np.asarray(rows)) for group, rows in groups.items()}


def _count_block(run: Run, block: int, marks: Marks) -> tuple[np.ndarray, list[float]]:
    """Each row's COUNTS, and the sum of its scores."""
    span, samples = run.grid.rows_of(block), run.manifest.samples
    scores: list[list[float]] = [[] for _ in span]
    for (row, _), mark in marks.items():
        if mark.score is not None:
            scores[row - span.start].append(mark.score)
    scored = np.fromiter(map(len, scores), int)
    stored, failed = np.full_like(scored, samples), np.zeros_like(scored)
    if len(marks) < len(span) * samples:  # Only good samples have marks, so a full page says it all.
        table = run.block_table(block, ["row", "error"])
        offsets = np.array(table["row"].to_pylist(), int) - span.start
        have_failed = np.array(table["error"].is_valid().to_pylist(), bool)
        stored, failed = (np.bincount(each, minlength=len(span)) for each in (offsets, offsets[have_failed]))
    counts = np.column_stack([scored, failed, samples - stored, stored - failed - scored])
    return counts, list(map(math.fsum, scores))


def _floats(values: np.ndarray) -> Sequence[float]:
    """A view that gives Python's floats, in a quarter of a list's memory."""
    return cast(Sequence[float], values.data)


def compare(
    points: Sequence[Point], tallies: Sequence[Mapping[Group, Tally]], *, lower_is_better: bool
) -> Iterator[Line]:
    """All rows first, then each column's values, with the points side by side in each."""
    groups = {group for each in tallies for group in each if group}
    for group in (None, *sorted(groups, key=lambda group: (group[0], natural_order(group[1])))):
        members = [(point, each[group]) for point, each in zip(points, tallies, strict=True) if group in each]
        means = {n: fmean(t.prompt_means) for n, (_, t) in enumerate(members) if t.prompt_means}
        best = (min if lower_is_better else max)(means, key=means.__getitem__) if len(means) > 1 else None
        for number, (point, tally) in enumerate(members):
            is_best = best is not None and means.get(number) == means[best]
            gap = Estimate() if best is None or is_best else _paired_gap(point, tally, *members[best])
            yield Line(point, group, tally, is_best, gap)


def _paired_gap(point: Point, tally: Tally, best_point: Point, best: Tally) -> Estimate:
    """Pairing cancels how hard each prompt is, so it tells apart points whose own intervals overlap."""
    if not point.has_rows_of(best_point):
        return Estimate()
    _, ours, theirs = np.intersect1d(tally.rows, best.rows, assume_unique=True, return_indices=True)
    return student(_floats(np.take(tally.prompt_means, ours) - np.take(best.prompt_means, theirs)))
