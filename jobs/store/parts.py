"""A part is one chunk's Parquet file. Its footer names its run and counts its records."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.store.schema import SCHEMA, keys_of
from jobs.store.tally import Tally

ROW_GROUP_BYTES = 32 << 20
FOOTER_KEY = b"genbatch"
UNREADABLE = (pa.ArrowException, OSError, KeyError, TypeError, ValueError)

Position = tuple[int, int]  # (batch, record within it)


class Footer(NamedTuple):
    run: str
    log_end: int  # The entries of the chunk's log below this number are in the file.
    read_from: str  # The stamp of the input that all its rows were read from, if they were from one.
    tally: Tally

    @classmethod
    def of(cls, metadata: pq.FileMetaData) -> "Footer":
        fields = json.loads(metadata.metadata[FOOTER_KEY])
        return cls(**fields | {"tally": Tally(**fields["tally"])})


class Part(NamedTuple):
    """What can be trusted of a file."""

    footer: Footer | None = None
    batches: Sequence[pa.RecordBatch] = ()
    is_damaged: bool = False

    @property
    def log_end(self) -> int:
        return self.footer.log_end if self.footer else 0


def open_parquet(file: Any) -> pq.ParquetFile:
    # Reading ahead hands Python's buffers to Arrow's threads, which abort a process that is exiting.
    return pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def decode_part(data: bytes, run_id: str) -> Part:
    """Keeps the row groups whose checksums hold, and nothing of another run's file."""
    try:
        file = open_parquet(pa.BufferReader(data))
        footer = Footer.of(file.metadata)
    except UNREADABLE:
        return Part(is_damaged=True)
    if footer.run != run_id:
        return Part(is_damaged=True)
    batches = []
    for group in range(file.num_row_groups):
        with suppress(*UNREADABLE):
            table = file.read_row_group(group, use_threads=False)
            batches += pa.Table.from_arrays(table.columns, schema=SCHEMA).to_batches()
    return Part(footer, batches, is_damaged=sum(map(len, batches)) != footer.tally.records)


def best_records(batches: Sequence[pa.RecordBatch], schema: pa.Schema = SCHEMA) -> pa.Table:
    """One record per key, in key order: the first good one, else the last failure. Nothing is copied."""
    keys = [key for batch in batches for key in keys_of(batch)]
    if all(map(tuple.__lt__, keys, keys[1:])):
        return pa.Table.from_batches(batches, schema)
    best: dict[tuple[int, int], tuple[Position, bool]] = {}
    for number, batch in enumerate(batches):
        for index, (key, error) in enumerate(zip(keys_of(batch), batch["error"].to_pylist(), strict=True)):
            held = best.get(key)
            if held is None or not held[1]:
                best[key] = (number, index), error is None
    positions = [best[key][0] for key in sorted(best)]
    slices = []
    for (number, _), stretch in groupby(enumerate(positions), lambda at: (at[1][0], at[1][1] - at[0])):
        indices = [index for _, (_, index) in stretch]
        slices.append(batches[number].slice(indices[0], len(indices)))
    return pa.Table.from_batches(slices, schema)


def encode_part(records: pa.Table, footer: Footer) -> memoryview:
    sink = pa.BufferOutputStream()
    # Images are compressed already, and statistics over them would only bloat the footer.
    small_columns = [name for name in SCHEMA.names if SCHEMA.field(name).type.num_fields == 0]
    with pq.ParquetWriter(
        sink,
        SCHEMA,
        compression=dict.fromkeys(small_columns, "zstd"),
        use_dictionary=False,
        write_statistics=["row", "sample", "error"],
        write_page_checksum=True,
    ) as writer:
        for group in _row_groups(records):
            writer.write_table(group, row_group_size=len(group))
        fields = footer._asdict() | {"tally": footer.tally._asdict()}
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(fields)})
    return memoryview(sink.getvalue()).cast("B")


def _row_groups(records: pa.Table) -> Iterator[pa.Table]:
    step = max(1, ROW_GROUP_BYTES * len(records) // (records.nbytes + 1))
    return (records.slice(start, step) for start in range(0, len(records), step))
