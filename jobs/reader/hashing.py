"""What ties a stored sample to its input: a hash of all that an engine is given, wherever the row lies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from xxhash import xxh3_64_hexdigest

from jobs.reader.image_cells import without_credentials
from jobs.reader.rows import ImageRef, Row
from prompt_utils.errors import RowError

COMPARED_COLUMNS = ("id", "row", "sample", "prompt", "source", "error", "input_hash", "input_stamp")
_NO_OVERRIDES = Row(0, "", "", "", "").overrides  # Most rows share this one, and need no more thought.


def prompt_of(row: Row, sample: int) -> str:
    own = row.earlier[sample % len(row.earlier)].prompt if row.earlier else None
    return row.prompt if own is None else own


def pictures_of(row: Row, sample: int) -> Sequence[ImageRef]:
    """All that the sample is made from: its input pictures, then its mask and its control picture."""
    images = (row.earlier and row.earlier[sample % len(row.earlier)].images) or row.images
    return [*images, *row.conditions.values()] if row.conditions else images


def text_hash(row: Row, sample: int) -> str:
    """Stored runs depend on this recipe."""
    has_more = row.messages or row.rich_inputs or row.earlier or row.conditions or row.seed is not None
    if not has_more and row.overrides is _NO_OVERRIDES:
        return xxh3_64_hexdigest(row.prompt.encode())
    thought = row.earlier[sample % len(row.earlier)].thought if row.earlier else None
    parts = {
        "messages": row.messages,
        "chat_fields": json.dumps(row.chat_fields, default=str) if row.chat_fields else None,  # Order counts.
        "seed": row.seed,
        "conditions": list(row.conditions) or None,  # What the last of its pictures are for.
        "thought": thought and astuple(thought),
        **{name: getattr(row.overrides, name) for name in row.overrides.__slots__},
        **row.rich_inputs,
    }
    # Unset parts are left out, so that a new kind of part changes no stored hash.
    given = {name: part for name, part in parts.items() if part is not None}
    prompt = prompt_of(row, sample)
    if not given:
        return xxh3_64_hexdigest(prompt.encode())
    return xxh3_64_hexdigest(json.dumps([prompt, given], sort_keys=True, default=str).encode(), seed=1)


def pictures_hash(pictures: Sequence[ImageRef]) -> str:
    """Reads those that have not been loaded, and may raise RowError."""
    return xxh3_64_hexdigest(" ".join(picture.digest() for picture in pictures).encode())


def pictures_stamp(pictures: Sequence[ImageRef]) -> str | None:
    """Of the pictures that lie outside the input's files, by place, size and time."""
    stamps = [stamp for picture in pictures if (stamp := picture.stamp()) is not None]
    return xxh3_64_hexdigest(json.dumps(stamps).encode()) if stamps else None


def input_hash(row: Row, sample: int, digest: str | None = None) -> str:
    """The text's hash, then the pictures', so that the text can be checked without reading them.

    `digest` is their `pictures_hash`, if the caller has it.
    """
    if digest is None and (pictures := pictures_of(row, sample)):
        digest = pictures_hash(pictures)
    return f"{text_hash(row, sample)}:{digest}" if digest else text_hash(row, sample)


def difference(row: Row, record: Mapping[str, Any], *, files_touched: bool = True) -> str | None:
    """What of this row is no longer what a good record was made from. Pictures are read only if in doubt."""
    sample = record["sample"]
    if row.error is not None:
        return f"it cannot be read: {row.error}"
    if prompt_of(row, sample) != record["prompt"]:
        return "its prompt differs"
    if row.source != record["source"] and row.source != without_credentials(record["source"]):
        return "its other columns differ"
    if record["input_hash"] is None:
        return None
    if row.id != record["id"]:
        return "its id differs"
    text, _, stored = record["input_hash"].partition(":")
    pictures = pictures_of(row, sample)
    if text != text_hash(row, sample) or bool(stored) != bool(pictures):
        return "its request differs"
    holds_one = files_touched and any(picture.stamp() is None for picture in pictures)
    if pictures and (holds_one or pictures_stamp(pictures) != record["input_stamp"]):
        try:
            return None if pictures_hash(pictures) == stored else "its picture differs"
        except RowError as error:
            return str(error)
    return None
