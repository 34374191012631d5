"""Finding chunks that need work, from a few listings, and claiming them one at a time."""

import random
import time
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Protocol

from jobs.store import Run
from jobs.store.catalog import PartSummary
from jobs.store.chunks import Chunk
from jobs.store.claims import Claim, listed_claims
from jobs.store.leases import WorkerId
from jobs.store.progress import list_parts, published_tally

_MISSES_BEFORE_LISTING = 8


class Stamped(Protocol):
    def stamp(self, rows: range) -> str:
        """Stays the same for as long as these rows of the input do."""


class Unfinished(NamedTuple):
    chunk: Chunk
    is_damaged: bool  # By the catalog. Its file's footer may not show it.


class Scheduler:
    """One worker's view of one run. Workers have no ranks: each takes whatever is free."""

    def __init__(
        self,
        run: Run,
        input: Stamped,
        worker: WorkerId,
        attempt: str,
        wanted: Mapping[str, int] | None = None,
    ) -> None:
        """With `wanted`, only those chunks are worked on, and each is full with that many records."""
        self._run, self._input, self._worker, self._attempt = run, input, worker, attempt
        self._wanted = wanted
        self._retried: set[str] = set()  # Each chunk's failed samples get one more try from this worker.
        self._finished: set[str] = set()  # Whatever the catalog or a leftover log may say.
        self._seen: dict[str, str] = {}  # The version at which each peer's lease was first seen.

    def holders(self) -> dict[str, str]:
        """The chunks that other live workers hold, and who holds each."""
        claims = [
            (chunk, worker) for chunk, worker in listed_claims(self._run) if worker != str(self._worker)
        ]
        live = self._run.leases.live(self._worker) if claims else {}
        return {chunk: worker for chunk, worker in claims if worker in live}

    def backlog(self, *, retry: bool) -> list[Unfinished]:
        """The chunks that need work, held or not."""
        logged, summaries = set(self._run.logged_chunks()), list_parts(self._run, audit=False)
        return [
            Unfinished(chunk, bool(summary and summary.is_damaged))
            for chunk in self._run.grid
            if self._wanted is None or chunk.name in self._wanted
            for summary in [summaries.get(chunk.name)]
            if self._needs_work(chunk, summary, retry) or chunk.name in logged
            if chunk.name not in self._finished or (retry and chunk.name not in self._retried)
        ]

    def _needs_work(self, chunk: Chunk, summary: PartSummary | None, retry: bool) -> bool:
        tally = published_tally(self._run, chunk, summary)
        may_retry = retry and chunk.name not in self._retried
        size = chunk.size if self._wanted is None else self._wanted[chunk.name]
        return tally.records < size or (may_retry and tally.failed_in not in (None, [self._attempt]))

    def claims(self, *, retry: bool) -> Iterator[Claim]:
        """Claim the next chunk each time one is asked for, until none is free."""
        tried: set[str] = set()
        while True:
            passed_over = tried | self.holders().keys()
            free = [each for each in self.backlog(retry=retry) if each.chunk.name not in passed_over]
            if not free:
                return
            position = misses = 0
            while free and misses < _MISSES_BEFORE_LISTING:
                chunk, is_damaged = free.pop(position := position % len(free))
                tried.add(chunk.name)
                if claim := self._claim(chunk, is_damaged, retry):
                    misses = 0
                    yield claim
                else:
                    # Others are here. Going on from a random place keeps a thousand workers apart.
                    position, misses = random.randrange(len(free) + 1), misses + 1

    def _claim(self, chunk: Chunk, is_damaged: bool, retry: bool) -> Claim | None:
        run = self._run
        summary = run.inspect_part(chunk.name)
        if summary and not is_damaged and not self._needs_work(chunk, summary, retry):
            last, header = run.last_entry(chunk.name)
            if last < summary.log_end or (header and not header.logged):
                if last >= 0:
                    run.delete_spent_entries(chunk.name)
                self.note_finished(chunk, retry)
                return None
        return Claim.take(
            run, chunk, self._worker, self._input.stamp(chunk.rows), summary.log_end if summary else 0
        )

    def await_others(self, backlog: list[Chunk], *, until_renewed: bool) -> Literal["look again", "renewed"]:
        """Wait until all these chunks are published, or one is let go unfinished.

        With `until_renewed`, it is enough to see every holder renew its lease. A lease that merely has not
        run out may be a killed container's, whose restart this worker is.
        """
        pause, longest = 0.05, self._worker.renewal_seconds * (0.2 if until_renewed else 3)
        while True:
            leases = self._run.leases.live(self._worker)
            renewed = {
                w for w, lease in leases.items() if self._seen.setdefault(w, lease.version) != lease.version
            }
            holders = self.holders()
            let_go = (chunk for chunk in backlog if chunk.name not in holders)
            is_one_free = any(
                self._needs_work(c, self._run.inspect_part(c.name), retry=False) for c in let_go
            )
            backlog = [chunk for chunk in backlog if chunk.name in holders]
            if (
                until_renewed
                and backlog
                and not is_one_free
                and renewed >= {holders[c.name] for c in backlog}
            ):
                return "renewed"
            time.sleep(pause := min(pause * 1.3, longest))
            self._run.require_current()
            if is_one_free or not backlog:
                return "look again"

    def note_finished(self, chunk: Chunk, retry: bool) -> None:
        self._finished.add(chunk.name)
        if retry:
            self._retried.add(chunk.name)
