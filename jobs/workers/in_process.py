"""Filling runs of scores in this process, by the same claims as a worker's.

It is for a notebook's function, which no other process can call, and for scorers so quick that a
worker's start and its care for each sample would take longer than they do.
"""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import pyarrow as pa

from jobs.store.base import unique_name
from jobs.store.claims import Claim
from jobs.store.leases import WorkerId
from jobs.store.schema import to_batch
from jobs.workers.scheduler import Scheduler
from jobs.workers.scoring import ScoreRecordMaker, ScoringPlan
from pipelines.contract import Key, Result
from pipelines.scorers import ScorerEngine, ScoreRequest
from prompt_utils.errors import RowError
from prompt_utils.redaction import secrets_in

if TYPE_CHECKING:
    from jobs.evaluation.scoring.scorer import Ask

_LEASE_SECONDS = 60.0


def fill_in_process(plans: Sequence[ScoringPlan], on_saved: Callable[[int, int], None]) -> None:
    """The plans have one scorer, which loads no pictures."""
    worker, attempt = WorkerId.new(_LEASE_SECONDS), unique_name()
    records = ScoreRecordMaker(None, attempt, plans[0].code_hash, list(secrets_in([dict(os.environ)])))
    with closing(plans[0].load(plans[0].task)) as engine, ExitStack() as undo:
        # As in a worker: a chunk's results are many objects with no cycles, which the default scans often.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        for plan in plans:
            try:
                _Filler(plan, engine, worker, records, on_saved).fill()
            finally:
                plan.run.leases.withdraw(worker)


class _Filler:
    def __init__(
        self,
        plan: ScoringPlan,
        engine: ScorerEngine,
        worker: WorkerId,
        records: ScoreRecordMaker,
        on_saved: Callable[[int, int], None],
    ) -> None:
        self._plan, self._engine, self._worker = plan, engine, worker
        self._records, self._on_saved = records, on_saved
        self._ask: Ask = plan.asker()
        self._unsaved: list[Result] = []
        self._digests: dict[Key, str] = {}
        self._renew_at = 0.0

    def fill(self) -> None:
        plan, published = self._plan, {}
        scheduler = Scheduler(plan.run, plan.input, self._worker, self._records.attempt, plan.wanted)
        while True:
            self._renew()
            for claim in scheduler.claims(retry=True):
                try:
                    self._score(claim)
                except BaseException:
                    self._save(claim)
                    claim.release()
                    raise
                if summary := claim.publish(self._take_unsaved()):
                    published[claim.chunk.name] = summary
                if not claim.is_lost:
                    scheduler.note_finished(claim.chunk, retry=True)
            if not (held := [each.chunk for each in scheduler.backlog(retry=True)]):
                return plan.run.catalog.update(published)
            scheduler.await_others(held, until_renewed=False)

    def _score(self, claim: Claim) -> None:
        for result in self._engine.stream(self._requests(claim), self._plan.task):
            self._unsaved.append(result)
            if time.monotonic() > self._renew_at:
                self._renew()
                self._save(claim)

    def _requests(self, claim: Claim) -> Iterator[ScoreRequest]:
        to_do = set(claim.keys_to_do(retry=True, attempt=self._records.attempt))
        self._digests = {}
        for key, digest, record in self._plan.input.read(claim.chunk, self._plan.columns):
            if key in to_do and not claim.is_lost:
                self._digests[key] = digest
                try:
                    request, _ = self._ask(key, record)
                except RowError as error:
                    self._unsaved.append(Result(key, error=str(error)))
                else:
                    yield request

    def _save(self, claim: Claim) -> None:
        if (records := self._take_unsaved()) is not None:
            claim.save(records)

    def _take_unsaved(self) -> pa.RecordBatch | None:
        results, self._unsaved = self._unsaved, []
        if not results:
            return None
        records = to_batch(
            self._records.score_columns(results, [self._digests[each.key] for each in results])
        )
        done = records["error"].null_count
        self._on_saved(done, len(records) - done)
        return records

    def _renew(self) -> None:
        self._plan.run.leases.renew(self._worker)
        self._renew_at = time.monotonic() + self._worker.renewal_seconds
