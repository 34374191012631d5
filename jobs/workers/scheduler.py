"""Finding chunks that need work, from a few listings, and claiming them one at a time."""

import random
import time
from collections.abc import Iterator

from jobs.reader.layout import Layout
from jobs.store import Run
from jobs.store.catalog import Listing
from jobs.store.chunks import Chunk
from jobs.store.claims import Claim, listed_claims
from jobs.store.leases import WorkerId
from jobs.store.progress import list_parts, published_tally

_MISSES_BEFORE_LISTING = 8


class Scheduler:
    """One worker's view of one run. Workers have no ranks: each takes whatever is free."""

    def __init__(self, run: Run, layout: Layout, worker: WorkerId, attempt: str) -> None:
        self._run, self._layout, self._worker, self._attempt = run, layout, worker, attempt
        self._retried: set[str] = set()  # Each chunk's failed samples get one more try from this worker.
        self._finished: set[str] = set()  # Whatever the catalog or a leftover log may say.

    def holders(self) -> dict[str, str]:
        """The chunks that other live workers hold, and who holds each."""
        claims = [
            (chunk, worker) for chunk, worker in listed_claims(self._run) if worker != str(self._worker)
        ]
        live = self._run.leases.census(self._worker)[0] if claims else {}
        return {chunk: worker for chunk, worker in claims if worker in live}

    def backlog(self, *, retry: bool) -> dict[Chunk, bool]:
        """The chunks that need work, held or not, and whether the file of each is known to be damaged."""
        logged, listings = set(self._run.logged_chunks()), list_parts(self._run, audit=False)
        return {
            chunk: bool(listing and listing.is_damaged)
            for chunk in self._run.grid
            for listing in [listings.get(chunk.name)]
            if self._needs_work(chunk, listing, retry) or chunk.name in logged
            if chunk.name not in self._finished or (retry and chunk.name not in self._retried)
        }

    def _needs_work(self, chunk: Chunk, listing: Listing | None, retry: bool) -> bool:
        tally = published_tally(self._run, chunk, listing)
        may_retry = retry and chunk.name not in self._retried
        return tally.records < chunk.size or (may_retry and tally.failed_in not in (None, [self._attempt]))

    def claims(self, *, retry: bool) -> Iterator[Claim]:
        """Claim the next chunk each time one is asked for, until none is free."""
        tried: set[str] = set()
        while True:
            held = self.holders()
            free = [
                each
                for each in self.backlog(retry=retry).items()
                if each[0].name not in held and each[0].name not in tried
            ]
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
        listing = run.inspect_part(chunk.name)
        if listing and not is_damaged and not self._needs_work(chunk, listing, retry):
            last, header = run.last_entry(chunk.name)
            if last < listing.log_end or (header and not header.logged):
                if last >= 0:
                    run.delete_spent_entries(chunk.name)
                self.note_finished(chunk, retry)
                return None
        return Claim.take(
            run, chunk, self._worker, self._layout.stamp(chunk.rows), listing.log_end if listing else 0
        )

    def await_others(self, backlog: set[str], *, until_renewed: bool) -> bool:
        """Wait until one of these chunks is no longer held, and give False.

        With `until_renewed`, give True once every holder has been seen to renew its lease. A lease that
        merely has not run out may be a killed container's, whose restart this worker is.
        """
        first_seen = self._run.leases.census(self._worker)[0]
        pause = 0.05
        while True:
            time.sleep(
                pause := min(pause * 1.3, self._worker.renewal_seconds * (0.2 if until_renewed else 3))
            )
            self._run.require_current()
            holders, leases = self.holders(), self._run.leases.census(self._worker)[0]
            for worker, lease in leases.items():
                first_seen.setdefault(worker, lease)
            if not backlog <= holders.keys():
                return False
            awaited = {holders[chunk] for chunk in backlog}
            if until_renewed and all(
                w in leases and leases[w].version != first_seen[w].version for w in awaited
            ):
                return True

    def note_finished(self, chunk: Chunk, retry: bool) -> None:
        self._finished.add(chunk.name)
        if retry:
            self._retried.add(chunk.name)
