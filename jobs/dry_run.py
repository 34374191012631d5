"""`dry_run=true`: what a job would read and ask, with no weights loaded and nothing written."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jobs.plan.drafts import Draft
from jobs.plan.job import check_engines
from jobs.plan.revisions import unreachable_models
from jobs.reader.rows import Row
from jobs.repeated_ids import describe_repeats
from jobs.store.schema import cause_of
from jobs.workers.requests import build_request, earlier_thought, image_refs, load_images, seed_for
from pipelines.engines import is_installed
from pipelines.topology import steps_of
from prompt_utils.errors import RowError, SettingsError


@dataclass
class Survey:
    rows: int = 0
    first_good: Row | None = None
    problems: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    repeats: str | None = None

    def noting(self, rows: Iterable[Row]) -> Iterator[str]:
        """Yield each row's id."""
        for row in rows:
            self.rows += 1
            if problem := row.error or ((row.images or row.earlier) and _image_problem(row)):
                self.note(problem, row)
            elif self.first_good is None:
                self.first_good = row
            yield row.id

    def note(self, problem: str, row: Row) -> None:
        self.problems[cause_of(problem)] += 1
        self.examples.setdefault(cause_of(problem), f"{row.place}: {problem.partition(':')[2].strip()}")


def _image_problem(row: Row) -> str | None:
    return next(filter(None, (ref.problem() for ref in image_refs(row, 0))), None)


def _survey(draft: Draft) -> Survey:
    """One pass counts the rows, finds their problems and compares their ids."""
    survey, read = Survey(), draft.input.source.read
    ids = survey.noting(read([range(draft.job.data.limit or sys.maxsize)]))
    if draft.input.has_ids:
        survey.repeats = describe_repeats(ids, lambda index: next(read([range(index, index + 1)])).id)
    else:
        deque(ids, maxlen=0)
    return survey


def preview(drafts: Sequence[Draft]) -> Iterator[str]:
    surveys: dict[tuple[int, int | None], Survey] = {}
    for draft in drafts:
        reading = (id(draft.input), draft.job.data.limit)
        if reading not in surveys:
            surveys[reading] = _survey(draft)
            yield from _describe_input(draft, surveys[reading])
        yield from _describe_job(draft, surveys[reading].rows)
    if row := next(iter(surveys.values())).first_good:
        yield from _describe_request(drafts[0], row)


def _describe_input(draft: Draft, survey: Survey) -> Iterator[str]:
    yield f"Input: {draft.job.data.path or 'prompt='}"
    total = draft.input.count() if survey.rows == draft.job.data.limit else survey.rows
    yield f"  rows: {total:,}" + f", limited to {survey.rows:,}" * (survey.rows < total)
    yield from (f"  {role}: {column}" for role, column in draft.input.source.columns.items())
    for cause, count in survey.problems.most_common():
        yield f"  {count:,} x {cause}, first at {survey.examples[cause]}"
    if survey.repeats:
        yield f"  {survey.repeats}"


def _describe_job(draft: Draft, rows: int) -> Iterator[str]:
    task = draft.job.task
    yield f"Run: {draft.directory}"
    yield f"  {rows * draft.samples:,} samples of {task.preset.modality}, bot_task={task.preset.bot_task}"
    yield f"  topology: {task.topology}, on platform {task.platform}"
    for name, stage in task.stages.items():
        missing = "" if is_installed(str(stage.engine)) else " (not installed here)"
        yield f"  {name}: {stage.model or 'no model'} on {stage.engine}{missing}"
    try:
        check_engines(task)
    except SettingsError as error:
        yield f"  The real run would be refused: {error}"


def _describe_request(draft: Draft, row: Row) -> Iterator[str]:
    steps = steps_of(draft.job.task)
    seed = seed_for(draft.job.config.seed, row, 0)
    yield f"First request: {row.place}, id {row.id}, seed {seed}"
    unreachable = unreachable_models(draft.job.task)
    if unreachable:
        yield f"  The hub gave no answer here for {', '.join(dict.fromkeys(unreachable))}."
    try:
        request = build_request(
            row, 0, seed, load_images(image_refs(row, 0)), earlier_thought(row, 0, steps), steps
        )
        yield steps[0].kind.preview(steps[0].task, request)
    except RowError as error:
        yield f"It would fail: {error}"
    except (SettingsError, OSError):
        if not unreachable:
            raise
        yield f"{row.prompt}\n  Its template and stop tokens cannot be shown without the model's tokenizer."
