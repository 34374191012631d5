"""A run's directory: where everything lies in it, and reading its records, finished or not."""

import errno
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.store.base import ObjectChanged, Stat, Store
from jobs.store.catalog import Catalog, PartSummary
from jobs.store.chunks import Chunk, Grid
from jobs.store.leases import Leases
from jobs.store.locations import SCHEMES, Location, is_url, open_store
from jobs.store.log import Header, Log
from jobs.store.manifest import FILE_NAME, FORMAT_VERSION, Manifest, fingerprint_of
from jobs.store.ordering import natural_order
from jobs.store.parts import UNREADABLE, Footer, Part, best_records, decode_part, open_parquet
from jobs.store.schema import SCHEMA, keys_of, schema_of
from prompt_utils.errors import SettingsError

if TYPE_CHECKING:
    from jobs.reader.layout import Input
    from jobs.reader.rows import Row

WORK = ".work"
DATA = "data"
_BATCH_BYTES = 1 << 20  # Thousands of replies or one picture: few enough to turn into Python objects.
_CHUNKS_IN_MEMORY = 4  # While the chunks of one block are put in row order.


class RunReplaced(OSError):
    """The directory no longer holds the run that this process was working on."""


class DamagedPart(OSError):
    """A Parquet file of the run cannot be read."""


@dataclass(frozen=True)
class Run:
    """A run, seen through the rows and samples that its manifest asks for."""

    directory: Store
    manifest: Manifest

    LAYOUT: ClassVar = "input.json"  # Under `work`: the input's index, and how its rows are numbered.
    hashes_its_inputs: ClassVar = True

    @staticmethod
    def find(location: Location) -> "Run | None":
        directory = open_store(location)
        data = directory.get(FILE_NAME)
        return None if data is None else _parse(directory, data)

    @staticmethod
    def find_as_input(path: str | None) -> "Run | None":
        """`data.path` may also be the URL of something that is no store."""
        return Run.find(path) if path and (not is_url(path) or path.lower().startswith(SCHEMES)) else None

    @staticmethod
    def open(location: Location) -> "Run":
        if (run := Run.find(location)) is None:
            raise SettingsError(f"{location} is not a run: it has no {FILE_NAME}.")
        return run

    def require_current(self) -> None:
        found = Run.find(self.directory)
        if found is None or found.manifest.id != self.manifest.id:
            raise RunReplaced(f"{self.directory} was moved, removed or started again, so this job stops.")

    def amend(self, change: Callable[[Manifest], Manifest]) -> Manifest:
        """Change the stored manifest, and never that of a run which has taken the directory since."""
        while True:
            seen, found = self.directory.stat(FILE_NAME), Run.find(self.directory)
            if seen is None or found is None or found.manifest.id != self.manifest.id:
                raise RunReplaced(f"{self.directory} was moved, removed or started again.")
            changed = change(found.manifest)
            if changed.encode() == found.manifest.encode():
                return changed
            if self.directory.replace(FILE_NAME, changed.encode(), seen):
                return changed

    # Where things lie. All but `data/` is under the run's id, so a later run inherits none of it.

    @cached_property
    def work(self) -> Store:
        return self.directory / f"{WORK}/{self.manifest.id}"

    @cached_property
    def logs(self) -> Store:
        return self.work / "chunks"

    @property
    def claims(self) -> Store:
        return self.work / "claims"

    @property
    def extras(self) -> Store:
        """For what is kept with a run and is no part of the protocol."""
        return self.work

    @property
    def scores(self) -> Store:
        """A run for each scorer's results, and their labels."""
        return self.extras / "scores"

    @property
    def leases(self) -> Leases:
        return Leases(self.work / "workers")

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.work / "catalog")

    def log(self, chunk: str) -> Log:
        return Log(self.logs, chunk)

    def logged_chunks(self) -> list[str]:
        return self.logs.names()

    def last_entry(self, chunk: str) -> tuple[int, Header | None]:
        """The number is -1 if the log is empty."""
        number = max(self.log(chunk).numbers(), default=-1)
        return number, self.log(chunk).header(number) if number >= 0 else None

    def delete_spent_entries(self, chunk: str) -> None:
        """Those that the chunk's file holds already."""
        if summary := self.inspect_part(chunk):
            self.log(chunk).delete(n for n in self.log(chunk).numbers() if n < summary.log_end)

    @staticmethod
    def part_key(chunk: str) -> str:
        # "train" makes `datasets` take these files and leave run.json alone.
        return f"{DATA}/train-{chunk}.parquet"

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.manifest.tiers, self.manifest.rows, self.manifest.samples)

    def in_full(self) -> "Run":
        """Seen with every record that a chunk holds, whatever the latest command asked for."""
        return replace(self, manifest=replace(self.manifest, rows=2**62, samples=2**62))

    # Reading a whole file, as a worker does before it replaces one.

    def load_part(self, chunk: str) -> tuple[Part, Stat | None]:
        while seen := self.directory.stat(self.part_key(chunk)):
            # Should the file be replaced in between, a write that depends on `seen` fails, as it must.
            if (data := self.directory.get(self.part_key(chunk))) is not None:
                return self._decode(data), seen
        return Part(), None

    def salvage(self, chunk: str) -> pa.Table:
        """The records of a damaged chunk that a repair will keep."""
        batches = [*self.load_part(chunk)[0].batches, *self._logged(chunk, SCHEMA.names).values()]
        return best_records(batches)

    def _decode(self, data: bytes) -> Part:
        return decode_part(data, self.manifest.id)

    def _footer(self, file: pq.ParquetFile) -> Footer:
        footer = Footer.of(file.metadata)
        if footer.run != self.manifest.id:
            raise ValueError("it is another run's")
        return footer

    def inspect_part(self, chunk: str, *, thoroughly: bool = False) -> PartSummary | None:
        """From its footer, or from all its checksums. None if the chunk has no file."""
        if not thoroughly:
            try:
                file, seen = self.directory.open(self.part_key(chunk))
            except FileNotFoundError:
                return None
            with file, suppress(*UNREADABLE):
                return PartSummary.of(seen.version, self._footer(open_parquet(file)))
        part, now = self.load_part(chunk)
        if now is None:
            return None
        if part.footer is None or part.is_damaged:
            return PartSummary(now.version, part.log_end, is_damaged=True)
        return PartSummary.of(now.version, part.footer)

    # Reading records.

    def records(self, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Every wanted record so far, in (row, sample) order."""
        for block in self.grid.blocks:
            for batch in self.block_batches(block, columns):
                yield from batch.to_pylist()

    def block_batches(self, block: int, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """The wanted records of a block of rows so far, in order and about a megabyte at a time."""
        columns = list(columns or SCHEMA.names)
        needed = _with_key_columns(columns)
        chunks = self.grid.chunks_of(block)
        rows = chunks[0].rows
        stride = max(1, len(rows) * _CHUNKS_IN_MEMORY // len(chunks))
        for start in range(0, len(rows), stride):
            some = rows[start : start + stride]
            batches: Iterable[pa.RecordBatch] = (
                batch for chunk in chunks for batch in self._batches(chunk._replace(rows=some), needed)
            )
            if len(chunks) > 1 and len(some) > 1:
                batches = best_records(list(batches), schema_of(needed)).to_batches()
            yield from _in_slices(batches, columns)

    def block_table(self, block: int, columns: Sequence[str]) -> pa.Table:
        """All of `block_batches` at once, which with images can be many gigabytes."""
        return pa.Table.from_batches(self.block_batches(block, columns), schema_of(columns))

    def chunk_table(self, chunk: Chunk, columns: Sequence[str], *, logged: bool = True) -> pa.Table:
        needed = _with_key_columns(columns)
        return pa.Table.from_batches(self._batches(chunk, needed, logged), schema_of(needed)).select(columns)

    def chunk_batches(self, chunk: Chunk, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """As `block_batches`, for one chunk."""
        return _in_slices(self._batches(chunk, _with_key_columns(columns)), columns)

    def parts_stamp(self) -> str:
        return fingerprint_of({name: stat.version for name, stat in self.directory.stats(DATA).items()})

    def block_stamp(self, block: int) -> list[str]:
        """Changes whenever the block's records do."""
        stamps = []
        for chunk in self.grid.chunks_of(block):
            seen = self.directory.stat(self.part_key(chunk.name))
            stamps.append(f"{seen and seen.version} {self.last_entry(chunk.name)[0]}")
        return stamps

    def _batches(self, chunk: Chunk, columns: list[str], logged: bool = True) -> Iterator[pa.RecordBatch]:
        last = (-1, -1)
        while True:
            try:
                for batch in self._stored(chunk, columns, logged):
                    if len(kept := _wanted(batch, chunk, last)):
                        yield kept
                        last = next(keys_of(kept.slice(len(kept) - 1)))
                return
            except UNREADABLE as error:
                # A repair may replace the file while it is read, and the new one has all its records.
                if not isinstance(error, ObjectChanged) and getattr(error, "errno", 0) != errno.ESTALE:
                    self._report_damage(chunk.name)
                    raise

    def _stored(self, chunk: Chunk, columns: list[str], logged: bool) -> Iterator[pa.RecordBatch]:
        # The log is read first: a file that is published meanwhile then repeats records and hides none.
        fresh = self._logged(chunk.name, columns) if logged else {}
        try:
            file, _ = self.directory.open(self.part_key(chunk.name))
        except FileNotFoundError:
            yield from best_records(list(fresh.values()), schema_of(columns)).to_batches()
            return
        with file:
            parquet = open_parquet(file)
            log_end = self._footer(parquet).log_end
            batches = self._row_groups(parquet, chunk.rows, columns)
            if later := [batch for number, batch in fresh.items() if number >= log_end]:
                batches = best_records([*batches, *later], schema_of(columns)).to_batches()
            yield from batches

    def _logged(self, chunk: str, columns: list[str]) -> dict[int, pa.RecordBatch]:
        log = self.log(chunk)
        entries = log.entries(log.numbers()).items()
        return {number: e.records.select(columns) for number, e in entries if e.records is not None}

    def _row_groups(self, file: pq.ParquetFile, rows: range, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for group in range(file.num_row_groups):
            held = file.metadata.row_group(group).column(SCHEMA.names.index("row")).statistics
            if held.max_raw >= rows.start and held.min_raw < rows.stop:
                yield from file.read_row_group(group, columns, use_threads=False).to_batches()

    def _report_damage(self, chunk: str) -> None:
        """Decay that leaves a file's size and time alone is seen only here, so the catalog is told."""
        if (summary := self.inspect_part(chunk, thoroughly=True)) and summary.is_damaged:
            self.catalog.update({chunk: summary})
            raise DamagedPart(
                f"{self.directory / self.part_key(chunk)} is damaged. This makes it again:\n"
                f"  {self.manifest.command}"
            )

    # An older format overrides these.

    def upgrade_obstacles(self, *, accept_new_code: bool) -> list[str]:
        """Why this release would not give the results that are stored."""
        return []

    def other_input(self, data: Mapping[str, Any], input: "Input") -> str | None:
        """Why this is not the run's input, where its records cannot tell."""
        return None

    def misread(self, row: "Row") -> str | None:
        """How the release that began the run read this row wrongly."""
        return None

    def upgrade(self, input: "Input", share: Callable[..., Any]) -> None:
        """Bring the directory to today's format."""


def _wanted(batch: pa.RecordBatch, chunk: Chunk, last: tuple[int, int]) -> pa.RecordBatch:
    """The chunk's records after the `last` one. They are in order, so the ends mostly tell."""
    if not len(batch):
        return batch
    rows, samples = batch["row"], batch["sample"].to_pylist()
    ends = rows[0].as_py(), rows[-1].as_py()
    are_within = all(row in chunk.rows for row in ends) and max(samples) < chunk.samples.stop
    if are_within and min(samples) >= chunk.samples.start and (ends[0], samples[0]) > last:
        return batch
    wanted = [key > last and key[0] in chunk.rows and key[1] in chunk.samples for key in keys_of(batch)]
    return batch.filter(wanted) if any(wanted) else batch.slice(0, 0)


def _in_slices(batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        step = 1 + _BATCH_BYTES * len(batch) // (batch.nbytes + 1)
        yield from (batch.select(columns).slice(at, step) for at in range(0, len(batch), step))


def _with_key_columns(columns: Sequence[str]) -> list[str]:
    """With those that choose each sample's best record, in the schema's order."""
    return [name for name in SCHEMA.names if name in {*columns, "row", "sample", "error"}]


def _parse(directory: Store, data: bytes) -> Run:
    try:
        fields = json.loads(data)
        if fields["format_version"] == FORMAT_VERSION:
            return Run(directory, Manifest.from_fields(fields))
        if fields["format_version"] < FORMAT_VERSION:
            from jobs.store.version1 import Version1Run

            return Version1Run.from_fields(directory, fields)
    except (ValueError, KeyError, TypeError) as error:
        raise SettingsError(f"{directory / FILE_NAME} is damaged, or is not genbatch's: {error!r}") from None
    raise SettingsError(
        f"{directory / FILE_NAME} has format version {fields['format_version']}. Upgrade genbatch."
    )


def runs_under(directory: Store) -> list[Run]:
    """The points of a sweep, by name."""
    folders = [directory / name for name in sorted(directory.names(), key=natural_order)]
    return list(filter(None, directory.map(Run.find, folders)))


def find_runs(location: Location) -> list[Run]:
    """The run in a directory, or the points of the sweep there."""
    directory = open_store(location)
    if run := Run.find(directory):
        return [run]
    if not (runs := runs_under(directory)):
        raise SettingsError(f"{location} holds no run and no sweep: no {FILE_NAME} is in it or just below.")
    return runs
