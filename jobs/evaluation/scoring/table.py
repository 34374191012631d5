"""Scores as text for a terminal."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from jobs.evaluation.scoring.intervals import Estimate
from jobs.evaluation.scoring.scores import Scores
from jobs.evaluation.scoring.summary import COUNTS, Line

_WIDEST_LABEL = 60


def describe_scores(scores: Scores) -> Iterator[str]:
    metric = scores.metric
    yield f"{metric.name}: {metric.description}. {'Lower' if metric.lower_is_better else 'Higher'} is better."
    for _, lines in groupby(scores.lines, lambda line: line.group and line.group[0]):
        yield ""
        yield from _table(list(lines))
    if scores.left_out:
        yield ""
        yield f"* The means leave out {scores.left_out:,} samples that failed, are missing or have no score."
    for cause, count in scores.errors.most_common(8):
        yield f"  unscored: {count:,} x {_printable(cause)}"
    if scores.first_error:
        yield f"The first error: {_printable(scores.first_error)}"
        yield "The same command tries those samples again."
    for point in scores.waiting:
        yield f"{_printable(point.label)} is unfinished, and {metric.name} reads only finished runs."


def _table(lines: Sequence[Line]) -> Iterator[str]:
    rows = [_cells(line) for line in lines]
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in names}
    for row in [{name: name for name in names}, *rows]:
        cells = (
            (str.rjust if name in ("prompts", *COUNTS) else str.ljust)(row[name], widths[name])
            for name in names
        )
        yield "  ".join(cells).rstrip()


def _cells(line: Line) -> dict[str, str]:
    labels = {f"by {line.group[0]}": line.group[1]} if line.group else {}
    labels |= line.point.varied or ({} if labels else {"run": line.point.label})
    estimate = line.estimate
    gap = "" if line.gap.mean is None else f"{line.gap.mean:+.3f} {_interval(line.gap, '+')}"
    return {
        **{name: _printable(text)[:_WIDEST_LABEL] for name, text in labels.items()},
        "mean": ("-" if estimate.mean is None else f"{estimate.mean:.3f}") + "*" * bool(line.left_out),
        "95% interval": _interval(estimate, "") or "-",
        "against the best": "best" if line.is_best else gap,
        "prompts": f"{len(line.tally.prompt_means):,}",
        **{name: f"{line.tally.counts[name]:,}" for name in COUNTS},
    }


def _interval(estimate: Estimate, sign: str) -> str:
    return "" if estimate.low is None else f"[{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def _printable(text: str) -> str:
    """A user's text may hold line breaks or a terminal's escape codes."""
    return text if text.isprintable() else repr(text)[1:-1]
