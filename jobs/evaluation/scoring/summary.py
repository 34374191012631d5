"""Scores summed up by point and by input column. Every wanted sample is counted somewhere."""

import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jobs.evaluation.inputs import Inputs, draws
from jobs.evaluation.matching import Matching
from jobs.evaluation.points import Point, as_text
from jobs.evaluation.records import every_row
from jobs.evaluation.scoring.intervals import Estimate, mean_score
from jobs.evaluation.scoring.ranking import Entrant, Standing, rank
from jobs.evaluation.scoring.stored import Marks
from jobs.reader.cells import cell
from jobs.store import Run
from jobs.store.ordering import natural_order
from jobs.store.schema import BLANK_IMAGE

COUNTS = ("scored", "failed", "missing", "unscored")
ABSENT, UNKNOWN = "(none)", "(not generated)"

Group = tuple[str, str] | None  # A column and its value, or None for all rows.


@dataclass(frozen=True)
class Tally:
    counts: Counter[str]  # Of samples, by COUNTS.
    blank: int  # Pictures of one colour. They are scored like any other.
    rows: np.ndarray  # Those with a score, in order.
    prompt_means: np.ndarray  # One for each of them.


@dataclass(frozen=True)
class Line:
    """One point's score over one group of rows."""

    point: Point
    group: Group
    tally: Tally
    estimate: Estimate
    standing: Standing | None  # None if it is not ranked.

    @property
    def is_best(self) -> bool:
        return self.standing is not None and self.standing.rank == 1

    @property
    def prompts(self) -> int:
        return len(self.tally.rows)

    @property
    def left_out(self) -> int:
        return self.tally.counts.total() - self.tally.counts["scored"]

    def as_json(self) -> dict[str, Any]:
        column, value = self.group or (None, None)
        standing = self.standing
        gap = standing.gap if standing else Estimate()
        return {
            "point": self.point.label,
            "column": column,
            "value": value,
            **self.estimate._asdict(),
            "prompts": self.prompts,
            **{name: self.tally.counts[name] for name in COUNTS},
            "blank": self.tally.blank,
            "best": self.is_best,
            "rank": standing and standing.rank,
            "shared_prompts": standing and standing.shared,
            "shared_mean": standing and standing.mean,
            **{f"gap_{name}": bound for name, bound in gap._asdict().items()},
            "told_apart": standing.is_told_apart if standing and not self.is_best else None,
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
    blank = np.zeros(run.manifest.rows, np.int32)
    for block, marks in zip(run.grid.blocks, pages, strict=True):
        span = run.grid.rows_of(block)
        place = slice(span.start, span.stop)
        counts[place], sums[place] = _count_block(run, block, marks)
        if draws(run):
            np.add.at(blank, _rows_of_blank_pictures(run, block), 1)

    scored = counts[:, COUNTS.index("scored")]
    means = np.divide(sums, scored, out=sums, where=scored > 0)

    def tally(rows: np.ndarray) -> Tally:
        totals = Counter(dict(zip(COUNTS, counts.take(rows, axis=0).sum(axis=0).tolist(), strict=True)))
        kept = rows[scored[rows] > 0] if totals["scored"] < totals.total() else rows
        return Tally(totals, int(blank[rows].sum()), kept, means[kept])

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


def _rows_of_blank_pictures(run: Run, block: int) -> list[int]:
    table = run.block_table(block, ["row", "warnings"])
    pairs = zip(table["row"].to_pylist(), table["warnings"].to_pylist(), strict=True)
    return [row for row, warnings in pairs if warnings and BLANK_IMAGE in warnings]


def compare(
    points: Sequence[Point],
    tallies: Sequence[Mapping[Group, Tally]],
    *,
    lower_is_better: bool,
    mean_over: str | None,
    matching: Matching,
) -> Iterator[Line]:
    """All rows first, then each column's values, with the points side by side in each.

    With `mean_over`, which must be among the tallies' columns, its groups are averaged first.
    """
    prompts = matching.prompts
    strata = [_strata(point.run, each, mean_over) for point, each in zip(points, tallies, strict=True)]

    def entrant(number: int, group: Group) -> Entrant:
        tally, labels = tallies[number][group], strata[number]
        rows = tally.rows
        return Entrant(prompts[number][rows], tally.prompt_means, None if labels is None else labels[rows])

    groups = {group for each in tallies for group in each if group}
    for group in (None, *sorted(groups, key=lambda group: (group[0], natural_order(group[1])))):
        entrants = {number: entrant(number, group) for number, each in enumerate(tallies) if group in each}
        standings = rank(list(entrants.values()), lower_is_better=lower_is_better)
        for (number, each), standing in zip(entrants.items(), standings, strict=True):
            estimate = mean_score(each.scores, each.strata)
            yield Line(points[number], group, tallies[number][group], estimate, standing)


def _strata(run: Run, tallies: Mapping[Group, Tally], column: str | None) -> np.ndarray | None:
    """For each row, a number that stands for its value in that column."""
    if column is None:
        return None
    strata = np.zeros(run.manifest.rows, np.int32)
    for number, (group, tally) in enumerate(tallies.items()):
        if group and group[0] == column:
            strata[tally.rows] = number
    return strata
