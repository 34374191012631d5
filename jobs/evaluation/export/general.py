"""Layouts for FID tools and data loaders. Files are named by position, never by a user's text."""

import io
import json
import tarfile
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jobs.evaluation.export.layout import Batches, Layout, neutral_stem, write_new
from jobs.evaluation.records import LIGHT_COLUMNS, PUBLIC_COLUMNS, Record, image_suffix, records_in
from jobs.store import SCHEMA, Run
from jobs.store.parts import ROW_GROUP_BYTES
from jobs.store.schema import schema_of

SHARD_BYTES = 1 << 30
_RECORD_BYTES = 1000  # Allowed for what a record holds beyond its text and image.
_WEBDATASET_TEXTS = ("id", "prompt", "think", "recaption", "source")
_WEBDATASET_NUMBERS = ("row", "sample", "seed", "width", "height")


def _in_pieces(batches: Batches, limit: int) -> Iterator[Batches]:
    """Consecutive stretches of about `limit` bytes, each of which must be used up before the next."""

    def numbered() -> Iterator[tuple[int, pa.RecordBatch]]:
        total = 0
        for batch in batches:
            sizes = _sizes(batch)
            numbers = (total + sizes.cumsum() - sizes) // limit
            total += sizes.sum()
            for start, stop in pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(batch)]):
                yield numbers[start], batch[start:stop]

    return (map(itemgetter(1), stretch) for _, stretch in groupby(numbered(), itemgetter(0)))


def _sizes(batch: pa.RecordBatch) -> np.ndarray:
    import pyarrow.compute as pc

    texts = (each for each in batch.columns if each.type == pa.string() and each.null_count < len(each))
    lengths = [pc.utf8_length(each) for each in texts]
    if "image" in batch.column_names:
        lengths.append(pc.binary_length(batch["image"].field("bytes")))
    return _RECORD_BYTES + np.nansum(np.array([each.to_pylist() for each in lengths], float), axis=0)


def _write_table(path: Path, batches: Batches, schema: pa.Schema) -> None:
    with pq.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_statistics=["row", "sample"]
    ) as writer:
        for group in _in_pieces(batches, ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_batches(group, schema))


def _save_image(run: Run, record: Record, folder: Path) -> str:
    name = f"{neutral_stem(record)}.{image_suffix(run)}"
    write_new(folder / name, record["image"]["bytes"])
    return name


def _save_images(run: Run, batch: pa.RecordBatch, folder: Path) -> list[str | None]:
    """Returns each sample's file name, or None where it has no image."""
    if batch["image"].null_count == len(batch):
        return [None] * len(batch)
    records = batch.select(["row", "sample", "image"]).to_pylist()
    return [record["image"] and _save_image(run, record, folder) for record in records]


def _write_flat(run: Run, batches: Batches, to: Path) -> None:
    for batch in batches:
        _save_images(run, batch, to)


def _write_imagefolder(run: Run, batches: Batches, to: Path) -> None:
    (folder := to / "train").mkdir()
    # In Parquet, since the loader guesses the types of JSON and CSV, and would make the id 007 a number.
    schema = pa.schema([("file_name", pa.string()), *map(SCHEMA.field, LIGHT_COLUMNS)])
    named = (
        pa.record_batch([_save_images(run, batch, folder), *map(batch.column, LIGHT_COLUMNS)], schema)
        for batch in batches
    )
    _write_table(folder / "metadata.parquet", named, schema)


def _write_webdataset(run: Run, batches: Batches, to: Path) -> None:
    for number, shard in enumerate(_in_pieces(batches, SHARD_BYTES)):
        with tarfile.open(to / f"train-{number:06d}.tar", "x") as archive:
            for record in records_in(shard):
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


def _write_jsonl(run: Run, batches: Batches, to: Path) -> None:
    line = "{" + ", ".join(f'"{name}": %s' for name in PUBLIC_COLUMNS) + "}\n"
    with (to / "results.jsonl").open("x", encoding="utf-8", newline="\n") as file:
        for batch in batches:
            columns = {name: _json_cells(batch[name]) for name in LIGHT_COLUMNS}
            names = _save_images(run, batch, to / "images")
            columns["image"] = [f'"images/{name}"' if name else "null" for name in names]
            rows = zip(*map(columns.__getitem__, PUBLIC_COLUMNS), strict=True)
            file.write("".join(line % cells for cells in rows))


def _json_cells(column: pa.Array) -> list[str]:
    if column.null_count == len(column):
        return ["null"] * len(column)
    values = column.to_pylist()
    if pa.types.is_list(column.type):
        return ["[]" if value == [] else json.dumps(value, ensure_ascii=False) for value in values]
    # One call encodes them all. JSON escapes the line breaks in a text, so only these part the cells.
    return json.dumps(values, ensure_ascii=False, separators=("\n", ":"))[1:-1].split("\n")


def _write_parquet(run: Run, batches: Batches, to: Path) -> None:
    schema = schema_of(PUBLIC_COLUMNS)
    for number, shard in enumerate(_in_pieces(batches, SHARD_BYTES)):
        _write_table(to / f"train-{number:06d}.parquet", shard, schema)


GENERAL = {
    "flat": Layout(summary="for FID: the images and nothing else", write=_write_flat),
    "imagefolder": Layout(summary="Hugging Face: train/ with metadata.parquet", write=_write_imagefolder),
    "webdataset": Layout(summary="tar shards of an image, .json and .txt each", write=_write_webdataset),
    "jsonl": Layout(summary="results.jsonl, and any images in images/", write=_write_jsonl, is_table=True),
    "parquet": Layout(summary="a few large files, in input order", write=_write_parquet, is_table=True),
}
