"""A part is one chunk's Parquet file. Its footer says what it holds, so counting reads no rows."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.store.schema import SCHEMA, cause_of

ROW_GROUP_BYTES = 32 << 20
TALLY_COLUMNS = ["row", "sample", "error", "warnings"]
_FOOTER_KEY = b"genbatch"

Position = tuple[int, int]  # (batch, row within it)


@dataclass
class Tally:
    records: int = 0
    last_row: int = -1
    last_sample: int = -1
    failures: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, table: pa.Table) -> "Tally":
        return cls(
            table.num_rows,
            max(table["row"].to_pylist(), default=-1),
            max(table["sample"].to_pylist(), default=-1),
            Counter(cause_of(error) for error in table["error"].to_pylist() if error is not None),
            Counter(cause for row in table["warnings"].to_pylist() for cause in set(map(cause_of, row))),
        )

    def add(self, other: "Tally") -> None:
        self.records += other.records
        self.last_row = max(self.last_row, other.last_row)
        self.last_sample = max(self.last_sample, other.last_sample)
        self.failures.update(other.failures)
        self.warnings.update(other.warnings)


def read_tally(part: Path) -> Tally:
    fields = json.loads(pq.read_metadata(part).metadata[_FOOTER_KEY])
    return Tally(**fields | {name: Counter(fields[name]) for name in ("failures", "warnings")})


def read_part(part: Path, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(part) as file:
        for group in range(file.num_row_groups):
            yield from file.read_row_group(group, columns, use_threads=False).to_batches()


def best_records(batches: Sequence[pa.RecordBatch]) -> list[Position]:
    """One record per key, in key order: the first good one, else the last failure."""
    best: dict[tuple[int, int], tuple[Position, bool]] = {}
    for number, batch in enumerate(batches):
        columns = (batch[name].to_pylist() for name in ("row", "sample", "error"))
        for index, (row, sample, error) in enumerate(zip(*columns, strict=True)):
            held = best.get((row, sample))
            if held is None or not held[1]:
                best[row, sample] = (number, index), error is None
    return [best[key][0] for key in sorted(best)]


def gather(batches: Sequence[pa.RecordBatch], positions: Sequence[Position], schema: pa.Schema) -> pa.Table:
    """The records at these positions, without copying: each unbroken stretch is one slice."""
    slices = []
    for (number, _), stretch in groupby(enumerate(positions), lambda at: (at[1][0], at[1][1] - at[0])):
        indices = [index for _, (_, index) in stretch]
        slices.append(batches[number].slice(indices[0], len(indices)))
    return pa.Table.from_batches(slices, schema)


def write_part(path: Path, batches: Sequence[pa.RecordBatch]) -> None:
    """Write the best record of each key."""
    tally = Tally()
    # Images are compressed already, and statistics over them would only bloat the footer.
    small_columns = [name for name in SCHEMA.names if SCHEMA.field(name).type.num_fields == 0]
    with pq.ParquetWriter(
        path,
        SCHEMA,
        compression=dict.fromkeys(small_columns, "zstd"),
        use_dictionary=False,
        write_statistics=["row", "sample", "error"],
    ) as writer:
        for positions in _row_groups(batches):
            table = gather(batches, positions, SCHEMA)
            writer.write_table(table, row_group_size=table.num_rows)
            tally.add(Tally.of(table))
        writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(vars(tally))})


def _row_groups(batches: Sequence[pa.RecordBatch]) -> Iterator[list[Position]]:
    record_bytes = [batch.get_total_buffer_size() / batch.num_rows for batch in batches]
    group: list[Position] = []
    size = 0.0
    for position in best_records(batches):
        if group and size + record_bytes[position[0]] > ROW_GROUP_BYTES:
            yield group
            group, size = [], 0.0
        group.append(position)
        size += record_bytes[position[0]]
    yield group
