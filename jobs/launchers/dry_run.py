"""`dry_run=true`: what a job would read and ask, with no weights loaded and nothing written."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jobs.launchers.notices import notices
from jobs.launchers.repeated_ids import describe_repeats
from jobs.plan.job import check_engines
from jobs.plan.resume import Verdict
from jobs.plan.reuse import find_reusable
from jobs.reader.hashing import pictures_of
from jobs.reader.rows import Row
from jobs.store.schema import cause_of
from jobs.workers.requests import build_request, earlier_thought, load_pictures, seed_for
from pipelines.engines import is_installed
from pipelines.engines.pins import unreachable_models
from pipelines.topology import steps_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.redaction import redact_urls


@dataclass
class Survey:
    first_good: Row | None = None
    problems: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    repeats: str | None = None

    def noting(self, rows: Iterable[Row]) -> Iterator[str]:
        """Yield each row's id."""
        for row in rows:
            if problem := row.error or _image_problem(row):
                self.note(problem, row)
            elif self.first_good is None:
                self.first_good = row
            yield row.id

    def note(self, problem: str, row: Row) -> None:
        self.problems[cause_of(problem)] += 1
        self.examples.setdefault(cause_of(problem), f"{row.place}: {problem.partition(':')[2].strip()}")


def _image_problem(row: Row) -> str | None:
    return next(filter(None, (ref.problem() for ref in pictures_of(row, 0))), None)


def _survey(verdict: Verdict) -> Survey:
    """One pass finds the rows' problems and compares their ids."""
    survey, read = Survey(), verdict.input.read
    ids = survey.noting(read(range(verdict.rows)))
    if verdict.draft.indexer.has_ids:
        survey.repeats = describe_repeats(ids, lambda index: next(read(range(index, index + 1))).id)
    else:
        deque(ids, maxlen=0)
    return survey


def preview(verdicts: Sequence[Verdict]) -> Iterator[str]:
    yield from notices(verdicts)
    surveys: dict[tuple[int, int], Survey] = {}
    for verdict in verdicts:
        reading = (id(verdict.draft.indexer), verdict.rows)
        if reading not in surveys:
            surveys[reading] = _survey(verdict)
            yield from _describe_input(verdict, surveys[reading])
        yield from _describe_job(verdict, is_point=len(verdicts) > 1)
    if row := next(iter(surveys.values())).first_good:
        yield from _describe_request(verdicts[0], row)


def _describe_input(verdict: Verdict, survey: Survey) -> Iterator[str]:
    yield f"Input: {verdict.draft.job.data.path or 'prompt='}"
    total = verdict.input.layout.rows
    yield f"  rows: {total:,}" + f", limited to {verdict.rows:,}" * (verdict.rows < total)
    yield from (f"  {role}: {column}" for role, column in verdict.input.source.columns.items())
    for cause, count in survey.problems.most_common():
        yield f"  {count:,} x {cause}, first at {survey.examples[cause]}"
    if survey.repeats:
        yield f"  {survey.repeats}"


def _describe_job(verdict: Verdict, *, is_point: bool) -> Iterator[str]:
    draft, task = verdict.draft, verdict.task
    unreachable_models(task)  # It refuses a model that is known not to exist.
    yield f"Run: {draft.directory}"
    samples = verdict.rows * draft.samples
    yield f"  {samples:,} samples of {task.preset.modality}, bot_task={task.preset.bot_task}"
    yield f"  topology: {task.topology}, on platform {task.platform}"
    for name, stage in task.stages.items():
        missing = "" if is_installed(str(stage.engine)) else " (not installed here)"
        yield f"  {name}: {redact_urls(stage.model or 'no model')} on {stage.engine}{missing}"
    for name, source in task.dit.added_models.items() if task.dit else ():
        yield f"  dit.{name}: {source}"
    if reused := find_reusable(draft, required=not is_point):
        yield f"  reuses: {reused.directory}"
    try:
        check_engines(task)
    except SettingsError as error:
        yield f"  The real run would be refused: {error}"


def _describe_request(verdict: Verdict, row: Row) -> Iterator[str]:
    steps = steps_of(verdict.task)
    seed = seed_for(verdict.draft.job.config.seed, row, 0)
    yield f"First request: {row.place}, id {row.id}, seed {seed}"
    unreachable = unreachable_models(verdict.task)
    if unreachable:
        yield f"  The hub gave no answer here for {', '.join(dict.fromkeys(unreachable))}."
    try:
        request = build_request(
            row, 0, seed, load_pictures(pictures_of(row, 0)).images, earlier_thought(row, 0, steps), steps
        )
        yield steps[0].kind.preview(steps[0].task, request)
    except RowError as error:
        yield f"It would fail: {error}"
    except (SettingsError, OSError):
        if not unreachable:
            raise
        yield f"{row.prompt}\n  Its template and stop tokens cannot be shown without the model's tokenizer."
