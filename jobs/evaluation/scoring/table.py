"""Scores as text for a terminal."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from jobs.evaluation.scoring.distances import Distance
from jobs.evaluation.scoring.intervals import Estimate
from jobs.evaluation.scoring.scores import Scores, Table
from jobs.evaluation.scoring.summary import COUNTS, Line
from jobs.evaluation.scoring.verdict import verdict

_WIDEST_LABEL = 60
_DECIMALS = range(3, 13)


def describe_scores(scores: Scores) -> Iterator[str]:
    for number, table in enumerate(scores.tables):
        yield from [""] * bool(number)
        yield from _describe_table(table, scores.mean_over)
    if scores.notes:
        yield ""
        yield from map(printable, scores.notes)


def _describe_table(table: Table, mean_over: str | None) -> Iterator[str]:
    metric = table.metric
    better = "Lower" if metric.lower_is_better else "Higher"
    heading = f"{metric.name}: {metric.description}. {better} is better."
    yield printable(heading + f" The groups of {mean_over} are averaged first." * bool(mean_over))
    yield from describe_lines([line for line in table.lines if isinstance(line, Line)])
    if distances := [line for line in table.lines if isinstance(line, Distance)]:
        yield ""
        yield from aligned(list(map(_distance_cells, distances)))
    if table.left_out:
        yield ""
        figures = "distances" if distances else "means"
        yield (
            f"* The {figures} leave out {table.left_out:,} samples that failed, are missing or have no score."
        )
    for cause, count in table.errors.most_common(8):
        yield f"  unscored: {count:,} x {printable(cause)}"
    if table.first_error:
        yield f"The first error: {printable(table.first_error)}"
    if table.is_tried_again:
        yield "The same command tries those samples again."


def describe_lines(lines: Sequence[Line]) -> Iterator[str]:
    """The table of all rows with its verdict, then one for each column."""
    for column, some in groupby(lines, lambda line: line.group and line.group[0]):
        yield ""
        yield from _table(table := list(some))
        if column is None and (sentences := list(verdict(table))):
            yield ""
            yield from map(printable, sentences)


def _table(lines: Sequence[Line]) -> Iterator[str]:
    decimals = decimals_for(lines)
    return aligned([_cells(line, decimals) for line in lines])


def aligned(rows: Sequence[dict[str, str]]) -> Iterator[str]:
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in names}
    for row in [{name: name for name in names}, *rows]:
        cells = (
            (str.rjust if name in ("prompts", "reference", "blank", *COUNTS) else str.ljust)(
                row[name], widths[name]
            )
            for name in names
        )
        yield "  ".join(cells).rstrip()


def decimals_for(lines: Sequence[Line]) -> int:
    """Enough that the largest mean has two digits, and no interval's ends look alike."""
    estimates = [line.estimate for line in lines] + [line.standing.gap for line in lines if line.standing]
    sizes = [high - low for _, low, high in estimates if low is not None and high is not None]
    sizes.append(max(abs(line.estimate.mean or 0) for line in lines) / 10)
    needed = -math.floor(math.log10(min(filter(None, sizes), default=1)))
    return min(max(needed, _DECIMALS[0]), _DECIMALS[-1])


def _cells(line: Line, decimals: int) -> dict[str, str]:
    labels = {f"by {line.group[0]}": line.group[1]} if line.group else {}
    labels |= line.point.varied or ({} if labels else {"run": line.point.label})
    estimate, standing, plain, signed = line.estimate, line.standing, f".{decimals}f", f"+.{decimals}f"
    gap = shared = ""
    if standing and standing.rank > 1:
        gap = f"{standing.gap.mean:{signed}} {_interval(standing.gap, signed)}"
    elif standing:
        gap = "tied for best" if standing.is_tied else "best"
    if standing and standing.shared < line.prompts:
        shared = f"{standing.mean:{plain}} on {standing.shared:,}"
    return {
        **{name: _shortened(printable(text)) for name, text in labels.items()},
        "mean": ("-" if estimate.mean is None else f"{estimate.mean:{plain}}") + "*" * bool(line.left_out),
        "95% interval": _interval(estimate, plain) or "-",
        "against the best": gap,
        "on shared prompts": shared,
        "prompts": f"{line.prompts:,}",
        **{name: f"{line.tally.counts[name]:,}" for name in COUNTS},
        "blank": f"{line.tally.blank:,}" if line.tally.blank else "",
    }


def _distance_cells(line: Distance) -> dict[str, str]:
    labels = line.point.varied or {"run": line.point.label}
    figures = {"Fréchet": line.frechet, "kernel": line.kernel}
    return {
        **{name: _shortened(printable(text)) for name, text in labels.items()},
        **{
            name: ("-" if each is None else f"{each:.5g}") + "*" * bool(line.left_out)
            for name, each in figures.items()
        },
        **{name: f"{line.counts[name]:,}" for name in COUNTS},
        "reference": f"{line.reference:,}",
    }


def _interval(estimate: Estimate, form: str) -> str:
    return "" if estimate.low is None else f"[{estimate.low:{form}}, {estimate.high:{form}}]"


def _shortened(label: str) -> str:
    """In the middle, since checkpoints' paths differ at the end."""
    half = _WIDEST_LABEL // 2
    return label if len(label) <= _WIDEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"


def printable(text: str) -> str:
    """A user's text may hold line breaks or a terminal's escape codes."""
    return text if text.isprintable() else repr(text)[1:-1]
