"""Scoring runs and sweeps, from the scorer's name to the table."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from jobs.evaluation.matching import Matching, match_rows
from jobs.evaluation.points import Point
from jobs.evaluation.scoring.columns import require_column
from jobs.evaluation.scoring.distances import Distance, measure, open_reference, reference_asker
from jobs.evaluation.scoring.function import function_scorer
from jobs.evaluation.scoring.imported import import_scorer
from jobs.evaluation.scoring.judge import judge_scorer, vqa_scorer
from jobs.evaluation.scoring.launching import Launcher, launcher_for
from jobs.evaluation.scoring.opening import PinnedScorer, pin
from jobs.evaluation.scoring.pictures import clip_scorer, features_scorer, similarity_scorer
from jobs.evaluation.scoring.samples import RunSamples
from jobs.evaluation.scoring.scorer import Metric, ScoreOptions, Scorer
from jobs.evaluation.scoring.settings import CHATTING, ENCODING, LAUNCHING, WORDING, require_only
from jobs.evaluation.scoring.stored import NONE_GIVEN, Label, Marks, ScoreRun, read_marks
from jobs.evaluation.scoring.summary import Line, compare, group_rows, tally_run
from jobs.evaluation.scoring.text import text_scorer
from jobs.reader.settings import READING
from jobs.store import Run, progress_of
from jobs.store.schema import cause_of
from jobs.workers.scoring import ScoringPlan
from pipelines.scorers.function import ScoreFunction
from prompt_utils.errors import SettingsError


class _Kind(NamedTuple):
    make: Callable[[Sequence[Run], ScoreOptions], Scorer]
    options: Sequence[str]  # Of those that only some scorers take.
    settings: Sequence[str]


SCORERS = {
    "clip": _Kind(clip_scorer, ("model", "prompt"), (*ENCODING, *WORDING, "ar.options.logits")),
    "fd": _Kind(features_scorer, ("model", "against"), ENCODING),
    "similarity": _Kind(similarity_scorer, ("model", "against"), ENCODING),
    "vqa": _Kind(vqa_scorer, ("model", "prompt"), CHATTING),
    "judge": _Kind(judge_scorer, ("model", "prompt", "questions"), CHATTING),
    "exact": _Kind(partial(text_scorer, "exact"), ("reference",), LAUNCHING),
    "cer": _Kind(partial(text_scorer, "cer"), ("reference",), LAUNCHING),
}
_TABLE_SETTINGS = [f"data.{name}" for name in (*READING, "encoding", "split")]


@dataclass
class Table:
    """One number's lines, and why samples have none."""

    metric: Metric
    lines: Sequence[Line] | Sequence[Distance] = ()
    errors: Counter[str] = field(default_factory=Counter)  # The scorer's, by cause.
    first_error: str | None = None
    is_tried_again: bool = False  # Whether the same command would ask the scorer about any of them.

    @property
    def left_out(self) -> int:
        return sum(line.left_out for line in self.lines if isinstance(line, Distance) or line.group is None)

    def note_error(self, error: str, where: str) -> None:
        self.errors[cause_of(error)] += 1
        self.first_error = self.first_error or f"{error} ({where})"
        self.is_tried_again |= not error.endswith(NONE_GIVEN)


@dataclass(frozen=True)
class Scores:
    name: str
    versions: dict[str, str]  # The model, its revision and the libraries, as far as it has any.
    tables: list[Table]
    mean_over: str | None
    notes: list[str]

    @property
    def is_complete(self) -> bool:
        return not any(table.left_out or table.errors for table in self.tables)

    def records(self) -> Iterator[tuple[Point, dict[str, Any]]]:
        """Every line of every table, with its point."""
        for table in self.tables:
            yield from ((line.point, {"metric": table.metric.name} | line.as_json()) for line in table.lines)


def score_points(points: Sequence[Point], name: str | ScoreFunction | None, options: ScoreOptions) -> Scores:
    """`name` is None with `options.results`. Raises LeftToOthers if a cluster's tasks are to finish."""
    runs = [point.run for point in points]
    for option, column in [*(("--by", each) for each in options.by), ("--mean-over", options.mean_over)]:
        if column is not None:
            require_column(runs, option, column)
    _require_own_options(name, options)
    with launcher_for(options) as launcher:
        scorer = _choose(name, points, launcher.options)
        pinned = pin(scorer, launcher.options, runs)
        if name == "fd":
            return _distances(points, pinned, launcher)
        label = _label(pinned)
        plans = _fill(runs, pinned, label, launcher)

    mean_over = label.metric.mean_over
    by = list(dict.fromkeys(filter(None, [mean_over, *options.by])))
    matching = match_rows(runs)
    tables = [_table(points, metric, by, matching) for metric in label.metrics(runs)]
    notes = [*scorer.notes, matching.note, *_warnings(plans)]
    if scorer.imported and (redrawn := sum(map(_count_redrawn, plans))):
        advice = "Add --again if the file judged the new ones."
        notes.append(f"{redrawn:,} samples were drawn again after their import. {advice}")
    return Scores(label.metric.name, pinned.versions, tables, mean_over, list(filter(None, notes)))


def _require_own_options(name: str | ScoreFunction | None, options: ScoreOptions) -> None:
    if (name is None) == (not options.results):
        raise SettingsError("Name either a scorer with --scorer, or a file of scores with --from.")
    kind = SCORERS.get(name) if isinstance(name, str) else None
    if isinstance(name, str) and not (kind or {".", ":"} & set(name)):
        raise SettingsError(
            f"{name} is not a scorer. Choose from: {', '.join(SCORERS)}, "
            "or the dotted name of your own function, such as my_scorers.sharpness."
        )
    for option in dict.fromkeys(option for each in SCORERS.values() for option in each.options):
        if getattr(options, option) is not None and not (kind and option in kind.options):
            takers = ", ".join(each for each in SCORERS if option in SCORERS[each].options)
            raise SettingsError(f"--{option} applies only to {takers}.")
    if name == "fd" and (options.by or options.mean_over):
        raise SettingsError("fd has one figure for each point, so --by and --mean-over do not apply.")
    if kind:
        require_only(str(name), kind.settings, options)
    elif name is None:
        require_only("--from", _TABLE_SETTINGS, options)
    else:
        require_only("a function", LAUNCHING, options)


def _choose(name: str | ScoreFunction | None, points: Sequence[Point], options: ScoreOptions) -> Scorer:
    if name is None:
        return import_scorer(points, options)
    if isinstance(name, str) and name in SCORERS:
        return SCORERS[name].make([point.run for point in points], options)
    return function_scorer(name)


def _label(pinned: PinnedScorer) -> Label:
    scorer, options, versions = pinned.scorer, pinned.options, dict(pinned.versions)
    description = scorer.description
    if model := versions.pop("model", None):
        description += f", from {model}"
        if (revision := versions.pop("revision", model)) != model:
            description += f" at {revision[:12] if revision.isalnum() else revision}"
        description += "".join(f" on {library} {release}" for library, release in versions.items())
    lower_is_better = scorer.lower_is_better or options.lower_is_better
    name, mean_over = options.name or scorer.name, options.mean_over or scorer.mean_over
    metric = Metric(
        name, description, pinned.identity, lower_is_better, scorer.files, scorer.reference, mean_over
    )
    return Label(metric, scorer.numbers, scorer.most_numbers, scorer.is_reusable)


def _open(runs: Iterable[Run], pinned: PinnedScorer) -> Iterator[ScoringPlan]:
    scorer = pinned.scorer
    for run in runs:
        contents = scorer.imported[run.directory] if scorer.imported else ""
        yield pinned.open(run.scores / pinned.identity, RunSamples(run), partial(scorer.asker, run), contents)


def _fill(runs: Sequence[Run], pinned: PinnedScorer, label: Label, launcher: Launcher) -> list[ScoringPlan]:
    """A name that is taken passes to the new scores only once there are some."""
    scorer, root = pinned.scorer, runs[0].directory
    runs = [run for run in runs if scorer.imported is None or run.directory in scorer.imported]
    plans = list(_open(runs, pinned))
    earlier = [Label.find(run, Label.key(label.metric.name)) for run in runs]
    for run, taken in zip(runs, earlier, strict=True):
        if taken is None:
            label.save(run)
    try:
        launcher.fill(scorer, plans, root)
    finally:
        for run, plan, taken in zip(runs, plans, earlier, strict=True):
            if taken and taken != label and progress_of(plan.run, audit=False).done:
                label.save(run)
                if not taken.is_reusable:
                    run.scores.delete_tree(taken.metric.identity)
    return plans


def _table(points: Sequence[Point], metric: Metric, by: Sequence[str], matching: Matching) -> Table:
    table = Table(metric)

    def pages(point: Point) -> Iterator[Marks]:
        for marks in read_marks(point.run, metric.identity):
            for (row, sample), mark in marks.items():
                if mark.error is not None:
                    table.note_error(mark.error, f"{point.label}, row {row}, sample {sample}")
            yield marks

    tallies = [tally_run(point.run, pages(point), group_rows(point.run, by)) for point in points]
    lower, mean_over = metric.lower_is_better, metric.mean_over
    table.lines = list(
        compare(points, tallies, lower_is_better=lower, mean_over=mean_over, matching=matching)
    )
    return table


def _distances(points: Sequence[Point], pinned: PinnedScorer, launcher: Launcher) -> Scores:
    runs, against = [point.run for point in points], pinned.options.against
    pictures, stamp = open_reference(against)
    # One of the points keeps the reference's embeddings for all.
    places = [run.scores / f"{pinned.identity}-{stamp}" for run in runs]
    reference = pinned.open(next(filter(Run.find, places), places[0]), pictures, reference_asker)
    plans = [reference, *_open(runs, pinned)]
    launcher.fill(pinned.scorer, plans, runs[0].directory)

    theirs, *ours = embeddings = [ScoreRun(plan.run, plan.input) for plan in plans]
    table = Table(metric := _label(pinned).metric)
    for scores, name in zip(embeddings, ["--against", *(point.label for point in points)], strict=True):
        for record in scores.run.records(["row", "error"]):
            if record["error"] is not None:
                table.note_error(record["error"], f"{name}, row {record['row']}")
    table.lines = lines = list(measure(points, ours, theirs))
    notes = []
    if len({line.counts["scored"] for line in lines}) > 1:
        notes.append("The Fréchet distance falls as samples are added, so compare only equal counts.")
    return Scores(metric.name, pinned.versions, [table], None, notes)


def _warnings(plans: Sequence[ScoringPlan]) -> list[str]:
    causes = sum((progress_of(plan.run, audit=False).warnings for plan in plans), Counter[str]())
    return [f"warning: {count:,} x {cause}" for cause, count in causes.most_common(8)]


def _count_redrawn(plan: ScoringPlan) -> int:
    scores = ScoreRun(plan.run, plan.input)
    return sum(len(scores.records(each, ())) - len(scores.valid_records(each, ())) for each in plan.run.grid)
