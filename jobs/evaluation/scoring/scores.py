"""Scoring a run or a sweep, from the scorer's name to the table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from jobs.evaluation.points import Point
from jobs.evaluation.scoring.columns import require_column
from jobs.evaluation.scoring.function import ScoreFunction, function_scorers
from jobs.evaluation.scoring.judge import vqa_scorers
from jobs.evaluation.scoring.scorer import Metric, Scorer
from jobs.evaluation.scoring.stored import Marks, fill_sheet, read_marks
from jobs.evaluation.scoring.summary import Line, compare, group_rows, tally_run
from jobs.evaluation.scoring.text import TEXT_MEASURES, text_scorer
from jobs.store import Run
from jobs.store.schema import cause_of
from prompt_utils.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    reference: str | None = None
    by: Sequence[str] = ()
    name: str | None = None
    lower_is_better: bool = False
    again: bool = False
    overrides: Sequence[str] = ()  # Of the judge's job.
    config_dirs: Sequence[Path] = ()


@dataclass(frozen=True)
class Scores:
    metric: Metric
    lines: list[Line]
    errors: Counter[str]  # The scorer's, by cause.
    first_error: str | None
    waiting: list[Point]  # Unfinished runs that the scorer cannot read yet.

    @property
    def left_out(self) -> int:
        return sum(line.left_out for line in self.lines if line.group is None)


def score_points(points: Sequence[Point], scorer: str | ScoreFunction, options: ScoreOptions) -> Scores:
    runs, by = [point.run for point in points], list(dict.fromkeys(options.by))
    for column in by:
        require_column(runs, "--by", column)
    scorers = [each and _as_asked(each, options) for each in _choose(scorer, runs, options)]
    metric, *others = {each.metric.identity: each.metric for each in scorers if each}.values()
    if others:
        raise SettingsError("These points were judged with different settings. Add --again to judge anew.")

    tallies, errors, first_error = [], Counter[str](), None

    def noting_errors(point: Point, pages: Iterable[Marks]) -> Iterator[Marks]:
        nonlocal first_error
        for marks in pages:
            for (row, sample), mark in marks.items():
                if mark.error is not None:
                    errors[cause_of(mark.error)] += 1
                    first_error = first_error or f"{mark.error} ({point.label}, row {row}, sample {sample})"
            yield marks

    total = sum(
        run.manifest.rows * run.manifest.samples for run, each in zip(runs, scorers, strict=True) if each
    )
    with tqdm(total=total, desc=metric.name, unit=" samples", leave=False, disable=None, delay=1) as bar:
        for point, run, each in zip(points, runs, scorers, strict=True):
            pages = (
                fill_sheet(run, each, bar.update, again=options.again)
                if each
                else read_marks(run, metric.identity)
            )
            tallies.append(tally_run(run, noting_errors(point, pages), group_rows(run, by)))
    lines = list(compare(points, tallies, lower_is_better=metric.lower_is_better))
    waiting = [point for point, each in zip(points, scorers, strict=True) if each is None]
    return Scores(metric, lines, errors, first_error, waiting)


def _choose(scorer: str | ScoreFunction, runs: list[Run], options: ScoreOptions) -> Sequence[Scorer | None]:
    is_text = isinstance(scorer, str) and scorer in TEXT_MEASURES
    if isinstance(scorer, str) and not (is_text or scorer == "vqa" or {".", ":"} & set(scorer)):
        raise SettingsError(
            f"{scorer} is not a scorer. Choose from: vqa, {', '.join(TEXT_MEASURES)}, "
            "or the dotted name of your own function, such as my_scorers.sharpness."
        )
    if options.reference is not None and not is_text:
        raise SettingsError(f"--reference applies only to {' and '.join(TEXT_MEASURES)}.")
    if scorer == "vqa":
        return vqa_scorers(runs, options.overrides, options.config_dirs, again=options.again)
    if options.overrides or options.config_dirs:
        raise SettingsError("key=value settings and --config-dir apply only to the judge of vqa.")
    if is_text:
        return [text_scorer(str(scorer), run, options.reference) for run in runs]
    return function_scorers(scorer, runs)


def _as_asked(scorer: Scorer, options: ScoreOptions) -> Scorer:
    metric = scorer.metric
    lower_is_better = metric.lower_is_better or options.lower_is_better
    metric = replace(metric, name=options.name or metric.name, lower_is_better=lower_is_better)
    return replace(scorer, metric=metric)
