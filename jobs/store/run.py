"""Reading a run directory, finished or not."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from jobs.store import journal
from jobs.store.files import names_in
from jobs.store.manifest import FILE_NAME, Manifest
from jobs.store.parts import TALLY_COLUMNS, Tally, best_records, gather, read_part, read_tally
from jobs.store.schema import SCHEMA, keys_of, schema_of
from prompt_utils.errors import SettingsError

THOUGHTS = Path(".work", "thoughts")  # In a sweep's folder: the runs that hold shared AR results.
_BATCH_BYTES = 1 << 20  # Thousands of replies or one picture: few enough to turn into Python objects.


@dataclass(frozen=True)
class Progress:
    """Counts of samples. Failures and warnings are by cause."""

    wanted: int
    done: int
    failures: Counter[str]
    warnings: Counter[str]
    complete: bool  # Every wanted sample, good or failed, is in `data/`.

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def missing(self) -> int:
        return self.wanted - self.done - self.failed


@dataclass(frozen=True)
class Run:
    """A run, seen through the rows and samples that its manifest asks for."""

    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: str | Path) -> "Run":
        manifest = Manifest.read(Path(directory))
        if manifest is None:
            raise SettingsError(f"{directory} is not a run: it has no {FILE_NAME}.")
        return cls(Path(directory), manifest)

    @property
    def work(self) -> Path:
        return self.directory / ".work"

    @property
    def claims(self) -> Path:
        return self.work / "claims"

    @property
    def chunks(self) -> range:
        return range(-(-self.manifest.rows // self.manifest.chunk_size))

    def in_full(self) -> "Run":
        """Seen with every record that it holds, whatever the latest command asked for."""
        return Run(self.directory, replace(self.manifest, rows=self.manifest.input_rows, samples=sys.maxsize))

    def span(self, chunk: int) -> range:
        size = self.manifest.chunk_size
        return range(chunk * size, min((chunk + 1) * size, self.manifest.rows))

    def part(self, chunk: int) -> Path:
        # "train" makes `datasets` take these files and leave run.json alone.
        return self.directory / "data" / f"train-{chunk:06d}.parquet"

    def claimed_chunks(self) -> set[int]:
        return {int(name) for name in names_in(self.claims) if names_in(self.claims / name)}

    def journals(self, chunk: int) -> list[Path]:
        """Oldest first."""
        return [
            self.claims / str(chunk) / holder / name
            for holder in names_in(self.claims / str(chunk))
            for name in names_in(self.claims / str(chunk) / holder)
            if name.endswith(journal.SUFFIX)
        ]

    def chunk_batches(
        self, chunk: int, columns: Sequence[str] | None = None, *, journals: bool = True, verify: bool = True
    ) -> Iterator[pa.RecordBatch]:
        """The chunk's wanted records so far, in (row, sample) order and about a megabyte at a time."""
        columns = list(columns or SCHEMA.names)
        needed = [name for name in SCHEMA.names if name in {*columns, "row", "sample", "error"}]
        # Journals come first: a commit in between then repeats rows instead of hiding them.
        fresh = []
        for path in self.journals(chunk) if journals else ():
            with suppress(FileNotFoundError):
                fresh += [batch.select(needed) for batch in journal.read_journal(path, verify=verify)]
        batches: Iterable[pa.RecordBatch] = (
            read_part(self.part(chunk), needed) if self.part(chunk).exists() else ()
        )
        if fresh:
            every = [*batches, *fresh]
            batches = gather(every, best_records(every), schema_of(needed)).to_batches()
        for batch in batches:
            keys = keys_of(batch)
            wanted = [row < self.manifest.rows and sample < self.manifest.samples for row, sample in keys]
            kept = (batch if all(wanted) else batch.filter(wanted)).select(columns)
            step = 1 + _BATCH_BYTES * len(kept) // (kept.nbytes + 1)
            yield from (kept.slice(start, step) for start in range(0, len(kept), step))

    def chunk_table(self, chunk: int, columns: Sequence[str] | None = None, **how: bool) -> pa.Table:
        """All of `chunk_batches` at once, which with images can be gigabytes."""
        batches = self.chunk_batches(chunk, columns, **how)
        return pa.Table.from_batches(batches, schema_of(columns or SCHEMA.names))

    def records(self, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Every wanted record so far, in (row, sample) order."""
        for chunk in self.chunks:
            for batch in self.chunk_batches(chunk, columns):
                yield from batch.to_pylist()

    def saved_tally(self, chunk: int) -> Tally:
        """Of the wanted records in the chunk's Parquet file."""
        if not self.part(chunk).exists():
            return Tally()
        tally = read_tally(self.part(chunk))
        if tally.last_row < self.manifest.rows and tally.last_sample < self.manifest.samples:
            return tally
        return Tally.of(self.chunk_table(chunk, TALLY_COLUMNS, journals=False))

    def progress(self) -> Progress:
        claimed = self.claimed_chunks()
        total, saved = Tally(), 0
        for chunk in self.chunks:
            tally = self.saved_tally(chunk)
            saved += tally.records
            if chunk in claimed:
                tally = Tally.of(self.chunk_table(chunk, TALLY_COLUMNS, verify=False))
            total.add(tally)
        wanted = self.manifest.rows * self.manifest.samples
        done = total.records - total.failures.total()
        return Progress(wanted, done, total.failures, total.warnings, complete=saved == wanted)


def runs_under(directory: Path) -> list[Run]:
    """The points of a sweep, by name."""
    folders = (directory / name for name in names_in(directory))
    return [Run(folder, manifest) for folder in folders if (manifest := Manifest.read(folder))]


def find_runs(directory: str | Path) -> list[Run]:
    """The run in a directory, or the points of the sweep there."""
    directory = Path(directory)
    if (directory / FILE_NAME).exists():
        return [Run.open(directory)]
    if not directory.is_dir() or not (runs := runs_under(directory)):
        raise SettingsError(f"{directory} holds no run and no sweep: no {FILE_NAME} is in it or just below.")
    return runs
