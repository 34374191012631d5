"""What each point of a tuning costs, and how far its pictures are from the plain job's."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jobs.evaluation.points import Point
from jobs.evaluation.scoring.intervals import Estimate, paired_gap
from jobs.evaluation.scoring.pictures import NO_MODEL
from jobs.evaluation.scoring.scorer import ScoreOptions
from jobs.evaluation.scoring.scores import Table, score_points
from jobs.evaluation.scoring.summary import Line
from jobs.evaluation.tuning.sweep import PLAIN, Change, PlainJobFailed, Sweep, label_of
from jobs.plan.plan import Plan
from jobs.store import Run, progress_of
from pipelines.contract import Key
from pipelines.scorers.psnr import PSNR
from prompt_utils.errors import SettingsError


class Score(NamedTuple):
    mean: float | None
    gap: Estimate  # Less the plain job's, prompt by prompt.


@dataclass(frozen=True)
class Trial:
    change: Change
    seconds: float  # Device-seconds to draw one image.
    lost: int = 0  # Samples that the plain job has, and that this point has not or that cannot be compared.
    psnr: Estimate = field(default_factory=Estimate)
    similarity: Estimate = field(default_factory=Estimate)
    scores: Mapping[str, Score] = field(default_factory=dict)  # The user's scorer's numbers, by name.


@dataclass(frozen=True)
class Scoring:
    encoder: str | None = NO_MODEL  # That of `similarity`. None is its default.
    scorer: str | None = None
    options: ScoreOptions = field(default_factory=ScoreOptions)  # The user's scorer's.


class Trials:
    """Draws and scores points. Whatever is stored is not done again."""

    def __init__(self, sweep: Sweep, scoring: Scoring) -> None:
        self._sweep, self._scoring = sweep, scoring
        self._plain = sweep.open_plain()
        self.runs: dict[Change, Run] = {}
        self.refusals: dict[Change, str] = {}
        self.notes: dict[str, None] = {}  # In order, and each once.
        run, platform = self._plain.run, f"platform={self._plain.task.platform}"
        self._likeness = ScoreOptions(model=scoring.encoder, against=str(run.directory), overrides=[platform])
        # With no picture to score yet, this finds a wrong name or model before anything is drawn.
        if scoring.encoder != NO_MODEL:
            score_points([Point(run, {})], "similarity", self._likeness)
        if scoring.scorer:
            score_points([Point(run, {})], scoring.scorer, scoring.options)

    @property
    def speedups(self) -> Mapping[str, Sequence[str]]:
        """What the engine that draws finds worth trying."""
        step = self._plain.steps[-1]
        return step.kind.speedups(step.task)

    @property
    def thinking_seconds(self) -> float:
        """For one image. All points draw from the same thoughts."""
        thoughts = self._plain.thoughts
        return statistics.fmean(_seconds(thoughts.run).values()) if thoughts else 0.0

    @property
    def devices(self) -> list[str]:
        records = (record for run in self.runs.values() for record in run.records(["device_name"]))
        return sorted({record["device_name"] for record in records} - {None})

    def measure(self, changes: Sequence[Change]) -> list[Trial]:
        """The first call must include PLAIN. A change that cannot run is left out, and is in `refusals`."""
        plans, refusals = self._sweep.draw(changes, self._plain)
        self.refusals |= refusals
        runs = self._with_pictures(plans)
        self.runs |= runs
        if len(devices := self.devices) > 1:
            raise SettingsError(
                f"Times from {' and '.join(devices)} cannot be compared. "
                f"To tune from the start, remove {self._sweep.root}."
            )
        if not runs:
            return []
        plain = self._plain.run
        points = [
            Point(run, {"settings": label_of(change)}) for change, run in ({PLAIN: plain} | runs).items()
        ]
        likeness = self._tables(points, "similarity", self._likeness)
        scorer = self._scoring.scorer
        scores = self._tables(points, scorer, self._scoring.options) if scorer else {}
        return [_trial(change, run, plain, likeness, scores) for change, run in runs.items()]

    def _with_pictures(self, plans: Mapping[Change, Plan]) -> dict[Change, Run]:
        runs = {}
        for change, plan in plans.items():
            progress = progress_of(plan.run)
            error = next((each["error"] for each in plan.run.records(["error"]) if each["error"]), None)
            if progress.done:
                runs[change] = plan.run
            elif change:
                self.refusals[change] = str(error)
            else:
                raise PlainJobFailed(f"The plain job drew no picture. The first error: {error}")
            if error and not change:
                self.notes[f"The plain job failed on {progress.failed:,} samples. The first: {error}"] = None
        return runs

    def _tables(self, points: Sequence[Point], scorer: str, options: ScoreOptions) -> dict[str, Table]:
        scores = score_points(points, scorer, options)
        self.notes |= dict.fromkeys(scores.notes)
        for table in scores.tables if scorer == self._scoring.scorer else ():
            if table.first_error:
                self.notes[f"Some samples have no {table.metric.name}: {table.first_error}"] = None
        return {table.metric.name: table for table in scores.tables}


def _trial(
    change: Change, run: Run, plain: Run, likeness: Mapping[str, Table], scores: Mapping[str, Table]
) -> Trial:
    ours, theirs = _seconds(run), _seconds(plain)
    psnr = _line(likeness[f"similarity.{PSNR}"], run)
    trial = Trial(
        change,
        statistics.fmean([ours[key] for key in ours.keys() & theirs] or ours.values()),
        len(theirs) - psnr.tally.counts["scored"],
        psnr.estimate,
        scores={name: _score(_line(table, run), _line(table, plain)) for name, table in scores.items()},
    )
    cosine = likeness.get("similarity")
    return replace(trial, similarity=_line(cosine, run).estimate) if cosine else trial


def _seconds(run: Run) -> dict[Key, float]:
    records = run.records(["row", "sample", "error", "device_seconds"])
    return {(each["row"], each["sample"]): each["device_seconds"] for each in records if not each["error"]}


def _line(table: Table, run: Run) -> Line:
    lines = (line for line in table.lines if isinstance(line, Line) and line.group is None)
    return next(line for line in lines if line.point.run.directory == run.directory)


def _score(line: Line, plain: Line) -> Score:
    _, ours, theirs = np.intersect1d(line.tally.rows, plain.tally.rows, return_indices=True)
    gap = paired_gap(line.tally.prompt_means[ours], plain.tally.prompt_means[theirs])
    return Score(line.estimate.mean, gap)
