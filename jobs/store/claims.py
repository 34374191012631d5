"""Claiming a chunk, saving its records and publishing its file.

To claim is to create the next entry of the chunk's log, and so is to save. A create that fails means
that another worker has taken over. Claims only save work: what keeps results right is that a file is
written only over the version that was merged into it.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import Literal

import pyarrow as pa

from jobs.store.catalog import PartSummary
from jobs.store.chunks import Chunk
from jobs.store.leases import WorkerId
from jobs.store.log import Entry, Header, Kind
from jobs.store.parts import Footer, best_records, encode_part
from jobs.store.run import Run
from jobs.store.schema import keys_of, schema_of
from jobs.store.tally import TALLY_COLUMNS, Tally
from pipelines.contract import Key


class Claim:
    """One worker's hold on a chunk. Its methods are for one thread at a time."""

    def __init__(self, run: Run, chunk: Chunk, worker: WorkerId, read_from: str, last: int) -> None:
        """Reads what the chunk holds, up to the `last` entry of its log. `take` makes the claim."""
        self.run, self.chunk, self._worker = run, chunk, str(worker)
        self._read_from = read_from
        self.is_lost = False
        self._log = run.log(chunk.name)
        self._part, self._seen = run.load_part(chunk.name)
        self._next = max(last + 1, self._part.log_end)
        inherited = self._log.entries(range(self._part.log_end, self._next)).values()
        self._logged = [entry.records for entry in inherited if entry.records is not None]
        self._stamps = {
            read_from,
            *(entry.header.read_from for entry in inherited if entry.records is not None),
        }
        self.deaths, self.solo_deaths = _count_deaths(entry.header for entry in inherited)
        # Good records only add up. Failed ones are kept apart, since a later record replaces them.
        batches = [batch.select(TALLY_COLUMNS) for batch in (*self._part.batches, *self._logged)]
        self._good_keys: set[Key] = set()
        self._good, self._failed = Tally(), dict[Key, Tally]()
        for batch in best_records(batches, schema_of(TALLY_COLUMNS)).to_batches():
            self._add(batch)

    @classmethod
    def take(
        cls, run: Run, chunk: Chunk, worker: WorkerId, read_from: str = "", log_end: int = 0
    ) -> "Claim | None":
        """None if a live worker holds the chunk, or another contender wins it.

        `read_from` is the stamp of this worker's input. Entries below `log_end` are known to be leftovers.
        """
        last, header = run.last_entry(chunk.name)
        holder = header.worker if header and last >= log_end and header.kind != "release" else None
        if holder not in (None, str(worker)) and run.leases.is_live(str(holder), worker):
            return None
        claim = cls(run, chunk, worker, read_from, last)
        if not claim._append("claim"):
            return None
        # The number is also free if others have used it, published the chunk and deleted their entries.
        now = run.directory.stat(run.part_key(chunk.name))
        if (now and now.identity) != (claim._seen and claim._seen.identity):
            run.delete_spent_entries(chunk.name)
            if claim._next - 1 in claim._log.numbers():
                claim.release()
            return None
        run.claims.put(f"{chunk.name}.{worker}", b"")
        return claim

    def _add(self, records: pa.RecordBatch) -> None:
        if records["error"].null_count < len(records):
            errors = records["error"].to_pylist()
            for index, (key, error) in enumerate(zip(keys_of(records), errors, strict=True)):
                if error is not None:
                    self._failed[key] = Tally.of(records.slice(index, 1))
            records = records.filter([error is None for error in errors])
        self._good_keys.update(keys_of(records))
        self._failed = {key: tally for key, tally in self._failed.items() if key not in self._good_keys}
        self._good = Tally.total([self._good, Tally.of(records)])

    def keys_to_do(self, *, retry: bool = False, attempt: str = "") -> list[Key]:
        """The missing samples, and with `retry` those that failed in another attempt than this one."""
        failed_for_good = {
            k for k, tally in self._failed.items() if not retry or tally.failed_in == [attempt]
        }
        settled = self._good_keys | failed_for_good
        keys = product(self.chunk.rows, self.chunk.samples)
        return [key for key in keys if key not in settled] if settled else list(keys)

    def has_failed(self, key: Key) -> bool:
        return key in self._failed

    def _append(
        self, kind: Kind, records: pa.RecordBatch | None = None, key: Key | None = None, attempt: str = ""
    ) -> bool:
        tally = Tally.total([self._good, *self._failed.values()])
        logged = sum(map(len, self._logged))
        header = Header(kind, self._worker, self._read_from, self._part.log_end, logged, tally, key, attempt)
        self.is_lost = self.is_lost or not self._log.create(self._next, Entry(header, records))
        self._next += not self.is_lost
        return not self.is_lost

    def save(self, records: pa.RecordBatch) -> bool:
        """Once this returns True, the records outlive the process. False: the chunk is another's."""
        self._logged.append(records)
        self._add(records)
        return self._append("records", records)

    def note(
        self, kind: Literal["trial", "loading", "loaded"], key: Key | None = None, attempt: str = ""
    ) -> None:
        """Says what the worker is about to do, and so what to blame should it die."""
        self._append(kind, key=key, attempt=attempt)

    def publish(self, last: pa.RecordBatch | None = None) -> PartSummary | None:
        """Write the chunk's file, keeping every good record of the one that it replaces, and end the claim.

        `last` holds records that were never saved.
        """
        if self.is_lost:
            self._unlist()
            return None
        self._logged += [] if last is None else [last]
        if not self._logged and not self._part.is_damaged:
            self.release()
            return None
        key = self.run.part_key(self.chunk.name)
        while True:
            records = best_records([*self._part.batches, *self._logged])
            log_end = max(self._next, self._part.log_end)
            self._stamps |= {self._part.footer.read_from} if self._part.footer else set()
            stamp = self._read_from if len(self._stamps) == 1 else ""
            footer = Footer(self.run.manifest.id, log_end, stamp, Tally.of(records))
            data, directory = encode_part(records, footer), self.run.directory
            self.run.require_current()
            if (
                version := directory.replace(key, data, self._seen)
                if self._seen
                else directory.create(key, data)
            ):
                break
            # A worker that had lost the chunk has published it after all.
            self._part, self._seen = self.run.load_part(self.chunk.name)
        self._log.delete(number for number in self._log.numbers() if number < log_end)
        self._unlist()
        return PartSummary.of(version, footer)

    def release(self) -> None:
        """Let anyone continue at once, with no sample under suspicion."""
        with suppress(OSError):  # The end of the lease does the same.
            self._append("release")
            self._unlist()

    def _unlist(self) -> None:
        self.run.claims.delete([f"{self.chunk.name}.{self._worker}"])


def listed_claims(run: Run) -> list[tuple[str, str]]:
    """Each chunk that is said to be held, and by whom. It spares a worker the reading of every log."""
    return [(chunk, worker) for chunk, _, worker in (name.partition(".") for name in run.claims.names())]


def _count_deaths(headers: Iterable[Header]) -> tuple[int, dict[Key, list[str]]]:
    """How many holders in a row have died on a batch, and the attempt of each that died on a lone sample.

    A holder counts as dead unless its last entry says that it released the chunk, or was loading a model.
    """
    last_entries: list[Header] = []
    for header in headers:
        if header.kind == "records":  # Progress clears the batches before it of suspicion.
            last_entries = [each for each in last_entries[:-1] if each.key]
        elif header.kind != "claim":
            del last_entries[-1:]
        last_entries.append(header)
    deaths = sum(header.kind not in ("release", "loading") and not header.key for header in last_entries)
    solo_deaths: dict[Key, list[str]] = {}
    for header in last_entries:
        if header.key:
            solo_deaths.setdefault(header.key, []).append(header.attempt)
    return deaths, solo_deaths
