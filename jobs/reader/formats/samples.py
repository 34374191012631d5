"""A row made of files: pictures, a .txt with the prompt, and a .json with other columns."""

import io
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jobs.reader.formats.json_rows import parse_json
from jobs.reader.formats.table import Record, to_json
from jobs.reader.formats.text import as_text
from jobs.reader.images import Picture
from jobs.reader.limits import MAX_LINE_CHARS
from prompt_utils.errors import RowError

SIDECARS = (".txt", ".caption", ".json")

Reader = Callable[[int], bytes]  # Gives up to so many bytes of a file.


def sidecars_of(name: str, names: Collection[str]) -> list[str]:
    stem = os.path.splitext(name)[0]
    return [stem + suffix for suffix in SIDECARS if stem + suffix in names]


def read_fields(texts: Mapping[str, Reader], encoding: str) -> dict[str, Any]:
    """`texts` is by suffix. One such as `.en.txt` becomes a column of that name. May raise RowError."""
    fields: dict[str, Any] = _object(_read(texts[".json"], encoding)) if ".json" in texts else {}
    if caption := texts.get(".txt") or texts.get(".caption"):
        fields["prompt"] = _read(caption, encoding).rstrip("\r\n")
    for suffix in sorted(texts.keys() - SIDECARS):
        text = _read(texts[suffix], encoding)
        fields[suffix[1:]] = _object(text) if suffix.endswith(".json") else text.rstrip("\r\n")
    return fields


def sample_record(
    key: str,
    place: str,
    folder: str,
    fields: Mapping[str, Any],
    pictures: Sequence[Picture],
    page: int | None,
) -> Record:
    if not pictures:
        return Record(fields, to_json(fields), place, folder, key)
    shown = {**fields, "image": key}
    if page:
        key, place, shown = f"{key}#page={page}", f"{place} page {page}", shown | {"page": page}
    return Record({**shown, "image": list(pictures)}, to_json(shown), place, folder, key, page=page)


def _object(text: str) -> dict[str, Any]:
    record = parse_json(text.strip(), "", "")
    if record.error:
        raise RowError(record.error)
    return dict(record.fields)


def _read(read: Reader, encoding: str) -> str:
    data = read(MAX_LINE_CHARS + 1)
    if len(data) > MAX_LINE_CHARS:
        raise RowError(f"file too long: the limit is {MAX_LINE_CHARS:,} bytes")
    try:
        return as_text(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise RowError(f"unreadable file: {error}") from error
