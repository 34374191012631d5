"""What a worker does otherwise for a scorer: its input is stored samples, and its records hold numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from jobs.plan.plan import Plan
from jobs.reader.rows import Row
from jobs.store.claims import Claim
from jobs.store.schema import metrics_column
from jobs.workers.loop import Pass
from jobs.workers.records import Finished, RecordMaker
from jobs.workers.requests import PendingSample, load_pictures, seed_for
from pipelines.contract import Engine, EngineKind, Request, Result
from pipelines.scorers import LoadScorer, ScoreRequest
from pipelines.settings import Task
from pipelines.topology import Step
from prompt_utils.errors import RowError

if TYPE_CHECKING:
    from jobs.evaluation.scoring.scorer import Ask


@dataclass(frozen=True)
class _ScorerStep(Step):
    load: LoadScorer

    @property
    def label(self) -> str:
        return super().label if self.task.ar and self.task.ar.model else "the scorer"

    @property
    def kind(self) -> EngineKind:
        return replace(super().kind, load=cast(Callable[[Task], Engine], self.load))


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoringPlan(Plan):
    input: Any  # The `Samples` that it scores.
    load: LoadScorer
    asker: Callable[[], "Ask"]
    columns: Sequence[str]  # Of the samples.
    wanted: Mapping[str, int]  # The chunks that lack scores, and how many good samples each has.
    unscored: int

    @property
    def steps(self) -> list[Step]:
        return [_ScorerStep(step.engine, step.task, self.load) for step in super().steps]


@dataclass(slots=True)
class _PendingScore(PendingSample):
    request: ScoreRequest | None = None


class ScoringPass(Pass):
    _plan: ScoringPlan

    @cached_property
    def _ask(self) -> "Ask":
        return self._plan.asker()

    def _claimed_samples(self) -> Iterator[PendingSample]:
        for claim in self._scheduler.claims(retry=self._retry):
            to_do = set(claim.keys_to_do(retry=self._retry, attempt=self._attempt))
            # Read whole, since the writer must know how many there are. No chunk is too large for that.
            found = self._plan.input.read(claim.chunk, self._plan.columns) if to_do else ()
            samples = [sample for sample in found if sample[0] in to_do]
            self._writer.expect(claim, len(samples))
            suspects = self._suspects(claim, [key for key, _, _ in samples])
            for key, digest, record in samples:
                if claim.is_lost:
                    break
                yield self._pending(claim, key, digest, record, key in suspects)

    def _pending(
        self, claim: Claim, key: tuple[int, int], digest: str, record: dict[str, Any], runs_alone: bool
    ) -> _PendingScore:
        row = Row(key[0], "", "", "", f"row {key[0]}")
        seed = seed_for(self._plan.run.manifest.settings.get("seed", 0), row, key[1])
        sample = _PendingScore(claim, row, key, seed, runs_alone, input_hash=digest)
        try:
            sample.request, row.images = self._ask(key, record)
        except RowError as error:
            row.error = str(error)
        return sample

    def _prepare(self, sample: PendingSample) -> Request:
        if (request := cast(_PendingScore, sample).request) is None:
            raise RowError(sample.row.error)
        if not sample.row.images:
            return request
        pictures = sample.pictures.result() if sample.pictures else load_pictures(sample.row.images)
        return replace(request, seed=sample.seed, images=pictures.images)

    def _store(self, sample: PendingSample, result: Result, *, by_engine: bool = True) -> None:
        """A stretch of rows with nothing to score, such as no reference, is no reason to stop."""
        self._writer.add(sample, result)
        if by_engine and self._plan.task.ar and self._plan.task.ar.model:
            self._streaks.note(sample, result.error, by_engine)


class ScoreRecordMaker(RecordMaker):
    def _columns(self, finished: Sequence[Finished]) -> dict[str, Sequence[Any]]:
        samples, results, _ = zip(*finished, strict=True)
        return self.score_columns(results, [sample.input_hash for sample in samples]) | {
            "text": [result.text for result in results],
            "warnings": [list(map(self.without_secrets, result.warnings)) for result in results],
            "device_name": [self.device_name] * len(results),
            "device_seconds": [sample.device_seconds for sample in samples],
        }

    def score_columns(self, results: Sequence[Result], digests: Sequence[str]) -> dict[str, Sequence[Any]]:
        errors = [None if result.error is None else self.storable(result.error) for result in results]
        return {
            "row": [result.key[0] for result in results],
            "sample": [result.key[1] for result in results],
            "metrics": metrics_column([result.metrics or {} for result in results]),
            "error": errors,
            "failed_in": [None if error is None else self.attempt for error in errors],
            "input_hash": digests,
            "code_hash": [self.code_hash] * len(results),
        }
