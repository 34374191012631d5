"""Scores summed up by point and by input column. Every wanted sample is counted somewhere."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from jobs.evaluation.inputs import Inputs
from jobs.evaluation.points import Point, as_text, natural_order
from jobs.evaluation.records import every_row
from jobs.evaluation.scoring.intervals import Estimate, mean_score, student
from jobs.evaluation.scoring.sheet import Mark
from jobs.reader.cells import cell
from jobs.store import Run
from pipelines.contract import Key

COUNTS = ("scored", "failed", "missing", "unscored")
ABSENT, UNKNOWN = "(none)", "(not generated)"

Group = tuple[str, str] | None  # A column and its value, or None for all rows.


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)  # Of samples, by COUNTS.
    prompt_means: dict[int, float] = field(default_factory=dict)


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
        return mean_score(list(self.tally.prompt_means.values()))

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


def tally_run(run: Run, marks: Mapping[Key, Mark], columns: Sequence[str]) -> dict[Group, Tally]:
    tallies: dict[Group, Tally] = defaultdict(Tally)
    inputs = Inputs(run)
    for index, records in every_row(run, ["row", "sample", "error", *["source"] * bool(columns)]):
        good = [marks.get((index, record["sample"])) for record in records if record["error"] is None]
        scores = [mark.score for mark in good if mark and mark.score is not None]
        counts = {
            "scored": len(scores),
            "failed": len(records) - len(good),
            "missing": run.manifest.samples - len(records),
            "unscored": len(good) - len(scores),
        }
        source = None
        if columns and records:
            source = json.loads(records[0]["source"])
        elif columns and (row := inputs.row(index)):
            source = json.loads(row.source)
        for group in (None, *((column, group_value(source, column)) for column in columns)):
            tallies[group].counts.update(counts)
            if scores:
                tallies[group].prompt_means[index] = fmean(scores)
    return dict(tallies)


def compare(
    points: Sequence[Point], tallies: Sequence[Mapping[Group, Tally]], *, lower_is_better: bool
) -> Iterator[Line]:
    """All rows first, then each column's values, with the points side by side in each."""
    groups = {group for each in tallies for group in each if group}
    for group in (None, *sorted(groups, key=lambda group: (group[0], natural_order(group[1])))):
        members = [(point, each[group]) for point, each in zip(points, tallies, strict=True) if group in each]
        means = {n: fmean(t.prompt_means.values()) for n, (_, t) in enumerate(members) if t.prompt_means}
        best = (min if lower_is_better else max)(means, key=means.__getitem__) if len(means) > 1 else None
        for number, (point, tally) in enumerate(members):
            is_best = best is not None and means.get(number) == means[best]
            gap = Estimate() if best is None or is_best else _paired_gap(point, tally, *members[best])
            yield Line(point, group, tally, is_best, gap)


def _paired_gap(point: Point, tally: Tally, best_point: Point, best: Tally) -> Estimate:
    """Pairing cancels how hard each prompt is, so it tells apart points whose own intervals overlap."""
    if len({each.run.manifest.settings["data.contents"] for each in (point, best_point)}) > 1:
        return Estimate()
    ours, theirs = tally.prompt_means, best.prompt_means
    return student([mean - theirs[row] for row, mean in ours.items() if row in theirs])
