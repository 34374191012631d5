"""Each metric's tables and verdicts, as `jobs.score` works them out."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from jobs.evaluation.matching import Matching
from jobs.evaluation.points import Point
from jobs.evaluation.scoring.scorer import Metric
from jobs.evaluation.scoring.stored import read_marks
from jobs.evaluation.scoring.summary import Group, Line, compare, group_rows, tally_run
from jobs.evaluation.scoring.table import decimals_for
from jobs.evaluation.scoring.verdict import verdict

_SIGNS = dict.fromkeys(("mean", "low", "high", "shared_mean"), "") | dict.fromkeys(
    ("gap_mean", "gap_low", "gap_high"), "+"
)


def describe_metrics(
    points: Sequence[Point], metrics: Sequence[Metric], columns: Sequence[str], matching: Matching
) -> Iterator[dict[str, Any]]:
    """There is a table of all rows, and one for each value of each of these input columns."""
    groups_of = cache(lambda by: _groups(points, by))
    numbers = {point.label: number for number, point in enumerate(points)}
    for metric, name in zip(metrics, _distinct_names(metrics), strict=True):
        lower, mean_over = metric.lower_is_better, metric.mean_over
        by = tuple(dict.fromkeys([*columns, mean_over] if mean_over else columns))
        tallies = [
            tally_run(point.run, read_marks(point.run, metric.identity), groups)
            for point, groups in zip(points, groups_of(by), strict=True)
        ]
        lines = compare(points, tallies, lower_is_better=lower, mean_over=mean_over, matching=matching)
        yield {
            "name": name,
            "description": metric.description,
            "lower_is_better": lower,
            "mean_over": mean_over,
            "tables": [
                _table(group, list(some), numbers)
                for group, some in groupby(lines, lambda line: line.group)
                if group is None or group[0] in columns
            ],
        }


def _groups(points: Sequence[Point], columns: Sequence[str]) -> list[dict[Group, Sequence[int]]]:
    """Every point has every group, if only with no rows, so that no table leaves a point out."""
    own = [group_rows(point.run, columns) for point in points]
    empty = {group: array("q") for each in own for group in each}
    return [{**empty, **each} for each in own]


def _table(group: Group, lines: Sequence[Line], numbers: dict[str, int]) -> dict[str, Any]:
    decimals = decimals_for(lines)

    def describe(line: Line) -> dict[str, Any]:
        fields, cohort = line.as_json(), line.standing and line.standing.cohort
        # JavaScript rounds a half otherwise than the terminal's table does.
        written = {
            name: format(fields[name], f"{sign}.{decimals}f")
            for name, sign in _SIGNS.items()
            if fields[name] is not None
        }
        return fields | {"point": numbers[line.point.label], "cohort": cohort, "written": written}

    column, value = group or (None, None)
    return {
        "column": column,
        "value": value,
        "verdict": list(verdict(lines)),
        "lines": list(map(describe, lines)),
    }


def _distinct_names(metrics: Sequence[Metric]) -> list[str]:
    """Runs scored under one name but by different judges, columns, code or means are never mixed."""
    names = [metric.name for metric in metrics]
    details = (
        [f"over {metric.mean_over or 'prompts'}" for metric in metrics],
        [metric.identity[:6] for metric in metrics],
    )
    for each in details:
        pairs = list(zip(names, each, strict=True))
        variety = Counter(name for name, _ in set(pairs))
        names = [f"{name} ({detail})" if variety[name] > 1 else name for name, detail in pairs]
    return names
