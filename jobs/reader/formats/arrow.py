"""Parquet files, and the Arrow streams that the `datasets` library keeps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from jobs.reader.digest import digest_of
from jobs.reader.formats.table import (
    Batch,
    Details,
    Record,
    Scan,
    Table,
    plain_json,
    unreadable_as_settings_error,
)

BATCH_ROWS = 1024
BATCH_BYTES = 16_000_000
HEAD_ROWS = 64

Entry = tuple[int, dict[str, Any]]  # The row's place in the file, empty rows included, and its values.


@dataclass
class _Rows:
    """A batch less its wholly empty rows. Only those that are asked for become Python values."""

    batch: pa.RecordBatch
    first: int
    name: str

    @cached_property
    def _kept(self) -> Sequence[int]:
        empty = _empty_rows(self.batch)
        return (
            [row for row in range(len(self.batch)) if row not in empty] if empty else range(len(self.batch))
        )

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, rows: slice, /) -> list[Entry]:
        if not (wanted := self._kept[rows]):
            return []
        with unreadable_as_settings_error(f"{self.name} near row {self.first + wanted[0]}"):
            values = self.batch[wanted[0] : wanted[-1] + 1].to_pylist()
        return [(self.first + row, values[row - wanted[0]]) for row in wanted]


class ArrowTable(Table):
    def parse(self, entry: Entry) -> Record:
        row, fields = entry
        return Record(fields, plain_json(fields), f"{self.name} row {row}", self.folder)

    def _numbered(self, batches: Iterable[pa.RecordBatch], first: int = 0) -> Iterator[_Rows]:
        with unreadable_as_settings_error(self.file.location):
            for batch in batches:
                yield _Rows(batch, first, self.name)
                first += len(batch)

    def _records(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
        for rows in self._numbered(batches):
            for start in range(0, len(rows), HEAD_ROWS):
                yield from map(self.parse, rows[start : start + HEAD_ROWS])


class ArrowStream(ArrowTable):
    """A block is a record batch."""

    def find_layout(self) -> Details:
        with unreadable_as_settings_error(self.file.location), self.file.open() as stream:
            return {"header": pa.ipc.open_stream(stream).schema.names}

    def head(self) -> Iterator[Record]:
        with self.file.open() as stream:
            yield from self._records(pa.ipc.open_stream(stream))

    def scan(self, previous: Details | None) -> Scan:
        blocks, counts, size, whole = [], [], 0, xxhash.xxh3_128()
        stream, version = self.file.open_for_pass()
        with stream:
            reader = pa.ipc.open_stream(stream)
            position = stream.tell()
            for rows in self._numbered(reader):
                blocks.append([position, rows.first])
                counts.append(len(rows))
                size += sum(
                    column.nbytes for column in rows.batch.columns if "binary" not in str(column.type)
                )
                whole.update(rows.batch.serialize())
                position = stream.tell()
        return Scan(size, whole.hexdigest(), {"counts": counts, "blocks": blocks, "version": version})

    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        position, first = details["blocks"][block]
        with self.file.open_version(details["version"]) as stream:
            reader = pa.ipc.open_stream(stream)
            if any("dictionary" in str(kind) for kind in reader.schema.types):
                for _ in range(block):  # Any batch above may have brought a dictionary.
                    reader.read_next_batch()
            else:
                stream.seek(position)
            rows = next(self._numbered(reader, first))
        yield rows


class Parquet(ArrowTable):
    """A block is a row group. The pass reads the footer, and nothing else unless a row may be empty."""

    _metadata: pq.FileMetaData | None = None

    def find_layout(self) -> Details:
        with self.file.open() as stream:
            return {"header": self._open(stream).schema_arrow.names}

    def head(self) -> Iterator[Record]:
        with self.file.open() as stream:
            file = self._open(stream)
            yield from self._records(
                b for group in range(file.num_row_groups) for b in self._read(file, group)
            )

    def scan(self, previous: Details | None) -> Scan:
        stream, stat = self.file.root.open(self.file.name)
        with unreadable_as_settings_error(self.file.location), stream:
            self._metadata = None
            file = self._open(stream)
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            counts = [group.num_rows - self._count_empty(file, number) for number, group in enumerate(groups)]
            stream.seek(max(stat.size - file.metadata.serialized_size - 8, 0))
            digest = digest_of([str(stat.size), stream.read()])
        texts = [at for at, column in enumerate(file.schema) if not _is_bytes(column)]
        size = sum(group.column(at).total_uncompressed_size for group in groups for at in texts)
        return Scan(size, digest, {"counts": counts, "version": stat.version})

    def batches(self, details: Details, block: int) -> Iterator[Batch]:
        with self.file.open_version(details["version"]) as stream:
            file = self._open(stream)
            first = sum(file.metadata.row_group(number).num_rows for number in range(block))
            for rows in self._numbered(self._read(file, block), first):
                self.file.require_version(details["version"])
                yield rows

    def _open(self, stream: BinaryIO) -> pq.ParquetFile:
        with unreadable_as_settings_error(self.file.location):
            options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
            file = pq.ParquetFile(stream, metadata=self._metadata, **options)
        self._metadata = file.metadata
        return file

    def _read(self, file: pq.ParquetFile, number: int) -> Iterator[pa.RecordBatch]:
        leaves = [column.path for column in file.schema]
        light = [leaf for leaf in leaves if not leaf.endswith(".bytes")]  # A datasets.Image.
        if self.options.takes_images or light == leaves:
            return _batches(file, number, None)
        batches = _batches(file, number, light)
        # A hub dataset's rows have all their keys, whichever way they are read.
        return (
            (batch.cast(file.schema_arrow) for batch in batches) if self.options.is_hub_dataset else batches
        )

    def _count_empty(self, file: pq.ParquetFile, number: int) -> int:
        """The footer nearly always shows a column with no gap. Failing that, the text nearly always does."""
        group = file.metadata.row_group(number)
        columns = [group.column(position) for position in range(group.num_columns)]
        if any(_has_no_gap(column) for column in columns if not column.path_in_schema.endswith(".bytes")):
            return 0
        texts = [field.name for field in file.schema_arrow if _is_text(field.type)]
        if texts and not any(map(_empty_rows, _batches(file, number, texts))):
            return 0
        return sum(len(_empty_rows(batch)) for batch in self._read(file, number))


def _batches(file: pq.ParquetFile, number: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    group = file.metadata.row_group(number)
    step = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
    return file.iter_batches(step, [number], columns, use_threads=False)


def _is_bytes(column: pq.ColumnSchema) -> bool:
    return column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"


def _has_no_gap(column: pq.ColumnChunkMetaData) -> bool:
    known = column.statistics
    if known is None or not known.has_null_count or known.null_count:
        return False
    return known.logical_type.type != "STRING" or (known.has_min_max and known.min_raw >= b"!")


def _empty_rows(batch: pa.RecordBatch) -> set[int]:
    if (
        any(not column.null_count and not _is_text(column.type) for column in batch.columns)
        or not batch.num_columns
    ):
        return set()
    return set(pc.indices_nonzero(reduce(pc.and_, map(_blank_cells, batch.columns))).to_pylist())


def _blank_cells(column: pa.Array) -> pa.Array:
    if _is_text(column.type):
        return pc.or_kleene(column.is_null(), pc.match_substring_regex(column, r"^\s*$"))
    return column.is_null()


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())
