"""Layouts for FID tools and data loaders. Files are named by position, never by a user's text."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.evaluation.export.layout import Layout, neutral_stem, write_new
from jobs.evaluation.records import LIGHT_COLUMNS, PUBLIC_COLUMNS, Record, image_suffix
from jobs.store import SCHEMA, Run
from jobs.store.parts import ROW_GROUP_BYTES

SHARD_BYTES = 1 << 30
_RECORD_BYTES = 1000  # About what a record costs in memory beyond its text and image.
_WEBDATASET_TEXTS = ("id", "prompt", "think", "recaption", "source")
_WEBDATASET_NUMBERS = ("row", "sample", "seed", "width", "height")


def _in_pieces(records: Iterable[Record], limit: int) -> Iterator[Iterator[Record]]:
    """Consecutive stretches of about `limit` bytes, each of which must be used up before the next."""
    total = 0

    def piece(record: Record) -> int:
        nonlocal total
        number = total // limit
        total += _RECORD_BYTES + sum(len(value) for value in record.values() if isinstance(value, str))
        total += len(record["image"]["bytes"]) if record.get("image") else 0
        return number

    return (stretch for _, stretch in groupby(records, piece))


def _write_table(path: Path, records: Iterable[Record], schema: pa.Schema) -> None:
    with pq.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_statistics=["row", "sample"]
    ) as writer:
        for group in _in_pieces(records, ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_pylist(list(group), schema))


def _save_image(run: Run, record: Record, folder: Path) -> str:
    name = f"{neutral_stem(record)}.{image_suffix(run)}"
    write_new(folder / name, record["image"]["bytes"])
    return name


def _write_flat(run: Run, records: Iterator[Record], to: Path) -> None:
    for record in records:
        _save_image(run, record, to)


def _write_imagefolder(run: Run, records: Iterator[Record], to: Path) -> None:
    (folder := to / "train").mkdir()
    # In Parquet, since the loader guesses the types of JSON and CSV, and would make the id 007 a number.
    schema = pa.schema([("file_name", pa.string()), *map(SCHEMA.field, LIGHT_COLUMNS)])
    rows = (record | {"file_name": _save_image(run, record, folder), "image": None} for record in records)
    _write_table(folder / "metadata.parquet", rows, schema)


def _write_webdataset(run: Run, records: Iterator[Record], to: Path) -> None:
    for number, shard in enumerate(_in_pieces(records, SHARD_BYTES)):
        with tarfile.open(to / f"train-{number:06d}.tar", "x") as archive:
            for record in shard:
                for suffix, contents in _members(run, record).items():
                    member = tarfile.TarInfo(f"{neutral_stem(record)}.{suffix}")
                    member.size = len(contents)
                    archive.addfile(member, io.BytesIO(contents))


def _members(run: Run, record: Record) -> dict[str, bytes]:
    # The loader takes its types from the first five samples, so there are no nulls and no empty lists.
    fields = {name: record[name] or "" for name in _WEBDATASET_TEXTS}
    fields |= {name: record[name] for name in _WEBDATASET_NUMBERS} | {
        "warnings": "\n".join(record["warnings"])
    }
    return {
        image_suffix(run): record["image"]["bytes"],
        "json": json.dumps(fields).encode(),
        "txt": record["prompt"].encode(),
    }


def _write_jsonl(run: Run, records: Iterator[Record], to: Path) -> None:
    with (to / "results.jsonl").open("x", encoding="utf-8", newline="\n") as file:
        for record in records:
            image = record["image"] and f"images/{_save_image(run, record, to / 'images')}"
            file.write(json.dumps(record | {"image": image}, ensure_ascii=False) + "\n")


def _write_parquet(run: Run, records: Iterator[Record], to: Path) -> None:
    schema = pa.schema(map(SCHEMA.field, PUBLIC_COLUMNS), SCHEMA.metadata)
    for number, shard in enumerate(_in_pieces(records, SHARD_BYTES)):
        _write_table(to / f"train-{number:06d}.parquet", shard, schema)


GENERAL = {
    "flat": Layout(summary="for FID: the images and nothing else", write=_write_flat),
    "imagefolder": Layout(summary="Hugging Face: train/ with metadata.parquet", write=_write_imagefolder),
    "webdataset": Layout(summary="tar shards of an image, .json and .txt each", write=_write_webdataset),
    "jsonl": Layout(summary="results.jsonl, and any images in images/", write=_write_jsonl, is_table=True),
    "parquet": Layout(summary="a few large files, in input order", write=_write_parquet, is_table=True),
}
