"""Parquet files, and what the `datasets` library keeps in Arrow."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jobs.reader.formats.table import FileTable, Record, plain_json, unreadable_as_settings_error

BATCH_ROWS = 1024
BATCH_BYTES = 16_000_000


class RowGroup:
    """Rows that are not read until one is asked for, and then a batch at a time, in order."""

    def __init__(
        self, first: int, size: int, batches: Callable[[], Iterator[pa.RecordBatch]], empty: set[int]
    ) -> None:
        """`empty` holds the wholly empty rows, counted from the group's first."""
        self._range, self._open, self._empty = range(first, first + size), batches, empty
        self.count = size - len(empty)
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._rows: list[dict[str, Any]] = []
        self._start = self._stop = first

    def indices(self) -> Iterable[int]:
        if not self._empty:
            return self._range
        return (index for offset, index in enumerate(self._range) if offset not in self._empty)

    def row(self, index: int) -> dict[str, Any]:
        while index >= self._stop:
            self._batches = self._batches or self._open()
            batch = next(self._batches)
            self._start, self._stop = self._stop, self._stop + len(batch)
            if index < self._stop:
                with unreadable_as_settings_error(f"the input near row {index}"):
                    self._rows = batch.to_pylist()
        return self._rows[index - self._start]


class ArrowTable(FileTable):
    @abstractmethod
    def groups(self) -> Iterator[RowGroup]: ...

    def entries(self) -> Iterator[tuple[RowGroup, int]]:
        return chain.from_iterable(zip(repeat(group), group.indices()) for group in self.groups())

    def count(self) -> int:
        return sum(group.count for group in self.groups())

    def parse(self, entry: tuple[RowGroup, int]) -> Record:
        group, index = entry
        fields = group.row(index)
        return Record(fields, plain_json(fields), f"{self.name} row {index}", self.folder)


class ArrowStream(ArrowTable):
    """A file that `save_to_disk` wrote, which is mapped into memory rather than read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with unreadable_as_settings_error(path):
            self.header = self._stream().schema.names

    def groups(self) -> Iterator[RowGroup]:
        with unreadable_as_settings_error(self.path):
            yield from groups_of(self._stream())

    def _stream(self) -> pa.RecordBatchStreamReader:
        return pa.ipc.open_stream(pa.memory_map(str(self.path)))


class Parquet(ArrowTable):
    def __init__(self, path: Path, takes_images: bool) -> None:
        super().__init__(path)
        with unreadable_as_settings_error(path):
            file = pq.ParquetFile(path)
        self._metadata = file.metadata
        self.header = file.schema_arrow.names
        leaves = [column.path for column in file.schema]
        light = [leaf for leaf in leaves if not leaf.endswith(".bytes")]  # A datasets.Image.
        self._light = None if light == leaves else light
        self._columns = None if takes_images else self._light
        self._texts = [field.name for field in file.schema_arrow if _is_text(field.type)]

    def groups(self) -> Iterator[RowGroup]:
        first = 0
        for number in range(self._metadata.num_row_groups):
            size = self._metadata.row_group(number).num_rows
            yield RowGroup(first, size, partial(self._read_group, number, self._columns), self._empty(number))
            first += size

    def _empty(self, number: int) -> set[int]:
        """The footer nearly always shows a column with no gap. Failing that, the text nearly always does."""
        group = self._metadata.row_group(number)
        if any(_has_no_gap(group.column(position)) for position in range(group.num_columns)):
            return set()
        if self._texts and not _empty_rows(self._read_group(number, self._texts)):
            return set()
        return _empty_rows(self._read_group(number, self._light))

    def _read_group(self, number: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        group = self._metadata.row_group(number)
        step = _batch_rows(group.num_rows, group.total_byte_size)
        with (
            unreadable_as_settings_error(self.path),
            pq.ParquetFile(self.path, metadata=self._metadata, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield from file.iter_batches(step, [number], columns, use_threads=False)


def groups_of(batches: Iterable[pa.RecordBatch]) -> Iterator[RowGroup]:
    first = 0
    for batch in batches:
        step = _batch_rows(len(batch), batch.nbytes)
        slices = [batch.slice(start, step) for start in range(0, len(batch), step)]
        yield RowGroup(first, len(batch), partial(iter, slices), _empty_rows([batch]))
        first += len(batch)


def _has_no_gap(column: pq.ColumnChunkMetaData) -> bool:
    known = column.statistics
    if known is None or not known.has_null_count or known.null_count:
        return False
    return known.logical_type.type != "STRING" or (known.has_min_max and known.min_raw >= b"!")


def _empty_rows(batches: Iterable[pa.RecordBatch]) -> set[int]:
    empty: set[int] = set()
    first = 0
    for batch in batches:
        if batch.num_columns:
            blank = reduce(pc.and_, map(_blank_cells, batch.columns))
            empty.update(first + offset for offset in pc.indices_nonzero(blank).to_pylist())
        first += len(batch)
    return empty


def _blank_cells(column: pa.Array) -> pa.Array:
    if _is_text(column.type):
        return pc.or_kleene(column.is_null(), pc.match_substring_regex(column, r"^\s*$"))
    return column.is_null()


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(size, 1)))
