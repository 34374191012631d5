"""Cutting an export into files of about a gigabyte, and writing Parquet that `datasets` shows as pictures."""

import json
import sys
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.evaluation.export.layout import PICTURE, Batches
from jobs.store.parts import ROW_GROUP_BYTES

SHARD_BYTES = 1 << 30
_RECORD_BYTES = 1000  # Allowed for a tar's headers, and for a small batch's own weight in memory.
_FEATURES = {PICTURE: {"_type": "Image"}, pa.list_(PICTURE): [{"_type": "Image"}]}


def shards_of(
    batches: Batches, to: Path, suffix: str, *, is_one: bool = False
) -> Iterator[tuple[Path, Batches]]:
    """Each must be used up before the next."""
    for number, shard in enumerate(_in_pieces(batches, sys.maxsize if is_one else SHARD_BYTES)):
        yield to / f"train-{number:06d}.{suffix}", shard


def write_table(path: Path, batches: Batches, schema: pa.Schema) -> None:
    features = {field.name: _FEATURES[field.type] for field in schema if field.type in _FEATURES}
    schema = schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(exist_ok=True)
    with pq.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_statistics=["row", "sample"]
    ) as writer:
        for group in _in_pieces(batches, ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_batches(group, schema))


def _in_pieces(batches: Batches, limit: int) -> Iterator[Batches]:
    """Consecutive stretches of about `limit` bytes. A batch is small, so its rows count as equal."""

    def numbered() -> Iterator[tuple[int, pa.RecordBatch]]:
        total = 0
        for batch in batches:
            size = _RECORD_BYTES + batch.nbytes // max(len(batch), 1)
            while len(batch):
                piece = batch.slice(0, 1 + (limit - total % limit) // size)
                yield total // limit, piece
                total, batch = total + size * len(piece), batch.slice(len(piece))

    return (map(itemgetter(1), stretch) for _, stretch in groupby(numbered(), itemgetter(0)))
