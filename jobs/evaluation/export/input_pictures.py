"""The pictures that samples were made from, read from the run's input again and checked by their hash."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import pyarrow as pa
from PIL import Image, UnidentifiedImageError

from jobs.evaluation.export.layout import PICTURE, Batches, neutral_stem
from jobs.evaluation.inputs import Inputs, by_purpose, condition_roles, takes_images
from jobs.evaluation.records import Record
from jobs.reader.hashing import COMPARED_COLUMNS, pictures_hash, pictures_of
from jobs.reader.images import EmbeddedPicture, Picture
from jobs.reader.rows import ImageRef
from jobs.store import Run
from jobs.store.images import encode_image

_SAMPLES_AT_ONCE = 16  # Read side by side, since each may be a request to a bucket.
_COPIED = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}

Cells = dict[str, Any]  # By column.


class _Wanted(NamedTuple):
    """Equal for the samples of a row that were given the same pictures."""

    stem: str
    digest: str | None


def picture_fields(run: Run) -> list[pa.Field]:
    conditions = [pa.field(f"{role}_image", PICTURE) for role in condition_roles(run)]
    return [pa.field("input_images", pa.list_(PICTURE))] * takes_images(run) + conditions


def with_input_pictures(run: Run, batches: Batches) -> Batches:
    """Adds `picture_fields`, each picture with a file name as its `path`. Null if failed, gone or changed."""
    if not (fields := picture_fields(run)):
        yield from batches
        return
    inputs = Inputs(run)
    with ThreadPoolExecutor(_SAMPLES_AT_ONCE) as readers:
        for batch in _small(batches):
            found = [_find(inputs, record) for record in batch.select(COMPARED_COLUMNS).to_pylist()]
            distinct = dict(filter(None, found))
            pictures = readers.map(partial(_read, run), distinct, distinct.values())
            read = dict(zip(distinct, pictures, strict=True))
            cells = [read[each[0]] if each else {} for each in found]
            for field in fields:
                column = pa.array([each.get(field.name) for each in cells], field.type)
                batch = batch.append_column(field, column)
            yield batch


def _small(batches: Batches) -> Iterator[pa.RecordBatch]:
    return (b.slice(at, _SAMPLES_AT_ONCE) for b in batches for at in range(0, len(b), _SAMPLES_AT_ONCE))


def _find(inputs: Inputs, record: Record) -> tuple[_Wanted, Sequence[ImageRef]] | None:
    if record["error"] is not None:
        return None
    # Version 1 has no hash of the pictures, so there the row's text has to vouch for them.
    is_hashed = record["input_hash"] is not None
    if (row := inputs.row(record["row"]) if is_hashed else inputs.row_of(record)) is None:
        return None
    stem = neutral_stem(record | {"sample": record["sample"] % (len(row.earlier) or 1)})
    digest = record["input_hash"].partition(":")[2] if is_hashed else None
    return _Wanted(stem, digest), pictures_of(row, record["sample"])


def _read(run: Run, wanted: _Wanted, refs: Sequence[ImageRef]) -> Cells:
    try:
        pictures = [_in_memory(cast(Picture, ref)) for ref in refs]
        if wanted.digest not in (None, pictures_hash(pictures) if pictures else ""):
            return {}
        mask = by_purpose(run, pictures).get("mask_image")
        cells = [_cell(each, f"{wanted.stem}_{at}", is_mask=each is mask) for at, each in enumerate(pictures)]
        return by_purpose(run, cells)
    except (OSError, ValueError):
        return {}


def _in_memory(picture: Picture) -> Picture:
    """So that the bytes which are checked are those which are written."""
    copy = EmbeddedPicture(picture.read())
    copy.page = picture.page
    return copy


def _cell(picture: Picture, stem: str, *, is_mask: bool) -> dict[str, Any]:
    """A page, a format that loaders may not know, or a mask becomes a PNG of what the model saw.

    A mask's own file may hold labels of 0 and 1, which any other reader takes for black.
    """
    if not is_mask and (suffix := _copied_suffix(data := picture.read())):
        return {"bytes": data, "path": f"{stem}.{suffix}"}
    seen = (picture.as_mask() if is_mask else picture).load()
    return {"bytes": encode_image(seen, "png"), "path": f"{stem}.png"}


def _copied_suffix(data: bytes) -> str | None:
    with (
        suppress(UnidentifiedImageError),
        Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")) as image,
    ):
        return _COPIED[str(image.format)]
    return None
