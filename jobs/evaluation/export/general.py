"""Layouts for FID tools and data loaders. Files are named by position, never by a user's text."""

import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from jobs.evaluation.export.input_pictures import picture_fields, with_input_pictures
from jobs.evaluation.export.layout import PICTURE, Batches, Layout, Written, neutral_stem, write_new
from jobs.evaluation.export.samples import Samples
from jobs.evaluation.export.shards import shards_of, write_table
from jobs.evaluation.input_columns import MAX_COLUMNS, InputColumns, python_values, with_input_columns
from jobs.evaluation.inputs import draws, takes_images
from jobs.evaluation.records import PUBLIC_COLUMNS, Record, image_suffix
from jobs.evaluation.tables import OWN_COLUMNS
from jobs.reader.formats.table import plain
from jobs.store import Run
from jobs.store.schema import schema_of
from pipelines.contract import CONDITIONS

_INPUT_FOLDER = "input_images"
_TYPED_FROM = ["id", "prompt", "source"]
_PICTURE_TYPES = (PICTURE, pa.list_(PICTURE))
_WEBDATASET_TEXTS = ("id", "prompt", "think", "recaption", "text", "finish_reason", "source")
_WEBDATASET_NUMBERS = ("row", "sample", "seed", "width", "height")
_json_in_lines = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=("\n", ": ")
).encode


def _joined(
    samples: Samples, *, pictures: bool = True, adapt: Callable[[pa.Field], pa.Field] = lambda field: field
) -> tuple[pa.Schema, Batches]:
    """The public columns, the scores, the input's pictures, and its own columns, each of them adapted."""
    run, found = samples.run, InputColumns()
    for block in run.grid.blocks:
        for batch in run.block_batches(block, _TYPED_FROM):
            found.add(batch)
    if found.has_too_many:
        samples.notes.append(f"The input's columns after the first {MAX_COLUMNS:,} are only in `source`.")
    ours = [*schema_of(PUBLIC_COLUMNS), *samples.score_fields, *picture_fields(run) * pictures]
    taken = {*OWN_COLUMNS, *(field.name for field in ours), "file_name", "file_names"}
    typed = found.fields(taken)
    theirs = {key: adapt(field) for key, field in typed.items()}

    def batches() -> Batches:
        for batch in _with_pictures(samples) if pictures else samples:
            if samples.options.partial:  # The run may be going on.
                found.add(batch)
                if found.fields(taken) != typed:
                    raise samples.outgrown()
            yield with_input_columns(batch.select([field.name for field in ours]), theirs)

    return pa.schema([*ours, *theirs.values()]), batches()


def _with_pictures(samples: Samples) -> Batches:
    """Where the input's picture is a sample's only one, a layout of pictures cannot do without it."""
    are_needed, lacking = not (samples.layout.is_table or draws(samples.run)), 0
    fields = picture_fields(samples.run)
    for batch in with_input_pictures(samples.run, iter(samples)):
        if are_needed:
            has_one = [bool(pictures.is_valid and len(pictures)) for pictures in batch["input_images"]]
            for record in batch.select(["row"]).filter([not each for each in has_one]).to_pylist():
                samples.lose(record, "pictures")
            batch = batch.filter(has_one)
        elif fields:
            lacking += batch[fields[0].name].null_count - (len(batch) - batch["error"].null_count)
        yield batch
    if lacking:
        samples.notes.append(
            f"For {lacking:,} of them, the input pictures are gone, cannot be read or have changed."
        )


def _save_images(run: Run, batch: pa.RecordBatch, to: Path, folder: str = "") -> list[str | None]:
    """Returns each sample's path from `to`, or None where it has no image."""
    if batch["image"].null_count == len(batch):
        return [None] * len(batch)
    paths = []
    for record in batch.select(["row", "sample", "image"]).to_pylist():
        paths.append(record["image"] and f"{folder}{neutral_stem(record)}.{image_suffix(run)}")
        if record["image"]:
            write_new(to / paths[-1], record["image"]["bytes"])
    return paths


def _save_inputs(cell: Any, to: Path) -> Any:
    """Takes a picture, a list of them or None, and returns the same of paths from `to`."""
    if not isinstance(cell, dict):
        return cell and [_save_inputs(picture, to) for picture in cell]
    path = f"{_INPUT_FOLDER}/{cell['path']}"
    if not (to / path).exists():  # A row's samples share it.
        write_new(to / path, cell["bytes"])
    return path


def _as_paths(schema: pa.Schema) -> pa.Schema:
    paths = dict(zip(_PICTURE_TYPES, (pa.string(), pa.list_(pa.string())), strict=True))
    return pa.schema(field.with_type(paths.get(field.type, field.type)) for field in schema)


def _saved(run: Run, batch: pa.RecordBatch, to: Path, image_folder: str = "") -> dict[str, Any]:
    """Its columns, with each picture written to a file and replaced by its path."""
    columns = dict(zip(batch.column_names, batch.columns, strict=True))
    columns["image"] = _save_images(run, batch, to, image_folder)
    for field in picture_fields(run):
        if field.name in columns:
            columns[field.name] = [_save_inputs(cell, to) for cell in batch[field.name].to_pylist()]
    return columns


def _write_flat(samples: Samples, to: Path) -> Written:
    for batch in samples:
        _save_images(samples.run, batch, to)
    return Written()


def _write_imagefolder(samples: Samples, to: Path) -> Written:
    run, folder = samples.run, to / "train"
    joined, batches = _joined(samples, adapt=_apart_from_files)
    names = {
        field.name: f"{field.name}_file_name{'s' * (field.type != PICTURE)}" for field in picture_fields(run)
    }
    names["image"] = "file_name"
    order = sorted(_as_paths(joined), key=lambda field: field.name != "image")
    # In Parquet, since the loader guesses the types of JSON and CSV, and would make the id 007 a number.
    schema = pa.schema(field.with_name(names.get(field.name, field.name)) for field in order)

    def named(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = _saved(run, batch, folder)
        if not draws(run):
            columns["image"] = [paths[0] for paths in columns["input_images"]]
        return pa.record_batch([columns[field.name] for field in order], schema)

    write_table(folder / "metadata.parquet", map(named, batches), schema)
    return Written(data_files="train/**")


def _apart_from_files(field: pa.Field) -> pa.Field:
    """The loader takes any key that ends as these do, at any depth, for the name of a picture to open."""

    def names_files(field: pa.Field) -> bool:
        return f"_{field.name}".endswith(("_file_name", "_file_names"))

    def holds_such(kind: pa.DataType) -> bool:
        return any(names_files(f) or holds_such(f.type) for f in map(kind.field, range(kind.num_fields)))

    field = field.with_type(pa.json_()) if holds_such(field.type) else field
    return field.with_name(f"input.{field.name}.") if names_files(field) else field


def _write_webdataset(samples: Samples, to: Path) -> Written:
    run = samples.run
    joined, batches = _joined(samples)
    added = [field for field in list(joined)[len(PUBLIC_COLUMNS) :] if field.type not in _PICTURE_TYPES]
    numbers = [name for name in _WEBDATASET_NUMBERS if draws(run) or name not in ("width", "height")]
    described = [*schema_of([*_WEBDATASET_TEXTS, *numbers]), pa.field("warnings", pa.string()), *added]
    suffixes: dict[str, None] = {}
    for path, shard in shards_of(batches, to, "tar"):
        with tarfile.open(path, "x") as archive:
            for batch in shard:
                for cells in zip(*map(python_values, batch.columns), strict=True):
                    record = dict(zip(joined.names, cells, strict=True))
                    pictures = _picture_members(run, record)
                    suffixes |= dict.fromkeys(pictures)
                    for suffix, contents in (pictures | _text_members(run, record, described)).items():
                        member = tarfile.TarInfo(f"{neutral_stem(record)}.{suffix}")
                        member.size = len(contents)
                        archive.addfile(member, io.BytesIO(contents))
    texts = dict.fromkeys(("txt", "__key__", "__url__"), pa.string())
    schema = pa.schema(dict.fromkeys(suffixes, PICTURE) | {"json": pa.struct(described)} | texts)
    return Written(data_files="train-*.tar", schema=schema)


def _picture_members(run: Run, record: Record) -> dict[str, bytes]:
    given = {f"input{number}.": each for number, each in enumerate(record.get("input_images") or ())}
    given |= {f"{role}.": record[f"{role}_image"] for role in CONDITIONS if record.get(f"{role}_image")}
    if draws(run):
        members = {image_suffix(run): record["image"]["bytes"]}
    else:
        members, given = {}, {"": given.pop("input0."), **given}
    return members | {name + each["path"].rpartition(".")[2]: each["bytes"] for name, each in given.items()}


def _text_members(run: Run, record: Record, described: list[pa.Field]) -> dict[str, bytes]:
    # Without the card, a loader takes its types from the first five samples, so ours have no nulls.
    fields = {field.name: record[field.name] for field in described}
    fields |= {name: record[name] or "" for name in _WEBDATASET_TEXTS}
    fields["warnings"] = "\n".join(record["warnings"])
    caption = record["prompt"] if draws(run) else record["text"] or record["recaption"] or ""
    return {"json": json.dumps(fields).encode(), "txt": caption.encode()}


def _write_jsonl(samples: Samples, to: Path) -> Written:
    # A file that was asked for by name has no folder for the input's pictures.
    is_lone_file = samples.file_suffix == ".jsonl" and not draws(samples.run)
    joined, batches = _joined(samples, pictures=not is_lone_file)
    if is_lone_file and picture_fields(samples.run):
        samples.notes.append("The input's pictures are left out. Export to a folder to have them too.")
    schema = _as_paths(joined)
    keys = (json.dumps(name, ensure_ascii=False).replace("%", "%%") for name in schema.names)
    line = "{" + ", ".join(f"{key}: %s" for key in keys) + "}\n"
    with (to / "results.jsonl").open("x", encoding="utf-8", newline="\n") as file:
        for batch in batches:
            saved = pa.record_batch(list(_saved(samples.run, batch, to, "images/").values()), schema)
            file.write("".join(line % cells for cells in zip(*map(_json_cells, saved.columns), strict=True)))
    return Written() if is_lone_file else Written(data_files="results.jsonl", schema=schema)


def _json_cells(column: pa.Array) -> list[str]:
    if column.null_count == len(column):
        return ["null"] * len(column)
    values = column.to_pylist()
    if column.type == pa.json_():
        return [value or "null" for value in values]
    # One call encodes them all. JSON escapes the line breaks in a text, so only these part the cells.
    if not pa.types.is_nested(column.type):
        return _item_lines(values).split("\n")
    # A nested cell has such breaks too, but never holds an empty object.
    parted: list[Any] = [{}] * (2 * len(values) - 1)
    parted[::2] = values
    return [cell.replace("\n", ", ") for cell in _item_lines(parted).split("\n{}\n")]


def _item_lines(values: list[Any]) -> str:
    """JSON has no NaN, and no infinity for the log-probability of an impossible token, so these are null."""
    try:
        return _json_in_lines(values)[1:-1]
    except ValueError:
        return _json_in_lines(plain(values))[1:-1]


def _write_parquet(samples: Samples, to: Path) -> Written:
    schema, batches = _joined(samples)
    is_lone_file = samples.file_suffix == ".parquet"
    for path, shard in shards_of(batches, to, "parquet", is_one=is_lone_file):
        write_table(path, shard, schema)
    # pandas and pyarrow take every file of a folder for Parquet, unless its name starts with _ or a dot.
    return Written() if is_lone_file else Written(data_files="train-*.parquet", card_name="_README.md")


def _needs_pictures(run: Run) -> str | None:
    return (
        None
        if draws(run) or takes_images(run)
        else f"holds images, and {run.directory} neither drew nor read any. Choose jsonl or parquet."
    )


GENERAL = {
    "flat": Layout(summary="for FID: the images and nothing else", write=_write_flat),
    "imagefolder": Layout(
        summary="Hugging Face: train/ with metadata.parquet", write=_write_imagefolder, misfit=_needs_pictures
    ),
    "webdataset": Layout(
        summary="tar shards of an image, .json and .txt each", write=_write_webdataset, misfit=_needs_pictures
    ),
    "jsonl": Layout(
        summary="results.jsonl, and any images in images/", write=_write_jsonl, misfit=None, is_table=True
    ),
    "parquet": Layout(
        summary="a few large files, in input order", write=_write_parquet, misfit=None, is_table=True
    ),
}
